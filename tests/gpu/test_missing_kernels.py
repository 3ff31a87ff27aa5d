"""Operators that have no float64 form, or that only one device has."""

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import workbench as wb
from tests.gpu.subjects import skewed_mul
from tests.rewrites import aten, calls, retarget

pytestmark = pytest.mark.cuda
FUSED = aten._scaled_dot_product_efficient_attention.default
FUSED_ON_CPU = aten._scaled_dot_product_flash_attention_for_cpu.default


def write_attention_out(scale):
    def to_math(gm):
        [node] = calls(gm, FUSED)
        result = next(user for user in node.users if user.args[1] == 0)
        with gm.graph.inserting_before(node):
            tracer = torch.fx.proxy.GraphAppendingTracer(gm.graph)
            q, k, v = (torch.fx.Proxy(arg, tracer) for arg in node.args[:3])
            scores = aten.matmul.default(q, aten.transpose.int(k, -1, -2))
            weights = aten.softmax.int(aten.mul.Tensor(scores, scale), -1)
            out = aten.transpose.int(aten.matmul.default(weights, v), 1, 2)
            result.replace_all_uses_with(
                aten.transpose.int(aten.contiguous.default(out), 1, 2).node
            )
        for dead in (*node.users, node):
            gm.graph.erase_node(dead)

    return to_math


def lower_fused_attention(size, scale):
    def model(q, k, v):
        return FUSED(q, k, v, None, False)[0].transpose(1, 2).reshape(2, 16, -1)

    args = tuple((torch.randn(2, 4, 16, 32) * size).bfloat16().cuda() for _ in range(3))
    return wb.debug(model, args, [write_attention_out(scale)], decompose=False)


def test_a_right_lowering_of_fused_attention_passes_on_sharp_scores():
    assert lower_fused_attention(size=8, scale=32**-0.5).verdict is None


def test_a_slightly_wrong_lowering_of_fused_attention_is_found():
    verdict = lower_fused_attention(size=1, scale=1.05 * 32**-0.5).verdict
    assert verdict and (verdict.kind, verdict.stage) == ("values", "to_math")


@torch.library.custom_op("gpu_tests::coarse_sin", mutates_args=())
def coarse_sin(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        raise NotImplementedError("no kernel for Double")
    return ((x + 1000) - 1000).sin()


coarse_sin.register_fake(torch.empty_like)


def test_a_stage_says_when_it_has_no_float64_reference():
    coarsen = retarget(aten.sin.default, torch.ops.gpu_tests.coarse_sin.default)
    stage = wb.debug(torch.sin, torch.randn(64), [coarsen])[-1]
    assert any("float64" in note for note in stage.notes)


ATTENTIONS = pytest.mark.parametrize(
    ("home", "attend"),
    [
        pytest.param("cpu", lambda q: FUSED_ON_CPU(q, q, q)[0], id="cpu only"),
        pytest.param("cuda", lambda q: FUSED(q, q, q, None, False)[0], id="cuda only"),
    ],
)


@ATTENTIONS
def test_devices_do_not_diverge_at_an_operator_that_one_lacks(home, attend):
    q = torch.randn(2, 4, 5, 8, device=home)
    lowering = wb.trace(lambda q: attend(q).sin(), q, decompose=False)
    assert lowering.compare_devices("cpu", "cuda") is None


@ATTENTIONS
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_devices_are_still_compared_behind_it(home, attend, devices):
    q = torch.randn(2, 4, 5, 8, device=home)
    lowering = wb.trace(lambda q: skewed_mul(attend(q), q), q, decompose=False)
    finding = lowering.compare_devices(*devices)
    assert finding and (finding.kind, finding.node) == ("values", "skewed_mul")


def test_attention_has_the_same_numbers_on_both_devices():
    q = torch.randn(2, 4, 5, 8)
    lowering = wb.trace(lambda q: scaled_dot_product_attention(q, q, q), q, decompose=False)
    finding = lowering.compare_devices("cpu", "cuda")
    assert finding is None or (finding.kind, finding.severity) == ("layout", "warning")
