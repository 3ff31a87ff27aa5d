"""What leaves the process: repros, and the inputs of a spawned child."""

import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import workbench as wb
from tests.gpu.subjects import moved, skew
from tests.stand_in.children import without_a_gpu
from workbench import examples

pytestmark = pytest.mark.cuda


def device_types(value):
    return {leaf.device.type for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_repro_runs_without_a_gpu_if_the_fault_shows_on_the_cpu(home, tmp_path):
    lowering = wb.debug(*moved(examples.tiny_transformer(1), home), examples.PIPELINE)
    folder = lowering.reduce().save(tmp_path / "bug")
    command = [sys.executable, "repro.py"]
    done = subprocess.run(command, cwd=folder, env=without_a_gpu(), capture_output=True, text=True)
    assert done.returncode == 1
    assert "view size" in done.stdout + done.stderr


def test_a_repro_of_a_gpus_fault_keeps_each_tensors_device(tmp_path):
    repro = wb.debug(torch.mul, (torch.randn(4).cuda(), torch.tensor(3.0)), [skew]).reduce()
    assert device_types(repro.args) == {"cuda", "cpu"}
    saved = torch.load(repro.save(tmp_path / "bug") / "tensors.pt", weights_only=True)
    assert device_types(saved) == {"cuda", "cpu"}


OPEN = "import sys, workbench as wb; l = wb.load(sys.argv[1]); print(l, l[0].value('mul').device)"


def test_a_file_from_a_gpu_opens_with_one_and_without(tmp_path):
    x = torch.randn(4, device="cuda")
    live = wb.debug(lambda x: x * torch.ones(4, device=x.device), x, [skew], decompose=False)
    path = live.save(tmp_path / "bug.wb")
    assert torch.equal(
        *(each[-1].value("mul") for each in (wb.load(path, imports=["tests.gpu.subjects"]), live))
    )
    command = [sys.executable, "-c", OPEN, path]
    done = subprocess.run(command, env=without_a_gpu(), capture_output=True, text=True)
    assert live.verdict.headline in done.stdout, done.stderr
    assert "the CPU computes the values here, in place of cuda:0" in done.stdout


def test_a_spawned_child_gets_shared_storage_strides_and_offsets():
    pytest.importorskip("cloudpickle")

    def model(a, b, host_a, host_b):
        a.add_(100)
        host_a.add_(100)
        return b.neg(), host_b.neg(), b.as_strided((2,), (1,), 0), host_b.as_strided((2,), (1,), 0)

    def arguments():
        bases = torch.arange(12.0, device="cuda"), torch.arange(12.0)
        return tuple(view for base in bases for view in (base[:6], base[3::2]))

    stage = wb.debug(model, arguments(), [], isolate="spawn", decompose=False)[0]
    assert [t.tolist() for t in stage.value("output")] == [t.tolist() for t in model(*arguments())]
    assert list(stage.nodes.strides[["b", "host_b"]]) == [(2,), (2,)]
