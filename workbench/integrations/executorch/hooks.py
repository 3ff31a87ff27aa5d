"""The places in ExecuTorch where passes are called, and where a delegate gets its partition."""

import inspect
import sys
from functools import partial
from typing import Any, cast

from torch.export import ExportedProgram

from workbench.integrations.executorch import fallbacks, runtime
from workbench.integrations.executorch.dialect import open_delegates
from workbench.plugins import Hooks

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
        from executorch.exir import pass_base
        from executorch.exir.backend import backend_api
        from executorch.exir.program import _program

        self._hooks, self._runtime = hooks, runtime.RuntimeHooks(hooks)
        self._backends: set[type] = set()
        hooks.on_snapshot(open_delegates)
        hooks.record_pass(pass_base.ExportedProgramPassBase)
        for name in _FUNCTIONS:
            if inspect.isfunction(function := getattr(_program, name, None)):
                hooks.record_pass(function, name.lstrip("_"))
        for entry in (_program.to_edge, _program.to_edge_transform_and_lower):
            hooks.intercept(entry, self._entry)
        hooks.intercept(_program.EdgeProgramManager.transform, self._transform)
        hooks.intercept(_program._generate_edge_program, self._to_edge)
        hooks.intercept(backend_api.to_backend, self._to_backend)
        hooks.intercept(_program.EdgeProgramManager.to_executorch, self._to_executorch)

    def _entry(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        """Follow the programs given to `to_edge`, whose verifiers raise outside any pass."""
        from executorch.exir import EdgeCompileConfig

        given = *args, *kwargs.values(), EdgeCompileConfig()
        programs = kwargs.get("programs", given[0])
        config = next(each for each in given if isinstance(each, EdgeCompileConfig))
        usual = vars(given[-1])
        changed = {key: value for key, value in vars(config).items() if value != usual.get(key)}
        graphs = [
            self._hooks.follow(each, step="to_edge", options={"compile_config": changed})
            for each in (programs.values() if isinstance(programs, dict) else [programs])
            if isinstance(each, ExportedProgram)
        ]
        with self._hooks.step("to_edge", *graphs, split=True):
            return run(*args, **kwargs)

    def _transform(self, run: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        programs = map(manager.exported_program, sorted(manager.methods))
        graphs = [self._hooks.follow(program, step="transform") for program in programs]
        with self._hooks.step("transform", *graphs, split=True):
            return run(manager, *args, **kwargs)

    def _to_edge(self, run: Any, config: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        self._hooks.follow(program, step="to_edge")
        edge = run(config, program, *args, **kwargs)
        self._hooks.follow(edge, step="to_edge")
        return edge

    def _hook_backends(self, base: type) -> None:
        backend: type
        for backend in type.__subclasses__(base):
            if backend not in self._backends and (method := vars(backend).get("preprocess")):
                self._backends.add(backend)
                self._hooks.intercept(method, partial(self._preprocess, backend.__name__))
            self._hook_backends(backend)

    def _to_backend(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        """Record `to_backend`, given a program or several methods with a partitioner each."""
        from executorch.exir.backend.backend_details import BackendDetails

        self._hook_backends(BackendDetails)
        first, hooks = args[0], self._hooks
        if isinstance(first, str):
            return run(*args, **kwargs)
        is_one = isinstance(first, ExportedProgram)
        programs = {"": first} if is_one else first.method_to_edge_program
        partitioners = {"": [*args, *kwargs.values()][1]} if is_one else first.method_to_partitioner
        graphs = {name: hooks.follow(programs[name], step="to_backend") for name in partitioners}
        for name, graph in graphs.items():
            used = [*cast(Any, graph.options.get("partitioner", ())), partitioners[name]]
            hooks.follow(programs[name], options={**graph.options, "partitioner": used})
        with hooks.step("to_backend", *graphs.values()):
            result = run(*args, **kwargs)
        for name, graph in graphs.items():
            graph.became("to_backend", result if is_one else result[name])
        return result

    def _preprocess(self, backend: str, run: Any, *args: Any, **kwargs: Any) -> Any:
        program = next(a for a in (*args, *kwargs.values()) if isinstance(a, ExportedProgram))
        with self._hooks.partition(program, backend) as part:
            end = runtime.end_of_partition(part, backend, program)
            result = run(*args, **kwargs)
        end(result.processed_bytes)
        return result

    def _to_executorch(self, run: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        graphs = {
            name: self._hooks.follow(manager.exported_program(name), step="to_executorch")
            for name in sorted(manager.methods)
        }
        with self._hooks.step("to_executorch", *graphs.values(), split=True):
            result = run(manager, *args, **kwargs)
        self._runtime.add(result, graphs)
        return result


HOOKS = {"executorch.exir": _ExecuTorch, _VULKAN: _hook_vulkan, **fallbacks.HOOKS}
