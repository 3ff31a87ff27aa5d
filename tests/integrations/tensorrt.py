"""Torch-TensorRT's real lowering package, loaded without TensorRT.

Its `__init__` files need TensorRT and a GPU, so empty packages stand in for them.
"""

import contextlib
import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

HOME = Path(sys.prefix, "torch-tensorrt", "torch_tensorrt")
_EMPTY = ("", ".dynamo")
_ABSENT = (
    "tensorrt",
    "torch_tensorrt._features",
    "torch_tensorrt._utils",
    "torch_tensorrt.dynamo._defaults",
    "torch_tensorrt.dynamo._settings",
    "torch_tensorrt.dynamo.conversion",
    "torch_tensorrt.dynamo.conversion._ConverterRegistry",
    "torch_tensorrt.dynamo.conversion.aten_ops_converters",
    "torch_tensorrt.dynamo.conversion.converter_utils",
    "torch_tensorrt.dynamo.conversion.impl",
    "torch_tensorrt.dynamo.conversion.impl.slice_scatter",
    "torch_tensorrt.dynamo.utils",
    "torch_tensorrt._enums",
)


class Settings(SimpleNamespace):
    """`CompilationSettings` with every feature off."""

    def __getattr__(self, name):
        return () if name.endswith(("ops", "exclusions", "s")) else False


@contextlib.contextmanager
def lowering_package():
    modules = {name: mock.MagicMock(name=name) for name in _ABSENT}
    for suffix in _EMPTY:
        modules[f"torch_tensorrt{suffix}"] = package = ModuleType(f"torch_tensorrt{suffix}")
        package.__path__ = [str(HOME.joinpath(*suffix.split(".")))]
    modules["torch_tensorrt._utils"].configure_mock(
        is_tegra_platform=lambda: False, sanitized_torch_version=lambda: torch.__version__
    )
    modules["torch_tensorrt._features"].has_complex_decomposition = lambda: False
    modules["torch_tensorrt.dynamo._settings"].CompilationSettings = Settings
    modules["torch_tensorrt.dynamo.utils"].configure_mock(
        COMPLEX_DTYPES={torch.complex64, torch.complex128}, to_torch_device=lambda _: "cpu"
    )
    modules["torch_tensorrt.dynamo.conversion.converter_utils"].configure_mock(
        get_positive_dim=lambda dim, rank: dim % rank,
        args_bounds_check=lambda args, i, default=None: args[i] if len(args) > i else default,
    )
    sys.modules.update(modules)
    try:
        yield importlib.import_module("torch_tensorrt.dynamo.lowering")
    finally:
        for name in [
            name for name in sys.modules if name.startswith(("tensorrt", "torch_tensorrt"))
        ]:
            del sys.modules[name]
