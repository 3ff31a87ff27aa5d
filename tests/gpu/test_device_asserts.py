"""A bad index ends the CUDA context. A pass may cause that, and a probe must not."""

import subprocess
import sys

import pytest
import torch
from torch import Tensor, nn

import workbench as wb
from tests.gpu.subjects import moved
from tests.rewrites import aten, bypass, editing
from tests.stand_in.machine import MACHINE

pytestmark = pytest.mark.cuda
overshoot = editing(aten.add.Tensor, lambda node: node.update_arg(1, 99), "overshoot")


def overshot(home="cpu", **options):
    inputs = torch.ones(4, device=home), torch.tensor([0], device=home)
    return wb.debug(lambda x, i: x[i + 1].sin(), inputs, [overshoot], **options)


def lose_the_gpu(device):
    with pytest.raises(wb.WorkbenchError, match=r"`index`.*GPU is unusable") as raised:
        overshot(device=device)
    assert "isolate=True" in raised.value.remedy
    verdict = overshot(device="cpu").verdict
    assert (verdict.stage, verdict.node) == ("overshoot", "index")


@pytest.mark.parametrize("device", [None, "cuda:1"])
def test_an_assert_names_its_node_and_the_cpu_still_works(device, request):
    if device:
        request.getfixturevalue("second_gpu")
    if MACHINE.type:
        lose_the_gpu(device)
    else:  # A real GPU cannot be reset for the next test.
        script = f"from {__name__} import lose_the_gpu; lose_the_gpu({device!r})"
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_an_isolated_assert_is_a_finding():
    pytest.importorskip("cloudpickle")
    verdict = overshot("cuda", isolate=True).verdict
    assert (verdict.kind, verdict.stage, verdict.node) == ("crash", "overshoot", "index")
    assert "GPU" in verdict.cause


@torch.library.custom_op("gpu_tests::look_up", mutates_args=())
def look_up(table: Tensor, x: Tensor) -> Tensor:
    return table[x.long()]


look_up.register_fake(lambda table, x: table.new_empty(*x.shape, table.shape[1]))


class Lookup(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.table, self.read = nn.Embedding(8, 4), read

    def forward(self, x):
        return self.read(self.table, x)


def from_a_mask(table, mask):
    return table(mask.cumsum(-1) - 1)


def from_a_float(table, x):
    return table((x * 4).long())


def from_an_item(table, x):
    row = int(x.sum().item())
    sign = -1 if row % 2 else 1  # Export refuses a branch on data.
    return table(torch.full((2,), row, device=x.device)) * sign + x.sum()


def inside_a_cond(table, x):
    branches = lambda w, x: w[(x * 4).long()], lambda w, x: w[(x * -4).long()] * 2
    return torch.cond(x.sum() > 0, *branches, (table.weight, x))


def inside_a_custom_operator(table, x):
    return look_up(table.weight, x * 4)


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "read", [from_a_mask, from_a_float, from_an_item, inside_a_cond, inside_a_custom_operator]
)
def test_probes_leave_the_gpu_working(read, home):
    x = torch.ones(2, 3, dtype=torch.long) if read is from_a_mask else torch.rand(2, 3)
    lowering = wb.debug(*moved((Lookup(read), (x,)), home), [], probe=True)
    torch.cuda.synchronize()
    assert lowering.verdict is None
    assert "agrees" in set(lowering.probes.outcome)


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_probe_finds_a_dropped_bound_and_leaves_the_gpu_working(home):
    model = Lookup(lambda table, x: table((x * 4).clamp(0, 7).long()))
    drop_bound = editing(aten.clamp.default, bypass, "drop_bound")
    lowering = wb.debug(*moved((model, (torch.rand(2, 3),)), home), [drop_bound], probe=True)
    torch.cuda.synchronize()
    assert (lowering.verdict.kind, lowering.verdict.stage) == ("crash", "drop_bound")
    assert lowering.verdict.probe is not None
