"""The hooks on `torch.onnx.export`, on the programs that it returns, and on ONNX Runtime."""

import hashlib
import importlib.util
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from workbench.integrations.onnx.models import (
    OPTIMIZER,
    RUNTIME,
    TRANSLATION,
    Interface,
    ModelCopy,
    recompile,
    root_cause,
    session_of,
    source_of,
    state_of,
)
from workbench.plugins import FollowedGraph, Hooks, LoadedModel

_PASSES = ("insert_type_promotion_nodes", "remove_assertion_nodes")
_KEYWORDS = ("opset_version", "custom_translation_table", "optimize")
_OTHER_RUNS = ("run_async", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector")
_NO_RUNTIME = "the ONNX model was not run; pip install onnxruntime"
_TORCHSCRIPT = "an ONNX export with dynamo=False makes no FX graph, so it was not checked"
_SOME_OUTPUTS = "a call of an ONNX session asked for only some outputs, so it was not checked"
_OTHER_MODEL = "an ONNX session has a model that was not exported in the block, and is not checked"


def _digest(source: Any) -> bytes | None:
    """The hash of a serialized model, given as its bytes, its path or a buffer."""
    if isinstance(source, (str, os.PathLike)):
        source = Path(source).read_bytes()
    source = source.getvalue() if hasattr(source, "getvalue") else source
    return hashlib.sha256(source).digest() if isinstance(source, bytes) else None


class _Export:
    """One model on its way through the exporter, and then as its user holds it."""

    def __init__(self, graph: FollowedGraph, keywords: Mapping[str, Any]) -> None:
        self.graph, self.keywords = graph, keywords
        self.stage = TRANSLATION  # The one at work.
        self.translated: ModelCopy | None = None  # As the optimiser got it, if that has run.

    def emit(self, program: Any, session: Callable[..., Any]) -> None:
        copies = filter(None, [self.translated, ModelCopy(program)])
        stages = zip(copies, (TRANSLATION, OPTIMIZER), strict=False)
        keywords = {**self.keywords, "optimize": bool(self.translated)}
        self.interface, self._state = Interface(program), state_of(program)
        self._emitted = self.graph.emitted(
            RUNTIME,
            load=lambda: session,
            recompile=partial(recompile, keywords, session_of),
            generated=source_of(program),
            intermediates=[copy.as_stage(name, keywords) for copy, name in stages],
        )

    def fail(self, error: BaseException) -> None:
        keywords = {**self.keywords, "optimize": self.stage == OPTIMIZER}
        self.graph.failed(self.stage, root_cause(error), partial(recompile, keywords, session_of))

    def is_unchanged(self, program: Any) -> bool:
        return state_of(program) == self._state

    def loaded(self, program: Any) -> LoadedModel:
        loaded = self._emitted.loaded()
        if not self.is_unchanged(program):
            loaded.weights_changed()
        return loaded


class OnnxHooks:
    """The hooks of one watch, and the models that they have seen."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._running: _Export | None = None
        self._exports = WeakKeyDictionary[Any, _Export]()  # By program.
        self._saved: dict[bytes | None, tuple[Interface, LoadedModel]] = {}  # By digest.
        self._loaded = WeakKeyDictionary[Any, tuple[Interface, LoadedModel]]()
        hooks.intercept(torch.onnx.export, self._export)
        hooks.after_import("torch.onnx._internal.exporter._core", self._hook_steps)
        hooks.after_import("onnxruntime", self._hook_sessions)

    def _hook_steps(self, hooks: Hooks) -> None:
        from torch.onnx._internal.exporter import _core, _fx_passes

        for name in _PASSES:
            hooks.record_pass(getattr(_fx_passes, name))
        hooks.intercept(_core._exported_program_to_onnx_program, self._translate)
        hooks.intercept(torch.onnx.ONNXProgram.optimize, self._optimize)
        hooks.intercept(torch.onnx.ONNXProgram.save, self._save)
        hooks.intercept(torch.onnx.ONNXProgram.__call__, self._call)

    def _hook_sessions(self, hooks: Hooks) -> None:
        from onnxruntime import InferenceSession  # type: ignore[import-untyped]

        hooks.intercept(InferenceSession.__init__, self._new_session)
        hooks.intercept(InferenceSession.run, self._run)
        for name in _OTHER_RUNS:
            hooks.intercept(getattr(InferenceSession, name), partial(self._run_unseen, name))

    def _translate(self, run: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        if export := self._running:
            export.graph = self._hooks.follow(program, options=export.keywords)
        with self._hooks.ignoring():
            return run(program, *args, **kwargs)

    def _optimize(self, run: Any, program: Any) -> Any:
        """Keep the model from before the optimiser. The user's own call ends a second lowering."""
        export = self._running or self._exports.get(program)
        if export is None or not (self._running or export.is_unchanged(program)):
            return run(program)
        export.stage, export.translated = OPTIMIZER, export.translated or ModelCopy(program)
        result = run(program)
        if not self._running:
            self._emit(export, program)
        return result

    def _export(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(torch.onnx.export).bind_partial(*args[:3], **kwargs)
        given.apply_defaults()
        if not given.arguments["dynamo"]:
            self._hooks.unchecked(_TORCHSCRIPT)
            return run(*args, **kwargs)
        keywords = {key: kwargs[key] for key in _KEYWORDS if key in kwargs}
        export = self._running = _Export(FollowedGraph(), keywords)
        try:
            program = run(*args, **kwargs)
        except Exception as error:
            export.fail(error)
            raise
        finally:
            self._running = None
        if not importlib.util.find_spec("onnxruntime"):
            export.graph.unchecked(_NO_RUNTIME)
            return program
        self._emit(export, program)
        self._note_saved(program, given.arguments["f"])
        return program

    def _emit(self, export: _Export, program: Any) -> None:
        with self._hooks.ignoring():
            session = session_of(program)
        export.emit(program, session)
        self._exports[program] = export
        self._loaded.pop(program, None)

    def _save(self, run: Any, program: Any, destination: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(program, destination, *args, **kwargs)
        self._note_saved(program, destination)
        return result

    def _note_saved(self, program: Any, destination: Any) -> None:
        if (export := self._exports.get(program)) and (digest := _digest(destination)):
            self._saved[digest] = export.interface, export.loaded(program)

    def _call(self, run: Any, program: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(run, program, *args, **kwargs)
        if (export := self._exports.get(program)) is None:
            with self._hooks.ignoring():
                return call()
        if program not in self._loaded:
            self._loaded[program] = export.interface, export.loaded(program)
        return self._loaded[program][1].call(call, args, kwargs, export.interface.outputs)

    def _new_session(
        self, run: Any, session: Any, path_or_bytes: Any, *args: Any, **kw: Any
    ) -> Any:
        run(session, path_or_bytes, *args, **kw)
        digest = _digest(path_or_bytes)
        if isinstance(path_or_bytes, bytes) and digest not in self._saved:
            for program in list(self._exports):
                self._note_saved(program, program.model_proto.SerializeToString())
        if digest in self._saved:
            self._loaded[session] = self._saved[digest]
        else:
            self._hooks.note(_OTHER_MODEL)

    def _run(
        self, run: Any, session: Any, output_names: Any, input_feed: Any, *a: Any, **kw: Any
    ) -> Any:
        call = partial(run, session, output_names, input_feed, *a, **kw)
        if session not in self._loaded:
            return call()
        interface, loaded = self._loaded[session]
        asked = list(output_names or interface.output_names)
        if not set(asked) >= set(interface.output_names):
            self._hooks.unchecked(_SOME_OUTPUTS)
            return call()

        def outputs(values: Sequence[Any]) -> list[Any]:
            return interface.outputs([values[asked.index(n)] for n in interface.output_names])

        return loaded.call(call, interface.inputs(input_feed), outputs=outputs)

    def _run_unseen(self, name: str, run: Any, session: Any, *args: Any, **kwargs: Any) -> Any:
        if session in self._loaded:
            self._hooks.unchecked(f"an ONNX session's `{name}` is not checked; call its `run`")
        return run(session, *args, **kwargs)
