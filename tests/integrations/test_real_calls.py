"""Real calls of ExecuTorch, ONNX and AOTInductor code, and pt2e, inside a watch."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.ops.graphs import Function
from workbench.testing import assert_integration

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-2, 2, 24).reshape(1, 2, 3, 4)


def executorch_method(model, args, path=None):
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    source = to_edge(torch.export.export(model, args)).to_executorch().buffer
    if path:
        path.write_bytes(source)
    program = Runtime.get().load_program(path or source)
    return lambda *values: program.load_method("forward").execute(values)


def linear_quantizer(target=aten.linear.default, inputs=2):
    """One of our own, since XNNPACK's takes seconds to trace its patterns."""
    from torchao.quantization.pt2e import MinMaxObserver, quantizer

    spec = quantizer.QuantizationSpec(
        torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_affine
    )

    class Linears(quantizer.Quantizer):
        def annotate(self, gm):
            for node in gm.graph.find_nodes(op="call_function", target=target):
                given = dict.fromkeys(node.args[:inputs], spec)
                annotation = quantizer.QuantizationAnnotation(given, spec, _annotated=True)
                node.meta["quantization_annotation"] = annotation
            return gm

        def validate(self, gm):
            pass

    return Linears()


def quantized(model, args, batch=None):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(model, args).module(), linear_quantizer())
    prepared(*(batch or args))
    return convert_pt2e(prepared)


@pytest.mark.parametrize(
    ("name", "lower"),
    [("onnx", None), ("executorch", executorch_method), ("quantization", quantized)],
)
def test_our_own_integrations_conform(name, lower):
    assert_integration(name, lower)


def test_executorch_misreads_a_channels_last_input_of_a_saved_program(tmp_path):
    with wb.watch() as recording:
        run = executorch_method(nn.Sigmoid(), (X,), tmp_path / "model.pte")
        run(X + 1), run(X.to(memory_format=torch.channels_last))
    assert (recording.verdict.stage, recording.titles[-1]) == ("runtime", "executorch 1, call 2")


@pytest.mark.parametrize("has_own_program", [False, True])
def test_the_inputs_of_a_call_through_executorchs_bindings_are_tried(has_own_program):
    from executorch.exir import to_edge
    from executorch.extension.pybindings import portable_lib

    before, nhwc = (
        dict(vars(portable_lib.ExecuTorchModule)),
        X.to(memory_format=torch.channels_last),
    )
    with wb.watch() as recording:
        for example in (X, nhwc)[: 1 + has_own_program]:
            program = to_edge(torch.export.export(nn.Sigmoid(), (example,))).to_executorch()
        module = portable_lib._load_for_executorch_from_buffer(program.buffer)
        module.run_method("forward", [example + 1]), module([nhwc])
    assert [f.stage for f in recording.findings] == ([] if has_own_program else ["runtime"])
    assert dict(vars(portable_lib.ExecuTorchModule)) == before


def test_executorch_returns_a_written_input_as_an_extra_output():
    with wb.watch() as recording:
        executorch_method(Function(lambda x: x.mul_(2).cos()), (X.clone(),))
    assert (recording.verdict.stage, recording.verdict.kind) == ("runtime", "shape")


def test_no_pass_is_blamed_for_an_empty_tensor_that_is_then_filled():
    model = Function(lambda x: torch.empty(x.shape).copy_(x).cos())
    with wb.watch() as recording:
        executorch_method(model, (X,))
    assert recording.verdict is None


def test_an_executorch_method_with_state_is_not_blamed_on_later_calls():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return x + self.total.add_(x.sum((0, 1, 2)))

    with wb.watch() as recording:
        run = executorch_method(Running(), (X,))
        run(X), run(X)
    assert (recording.findings, recording.calls) == ([], (2, 2))


def test_passes_that_quantize_the_interface_are_a_gap_and_the_rest_is_checked():
    import executorch.kernels.quantized  # noqa: F401
    from executorch.exir import to_edge
    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

    with wb.watch() as recording:
        edge = to_edge(torch.export.export(quantized(nn.Linear(4, 4), (X[0, 0],)), (X[0, 0],)))
        edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])]).to_executorch()
    assert (recording.findings, [gap.kind for gap in recording.gaps]) == ([], ["untried"] * 2)
    assert recording[-1][0].value("output")[0].dtype == torch.int8
    assert recording[-1][-1].name == "runtime"


def test_an_onnx_session_is_checked_on_its_own_inputs(tmp_path):
    from onnxruntime import InferenceSession
    from onnxscript import opset18

    table = {aten.abs.default: lambda x: opset18.Relu(x)}
    path, model = tmp_path / "model.onnx", Function(lambda x: x.abs().sin())
    with wb.watch() as recording:
        torch.onnx.export(model, (X.abs(),), path, custom_translation_table=table, verbose=False)
        session = InferenceSession(path)
        session.run(None, {session.get_inputs()[0].name: X.numpy()})
    assert [lowering.outcome for lowering in recording] == ["ok", "error"]
    assert (recording.verdict.stage, recording.verdict.node) == ("translation", "abs_1")


def test_an_onnx_call_that_cannot_be_checked_is_a_gap(tmp_path):
    from onnxruntime import InferenceSession, OrtValue

    with wb.watch() as recording:
        program = torch.onnx.export(Function(torch.sin), (X,), tmp_path / "m.onnx", verbose=False)
        program(X)  # This one goes through `run_with_ort_values` too, and is checked.
        session = InferenceSession(tmp_path / "m.onnx")
        binding, given = session.io_binding(), OrtValue.ortvalue_from_numpy(X.numpy())
        binding.bind_ortvalue_input(session.get_inputs()[0].name, given)
        binding.bind_output(session.get_outputs()[0].name)
        session.run_with_iobinding(binding)
    (gap,) = recording.gaps
    assert (recording.outcome, "run_with_iobinding" in str(gap)) == ("incomplete", True)


def test_code_runs_on_other_sizes_where_those_are_dynamic():
    from onnxscript import opset18

    class Flip(nn.Module):
        def forward(self, x):
            return x.flip(0)

    def three_rows(x, dims):
        return opset18.Gather(x, opset18.Constant(value_ints=[2, 1, 0]))

    with wb.watch() as recording:
        torch.onnx.export(
            Flip(),
            (torch.randn(3, 2),),
            dynamic_shapes=[{0: torch.export.Dim("rows")}],
            custom_translation_table={aten.flip.default: three_rows},
            verbose=False,
        )
    assert recording.verdict.stage == "translation"
    assert "is 4, not 3" in recording.verdict.cause


def test_quantizing_is_judged_on_the_calibration_batch():
    torch.manual_seed(0)
    model, batch = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.randn(16, 8)
    with wb.watch() as recording:
        quantized(model, (batch * 50,), (batch,))
    stage = recording[-1]["convert_pt2e"]
    assert (recording.outcome, stage.status) == ("ok", "lossy")
    assert len(stage.worst_nodes)


def test_quantizing_may_make_an_output_dense():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    program = torch.export.export(Function(lambda x: x.exp().permute(3, 2, 1, 0)[1:]), (X,))
    with wb.watch() as recording:
        prepared = prepare_pt2e(program.module(), linear_quantizer(aten.slice.Tensor, inputs=1))
        prepared(X)
        made = convert_pt2e(prepared)
    assert made(X).stride() != program.module()(X).stride()
    assert recording.outcome == "ok"


def test_a_librarys_pass_that_quantizes_a_bias_is_lossy():
    from executorch.backends.transforms.quantize_fused_convbn_bias_pass import (
        QuantizeFusedConvBnBiasAtenPass,
    )
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    quantizer = linear_quantizer(aten.conv2d.default)
    with wb.watch() as recording:
        prepared = prepare_pt2e(torch.export.export(nn.Conv2d(2, 2, 1), (X,)).module(), quantizer)
        prepared(X)
        QuantizeFusedConvBnBiasAtenPass()(convert_pt2e(prepared))
    assert (recording.findings, recording[-1][-1].snr > 20) == ([], True)


def test_aot_inductors_package_is_the_last_stage_on_real_calls_and_other_sizes(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval(), torch.randn(3, 4)
    with torch.no_grad(), wb.watch() as recording:
        program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/m.pt2")
        run = torch._inductor.aoti_load_package(path)
        run(torch.randn(5, 4)), run(torch.randn(4, 3).t())
        run.loader.run([x])
    (lowering,), (gap,) = recording, recording.gaps
    assert (lowering.outcome, recording.calls, "`loader`" in str(gap)) == ("ok", (2, 2), True)
    assert (lowering[-1].name, "aot_autograd" in lowering) == ("aot_inductor", True)
