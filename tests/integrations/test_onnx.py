"""Which of ONNX's translation, optimiser and runtime is at fault."""

import pytest
import torch
from onnxscript import opset18

import workbench as wb
from tests.ops.graphs import Function

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-2, 2, 3)


def export(function=lambda x: x.tanh() + 1, x=X, **keywords):
    return torch.onnx.export(Function(function), (x,), verbose=False, **keywords)


def test_a_wrong_translation_is_narrowed_to_a_node():
    with wb.watch() as recording:
        export(custom_translation_table={aten.tanh.default: lambda x: opset18.Sigmoid(x)})
    assert [stage.name for stage in recording[0]][1:] == [
        "run_decompositions",
        "insert_type_promotion_nodes",
        "remove_assertion_nodes",
        "translation",
    ]
    assert (recording.verdict.stage, recording.verdict.node) == ("translation", "tanh")


@pytest.mark.parametrize("is_later", [False, True])
def test_a_wrong_optimizer_is_told_from_the_translation(monkeypatch, is_later):
    def optimize(model):
        for node in model.graph:
            node.op_type = node.op_type.replace("Tanh", "Sigmoid")
        return model

    monkeypatch.setattr("torch.onnx._internal._lazy_import.onnxscript_apis.optimize", optimize)
    with wb.watch() as recording:
        export(torch.tanh, optimize=False).optimize() if is_later else export(torch.tanh)
    assert (recording.verdict.stage, recording.verdict.node) == ("optimizer", "tanh")
    assert "after `translation`, the results are still right" in recording.verdict.cause


def test_a_kernel_that_the_runtime_lacks_is_the_runtimes_fault():
    with wb.watch() as recording:
        export(torch.atan, X.double())
    assert (recording.verdict.stage, recording.verdict.kind) == ("onnxruntime", "crash")
    assert "after `optimizer`, the results are still right" in recording.verdict.cause
