"""Watching `torch.onnx.export`, with ONNX Runtime as the last stage."""

import importlib.util
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.api.registry import Integration
from workbench.engine.backends.trial import CompiledCode
from workbench.engine.pipeline import Pipeline
from workbench.errors import Raised, raise_if_ours
from workbench.investigate.repro.compiler_case import CompilerCall
from workbench.recording.backend import Backend
from workbench.recording.capture.export import quiet
from workbench.recording.step import Compiler, Invocation, Policy
from workbench.results.reasons import Reason
from workbench.watching.export_history import Dialect, ExportHistory
from workbench.watching.exported import ExportWatcher
from workbench.watching.judging import WATCHED

_PASSES = ("insert_type_promotion_nodes", "remove_assertion_nodes")
_KEYWORDS = ("opset_version", "custom_translation_table", "optimize")
_POLICY = replace(WATCHED, waived=frozenset({"strides", "aliasing"}))
_NO_RUNTIME = Reason("opaque", "the ONNX model was not run; pip install onnxruntime")
_TORCHSCRIPT = Reason(
    "opaque", "an ONNX export with dynamo=False makes no FX graph, so it was not checked"
)


class _Onnx(Dialect):
    """ONNX has no strides and no aliases, and the exporter ignores what its passes say of them."""

    def policy(self, *args: Any) -> Policy:
        return _POLICY


def hooks(watcher: ExportWatcher) -> dict[str, Callable[[], None]]:
    exporter = _Exporter(watcher)
    return {
        "torch.onnx": exporter.hook_export,
        "torch.onnx._internal.exporter._core": exporter.hook_steps,
    }


class _Exporter:
    """The hooks on the exporter."""

    def __init__(self, watcher: ExportWatcher) -> None:
        self._watcher = watcher
        self._history: ExportHistory | None = None

    def hook_export(self) -> None:
        self._watcher.intercept(torch.onnx.export, self._export)

    def hook_steps(self) -> None:
        from torch.onnx._internal.exporter import _core, _fx_passes

        for name in _PASSES:
            self._watcher.pass_calls.hook_function(getattr(_fx_passes, name))
        self._watcher.intercept(_core._exported_program_to_onnx_program, self._translate)

    def _translate(self, run: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        self._history = self._watcher.history_of(program, "translation")
        with self._watcher.muted():
            return run(program, *args, **kwargs)

    def _export(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get(
            "dynamo", inspect.signature(torch.onnx.export).parameters["dynamo"].default
        ):
            self._watcher.remarks.append(_TORCHSCRIPT)
            return run(*args, **kwargs)
        keywords, self._history = {k: kwargs[k] for k in _KEYWORDS if k in kwargs}, None
        try:
            program = run(*args, **kwargs)
        except Exception as error:
            self._end(keywords, Raised.of(_root(error)))
            raise
        self._end(keywords, program)
        return program

    def _end(self, keywords: dict[str, Any], made: Any) -> None:
        """The model shares its weights with the user's, so it is run before they can change."""
        history, self._history = self._history, None
        if history is None:
            return
        values = history.example.values
        seen = Compiler(None, error=made) if isinstance(made, Raised) else None
        if seen is None and values is not None and importlib.util.find_spec("onnxruntime"):
            seen = Compiler(None, CompiledCode(_session(made)).call(values))
        history.title, history.dialect = "onnx", _Onnx()
        history.invocation = Invocation("onnx", keywords)
        history.last = partial(_last_stage, keywords, seen)


def _root(error: BaseException) -> BaseException:
    """The exporter wraps every failure in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _session(program: Any) -> Callable[..., Any]:
    """ONNX takes only the inputs that are not constant, and holds complex numbers as pairs."""
    from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

    signature = program.exported_program.graph_signature
    inputs = [spec for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    nodes = program.exported_program.graph.output_node().args[0]
    specs = zip(signature.output_specs, nodes, strict=True)
    returned = [
        node for spec, node in specs if spec.kind is OutputKind.USER_OUTPUT and node is not None
    ]

    def call(*values: Any) -> Any:
        given = [
            v
            for v, s in zip(values, inputs, strict=True)
            if not isinstance(s.arg, ConstantArgument)
        ]
        own = type(program)(program.model, None)  # The user's must not be left with a session.
        outputs = own(*(v.contiguous() if isinstance(v, Tensor) else v for v in given))
        if len(outputs) != len(returned):
            return outputs
        likes = (getattr(node, "meta", {}).get("val") for node in returned)
        return [
            torch.view_as_complex(output)
            if isinstance(like, Tensor) and like.is_complex()
            else output
            for output, like in zip(outputs, likes, strict=True)
        ]

    return call


def _last_stage(
    keywords: dict[str, Any],
    seen: Compiler | None,
    pipeline: Pipeline,
    _: Sequence[Pipeline],
) -> Backend | Reason:
    def onnxruntime(module: GraphModule, inputs: list[Any]) -> Any:
        try:
            with quiet():
                return _session(torch.onnx.export(module, tuple(inputs), verbose=False, **keywords))
        except Exception as error:
            raise_if_ours(error)
            raise _root(error) from None

    if seen is None:
        return _NO_RUNTIME
    program = pipeline.steps[-1].program
    return Backend.seen("onnxruntime", program, replace(seen, function=onnxruntime), _POLICY)


def with_onnx(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return torch.onnx.export(model, args, kwargs=kwargs, dynamo=True, verbose=False, **options)


_CALL = CompilerCall("torch.onnx.export", with_onnx, ("onnx", "onnxscript", "onnxruntime"))
INTEGRATION = Integration("onnx", export_hooks=hooks, repro=_CALL)
