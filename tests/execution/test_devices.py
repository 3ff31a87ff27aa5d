"""The GPU path, and as much of it as a machine without one can test."""

import itertools

import pytest
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

import workbench as wb
from workbench import examples
from workbench.execution.placement import Placement
from workbench.graph.inputs import call_arguments

aten = torch.ops.aten
CALLS = itertools.count()


@torch.library.custom_op("test_devices::drifts", mutates_args=())
def drifts(x: Tensor) -> Tensor:
    """Stands for a kernel that is wrong on one device: it differs from one run to the next."""
    return x + next(CALLS) / 100


@torch.library.custom_op("test_devices::transposes", mutates_args=())
def transposes(x: Tensor) -> Tensor:
    return x.t().contiguous().t()


drifts.register_fake(torch.empty_like)
transposes.register_fake(lambda x: x.new_empty(x.shape))


def trace(model, **options):
    return wb.trace(model, torch.randn(3, 4), decompose=False, **options)


def test_devices_that_agree_give_no_finding():
    lowering = wb.trace(*examples.tiny_transformer(1), device="cpu")
    assert lowering.compare_devices("cpu", "cpu") is None
    assert lowering.compare_devices("meta", "cpu") is None


def test_the_first_node_whose_values_part():
    lowering = trace(lambda x: drifts(drifts(x.sin()).cos() + torch.rand(4)), device="cpu")
    finding = lowering.compare_devices("cpu", "cpu")
    assert (finding.kind, finding.node, finding.sites) == (
        "values",
        "drifts",
        ("drifts", "drifts_1"),
    )
    assert finding.headline.startswith("cpu and cpu diverge at `drifts`")
    assert finding.source.startswith(__file__)


def test_the_first_node_whose_strides_part():
    finding = trace(lambda x: transposes(x).sin(), device="cpu").compare_devices("cpu", "meta")
    assert (finding.kind, finding.sites) == ("layout", ("transposes",))
    assert "strides (1, 3) on cpu, and (4, 1) on meta" in finding.cause


def test_a_node_that_raises_on_one_device_only():
    lowering = trace(lambda x: x.nonzero() * 2, device="cpu")
    assert lowering.compare_devices("cpu", "meta") is None

    def read_number(gm):
        with gm.graph.inserting_before(gm.graph.output_node()):
            gm.graph.call_function(torch.Tensor.tolist, (next(iter(gm.graph.nodes)),))

    lowering.apply(read_number)
    with wb.run_as(torch.Tensor.tolist, lambda x: 1 / (not x.is_meta)):
        finding = lowering.replace(-1, read_number).compare_devices("cpu", "meta")
    assert (finding.kind, finding.node) == ("crash", "tolist")
    assert finding.cause.startswith("only on meta")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_comparing_with_an_absent_device():
    with pytest.raises(wb.WorkbenchError, match="not available"):
        trace(torch.relu).compare_devices("cpu", "cuda")


def precision_flags():
    cudnn = torch.backends.cudnn
    matmuls = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    return (*matmuls, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.benchmark)


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium'); torch.backends.cudnn.benchmark = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_work_is_done_in_full_precision_and_the_settings_come_back(setting):
    seen = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), wb._torch.without_tf32():
        torch.backends.cudnn.allow_tf32 = True
        exec(setting)
        before = precision_flags()
        trace(torch.relu).apply(lambda gm: seen.extend(precision_flags()))
        assert precision_flags() == before
    assert not {"tf32", "bf16", True} & set(seen)


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(4, 4), torch.ones(4)

    def forward(self, x):
        made = torch.arange(4) + torch.zeros(4, device=x.device) + torch.tensor([1.0, 2, 3, 4])
        y = self.linear(x).to("cpu", torch.float64).float() + made + self.table
        return torch.cond(
            y.sum() > 0, lambda y: y + torch.ones(4), lambda y: y - torch.ones(4), [y]
        )


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake cuda aborts on a CPU build")
@pytest.mark.parametrize("decompose", [False, True])
def test_everything_moves_to_a_fake_gpu(decompose):
    lowering = wb.trace(Placed(), torch.randn(3, 4), device="cpu", decompose=decompose)
    mode = FakeTensorMode()

    class OnFakeGpu(Placement):
        def _tensor(self, move, tensor):
            with mode:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)

    placement = OnFakeGpu(torch.device("cpu"), torch.device("cuda", 0))
    module = placement.program(lowering[-1]._judged.program).module
    args, _ = call_arguments(module, placement.value((torch.randn(3, 4),)))
    with mode, torch.no_grad():
        assert module(*args).device == placement.device
