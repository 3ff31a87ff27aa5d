"""An accelerator that is not CUDA and has no float64: Apple's, or its stand-in."""

import pytest
import torch

import workbench as wb
from tests import models
from tests.gpu.subjects import detach_after_tanh, moved, outcome, sin_to_cos
from tests.rewrites import div_to_mul
from workbench import examples

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICE = ACCELERATOR.type if ACCELERATOR else None
pytestmark = pytest.mark.skipif(DEVICE not in ("mps", "sim"), reason="needs a GPU without float64")
HOMES = pytest.mark.parametrize("home", ["cpu", DEVICE])


def test_the_device_runs_backward_and_refuses_float64():
    x = torch.full((2,), 3.0, device=DEVICE, requires_grad=True)
    (x * x).sum().backward()
    assert x.grad.tolist() == [6, 6]
    with pytest.raises(TypeError, match="float64"):
        x.double()


@HOMES
def test_a_wrong_pass_is_found(home):
    x = torch.randn(8, device=home)
    lowering = wb.debug(lambda x: x.sin() + 1, x, [sin_to_cos], device=DEVICE)
    assert lowering.device.type == DEVICE
    assert (lowering.verdict.kind, lowering.verdict.node) == ("values", "sin")
    assert lowering.reduce().op_count == 1


@HOMES
def test_rounding_is_no_fault(home):
    job = moved(examples.tiny_convnet(), home)
    lowering = wb.debug(*job, [wb.passes.fold_batch_norm], device=DEVICE)
    assert (outcome(lowering), lowering[-1].status) == ("ok", "close")


def test_it_agrees_with_the_cpu():
    assert wb.trace(*models.mlp(), device=DEVICE).compare_devices("cpu", DEVICE) is None


@HOMES
def test_gradients_are_compared(home):
    passes = [examples.split_addmm, detach_after_tanh]
    lowering = wb.debug(*moved(models.mlp(), home), passes, device=DEVICE, gradients=True)
    assert lowering["split_addmm"].status in ("exact", "close")
    assert (lowering.verdict.kind, lowering.verdict.stage) == ("gradient", "detach_after_tanh")


def test_it_is_seeded_and_its_generator_is_restored():
    job = moved(models.stateful(), DEVICE)
    get_state = torch.get_device_module(DEVICE).get_rng_state
    before = get_state()
    assert outcome(wb.debug(*job, [div_to_mul], reuse=False)) == "ok"
    assert torch.equal(get_state(), before)


def test_it_is_waited_for_and_budgeted(machine):
    wb.trace(torch.sin, torch.randn(4, device=DEVICE))
    assert machine[0].synchronizations
    assert machine[0].memory_queries
