"""Watching `torch.onnx.export`, with ONNX Runtime as the last stage."""

import contextlib
import hashlib
import importlib.util
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule

from workbench.plugins import (
    CompilerCall,
    EmittedModel,
    FollowedGraph,
    Hooks,
    Integration,
    Kernel,
    LoadedModel,
    dynamic_shapes,
)

_STAGE = "onnxruntime"
_PASSES = ("insert_type_promotion_nodes", "remove_assertion_nodes")
_KEYWORDS = ("opset_version", "custom_translation_table", "optimize")
_NO_RUNTIME = "the ONNX model was not run; pip install onnxruntime"
_TORCHSCRIPT = "an ONNX export with dynamo=False makes no FX graph, so it was not checked"
_SOME_OUTPUTS = "a call of an ONNX session asked for only some outputs, so it was not checked"
_OTHER_MODEL = "an ONNX session has a model that was not exported in the block, and is not checked"


class _Interface:
    """ONNX takes only the inputs that are not constant, and holds complex numbers as pairs."""

    def __init__(self, program: Any) -> None:
        exported, graph = program.exported_program, program.model.graph
        signature, inputs = exported.graph_signature, exported.graph.find_nodes(op="placeholder")
        given = [
            (node, not isinstance(spec.arg, ConstantArgument))
            for spec, node in zip(signature.input_specs, inputs, strict=True)
            if spec.kind is InputKind.USER_INPUT
        ]
        returned = zip(signature.output_specs, exported.graph.output_node().args[0], strict=True)
        self.takes = [is_taken for _, is_taken in given]
        self.input_names = [value.name for value in graph.inputs]
        self.output_names = [value.name for value in graph.outputs]
        self._complex_inputs = [_is_complex(node) for node, is_taken in given if is_taken]
        self._complex_outputs = [
            _is_complex(node)
            for spec, node in returned
            if spec.kind is OutputKind.USER_OUTPUT and node is not None
        ]

    def inputs(self, feed: Mapping[str, Any]) -> list[Any]:
        return _as_complex([feed.get(name) for name in self.input_names], self._complex_inputs)

    def outputs(self, values: Sequence[Any]) -> list[Any]:
        return _as_complex(values, self._complex_outputs)


def _is_complex(node: Any) -> bool:
    like = getattr(node, "meta", {}).get("val")
    return isinstance(like, Tensor) and like.is_complex()


def _as_complex(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    if len(values) != len(flags):
        return list(values)
    pairs = zip(values, flags, strict=True)
    return [torch.view_as_complex(torch.as_tensor(v)) if is_pair else v for v, is_pair in pairs]


def _session(program: Any) -> Callable[..., Any]:
    """It starts at once: the model shares its weights with the user's, and those may change."""
    interface, own = _Interface(program), type(program)(program.model, None)
    with contextlib.suppress(Exception):  # Its first call raises that again.
        own.initialize_inference_session()

    def call(*values: Any) -> Any:
        given = (v for v, is_taken in zip(values, interface.takes, strict=True) if is_taken)
        return interface.outputs(
            own(*(v.contiguous() if isinstance(v, Tensor) else v for v in given))
        )

    return call


def _recompile(keywords: Mapping[str, Any], module: GraphModule, inputs: list[Any]) -> Any:
    try:
        sizes = dynamic_shapes(module)
        program = torch.onnx.export(
            module, tuple(inputs), verbose=False, dynamic_shapes=sizes, **keywords
        )
    except Exception as error:
        raise _root(error) from None
    return _session(program)


def _root(error: BaseException) -> BaseException:
    """The exporter wraps every failure in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _source_of(program: Any) -> list[Kernel]:
    """The ONNX nodes that each of torch's nodes has become, and then the whole graph."""
    graph, made = program.model.graph, defaultdict[str, list[Any]](list)
    for node in graph:
        if origin := re.match(r"%(\w+)", node.metadata_props.get("pkg.torch.onnx.fx_node", "")):
            made[origin[1]].append(node)
    kernels = [
        Kernel(f"{nodes[-1].op_type} ({name})", "\n".join(map(str, nodes)), "python", (name,))
        for name, nodes in made.items()
    ]
    return [Kernel("graph", str(graph), "python"), *kernels]


def _state_of(program: Any) -> Hashable:
    """It changes with any edit of the model, and with any write to a weight."""
    graph = program.model.graph
    weights = (getattr(value.const_value, "raw", None) for value in graph.initializers.values())
    return hash(str(graph)), tuple((id(each), getattr(each, "_version", 0)) for each in weights)


def _digest(source: Any) -> bytes | None:
    """Of a serialized model, given as its bytes, its path or a buffer."""
    if isinstance(source, (str, os.PathLike)):
        source = Path(source).read_bytes()
    source = source.getvalue() if hasattr(source, "getvalue") else source
    return hashlib.sha256(source).digest() if isinstance(source, bytes) else None


class _Export:
    """One exported model, as it was when the exporter returned it."""

    def __init__(self, program: Any, emitted: EmittedModel) -> None:
        self.interface, self._emitted, self._state = (
            _Interface(program),
            emitted,
            _state_of(program),
        )

    def loaded(self, program: Any) -> LoadedModel:
        loaded = self._emitted.loaded()
        if _state_of(program) != self._state:
            loaded.weights_changed()
        return loaded


class _Onnx:
    """The hooks on the exporter, on the programs that it returns, and on ONNX Runtime."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._graph = hooks, FollowedGraph()
        self._keywords: dict[str, Any] = {}
        self._exports = WeakKeyDictionary[Any, _Export]()  # By program.
        self._saved: dict[bytes | None, tuple[_Interface, LoadedModel]] = {}  # By digest.
        self._loaded = WeakKeyDictionary[Any, tuple[_Interface, LoadedModel]]()
        hooks.intercept(torch.onnx.export, self._export)
        hooks.after_import("torch.onnx._internal.exporter._core", self._hook_steps)
        hooks.after_import("onnxruntime", self._hook_sessions)

    def _hook_steps(self, hooks: Hooks) -> None:
        from torch.onnx._internal.exporter import _core, _fx_passes

        for name in _PASSES:
            hooks.record_pass(getattr(_fx_passes, name))
        hooks.intercept(_core._exported_program_to_onnx_program, self._translate)
        hooks.intercept(torch.onnx.ONNXProgram.save, self._save)
        hooks.intercept(torch.onnx.ONNXProgram.__call__, self._call)

    def _hook_sessions(self, hooks: Hooks) -> None:
        from onnxruntime import InferenceSession  # type: ignore[import-untyped]

        hooks.intercept(InferenceSession.__init__, self._new_session)
        hooks.intercept(InferenceSession.run, self._run)

    def _translate(self, run: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        self._graph = self._hooks.follow(program, options=self._keywords)
        with self._hooks.ignoring():
            return run(program, *args, **kwargs)

    def _export(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(torch.onnx.export).bind_partial(*args[:3], **kwargs)
        given.apply_defaults()
        if not given.arguments["dynamo"]:
            self._hooks.unchecked(_TORCHSCRIPT)
            return run(*args, **kwargs)
        self._graph = FollowedGraph()
        self._keywords = {key: kwargs[key] for key in _KEYWORDS if key in kwargs}
        recompile = partial(_recompile, self._keywords)
        try:
            program = run(*args, **kwargs)
        except Exception as error:
            self._graph.failed(_STAGE, _root(error), recompile)
            raise
        if not importlib.util.find_spec("onnxruntime"):
            self._graph.unchecked(_NO_RUNTIME)
            return program
        with self._hooks.ignoring():
            session = _session(program)
        emitted = self._graph.emitted(
            _STAGE, load=lambda: session, recompile=recompile, generated=_source_of(program)
        )
        self._exports[program] = _Export(program, emitted)
        self._note_saved(program, given.arguments["f"])
        return program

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


def with_onnx(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return torch.onnx.export(model, args, kwargs=kwargs, dynamo=True, verbose=False, **options)


INTEGRATION = Integration(
    "onnx",
    {"torch.onnx": _Onnx},
    waive=("strides", "aliasing"),  # ONNX has neither.
    repro=CompilerCall("torch.onnx.export", with_onnx, ("onnx", "onnxscript", "onnxruntime")),
)
