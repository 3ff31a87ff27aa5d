"""Outputs whose number, shape or values change."""

import pytest
import torch

import workbench as wb
from tests import models
from tests.checks.subjects import X, check, only_finding
from tests.rewrites import append, aten, bypass, calls, div_to_mul, editing, retarget, swap


def test_a_dropped_output():
    def drop(gm):
        output = gm.graph.output_node()
        output.args = (output.args[0][:1],)

    check(only_finding(lambda x: (x.sin(), x.cos()), X, drop), "shape", "output", "returns 1 value")


def test_swapped_outputs():
    def reverse(gm):
        output = gm.graph.output_node()
        output.args = (output.args[0][::-1],)

    check(only_finding(lambda x: (x.sin(), x.cos()), X, reverse), "values", "output", "was `sin`")


def test_a_lost_keepdim():
    squeeze = editing(aten.mean.dim, lambda n: n.update_arg(2, False))
    finding = only_finding(lambda x: x.mean(1, keepdim=True).exp(), X, squeeze)
    check(finding, "shape", "mean", "`keepdim` of `mean` was True and is now False")


def test_a_shape_that_depends_on_values():
    flip = retarget(aten.gt.Scalar, aten.lt.Scalar)
    lowering = wb.debug(lambda x: (x > 1).nonzero(), X, [flip])
    check(lowering.verdict, "shape", "aten.lt")


@pytest.mark.slow
def test_the_same_fault_at_many_sites_is_one_finding():
    wrong = editing(aten._softmax.default, lambda n: n.update_arg(1, -2))
    finding = only_finding(*models.bert(layers=3), wrong)
    assert finding.sites == ("_softmax", "_softmax_1", "_softmax_2")


def test_two_faults_in_one_pass_are_two_findings():
    def both(gm):
        retarget(aten.tanh.default, aten.sin.default)(gm)
        retarget(aten.relu.default, aten.abs.default)(gm)

    assert [f.node for f in wb.debug(*models.mlp(), [both]).findings] == ["tanh", "relu"]


def test_repairing_one_of_two_faults():
    passes = [
        retarget(aten.tanh.default, aten.sin.default, "first"),
        retarget(aten.relu.default, aten.abs.default, "second"),
        retarget(aten.sin.default, aten.tanh.default, "mend"),
    ]
    findings = wb.debug(*models.mlp(), passes).findings
    assert [(f.stage, f.repaired_by) for f in findings] == [("first", "mend"), ("second", None)]


def test_a_repair_at_another_node():
    double = editing(aten.sin.default, lambda n: append(n, aten.mul.Tensor, 3.0), "triple")
    halve = editing(aten.relu.default, lambda n: append(n, aten.div.Tensor, 3.0), "third")
    finding = only_finding(lambda x: x.sin().relu().exp(), X, double, halve)
    assert (finding.stage, finding.repaired_by) == ("triple", "third")


def test_a_harmless_difference_ahead_of_the_fault_is_not_blamed():
    def both(gm):
        append(calls(gm, aten.sin.default)[0], aten.add.Tensor, 5.0)  # Softmax ignores a shift.
        retarget(aten.tanh.default, aten.cos.default)(gm)

    check(only_finding(lambda x: x.sin().softmax(-1).tanh(), X, both), "values", "cos")


def test_a_node_that_takes_on_another_value_while_others_need_its_own():
    def model(x):
        y = x * 2.0
        return y * 3.0 + y.sin()

    def fold(gm):
        first, second = calls(gm, aten.mul.Tensor)
        first.update_arg(1, 6.0)
        bypass(second)

    check(only_finding(model, X, fold), "values", "mul", "was 2.0 and is now 6.0")


def test_a_wrongly_folded_constant():
    def fold(gm):
        node = calls(gm, aten.permute.default)[1]
        gm.register_buffer("folded", gm.get_parameter("2.weight").detach().clone())
        with gm.graph.inserting_before(node):
            constant = gm.graph.get_attr("folded")
        constant.meta["val"] = node.meta["val"].contiguous()
        swap(node, constant)

    check(only_finding(*models.mlp(), fold), "values", "addmm", "`folded`, which differs")


def test_the_sign_of_a_zero():
    def negate(node):
        node.target, node.args = aten.neg.default, node.args[1:]

    def model(x):
        return torch.zeros_like(x).sub(x).reciprocal()

    own, finding = wb.debug(model, torch.zeros(2), editing(aten.sub.Tensor, negate)).findings
    assert (own.severity, own.node) == ("warning", "reciprocal")
    check(finding, "nonfinite", "neg", "starts at `reciprocal`", "a zero's sign")


def test_integers_too_large_for_a_float():
    off = editing(aten.add.Tensor, lambda n: n.update_arg(1, 2))
    check(only_finding(lambda x: (x + 1).neg(), torch.tensor([2**60]), off), "values", "add")


def test_uninitialised_memory():
    def empty(node):
        node.target, node.args, node.kwargs = aten.empty_like.default, node.args[:1], {}

    finding = only_finding(
        lambda x: x + torch.zeros_like(x), X, editing(aten.full_like.default, empty)
    )
    check(finding, "nonfinite", "empty_like")


def test_minus_infinity_may_be_intended():
    def model(x):
        return (x / 3.0).masked_fill(x < 0, -torch.inf)

    assert wb.debug(model, X, [div_to_mul]).findings == []


def test_a_loop_body():
    def model(x):
        def step(i, total):
            return i + 1, total.tanh() + 1

        return torch.while_loop(lambda i, _: i < 3, step, (torch.tensor(0), x))[1]

    def wrong(gm):
        retarget(aten.tanh.default, aten.sin.default)(gm.while_loop_body_graph_0)

    assert only_finding(model, X, wrong).node == "while_loop_body_graph_0.tanh"


def test_an_edit_in_a_branch_not_taken_is_unchecked():
    def wrong(gm):
        retarget(aten.cos.default, aten.neg.default)(gm.false_graph_0)

    lowering = wb.debug(lambda x: torch.cond(x.sum() < 9, torch.sin, torch.cos, (x,)), X, [wrong])
    assert (lowering.verdict, lowering["wrong"].status) == (None, "unchecked")
    assert "`false_graph_0`, which these inputs do not run" in str(lowering)
