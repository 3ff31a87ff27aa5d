"""The last stage of an ExecuTorch lowering: the real runtime, where it runs here."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.engine.backends.trial import CompiledCode
from workbench.engine.pipeline import Pipeline
from workbench.errors import deliberate
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.integrations.executorch.dialect import QUANTIZED_SNR, WAIVED, quantized_operators
from workbench.plugins import EmittedModel, Hooks, LoadedModel
from workbench.recording.capture.export import quiet
from workbench.recording.step import Policy
from workbench.results.reasons import Reason
from workbench.watching.compiled_model import CompiledModel
from workbench.watching.export_history import ExportHistory
from workbench.watching.judging import errors_of

_TOSA = "TOSABackend"
_POLICY = Policy(True, False, None, WAIVED)
_OPERATOR_MISSING = "0x14"  # The runtime's error code, which only its message has.
_AFTER_FAULT = Reason("broken_input", "the runtime is not judged on what a faulty pass has made")


def _runtime() -> Any:
    from executorch.runtime import Runtime

    return Runtime.get()


def _absent_backends(pipeline: Pipeline) -> list[str]:
    nodes = (n for _, body in pipeline.steps[-1].program.walk() for n in body.nodes.values())
    used = {node.meta["delegate"] for node in nodes if "delegate" in node.meta}
    return sorted(used - set(_runtime().backend_registry.registered_backend_names))


def _method(manager: Any, name: str) -> Callable[..., Any]:
    """A new instance of a method. Its outputs lie in the program's memory, which the call keeps."""
    program = _runtime().load_program(_bytes_of(manager))

    def call(*values: Any) -> Any:
        outputs = program.load_method(name).execute(list(values))
        return [each.clone() if isinstance(each, Tensor) else each for each in outputs]

    return call


def _bytes_of(manager: Any) -> bytes:
    """`manager.buffer` would leave them in the user's object."""
    return bytes(manager._pte_data)


def _lowered(partitioners: Sequence[Any], module: GraphModule, inputs: list[Any]) -> Any:
    """A subgraph of edge operators, lowered as the whole was."""
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    with quiet():
        program = torch.export.export(module, tuple(inputs))
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = to_edge_transform_and_lower(program, None, list(partitioners), None, config)
        return _method(edge.to_executorch(), "forward")


def _against(pipeline: Pipeline, index: int) -> tuple[Program, Policy]:
    """An earlier graph to hold the code against, and to narrow a fault down in."""
    program = pipeline.steps[index].program
    snr = QUANTIZED_SNR if quantized_operators(program) else None
    return program, replace(_POLICY, min_snr=snr)


class Method(CompiledModel):
    """One method of a program, on the real runtime."""

    @classmethod
    def of(cls, manager: Any, name: str, history: ExportHistory) -> "Method":
        options = history.invocation.options if history.invocation else {}
        recompile = partial(_lowered, options.get("partitioner", ()))
        return cls("runtime", _POLICY, partial(_method, manager, name), recompile)

    def reference(
        self, pipeline: Pipeline, partitions: Sequence[Pipeline]
    ) -> tuple[Program, Policy] | Reason:
        if any(map(errors_of, (pipeline, *partitions))):
            return _AFTER_FAULT
        if absent := _absent_backends(pipeline):
            text = f"the runtime here has no {' and no '.join(absent)}, so the program was not run"
            return Reason("opaque", text)
        names = [stage.name for stage in pipeline.judged]
        starts = ("to_backend", "weights_to_outputs_pass")
        index = next((i for i, name in enumerate(names) if name in starts), len(names)) - 1
        if quantized_operators(pipeline.steps[index].program):
            importlib.import_module("executorch.kernels.quantized")
        return _against(pipeline, index)

    def excuse(self, run: Run) -> Reason | None:
        if run.error and _OPERATOR_MISSING in run.error.summary.replace(":", ""):
            return Reason(
                "opaque", f"the runtime here lacks a kernel for this program: {run.error}"
            )
        return None


class Payload(CompiledModel):
    """What a delegate made of its partition. But for TOSA's, it is run with its whole program."""

    data: bytes | None = None

    @classmethod
    def of(cls, backend: str, data: bytes) -> "Payload":
        payload = cls("tosa_reference_model", _POLICY)
        if backend == _TOSA and importlib.util.find_spec("tosa_reference_model"):
            payload.data = data
        return payload

    def reference(self, pipeline: Pipeline, _: Sequence[Pipeline]) -> tuple[Program, Policy] | None:
        return None if self.data is None or errors_of(pipeline) else _against(pipeline, 0)

    def own_call(self, pipeline: Pipeline, values: Sequence[Any]) -> Run | None:
        run, program = pipeline.judged[0].run, pipeline.steps[0].program
        if self.data is None or run is None or values is not pipeline.scenario.inputs.values:
            return None  # It has the example's sizes built in.
        likes = [result.value for result in run.outputs.values()]
        pairs = zip(program.placeholders, values, strict=True)
        used = [value for name, value in pairs if program.nodes[name].users]
        return CompiledCode(partial(_tosa_reference, self.data, likes)).call(used)


class RuntimeHooks:
    """The hooks on `executorch.runtime`. A program is known by its bytes."""

    def __init__(self, hooks: Hooks) -> None:
        self._emitted: list[tuple[Any, Mapping[str, EmittedModel]]] = []  # With their managers.
        self._programs = WeakKeyDictionary[Any, Mapping[str, EmittedModel]]()
        self._methods = WeakKeyDictionary[Any, LoadedModel]()
        hooks.after_import("executorch.runtime", self._install)

    def add(self, manager: Any, methods: Mapping[str, EmittedModel]) -> None:
        self._emitted.append((manager, methods))

    def _install(self, hooks: Hooks) -> None:
        from executorch import runtime

        hooks.intercept(runtime.Runtime.load_program, self._load_program)
        hooks.intercept(runtime.Program.load_method, self._load_method)
        hooks.intercept(runtime.Method.execute, self._execute)

    def _load_program(self, run: Any, runtime: Any, data: Any, **kwargs: Any) -> Any:
        program = run(runtime, data, **kwargs)
        contents = Path(data).read_bytes() if isinstance(data, (str, Path)) else program._data
        for manager, methods in self._emitted:
            if _bytes_of(manager) == contents:
                self._programs[program] = methods
        return program

    def _load_method(self, run: Any, program: Any, name: str) -> Any:
        method, methods = run(program, name), self._programs.get(program, {})
        if name in methods and method not in self._methods:
            self._methods[method] = methods[name].loaded()
        return method

    def _execute(self, run: Any, method: Any, inputs: Any) -> Any:
        loaded = self._methods.get(method, LoadedModel())
        given = [inputs] if isinstance(inputs, Tensor) else inputs
        return loaded.call(partial(run, method, inputs), given)


def _tosa_reference(payload: bytes, likes: Sequence[Tensor], *values: Tensor) -> list[Tensor]:
    """TOSA's tensors are dense in the order in which torch's lie in memory."""
    import tosa_reference_model

    inputs = [value.permute(value.dim_order()).contiguous().numpy() for value in values]
    outputs, status = tosa_reference_model.run(payload, inputs, verbosity="NONE")
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise deliberate(RuntimeError(f"the reference model finds the graph {status.name}"))
    results = [torch.empty_like(like) for like in likes]
    for result, output in zip(results, outputs, strict=True):
        view = result.permute(result.dim_order())
        view.copy_(torch.from_numpy(output).reshape(view.shape))
    return results
