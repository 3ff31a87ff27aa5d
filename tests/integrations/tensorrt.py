"""Torch-TensorRT's real lowering package, partitioners and driver, loaded without TensorRT.

Its `__init__` files need TensorRT and a GPU, so empty packages stand in for them.
"""

import contextlib
import copy
import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # Its import looks for TensorRT, and would trip over the stand-in.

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


class Converters:
    """The registry of converters. It has one for every operator but `cumsum`."""

    compilation_settings = None

    def __contains__(self, node):
        return node.op == "call_function" and "cumsum" not in str(node.target)

    def set_compilation_settings(self, settings):
        pass


class TorchTensorRTModule(torch.nn.Module):
    """An engine whose "bytes" are a graph."""

    def __init__(self, serialized_engine, *, settings):
        super().__init__()
        self.run, self.settings = serialized_engine.forward, settings

    def forward(self, *inputs):
        return self.run(*inputs)

    def set_extra_state(self, state):
        pass

    def set_output_tensors_as_unowned(self, _):
        pass


def compiler(convert=lambda gm: gm):
    """Inside `lowering_package`: `compile` of `torch_tensorrt.dynamo`, from the real `_compiler`.

    `convert` stands for the converters. It gets a copy of each partition.
    """
    dynamo = "torch_tensorrt.dynamo"
    absent = ["_DryRunTracker", "_engine_cache", "_exporter", "debug", "debug._DebuggerConfig"]
    absent += ["debug._supports_debugger", "runtime", "runtime._TorchTensorRTModule"]
    absent += [f"partitioning._{name}_partitioner" for name in ("resource", "hierarchical")]
    names = [f"{dynamo}.{name}" for name in absent]
    for name in (*names, "torch_tensorrt._Device", "torch_tensorrt._Input"):
        sys.modules[name] = mock.MagicMock(name=name)

    def configure(name, **members):
        sys.modules[f"{dynamo}.{name}"].configure_mock(**members)

    def convert_module(module, inputs, settings, **_):
        return TorchTensorRTModule(convert(copy.deepcopy(module)), settings=settings)

    names = SimpleNamespace(qualified_name_or_str=str)
    configure(
        "conversion._ConverterRegistry", DYNAMO_CONVERTERS=Converters(), ConverterRegistry=names
    )
    configure("conversion", convert_module=convert_module, CompilationSettings=Settings)
    configure("debug._supports_debugger", fn_supports_debugger=lambda function: function)
    configure("partitioning._resource_partitioner", resource_partition=lambda gm, **_: gm)
    configure("runtime._TorchTensorRTModule", TorchTensorRTModule=TorchTensorRTModule)
    configure(
        "utils", validate_optimization_profiles=lambda _: 0, get_output_metadata=lambda _: [{}]
    )
    partitioning = importlib.import_module(f"{dynamo}.partitioning")
    partitioning.construct_submodule_inputs = lambda *_, **__: []
    real = importlib.import_module(f"{dynamo}._compiler")

    def compile_(model, args, **options):
        settings = Settings(**{"min_block_size": 1, "use_fast_partitioner": True} | options)
        program = real.pre_export_lowering(torch.export.export(model, args), settings)
        module = program.run_decompositions(real.get_decompositions()).module()
        module = real.post_lowering(real.lift_mutated_buffers(module, settings)[0], settings)
        if settings.offload_module_to_cpu:
            module.to("cpu")
        return real.compile_module(module, [], settings=settings)

    return compile_
