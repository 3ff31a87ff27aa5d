import pytest
import torch

import workbench as wb
from tests import models
from tests.gpu.subjects import moved, outcome
from tests.rewrites import aten, div_to_mul, retarget

pytestmark = pytest.mark.cuda


def test_a_random_model_is_seeded_there(second_gpu):
    job = moved(models.stateful(), second_gpu)
    states = torch.cuda.get_rng_state_all()
    lowering = wb.debug(*job, [div_to_mul], reuse=False)
    assert (lowering.device, outcome(lowering)) == (second_gpu, "ok")
    assert all(map(torch.equal, torch.cuda.get_rng_state_all(), states))
    assert torch.cuda.current_device() == 0

    torch.manual_seed(1)
    drawn = [each[0].value("rand_like") for each in (lowering, wb.trace(*job))]
    assert drawn[0].device == second_gpu
    assert torch.equal(*drawn)


@pytest.mark.parametrize(("home", "device"), [("cuda:1", None), ("cpu", "cuda:1")])
def test_only_that_gpu_is_used_waited_for_and_budgeted(machine, home, device):
    wrong = retarget(aten.tanh.default, aten.sin.default)
    lowering = wb.debug(*moved(models.mlp(), home), [wrong], device=device, probe=2)
    assert lowering.verdict.node == "tanh"
    assert lowering.fixes()
    first, second = ((d.launches, d.synchronizations, d.memory_queries) for d in machine.devices)
    assert all(second)
    assert first == (0, 0, 0)


def test_the_budget_follows_that_gpus_free_memory(machine):
    x = torch.randn(2**18, device="cuda:1")
    aliases = aten.neg.default, aten.negative.default
    swaps = [retarget(*aliases), retarget(*aliases[::-1])]
    machine[1].limit(16 * x.nbytes)  # All stages together need 40 times.
    lowering = wb.debug(lambda x: x.neg().tanh(), x, swaps * 10, reuse=False)
    assert outcome(lowering) == "ok"
