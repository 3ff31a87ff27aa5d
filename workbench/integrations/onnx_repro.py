"""How a repro calls `torch.onnx.export`."""

from typing import Any

import torch

from workbench.investigate.repro.compiler_case import CompilerCall


def with_onnx(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return torch.onnx.export(model, args, kwargs=kwargs, dynamo=True, verbose=False, **options)


CALL = CompilerCall("torch.onnx.export", with_onnx, ("onnx", "onnxscript", "onnxruntime"))
