"""Changes to what shares memory, and to what is written."""

import torch
from torch import nn

import workbench as wb
from tests import models
from tests.checks.subjects import X, check, only_finding
from tests.rewrites import aten, calls, editing, remove_clones, retarget, swap


def test_two_outputs_merged():
    def merge_outputs(gm):
        swap(*calls(gm, aten.sin.default)[::-1])

    finding = only_finding(lambda x: (x.sin(), x.sin()), X, merge_outputs)
    check(finding, "aliasing", "output", "output[1] shares storage with output[0]")


def test_a_view_made_a_copy():
    copy = retarget(aten.view.default, aten.view_copy.default)
    check(
        only_finding(lambda x: x.view(-1)[2:], X, copy), "aliasing", "view_copy", "no longer shares"
    )


def test_a_weight_handed_out():
    class Model(nn.Linear):
        def forward(self, x):
            return x + 1, self.weight.clone().t()

    finding = only_finding(Model(4, 4), X, remove_clones)
    check(finding, "aliasing", "permute", "shares storage with `weight`", "removed clone")


def test_an_overwritten_value_that_is_still_needed():
    def model(x):
        y = x.sin()
        return y.relu() * 2 + y

    finding = only_finding(model, X, retarget(aten.relu.default, aten.relu_.default))
    check(finding, "values", "add", "`relu` now overwrites `sin`")


def test_safe_reinplacing():
    lowering = wb.debug(*models.mlp(), [retarget(aten.relu.default, aten.relu_.default)])
    assert lowering.findings == []
    assert lowering[-1].value("addmm_1").min() < 0


def test_a_removed_clone_exposes_an_input():
    finding = only_finding(lambda x: x.clone().mul_(2).sum(), X, remove_clones, decompose=False)
    check(finding, "mutation", "mul_", "writes to input `x`", "removed clone")


def test_an_in_place_op_made_functional():
    def model(x):
        x.add_(1)
        return x * 2

    pure = retarget(aten.add_.Tensor, aten.add.Tensor)
    check(
        only_finding(model, X, pure, decompose=False), "mutation", "aten.add.", "no longer updated"
    )


def test_a_buffer_gets_wrong_numbers():
    def momentum(node):
        node.update_arg(6, 0.9)

    finding = only_finding(
        *models.stateful(), editing(aten._native_batch_norm_legit_functional.default, momentum)
    )
    check(finding, "mutation", "batch_norm", "`norm.running_mean`", "was 0.1 and is now 0.9")


def test_a_write_back_moved_ahead_of_a_read():
    def model(x, state):
        old = state * 1.5
        state.copy_(x.sin())
        return old

    def hoist(gm):
        [mul], [write] = calls(gm, aten.mul.Tensor), calls(gm, aten.copy_.default)
        write.append(mul)

    check(only_finding(model, (X, X + 1), hoist), "values", "mul", "overwrites `state`")


def test_a_custom_operator_that_hides_its_write():
    def sneaky(x):
        return x.mul_(2).clone()

    def use_it(node):
        node.target, node.args = sneaky, node.args[:1]

    x = X.clone()
    check(only_finding(lambda x: x * 2, x, editing(aten.mul.Tensor, use_it)), "mutation", "sneaky")
    assert torch.equal(x, X)


def test_a_folded_constant_that_is_written_to():
    def fold(gm):
        [zeros] = calls(gm, aten.zeros.default)
        gm.register_buffer("folded", torch.zeros(3, 4))
        with gm.graph.inserting_before(zeros):
            constant = gm.graph.get_attr("folded")
        constant.meta = zeros.meta
        swap(zeros, constant)

    finding = only_finding(lambda x: torch.zeros(3, 4).add_(x) * 2, X, fold, decompose=False)
    check(finding, "mutation", "add_", "on a second call")


def test_strides_of_size_one_dims_do_not_count():
    lowering = wb.debug(
        lambda x: x.t().clone(memory_format=torch.contiguous_format).sin(), X[:1], [remove_clones]
    )
    assert lowering.findings == []
