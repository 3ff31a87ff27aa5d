"""Telling rounding from wrong numbers."""

import pytest
import torch
from torch.nn import functional as F

import workbench as wb
from tests.checks.subjects import X, chain, check, only_finding
from tests.rewrites import (
    append,
    aten,
    bypass,
    calls,
    div_to_mul,
    done,
    editing,
    emit,
    retarget,
    swap,
)


def test_a_lost_guard():
    def model(x):
        return x / (x.square().sum(-1, keepdim=True) + 1e-12).sqrt()

    x = X * torch.tensor([[1.0], [0], [1]])
    zero = editing(aten.add.Tensor, lambda n: n.update_arg(1, 0.0))
    check(only_finding(model, x, zero), "nonfinite", "add", "was 1e-12")
    check(only_finding(model, x + 1e-7, zero), "values", "add", "was 1e-12")


@pytest.mark.parametrize(("shape", "fill"), [((3, 4), -1e9), ((1, 50_000), -1e4)])
def test_a_fault_in_the_few_elements_that_a_mask_leaves(shape, fill):
    def model(x):
        return (x.abs() / 3.0).masked_fill(torch.arange(shape[1]) != 1, fill)

    x = -torch.rand(shape) / 100
    assert wb.debug(model, x, [retarget(aten.abs.default, aten.relu.default)]).verdict
    assert wb.debug(model, x, [div_to_mul]).outcome == "ok"


def test_a_fault_beside_mask_values():
    def model(x):
        return (x * 2.0 + torch.full((4, 4), -1e9).triu(1)[:3]).softmax(-1)

    wrong = editing(aten.add.Tensor, lambda n: n.update_arg(0, n.args[0].args[0]))
    check(only_finding(model, X, wrong), "values", "add")


def test_one_wrong_element_in_a_million():
    x = torch.randn(1000, 1000)
    x[5, 7] = 20.01
    clamp = editing(
        aten.relu.default, lambda n: swap(n, emit(n, aten.clamp.default, n.args[0], 0, 20))
    )
    check(only_finding(torch.relu, x, clamp), "values", "clamp", "1 of 1000000", "[5, 7]")


def test_precision_thrown_away():
    def through_half(node):
        append(append(node, aten.to.dtype, torch.float16), aten.to.dtype, torch.float32)

    check(only_finding(chain, X, editing(aten.sin.default, through_half)), "values", "aten.to")


def test_intended_rounding_removed():
    def drop_casts(gm):
        for node in calls(gm, aten._assert_tensor_metadata.default):
            gm.graph.erase_node(node)
        editing(aten._to_copy.default, bypass)(gm)

    check(only_finding(lambda x: x.sin().half().float().exp(), X, drop_casts), "values", "exp")


def test_catastrophic_cancellation():
    def by_moments(node):
        x = node.args[0]
        squares = emit(node, aten.mean.dim, emit(node, aten.square.default, x), [1])
        mean = emit(node, aten.square.default, emit(node, aten.mean.dim, x, [1]))
        swap(node, emit(node, aten.sub.Tensor, squares, mean))

    def model(x):
        return x.var(1, correction=0)

    rewrite, x = editing(aten.var.correction, by_moments), torch.randn(8, 64)
    assert wb.debug(model, x, [rewrite]).findings == []
    check(only_finding(model, x + 1000, rewrite), "values", "sub")


def test_a_sum_that_cancels_may_be_reordered():
    flip = editing(
        aten.sum.dim_IntList, lambda n: n.update_arg(0, emit(n, aten.flip.default, n.args[0], [0]))
    )
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        x = torch.randn(5000, dtype=torch.float64)
        assert wb.debug(torch.sum, (x - x.mean()).to(dtype), [flip]).verdict is None


def test_an_operator_that_means_something_else_in_float64_excuses_nothing():
    def model(x):
        return x.view(torch.int32).bitwise_and(-(2**16)).view(torch.float32) * 2.0

    def rewrite(node):
        source = node.graph.find_nodes(op="placeholder")[0]
        swap(node, emit(node, aten.mul.Tensor, source, 2.0))

    lowering = wb.debug(model, X, [editing(aten.mul.Tensor, rewrite), done])
    check(lowering.verdict, "values", "mul")


def test_ties_round_the_other_way():
    def half_up(node):
        swap(node, emit(node, aten.floor.default, emit(node, aten.add.Tensor, node.args[0], 0.5)))

    finding = only_finding(torch.round, torch.arange(8) / 2, editing(aten.round.default, half_up))
    check(finding, "values", "floor")


def test_rounding_that_a_step_magnifies():
    x = torch.arange(1, 200) * 41.0
    check(
        only_finding(lambda x: (x / 41.0).floor(), x, div_to_mul),
        "values",
        "floor",
        "`div` only rounds",
    )


def test_a_chance_flip_in_half_precision_is_a_warning():
    x = torch.randn(64, 64).bfloat16()
    scale = editing(
        aten.div.Tensor, lambda n: (n.update_arg(1, 9.0), append(n, aten.mul.Tensor, 3.0))
    )
    lowering = wb.debug(lambda x: (x / 3.0).argsort(stable=True), x, [scale])
    assert [finding.severity for finding in lowering.findings] == ["warning"]
    assert lowering[-1].status == "unchecked"


def test_tolerance_overrides_both_ways():
    approximate = editing(aten.gelu.default, lambda n: n.update_kwarg("approximate", "tanh"))
    check(only_finding(F.gelu, X, approximate), "values", "gelu")
    assert wb.debug(F.gelu, X, [approximate], tolerance=1e-2).findings == []
    check(only_finding(F.gelu, X, approximate, tolerance=(0, 1e-5)), "values", "gelu")
    strict = only_finding(lambda x: (x / 3.0).exp(), torch.randn(99), div_to_mul, tolerance=0)
    check(strict, "values", "mul", "`tolerance`")


def test_rounding_inside_one_operator_is_no_fault_of_its_decomposition():
    def shrink(x):
        return torch.nn.functional.interpolate(x, (333, 217), mode="bicubic")

    assert not wb.debug(shrink, torch.randn(1, 1, 500, 375)).findings


HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@HALVES
def test_shared_inputs_excuse_nothing(dtype):
    to_cos = editing(aten.sin.default, lambda n: setattr(n, "target", aten.cos.default))
    check(only_finding(torch.sin, torch.arange(1000.0).to(dtype), to_cos), "values", "cos")
    biased = editing(aten.var.correction, lambda n: n.update_kwarg("correction", 0))
    x = (torch.randn(64, 8) + 30).to(dtype)
    finding = only_finding(lambda x: x.var(-1, correction=1), x, biased, decompose=False)
    check(finding, "values", "var")


@HALVES
def test_small_columns_beside_large_ones(dtype):
    def head(x):
        return torch.cat([x[:, :4].abs() * 320 + 100, x[:, 4:].sigmoid()], -1)

    invert = editing(
        aten.sigmoid.default, lambda n: n.update_arg(0, emit(n, aten.neg.default, n.args[0]))
    )
    assert only_finding(head, torch.randn(100, 6).to(dtype), invert).kind == "values"


@HALVES
def test_another_formula_that_moves_less_than_rounding(dtype):
    approximate = editing(aten.gelu.default, lambda n: n.update_kwarg("approximate", "tanh"))
    check(only_finding(F.gelu, torch.randn(512).to(dtype), approximate), "values", "gelu")


def test_stages_within_a_tolerance_that_together_are_not():
    nudge = editing(aten.mul.Tensor, lambda n: n.update_arg(1, n.args[1] * 1.01))
    lowering = wb.debug(lambda x: x * 1.5, X, [nudge] * 30, tolerance=(0.02, 0))
    assert lowering.verdict is None and lowering.to_dict()["outcome"] == "incomplete"
    assert "together they go beyond" in lowering[-1].notes[0]


def test_a_large_distance_from_eager_is_explained():
    nudge = editing(aten.mul.Tensor, lambda n: n.update_arg(1, n.args[1] * 1.05))
    text = str(wb.debug(lambda x: x * 1.5, X, [nudge], tolerance=0.1))
    assert "5% from eager's, which `tolerance` allows" in text and "\nok: " in text


def test_a_fault_ahead_of_an_mkldnn_tensor():
    to_cos = editing(aten.sin.default, lambda n: setattr(n, "target", aten.cos.default))
    model = torch.fx.symbolic_trace(lambda x: aten.sin.default(x).to_mkldnn().relu().to_dense())
    check(only_finding(model, X, to_cos), "values", "cos")


@pytest.mark.parametrize(("dtype", "bias"), [(torch.float16, 1000), (torch.bfloat16, 200)])
@pytest.mark.parametrize("returns_weights", [False, True])
def test_a_fusion_is_not_blamed_for_rounding_in_the_steps_that_it_repeats(
    dtype, bias, returns_weights
):
    def attention(q, k, v):
        weights = (q @ k.transpose(-2, -1) * 0.5).softmax(-1)
        return weights @ v, weights if returns_weights else None

    def fused(scale):
        def fuse(gm):
            *_, last = calls(gm, aten.matmul.default)
            inputs = gm.graph.find_nodes(op="placeholder")
            swap(last, emit(last, aten.scaled_dot_product_attention.default, *inputs, scale=scale))
            gm.graph.eliminate_dead_code()

        return wb.debug(attention, args, fuse, decompose=False)

    q, k, v = torch.randn(3, 2, 8, 4)
    args = tuple(each.to(dtype) for each in (q, k + bias, v))
    exact = attention(*(each.double() for each in args))[0]
    assert (attention(*args)[0] - exact).abs().max() > 0.1
    assert (F.scaled_dot_product_attention(*args) - exact).abs().max() < 0.02
    assert fused(0.5)[-1].status == "close"
    assert fused(0.51).verdict.op == "aten.scaled_dot_product_attention.default"
