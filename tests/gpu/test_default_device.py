"""The device that we choose never makes an error, and never hides one."""

import importlib

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention

import workbench as wb
from tests.gpu.subjects import outcome, sin_to_cos, skew
from tests.rewrites import aten, bypass, editing

pytestmark = pytest.mark.cuda


@torch.library.custom_op("gpu_tests::through_numpy", mutates_args=())
def through_numpy(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy() * 2)


through_numpy.register_fake(torch.empty_like)
NEEDS_THE_CPU = pytest.mark.parametrize(
    ("model", "node"),
    [
        pytest.param(lambda a: a.mm(a).float().sin(), "mm", id="integer matmul"),
        pytest.param(lambda a: through_numpy(a).float().sin(), "through_numpy", id="numpy"),
    ],
)


def integers():
    return torch.randint(5, (3, 3))


def says_it_ran_on_the_cpu(stage, node):
    return any(node in note and "cpu" in note for note in stage.notes)


@NEEDS_THE_CPU
def test_what_the_gpu_cannot_run_is_judged_on_the_cpu(model, node):
    lowering = wb.debug(model, integers(), [])
    assert lowering.findings == []
    assert outcome(lowering) == "ok"
    assert says_it_ran_on_the_cpu(lowering["trace"], node)


@NEEDS_THE_CPU
def test_a_fault_behind_it_is_the_verdict(model, node):
    [finding] = wb.debug(model, integers(), [sin_to_cos]).findings
    assert (finding.kind, finding.stage, finding.severity) == ("values", "sin_to_cos", "error")


@NEEDS_THE_CPU
def test_it_is_an_error_on_the_device_that_the_user_chose(model, node):
    lowering = wb.debug(model, integers(), [sin_to_cos], device="cuda")
    assert (lowering.verdict.stage, lowering.verdict.node) == ("trace", node)
    assert "does not show on cpu" in lowering.verdict.cause
    assert [finding.kind for finding in lowering["sin_to_cos"].findings] == ["values"]


def test_a_pass_may_bring_in_an_operator_of_the_cpu():
    q = torch.randn(2, 4, 5, 8)

    def retrace(gm):
        return make_fx(gm)(q)

    def model(q):
        return scaled_dot_product_attention(q, q, q).sum()

    lowering = wb.debug(model, q, [retrace], decompose=False)
    assert lowering.findings == []
    assert outcome(lowering) == "ok"
    assert says_it_ran_on_the_cpu(lowering["retrace"], "flash_attention_for_cpu")


@pytest.mark.parametrize(("device", "severity"), [(None, "warning"), ("cuda", "error")])
def test_a_fault_of_the_gpu_alone_says_so(device, severity):
    lowering = wb.debug(torch.mul, (torch.randn(4), torch.randn(4)), [skew], device=device)
    [finding] = lowering.findings
    assert (finding.kind, finding.stage, finding.severity) == ("values", "skew", severity)
    assert "does not show on cpu" in finding.cause


def test_a_fault_is_an_error_on_the_models_own_gpu():
    x = torch.randn(4, device="cuda")
    assert wb.debug(torch.mul, (x, x + 1), [skew]).verdict.stage == "skew"


def findings_on_both(*job, **options):
    lowerings = wb.debug(*job, device="cpu", **options), wb.debug(*job, **options)
    assert lowerings[1].device.type == "cuda"
    return [[(f.kind, f.severity, f.stage, f.node) for f in each.findings] for each in lowerings]


def test_stale_strides_are_found():
    def misstate(node):
        node.meta["val"] = node.meta["val"].t().contiguous().t()

    job = lambda x: x.sin().sum(), torch.randn(3, 4), [editing(aten.sin.default, misstate)]
    on_cpu, on_gpu = findings_on_both(*job)
    assert on_gpu == on_cpu == [("stale_meta", "warning", "edit", "sin")]


def test_changed_output_strides_are_found():
    job = lambda x: x.t().contiguous().sin(), torch.randn(3, 4)
    on_cpu, on_gpu = findings_on_both(*job, [editing(aten.clone.default, bypass)])
    assert on_cpu[0][:2] == ("layout", "error")
    assert on_gpu == on_cpu


@pytest.mark.parametrize(
    "name",
    [
        "buffer_write_back_pruned",
        "channels_last_before_as_strided",
        "memory_format_clone_dropped",
        "noop_scale_returns_input",
        "permute_cancel_keeps_old_meta",
        "reinplace_through_input_view",
    ],
)
def test_known_faults_of_memory_are_found_as_on_the_cpu(name):
    case = importlib.import_module(f"tests.cases.{name}")
    on_cpu, on_gpu = findings_on_both(*case.build(), case.PASSES)
    assert on_gpu == on_cpu != []
