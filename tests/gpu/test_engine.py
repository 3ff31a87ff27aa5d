"""Tests in this folder import only torch, pandas, transformers and pytest."""

import pytest
import torch

import workbench as wb
from tests import models
from tests.gpu.subjects import detach_after_tanh
from tests.rewrites import aten, div_to_mul, permute_to_t, retarget
from workbench.examples import PIPELINE, tiny_transformer

pytestmark = pytest.mark.cuda


def with_device_arguments(x):
    made = torch.arange(4, device="cpu") + torch.ones(4) + torch.tensor([1.0, 2, 3, 4])
    shifted = x.to("cpu", torch.float64) + made
    return torch.cond(x.sum() > 0, lambda t: t + torch.ones(4), lambda t: t * 2, (shifted,))


def test_cuda_is_the_default_and_everything_moves():
    for model, args in [
        (with_device_arguments, (torch.randn(4),)),
        models.stateful(),
        models.bert(),
    ]:
        lowering = wb.debug(model, args, [div_to_mul, permute_to_t])
        assert lowering.device.type == "cuda"
        assert lowering.verdict is None
        assert lowering[-1].value("output")[0].is_cuda


def test_faults_are_found_on_cuda():
    model, (x,) = models.mlp()
    wrong = retarget(aten.tanh.default, aten.sin.default)
    state = torch.cuda.get_rng_state()
    assert wb.debug(model.cuda(), x.cuda(), [wrong]).verdict.node == "tanh"
    assert wb.debug(*tiny_transformer(2), PIPELINE).verdict.stage == "remove_clones"
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_nondeterministic_kernel_causes_no_alarm():
    def scatter(x, index):
        return torch.zeros(4).index_add(0, index, x * 2)

    arguments = torch.randn(100_000), torch.randint(4, (100_000,))
    assert wb.debug(scatter, arguments, wb.passes.ATEN_LOWERING, reuse=False).verdict is None


def test_the_gpu_is_waited_for_after_each_node(machine):
    def waits_for(length):
        def chain(x):
            for _ in range(length):
                x = x.sin()
            return x

        machine.reset()
        wb.trace(chain, torch.randn(4), decompose=False)
        return machine[0].synchronizations

    assert waits_for(21) - waits_for(1) >= 20


def test_gradients_on_a_gpu():
    lowering = wb.debug(*models.mlp(), [detach_after_tanh], gradients=True)
    assert (lowering.verdict.kind, lowering.verdict.stage) == ("gradient", "detach_after_tanh")


@pytest.mark.usefixtures("real_gpu")
def test_a_clean_compile_on_a_gpu():
    model, args = models.bert(layers=1)
    assert wb.debug_compile(model.cuda(), tuple(arg.cuda() for arg in args)).verdict is None


def test_probes_gradients_fixes_and_a_repro():
    lowering = wb.debug(*tiny_transformer(2), PIPELINE, probe=4, gradients=True, memory_budget=0)
    assert lowering.reduce().op_count == 1
    assert lowering.use(lowering.fixes()[0]).verdict is None
