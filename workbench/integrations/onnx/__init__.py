"""Watching `torch.onnx.export`: translation, ONNX Script's optimiser, and ONNX Runtime."""

from typing import Any

import torch

from workbench.integrations.onnx.hooks import OnnxHooks
from workbench.plugins import CompilerCall, Integration


def with_onnx(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return torch.onnx.export(model, args, kwargs=kwargs, dynamo=True, verbose=False, **options)


INTEGRATION = Integration(
    "onnx",
    {"torch.onnx": OnnxHooks},
    waive=("strides", "aliasing"),  # ONNX has neither.
    repro=CompilerCall("torch.onnx.export", with_onnx, ("onnx", "onnxscript", "onnxruntime")),
)
