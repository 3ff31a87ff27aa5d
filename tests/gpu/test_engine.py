"""Tests in this folder import only torch, pandas, transformers and pytest."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import workbench as wb
from tests import models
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


def test_tf32_and_a_cudnn_search_cause_no_alarm():
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.Linear(30, 256)).eval()
    with wb._torch.without_tf32(), torch.backends.cudnn.flags(True, benchmark=True):
        torch.set_float32_matmul_precision("high")
        lowering = wb.debug(model, torch.randn(4, 32, 32, 32), wb.passes.ATEN_LOWERING)
        assert torch.get_float32_matmul_precision() == "high"
    assert lowering.device.type == "cuda"
    assert str(lowering).splitlines()[-1].startswith("ok")
    assert lowering.compare_devices("cpu", "cuda") is None


def test_a_nondeterministic_kernel_causes_no_alarm():
    def scatter(x, index):
        return torch.zeros(4).index_add(0, index, x * 2)

    arguments = torch.randn(100_000), torch.randint(4, (100_000,))
    assert wb.debug(scatter, arguments, wb.passes.ATEN_LOWERING, reuse=False).verdict is None


def test_a_node_is_timed_until_its_kernel_ends():
    lowering = wb.trace(lambda x: (x @ x).t(), torch.randn(4096, 4096), device="cuda")
    seconds = {name: step.seconds for name, step in lowering[0]._record.run.steps.items()}
    assert 0 < seconds["t"] < seconds["matmul"]


@pytest.mark.parametrize(("isolate", "words"), [(True, "breaks `index`"), (False, "`index`")])
def test_a_device_side_assert_is_pinned_on_its_node(isolate, words):
    if isolate:
        pytest.importorskip("cloudpickle")
    script = f"""
import torch, workbench as wb
def overshoot(gm):
    gm.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)[0].update_arg(1, 99)
inputs = torch.ones(4), torch.tensor([0])
try:
    print(wb.debug(lambda x, i: x[i + 1].sin(), inputs, [overshoot], isolate={isolate}))
except wb.WorkbenchError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert words in done.stdout, done.stderr
    assert "GPU" in done.stdout


def test_a_clean_compile_on_a_gpu():
    model, args = models.bert(layers=1)
    assert wb.debug_compile(model.cuda(), tuple(arg.cuda() for arg in args)).verdict is None


def test_probes_gradients_fixes_and_a_repro(tmp_path):
    lowering = wb.debug(*tiny_transformer(2), PIPELINE, probe=4, gradients=True, memory_budget=0)
    assert lowering.reduce().save(tmp_path / "bug").is_dir()
    assert lowering.use(lowering.fixes()[0]).verdict is None
