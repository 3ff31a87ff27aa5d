"""Watching Torch-TensorRT: its lowering passes, its partitioner, and each engine."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from workbench.plugins import Dialect, FollowedGraph, Hooks, Integration, LoadedModel

_DYNAMO = "torch_tensorrt.dynamo"
_LOWERING = f"{_DYNAMO}.lowering.passes._aten_lowering_pass"
_BUFFERS = f"{_DYNAMO}.lowering._buffer_lifting"
_COMPILER = f"{_DYNAMO}._compiler"
_ENGINE = f"{_DYNAMO}.runtime._TorchTensorRTModule"
_REFIT = f"{_DYNAMO}._refit"
# In decibels. By default TensorRT multiplies float32 as TF32, which has 10 bits of mantissa.
_TF32_SNR, _HALF_SNR = 30.0, 20.0
_NO_ENGINES = "no TensorRT engine was seen to be built from this graph, so none was checked"
_STATE = "Torch-TensorRT made inputs of the buffers that the model writes to, which was not checked"
_COMPLEX = "Torch-TensorRT's passes were not checked on a graph with complex inputs or outputs"
_OBSTACLES = {
    "enable_cross_compile_for_windows": "the engine is built for Windows, so it was not run",
    "strip_engine_weights": "the engine is built without its weights, so it was not run",
}
_TRUNCATED = "the engine computes float64 as float32, so it was not compared"


def _graphs(root: GraphModule) -> Iterator[GraphModule]:
    return (each for each in root.modules() if isinstance(each, GraphModule))


def _dtypes(nodes: Any) -> set[torch.dtype]:
    values = tree_leaves([node.meta.get("val") for node in nodes if isinstance(node, Node)])
    return {value.dtype for value in values if isinstance(value, Tensor)}


class _Offloaded(Dialect):
    """A dialect that moves weights back after `offload_module_to_cpu`, which TensorRT ignores."""

    def __init__(self) -> None:
        self._moved: dict[int, Tensor] = {}  # So that all stages share one copy.

    def run_as(self, module: GraphModule) -> dict[Any, Any]:
        for graph in _graphs(module):
            for node in graph.graph.find_nodes(op="get_attr"):
                path, _, name = node.target.rpartition(".")
                owner, traced = graph.get_submodule(path), node.meta.get("val")
                weight = getattr(owner, name, None)
                is_tensor = isinstance(weight, Tensor) and isinstance(traced, Tensor)
                if is_tensor and weight.is_cpu and traced.is_cuda:  # type: ignore[union-attr]
                    setattr(owner, name, self._on(traced.device, weight))  # type: ignore[arg-type]
        return {}

    def _on(self, device: torch.device, weight: Tensor) -> Tensor:
        if id(weight) not in self._moved:
            moved = weight.detach().to(device)
            is_parameter = isinstance(weight, torch.nn.Parameter)
            moved = torch.nn.Parameter(moved, weight.requires_grad) if is_parameter else moved
            self._moved[id(weight)] = moved
        return self._moved[id(weight)]


class _TensorRT:
    """The hooks on Torch-TensorRT. Its passes run in `torch.fx` managers, which need none."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._graph, self._built = FollowedGraph(), 0  # What is being compiled, and its engines.
        self._made = WeakKeyDictionary[Any, Callable[[], Any]]()  # How to make an engine again.
        self._engines = WeakKeyDictionary[Any, LoadedModel]()
        hooks.intercept(sys.modules[_LOWERING].post_lowering, self._post_lowering)
        wrappers: dict[str, dict[str, Callable[..., Any]]] = {
            _BUFFERS: {"lift_mutated_buffers": self._lift_buffers},
            _COMPILER: {
                "compile_module": self._compile,
                "partitioning.fast_partition": self._partition,
                "partitioning.global_partition": self._partition,
                "resource_partition": self._partition,
                "convert_module": self._convert,
            },
            _ENGINE: {
                "TorchTensorRTModule.__init__": self._new_engine,
                "TorchTensorRTModule.forward": self._forward,
                "TorchTensorRTModule.set_extra_state": self._set_state,
            },
            _REFIT: {"refit_module_weights": self._refit},
        }
        for module, functions in wrappers.items():
            hooks.after_import(module, partial(_intercept, module, functions))

    def _lift_buffers(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        with self._hooks.ignoring():
            module, lifted = result = run(*args, **kwargs)
        if lifted:
            self._hooks.release(module)
            self._hooks.unchecked(_STATE)
        return result

    def _post_lowering(self, run: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        ends = [*gm.graph.find_nodes(op="placeholder"), *gm.graph.output_node().all_input_nodes]
        if any(dtype.is_complex for dtype in _dtypes(ends)):
            self._hooks.release(gm)
            self._hooks.unchecked(_COMPLEX)
            with self._hooks.ignoring():
                return run(gm, *args, **kwargs)
        self._hooks.follow(gm, step="post_lowering").expect(_NO_ENGINES)
        return run(gm, *args, **kwargs)

    def _compile(self, run: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        graph = self._graph = self._hooks.follow(gm, step="compile_module")
        graph.expect(_NO_ENGINES)
        self._built = 0
        with self._hooks.step("compile_module", graph):
            result = run(gm, *args, **kwargs)
        # It takes weights off the graph that it was given, and puts engines into the other.
        self._hooks.release(gm)
        self._hooks.release(result)
        if self._built or result is gm:
            graph.covered()
        return result

    def _partition(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        self._graph.became("partition", result[0] if isinstance(result, tuple) else result)
        return result

    def _convert(self, run: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        with self._hooks.partition(module, "TensorRT") as part:
            try:
                with self._hooks.step("tensorrt"):  # Its own passes are part of building it.
                    engine = run(module, *args, **kwargs)
            except Exception as error:
                part.failed("tensorrt", error)
                raise
        self._built += 1
        settings, dtypes = engine.settings, _dtypes(module.graph.nodes)
        obstacles = [text for name, text in _OBSTACLES.items() if getattr(settings, name)]
        if obstacles or (settings.truncate_double and torch.float64 in dtypes):
            part.unchecked(obstacles[0] if obstacles else _TRUNCATED)
            return engine
        is_coarse = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
        float32_snr = None if settings.disable_tf32 else _TF32_SNR
        min_snr = _HALF_SNR if is_coarse else float32_snr
        emitted = part.emitted("tensorrt", load=self._made.get(engine), min_snr=min_snr)
        self._engines[engine] = emitted.loaded()
        return engine

    def _new_engine(self, run: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._made[engine] = partial(_load, type(engine), args, kwargs)
        return run(engine, *args, **kwargs)

    def _forward(self, run: Any, engine: Any, *inputs: Any) -> Any:
        loaded = self._engines.get(engine, LoadedModel())
        return loaded.call(partial(run, engine, *inputs), inputs)

    def _set_state(self, run: Any, engine: Any, state: Any) -> Any:
        self._engines.get(engine, LoadedModel()).weights_changed()
        return run(engine, state)

    def _refit(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        self._hooks.unchecked("engines that were refitted with other weights were not checked")
        for loaded in self._engines.values():
            loaded.weights_changed()
        with self._hooks.ignoring():
            return run(*args, **kwargs)


def _intercept(module: str, wrappers: dict[str, Callable[..., Any]], hooks: Hooks) -> None:
    for path, wrapper in wrappers.items():
        hooks.intercept(attrgetter(path)(sys.modules[module]), wrapper)


def _load(kind: type, args: Any, kwargs: Any) -> Any:
    """A new engine from the same bytes."""
    engine = kind(*args, **kwargs)
    if engine.settings.lazy_engine_init:
        engine.setup_engine()
    return engine


INTEGRATION = Integration(
    "tensorrt", {_LOWERING: _TensorRT}, waive=("strides", "aliasing"), dialect=_Offloaded
)
