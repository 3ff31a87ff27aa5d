"""`openvino.convert_model` and OpenVINO's runtime in a watch."""

import sys

import pytest
import torch
from torch import nn

import workbench as wb
from tests.integrations.test_plugins import kinds
from tests.ops.graphs import Function
from workbench.testing import assert_integration

sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub of its own, and sends nothing.
ov = pytest.importorskip("openvino")
pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(0, 2, 8).reshape(2, 4)


def converted(model, args=(X,), **keywords):
    return ov.convert_model(torch.export.export(model, args), **keywords)


def test_it_conforms_and_sends_no_statistics():
    assert_integration("openvino", lambda *given: _outputs(ov.compile_model(converted(*given))))
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("_stub")


def _outputs(compiled):
    return lambda x: compiled(x).to_tuple()


def test_a_conversion_that_is_wrong_on_a_real_call_is_narrowed_to_a_node():
    from openvino.frontend import ConversionExtension

    wrong = ConversionExtension(
        "aten.abs.default", lambda c: ov.opset13.relu(c.get_input(0)).outputs()
    )
    with wb.watch() as recording:
        model = converted(Function(lambda x: x.abs().sin()), extension=wrong)
        compiled = ov.Core().compile_model(model, "CPU")
        compiled.create_infer_request().infer({compiled.inputs[0]: ov.Tensor((X - 1).numpy())})
    assert (recording[0].outcome, recording.verdict.stage) == ("ok", "openvino")
    assert recording.verdict.node == "abs_1"


def test_an_operator_without_a_conversion_is_named():
    with pytest.raises(Exception, match="bessel"), wb.watch() as recording:
        ov.convert_model(
            Function(lambda x: torch.special.bessel_j0(x) + 1), example_input=X, dynamo=True
        )
    assert (recording.verdict.stage, recording.verdict.node) == ("openvino", "special_bessel_j0")


def test_what_cannot_be_checked_is_a_gap():
    model = nn.Linear(4, 4)
    with wb.watch() as traced:
        ov.convert_model(model, example_input=X)
    with torch.no_grad(), wb.watch() as trained:
        compiled = ov.compile_model(converted(model))
        model.weight.add_(1)
        compiled(X + 1)
    assert (traced.outcome, kinds(traced)) == ("incomplete", {"opaque"})
    assert (trained.outcome, trained.findings) == ("incomplete", [])
