"""The last stage of an ExecuTorch lowering: the real runtime, where it runs here."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench.integrations.executorch.dialect import quantized_operators
from workbench.plugins import (
    EmittedModel,
    FollowedGraph,
    Hooks,
    LoadedModel,
    WorkbenchError,
    deliberate,
    dynamic_shapes,
)

_BINDINGS = "executorch.extension.pybindings.portable_lib"
_QUANTIZED_KERNELS = "executorch.kernels.quantized"
# After these, a graph and its subgraphs cannot be lowered again.
_FINAL_STEPS = "to_backend", "weights_to_outputs_pass"


def _bytes_of(manager: Any) -> bytes:
    """A program's bytes. `manager.buffer` would cache them in the user's object."""
    return bytes(manager._pte_data)


def _method(manager: Any, name: str) -> Callable[..., Any]:
    """A new instance of a method."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(_bytes_of(manager))
    return partial(_executed, program, program.load_method(name))


def _executed(_program: Any, method: Any, *values: Any) -> list[Any]:
    """Copies of a method's outputs. `_program` is held since they lie in its memory."""
    return [v.clone() if isinstance(v, Tensor) else v for v in method.execute(list(values))]


def _load(manager: Any, name: str) -> Callable[..., Any]:
    """Like `_method`, but a WorkbenchError where this runtime lacks a backend or a kernel."""
    from executorch.runtime import Runtime

    plan = next(each for each in manager.executorch_program.execution_plan if each.name == name)
    present = Runtime.get().backend_registry.registered_backend_names
    if absent := sorted({delegate.id for delegate in plan.delegates} - set(present)):
        raise WorkbenchError(
            f"the runtime here has no {' and no '.join(absent)}, so the program was not run"
        )
    if any("quantized" in operator.name for operator in plan.operators):
        importlib.import_module(_QUANTIZED_KERNELS)
    try:
        return _method(manager, name)
    except RuntimeError:
        used = {f"{each.name}.{each.overload}".rstrip(".") for each in plan.operators}
        if missing := sorted(used - set(Runtime.get().operator_registry.operator_names)):
            text = f"the runtime here lacks a kernel for {', '.join(missing)}"
            raise WorkbenchError(text) from None
        raise


def _lowered(partitioners: Sequence[Any], module: GraphModule, inputs: list[Any]) -> Any:
    """A subgraph of edge operators, lowered as the whole was."""
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    if quantized_operators(module):
        importlib.import_module(_QUANTIZED_KERNELS)
    program = torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes(module))
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(program, None, list(partitioners), None, config)
    return _method(edge.to_executorch(), "forward")


def _last_edge_graph(stages: list[str]) -> int:
    return next((i for i, name in enumerate(stages) if name in _FINAL_STEPS), len(stages)) - 1


def end_of_partition(
    part: FollowedGraph, backend: str, program: ExportedProgram
) -> Callable[[bytes], object]:
    """What to call with a delegate's payload. But for TOSA's, that runs with its whole program."""
    if backend != "TOSABackend" or not importlib.util.find_spec("tosa_reference_model"):
        return lambda _: part.covered()
    inputs = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    used = [bool(inputs[str(name)].users) for name in program.graph_signature.user_inputs]
    likes = [node.meta["val"] for node in program.graph.output_node().args[0]]
    return lambda payload: part.emitted(
        "tosa_reference_model",
        load=lambda: partial(_tosa_reference, payload, used, likes),
        reference=lambda _: 0,
    )


class RuntimeHooks:
    """The hooks on `executorch.runtime`. A program is known by its bytes."""

    def __init__(self, hooks: Hooks) -> None:
        self._emitted: list[tuple[Any, Mapping[str, EmittedModel]]] = []  # With their managers.
        self._programs = WeakKeyDictionary[Any, Mapping[str, EmittedModel]]()
        self._methods = WeakKeyDictionary[Any, LoadedModel]()
        hooks.after_import("executorch.runtime", self._install)
        hooks.after_import(_BINDINGS, self._hook_bindings)

    def add(self, manager: Any, graphs: Mapping[str, FollowedGraph]) -> None:
        """End the lowering of each method of a program."""
        importlib.import_module("executorch.runtime")  # Once, and not in each child process.
        methods = {
            name: graph.emitted(
                "runtime",
                load=partial(_load, manager, name),
                recompile=partial(_lowered, cast(Any, graph.options.get("partitioner", ()))),
                reference=_last_edge_graph,
                may_crash=True,
            )
            for name, graph in graphs.items()
        }
        self._emitted.append((manager, methods))

    def _install(self, hooks: Hooks) -> None:
        from executorch import runtime

        hooks.intercept(runtime.Runtime.load_program, self._load_program)
        hooks.intercept(runtime.Program.load_method, self._load_method)
        hooks.intercept(runtime.Method.execute, self._execute)

    def _hook_bindings(self, hooks: Hooks) -> None:
        kind = sys.modules[_BINDINGS].ExecuTorchModule
        hooks.intercept_native(kind, "run_method", self._run_method)
        for name in ("forward", "__call__"):
            hooks.intercept_native(kind, name, self._forward)

    def _run_method(self, run: Any, module: Any, method_name: str, *args: Any, **kw: Any) -> Any:
        self._try(method_name, *args, **kw)
        return run(module, method_name, *args, **kw)

    def _forward(self, run: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        self._try("forward", *args, **kwargs)
        return run(module, *args, **kwargs)

    def _try(self, name: str, inputs: Any = (), *_: Any, **__: Any) -> None:
        """A module of the bindings does not say which program it holds, so each gets the inputs.

        Another layout than a program was made for suggests that the call is another program's.
        """
        known = [methods[name] for _manager, methods in self._emitted if name in methods]
        for emitted in known:
            emitted.also_try([inputs] if isinstance(inputs, Tensor) else inputs, len(known) == 1)

    def _load_program(self, run: Any, runtime: Any, data: Any, **kwargs: Any) -> Any:
        program = run(runtime, data, **kwargs)
        contents = Path(data).read_bytes() if isinstance(data, (str, Path)) else program._data
        for manager, methods in self._emitted:
            if _bytes_of(manager) == contents:
                self._programs[program] = methods
        return program

    def _load_method(self, run: Any, program: Any, name: str) -> Any:
        methods = self._programs.get(program, {})
        try:
            method = run(program, name)
        except RuntimeError as error:
            if name in methods:
                methods[name].failed(error)
            raise
        if name in methods and method not in self._methods:
            self._methods[method] = methods[name].loaded()
        return method

    def _execute(self, run: Any, method: Any, inputs: Any) -> Any:
        loaded = self._methods.get(method, LoadedModel())
        given = [inputs] if isinstance(inputs, Tensor) else inputs
        return loaded.call(partial(run, method, inputs), given)


def _tosa_reference(
    payload: bytes, used: Sequence[bool], likes: Sequence[Tensor], *values: Tensor
) -> list[Tensor]:
    """Run a payload on TOSA's reference model, which takes tensors in their memory order."""
    import tosa_reference_model

    inputs = [
        value.permute(value.dim_order()).contiguous().numpy() for value in compress(values, used)
    ]
    outputs, status = tosa_reference_model.run(payload, inputs, verbosity="NONE")
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise deliberate(RuntimeError(f"the reference model finds the graph {status.name}"))
    results = [torch.empty_strided(like.shape, like.stride(), dtype=like.dtype) for like in likes]
    for result, output in zip(results, outputs, strict=True):
        view = result.permute(result.dim_order())
        view.copy_(torch.from_numpy(output).reshape(view.shape))
    return results
