"""Watching AOTInductor: Inductor's passes, and then the package as its user loads and calls it."""

import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule

from workbench._torch import pytree
from workbench.engine.backends.trial import OF_STORAGE
from workbench.errors import innermost_error
from workbench.graph.program import Program
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.generated import generated_code
from workbench.integrations.inductor.hooks import Hooks as PassHooks
from workbench.integrations.inductor.interface import Adapter
from workbench.integrations.inductor.recorder import InductorRecorder
from workbench.plugins import (
    CompilerCall,
    EmittedModel,
    Hooks,
    Integration,
    LoadedModel,
    dynamic_shapes,
)
from workbench.recording.hooks.pass_calls import PassCalls
from workbench.recording.hooks.recorder import Frame
from workbench.recording.intercept import intercepted, shielded
from workbench.recording.step import Invocation, Policy
from workbench.recording.tracebacks import compiler_error
from workbench.watching.compiled_model import CompiledModel
from workbench.watching.dialect import GraphRules
from workbench.watching.export_history import ExportHistory
from workbench.watching.following import end_with
from workbench.watching.hooks import watcher_of
from workbench.watching.judging import WATCHED

_NAME = "aot_inductor"
_NO_PACKAGE = "torch._inductor.aot_compile makes no package, so its code was not checked"
_OTHER_PACKAGE = "an AOTInductor package was not compiled in the block, and is not checked"
_THROUGH_LOADER = "a call through a package's `loader` is not checked; call the package itself"
# A subgraph is cut from the last graph, which has been through the passes.
_NO_PASSES = {"use_pre_grad_passes": False, "use_joint_graph_passes": False}
_NO_PASSES |= {"use_post_grad_passes": False, "freezing": False}
_LEVELS = ("dynamo", "aten")


class _Inductor(GraphRules):
    """The rules for Inductor's graphs, which follow those of the export."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(OF_STORAGE)  # type: ignore[arg-type]
        self._adapter = adapter

    def program(self, frame: Frame) -> Program:
        return self._adapter.program(frame) if frame.level in _LEVELS else super().program(frame)

    def policy(self, frame: Frame, given: Program, program: Program) -> Policy:
        """Inductor fills metadata in, and a package lays out its own results."""
        if frame.level not in _LEVELS:
            return GraphRules().policy(frame, given, program)
        waived = self.waived | {"missing_metadata"}
        return replace(WATCHED, is_builtin="custom" not in frame.name, waived=waived)  # type: ignore[arg-type]


def _contents(package: Any) -> bytes:
    """The bytes of a path or a buffer. A buffer's position stays where it is."""
    if isinstance(package, (str, os.PathLike)):
        return Path(package).read_bytes()
    position = package.tell()
    package.seek(0)
    data = package.read()
    package.seek(position)
    return data


def _load(data: bytes) -> Callable[..., Any]:
    """A new instance of a package, which takes flat values."""
    model = torch._inductor.aoti_load_package(io.BytesIO(data))
    spec = pytree.treespec_loads(model.loader.get_call_spec()[0])

    def call(*values: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(values, spec)
        return model(*args, **kwargs)

    return call


def _recompile(options: Mapping[str, Any], module: GraphModule, inputs: list[Any]) -> Any:
    program = torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes(module))
    package = io.BytesIO()
    torch._inductor.aoti_compile_and_package(
        program, package_path=package, inductor_configs={**options, **_NO_PASSES}
    )
    return _load(package.getvalue())


class _AotInductor:
    """The hooks on the compiler and on its packages."""

    def __init__(self, hooks: Hooks) -> None:
        from torch._inductor import package
        from torch.export.pt2_archive._package import AOTICompiledModel

        self._hooks, self._watcher = hooks, watcher_of(hooks)
        self._packages: dict[bytes, EmittedModel] = {}  # By digest.
        self._loaded = WeakKeyDictionary[Any, LoadedModel]()
        hooks.intercept(torch._inductor.aoti_compile_and_package, self._compile)
        hooks.intercept(torch._inductor.aot_compile, self._compile_without_package)
        hooks.intercept(package.load_package, self._load)
        hooks.intercept(AOTICompiledModel.__call__, self._call)
        hooks.intercept(AOTICompiledModel.load_constants, self._load_constants)
        for name in ("run", "boxed_run"):
            hooks.intercept_native(torch._C._aoti.AOTIModelPackageLoader, name, self._run_loader)

    def _compile_without_package(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        self._hooks.unchecked(_NO_PACKAGE)
        with self._hooks.ignoring():
            return run(*args, **kwargs)

    def _compile(self, run: Any, exported_program: Any, *args: Any, **kwargs: Any) -> Any:
        watcher, compile_ = self._watcher, partial(run, exported_program, *args, **kwargs)
        is_own = (
            isinstance(exported_program, torch.export.ExportedProgram)
            and not watcher.activity.is_busy
        )
        history = watcher.histories.follow(exported_program, None, "compile") if is_own else None
        if history is None:
            return compile_()
        history = watcher.histories.branch(history)
        options = dict(kwargs.get("inductor_configs") or {})
        options.pop("aot_inductor.package", None)  # An earlier compile has left it in the dict.
        history.title, history.invocation = _NAME, Invocation(_NAME, {"inductor_configs": options})
        model = CompiledModel(_NAME, WATCHED, recompile=partial(_recompile, options))
        passes = _Passes(history)
        try:
            with (
                self._hooks.ignoring(),
                passes.recorded(),
                generated_code(internals.load()) as kernels,
            ):
                package = compile_()
        except Exception as error:
            model.generated = tuple(kernels)
            if not passes.take_the_blame(innermost_error(error)):
                end_with(
                    watcher, history, replace(model, error=compiler_error(innermost_error(error)))
                )
            raise
        data = _contents(package)
        model.load, model.generated = partial(_load, data), tuple(kernels)
        self._packages[hashlib.sha256(data).digest()] = end_with(watcher, history, model)
        return package

    def _load(self, run: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        model = run(path, *args, **kwargs)
        if emitted := self._packages.get(hashlib.sha256(_contents(path)).digest()):
            self._loaded[model] = emitted.loaded()
        else:
            self._hooks.note(_OTHER_PACKAGE)
        return model

    def _call(self, run: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        loaded = self._loaded.get(model, LoadedModel())
        return loaded.call(partial(run, model, *args, **kwargs), args, kwargs)

    def _run_loader(self, run: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if any(model.loader is loader for model in self._loaded):
            self._hooks.unchecked(_THROUGH_LOADER)
        return run(loader, *args, **kwargs)

    def _load_constants(self, run: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._loaded.get(model, LoadedModel()).weights_changed()
        return run(model, *args, **kwargs)


class _Passes:
    """The recording of Inductor's passes in one compile, which adds their frames to a history."""

    def __init__(self, history: ExportHistory) -> None:
        self._api, self._history = internals.load(), history
        self._hooks = PassHooks(self._api)
        self._recorder: InductorRecorder | None = None
        history.rules = _Inductor(Adapter(self._api, self._hooks.stand_ins))

    @contextlib.contextmanager
    def recorded(self) -> Any:
        from torch._inductor import compile_fx

        wrappers = {
            compile_fx.compile_fx_aot: self._start,
            compile_fx._unlift_graph: self._unlift,
            compile_fx.compile_fx_inner: self._generate,
        }
        with contextlib.ExitStack() as stack:
            self._hooks.install(stack, PassCalls(stack, self._hooks.call_pass))
            for function, wrapper in wrappers.items():
                stack.enter_context(intercepted(function, shielded(wrapper)))
            yield

    def _start(self, run: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder = InductorRecorder(module)
        recorder.share_constants(self._history.recorder)
        recorder.doing = "aot_autograd"
        try:
            with self._hooks.following(recorder):
                return run(module, *args, **kwargs)
        finally:
            first, *others = recorder.frames
            self._history.recorder.frames += [replace(first, name="module"), *others]

    def _unlift(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        """From here on the graph is functional ATen, and holds its weights again."""
        module = run(*args, **kwargs)
        if recorder := self._hooks.recorder:
            recorder.move_to(module, "aot_autograd", "aten")
        return module

    def _generate(self, run: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if (recorder := self._hooks.recorder) and not recorder.has_ended:
            recorder.move_to(module, "before_compile_fx_inner")
        return run(module, *args, **kwargs)

    def take_the_blame(self, error: BaseException) -> bool:
        """Make an exception the fault of the pass that was running, if one was."""
        if self._recorder is None or self._recorder.has_ended:
            return False
        self._history.fail(self._recorder.doing, error)
        return True


def with_aot_inductor(
    model: Any, args: Any, kwargs: Any, inductor_configs: Any = (), **more: Any
) -> Any:
    import io

    package, program = io.BytesIO(), torch.export.export(model, args, kwargs, **more)
    torch._inductor.aoti_compile_and_package(
        program, package_path=package, inductor_configs=dict(inductor_configs)
    )
    package.seek(0)
    return torch._inductor.aoti_load_package(package)


INTEGRATION = Integration(
    _NAME, {"torch._inductor": _AotInductor}, repro=CompilerCall("AOTInductor", with_aot_inductor)
)
