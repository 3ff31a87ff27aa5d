"""The places in ExecuTorch where passes are called, and where a delegate gets its partition."""

import inspect
import sys
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from workbench.integrations.executorch import runtime
from workbench.integrations.executorch.dialect import Edge, open_delegates
from workbench.integrations.executorch.partitions import inputs_of_partition
from workbench.plugins import Hooks
from workbench.recording.intercept import subclasses
from workbench.recording.step import Invocation
from workbench.watching.export_history import Example, ExportHistory
from workbench.watching.following import end_with
from workbench.watching.hooks import watcher_of

_VULKAN = "executorch.backends.vulkan._passes.insert_prepack_nodes"
# Plain functions that `exir.program._program` calls as passes.
_FUNCTIONS = (
    "remove_unused_parameters_pass",
    "lift_constant_tensor_pass",
    "quant_fusion_and_const_prop_pass",
    "reinplace_pass",
    "weights_to_outputs_pass",
    "unsafe_remove_auto_functionalized_pass",
    "insert_write_back_for_buffers_pass",
    "dead_code_elimination_pass",
    "_apply_pre_decomposition_transforms",
)


def _hook_vulkan(hooks: Hooks) -> None:
    hooks.record_pass(sys.modules[_VULKAN].insert_prepack_nodes)


class _ExecuTorch:
    """The hooks on ExecuTorch."""

    def __init__(self, hooks: Hooks) -> None:
        self._watcher, self._runtime = watcher_of(hooks), runtime.RuntimeHooks(hooks)
        self._parents: list[ExportHistory] = []  # Those that are being partitioned.
        self._backends: set[Any] = set()
        self._is_preprocessing = False
        self._install(hooks)

    def _install(self, hooks: Hooks) -> None:
        from executorch.exir import pass_base
        from executorch.exir.backend import backend_api
        from executorch.exir.program import _program

        self._watcher.preparers.append(open_delegates)
        hooks.record_pass(pass_base.ExportedProgramPassBase)
        for name in _FUNCTIONS:
            if inspect.isfunction(function := getattr(_program, name, None)):
                hooks.record_pass(function, name.lstrip("_"))
        hooks.intercept(_program._generate_edge_program, self._to_edge)
        hooks.intercept(backend_api.to_backend, self._to_backend)
        hooks.intercept(_program.EdgeProgramManager.to_executorch, self._to_executorch)

    def _claim(self, program: ExportedProgram, name: str) -> ExportHistory | None:
        if (history := self._watcher.history_of(program, name)) and history.title == "graph":
            history.title, history.dialect = "executorch", Edge()
            history.invocation = Invocation("executorch", {})
        return history

    def _to_edge(self, run: Any, config: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._watcher.is_busy:
            self._claim(program, "to_edge")
        edge = run(config, program, *args, **kwargs)
        if not self._watcher.is_busy:
            self._claim(edge, "to_edge")
        return edge

    def _to_backend(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        """It takes a backend's name, a program, or several methods with a partitioner each."""
        from executorch.exir.backend.backend_details import BackendDetails

        for backend in set(subclasses(BackendDetails)[1:]) - self._backends:
            self._backends.add(backend)
            if method := vars(backend).get("preprocess"):
                wrapper = partial(self._preprocess, backend.__name__)
                self._watcher.intercept(getattr(method, "__func__", method), wrapper)
        first, watcher = args[0], self._watcher
        if isinstance(first, str) or watcher.is_busy:
            return run(*args, **kwargs)
        is_one = isinstance(first, ExportedProgram)
        programs = {"": first} if is_one else first.method_to_edge_program
        partitioners = {"": [*args, *kwargs.values()][1]} if is_one else first.method_to_partitioner
        histories = {name: self._claim(programs[name], "to_backend") for name in partitioners}
        self._parents = list(filter(None, histories.values()))
        try:
            with watcher.inside("to_backend"):
                result = run(*args, **kwargs)
        except Exception as error:
            is_known = any(t.parent in self._parents and t.has_failed for t in watcher.histories)
            for parent in () if is_known else self._parents:
                parent.fail("to_backend", error)
            raise
        finally:
            self._parents = []
        for name, history in histories.items():
            if history and history.invocation:
                watcher.advance(history, result if is_one else result[name], "to_backend")
                known = history.invocation.options.get("partitioner", [])
                keywords = {"partitioner": [*known, partitioners[name]]}
                history.invocation = Invocation("executorch", keywords)
        return result

    def _preprocess(self, backend: str, run: Any, *args: Any, **kwargs: Any) -> Any:
        """One backend may call another's, as Arm's do with that for TOSA."""
        given = (*args, *kwargs.values())
        program, watcher = next(a for a in given if isinstance(a, ExportedProgram)), self._watcher
        if self._is_preprocessing or (watcher.is_busy and not self._parents):
            return run(*args, **kwargs)
        with watcher.apart():
            history = (
                self._partition(program) if self._parents else watcher.history_of(program, backend)
            )
            if history is None:
                return run(*args, **kwargs)
            history.title, history.dialect = f"{backend} partition", Edge()
            self._is_preprocessing = True
            try:
                result = run(*args, **kwargs)
            except Exception as error:
                history.fail(backend, error)
                raise
            finally:
                self._is_preprocessing = False
        history.last = runtime.Payload.of(backend, result.processed_bytes)
        return result

    def _partition(self, program: ExportedProgram) -> ExportHistory | None:
        history = self._watcher.history_of(program, example=Example(None))
        assert history is not None
        first = history.recorder.frames[0].module
        history.parent = max(self._parents, key=lambda each: _likeness(first, each))
        history.inputs_from = partial(inputs_of_partition, first, history.parent.recorder.last)
        history.invocation = history.parent.invocation
        return history

    def _to_executorch(self, run: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        if self._watcher.is_busy:
            return run(manager, *args, **kwargs)
        programs = {name: manager.exported_program(name) for name in sorted(manager.methods)}
        histories = {name: self._claim(each, "to_executorch") for name, each in programs.items()}
        try:
            result = run(manager, *args, **kwargs)
        except Exception as error:
            known = list(filter(None, histories.values()))
            if known and not any(each.has_failed for each in known):
                known[0].fail("to_executorch", error)
            raise
        methods = {
            name: end_with(self._watcher, history, runtime.Method.of(result, name, history))
            for name, history in histories.items()
            if history
        }
        self._runtime.add(result, methods)
        return result


HOOKS = {"executorch.exir": _ExecuTorch, _VULKAN: _hook_vulkan}


def _likeness(partition: Any, parent: ExportHistory) -> int:
    """A partition's calls keep the names and the metadata that they have in their method."""
    nodes = {node.name: node for node in parent.recorder.last.module.graph.nodes}
    return sum(
        1 + (str(nodes[node.name].meta.get("val")) == str(node.meta.get("val")))
        for node in partition.graph.nodes
        if node.name in nodes and nodes[node.name].target == node.target
    )
