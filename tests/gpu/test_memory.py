import gc

import pytest
import torch
from torch import Tensor, nn

import workbench as wb
from tests.rewrites import aten, retarget
from tests.stand_in.machine import MACHINE, OUT_OF_MEMORY

pytestmark = pytest.mark.cuda


def exhaust_the_gpu():
    torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


@torch.library.custom_op("gpu_tests::hungry_sin", mutates_args=())
def hungry_sin(x: Tensor) -> Tensor:
    if x.is_cuda:
        exhaust_the_gpu()
    return x.sin()


hungry_sin.register_fake(torch.empty_like)
hungry_node = retarget(aten.sin.default, torch.ops.gpu_tests.hungry_sin.default, "hungry_node")


def hungry_pass(gm):
    exhaust_the_gpu()


@pytest.fixture(params=OUT_OF_MEMORY)
def small_gpu(request):
    """A real GPU gives the allocator's error alone."""
    if MACHINE.type or request.param != "allocator":
        machine = request.getfixturevalue("machine")
        machine.out_of_memory = request.param
        machine[0].limit(2**20)


def assert_not_run_for_memory(lowering, stage):
    assert lowering.findings == []
    assert lowering[stage].status == "not run"
    assert any("memory" in note and 'device="cpu"' in note for note in lowering[stage].notes)


@pytest.mark.usefixtures("small_gpu")
@pytest.mark.parametrize("hungry", [hungry_node, hungry_pass])
def test_running_out_of_memory_blames_no_pass(hungry):
    assert_not_run_for_memory(wb.debug(torch.sin, torch.randn(4), [hungry]), -1)


@pytest.mark.usefixtures("machine", "small_gpu")
def test_a_model_that_does_not_fit_is_offered_the_cpu():
    gc.collect()  # Or garbage would make room for it.
    MACHINE[0].limit(2**20)
    job = nn.Linear(1024, 1024), torch.randn(1, 1024), []
    try:
        lowering = wb.debug(*job)
    except wb.WorkbenchError as error:  # There may be no stage yet to carry the note.
        assert "memory" in error.cause
        assert 'device="cpu"' in error.remedy
    else:
        assert_not_run_for_memory(lowering, "trace")
    assert wb.debug(*job, device="cpu")["trace"].status == "exact"


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def wide_block():
    model = nn.Sequential(nn.Conv2d(256, 256, 3), nn.BatchNorm2d(256)).eval()
    model[1].running_var.uniform_(1, 2)
    return model, torch.randn(1, 256, 3, 3)


def test_a_stages_weights_leave_the_gpu_with_it():
    model, x = wide_block()
    lowering, weight = wb.debug(model, x, []), model[0].weight.nbytes
    before = allocated()
    for _ in range(2):
        lowering.apply(wb.passes.fold_batch_norm)
        assert allocated() >= before + weight
        lowering.undo()
        assert allocated() < before + weight / 2


def test_a_discarded_lowering_leaves_nothing_on_the_gpu():
    model, x = wide_block()
    before = allocated()
    lowering = wb.debug(model, x, [wb.passes.fold_batch_norm])
    assert allocated() > before + model[0].weight.nbytes
    del lowering
    assert allocated() < before + model[0].weight.nbytes / 2
