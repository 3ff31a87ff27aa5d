"""Watching `openvino.convert_model`, with OpenVINO's runtime as the last stage."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from workbench.plugins import (
    CompilerCall,
    EmittedModel,
    FollowedGraph,
    Hooks,
    Integration,
    LoadedModel,
    WorkbenchError,
    dynamic_shapes,
)

_STAGE, _DECODER = "openvino", "openvino.frontend.pytorch.fx_decoder"
_REDUCED_SNR = 20.0  # In decibels, for a device that computes float32 in 16 bits.
# Those that cross into NumPy as they are.
_TYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "boolean": torch.bool}
_TYPES |= {f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_TYPES |= {"u8": torch.uint8}
_NO_GRAPH = (
    "OpenVINO traced a model with TorchScript, which makes no FX graph, so it was not checked; "
    "give convert_model an ExportedProgram, or dynamo=True"
)
_OTHER_ENDS = (
    "the OpenVINO model was not run: its inputs and outputs are not those of the graph, "
    "or have a type that NumPy lacks"
)
_OTHER_MODEL = (
    "OpenVINO compiled a model that was read from a file, edited, or not converted in the block; "
    "its calls are not checked"
)
_UNSEEN_CALL = "a call of an OpenVINO model was asynchronous or lacked inputs, and was not checked"


def with_openvino(model: Any, args: Any, kwargs: Any, extension: Any = (), **more: Any) -> Any:
    import sys

    # Importing OpenVINO and calling `convert_model` send usage statistics. This sends none.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    program = torch.export.export(model, args, kwargs, **more)
    decoder = TorchFXPythonDecoder.from_exported_program(program)
    frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    for each in extension:
        frontend.add_extension(each)
    converted = frontend.convert(frontend.load(decoder))
    compiled = openvino.Core().compile_model(converted, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})

    def run(*args: Any, **kwargs: Any) -> Any:
        values = tree_leaves((args, kwargs))
        return compiled([torch.as_tensor(v).numpy(force=True) for v in values]).to_tuple()

    return run


def _recompile(extension: Sequence[Any], module: GraphModule, inputs: list[Any]) -> Any:
    return with_openvino(
        module, tuple(inputs), {}, extension, dynamic_shapes=dynamic_shapes(module)
    )


def _identity(model: Any) -> Hashable:
    """A key that changes when a node is added or removed, as by preprocessing or quantizing."""
    types = tuple(port.get_element_type().to_string() for port in model.inputs)
    return frozenset(node.get_instance_id() for node in model.get_ops()), types


def _has_ends_of(model: Any, program: ExportedProgram) -> bool:
    nodes, signature = {node.name: node for node in program.graph.nodes}, program.graph_signature
    inputs = [spec for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    outputs = [spec for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    traced = [nodes[spec.arg.name].meta.get("val") for spec in (*inputs, *outputs) if spec.arg.name]
    return (
        all(each.dtype in _TYPES.values() for each in traced if isinstance(each, Tensor))
        and len(model.inputs) == len(inputs)
        and all(
            _TYPES.get(port.get_element_type().to_string()) == value.dtype
            for port, value in zip(model.inputs, traced, strict=False)
            if isinstance(value, Tensor)
        )
    )


class _Conversion:
    """One converted model. It shares its weights with the user's program."""

    def __init__(self, graph: FollowedGraph, program: ExportedProgram, model: Any) -> None:
        held = (*program.state_dict.values(), *program.constants.values())
        self._weights = [w for w in held if isinstance(w, Tensor) and not w.is_inference()]
        self._graph, self._model, self._versions = graph, model.clone(), self._versions_now()
        self.emitted, self._compiled = cache(self._emit), cache(self._compile)

    def _versions_now(self) -> list[int]:
        return [weight._version for weight in self._weights]

    @property
    def has_changed(self) -> bool:
        return self._versions_now() != self._versions

    def _emit(self, is_reduced: bool) -> EmittedModel:
        recompile = partial(_recompile, cast(Any, self._graph.options["extension"]))
        min_snr = _REDUCED_SNR if is_reduced else None
        return self._graph.emitted(_STAGE, load=self._load, recompile=recompile, min_snr=min_snr)

    def _compile(self) -> Any:
        core = sys.modules["openvino"].Core()
        return core.compile_model(self._model, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})

    def _load(self) -> Callable[..., Any]:
        if self.has_changed:
            raise WorkbenchError("the OpenVINO model was not run: its weights have changed since")
        infer = self._compiled().create_infer_request().infer
        return lambda *values: infer(
            [torch.as_tensor(v).numpy(force=True) for v in values]
        ).to_tuple()


class _OpenVino:
    """The hooks on the converter and on the runtime."""

    def __init__(self, hooks: Hooks) -> None:
        import openvino

        self._hooks = hooks
        self._decoded: list[ExportedProgram] = []
        self._conversions: dict[Hashable, _Conversion] = {}  # By `_identity`.
        self._compiled = WeakKeyDictionary[Any, tuple[_Conversion, EmittedModel]]()
        self._requests = WeakKeyDictionary[Any, tuple[_Conversion, LoadedModel]]()
        hooks.intercept(openvino.convert_model, self._convert)
        hooks.intercept(openvino.Core.compile_model, self._compile)
        hooks.intercept(openvino.CompiledModel.create_infer_request, self._new_request)
        hooks.intercept(openvino.InferRequest.infer, self._infer)
        for kind in (openvino.InferRequest, openvino.AsyncInferQueue):
            hooks.intercept(kind.start_async, self._unseen)
        hooks.after_import(_DECODER, self._hook_decoder)

    def _hook_decoder(self, hooks: Hooks) -> None:
        def decode(run: Any, cls: type, exported_program: Any, *args: Any, **kwargs: Any) -> Any:
            self._decoded.append(exported_program)
            return run(cls, exported_program, *args, **kwargs)

        hooks.intercept(sys.modules[_DECODER].TorchFXPythonDecoder.from_exported_program, decode)

    def _convert(self, run: Any, input_model: Any, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("extension") or []
        extension = list(given) if isinstance(given, (list, tuple)) else [given]
        follow = partial(self._hooks.follow, options={"extension": extension}, step="convert_model")
        self._decoded.clear()
        try:
            model = run(input_model, *args, **kwargs)
        except Exception as error:
            for program in self._decoded:
                follow(program).failed(_STAGE, error, partial(_recompile, extension))
            raise
        if not self._decoded and isinstance(input_model, torch.nn.Module):
            self._hooks.unchecked(_NO_GRAPH)
        for program in self._decoded:
            if kwargs.get("output") or not _has_ends_of(model, program):
                follow(program).unchecked(_OTHER_ENDS)
            else:
                conversion = _Conversion(follow(program), program, model)
                self._conversions[_identity(model)] = conversion
                conversion.emitted(False)
        return model

    def _compile(self, run: Any, core: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = run(core, model, *args, **kwargs)
        if conversion := hasattr(model, "get_ops") and self._conversions.get(_identity(model)):
            self._compiled[compiled] = conversion, conversion.emitted(_is_reduced(core, compiled))
        else:
            self._hooks.note(_OTHER_MODEL)
        return compiled

    def _new_request(self, run: Any, compiled: Any) -> Any:
        request = run(compiled)
        if compiled in self._compiled:
            conversion, emitted = self._compiled[compiled]
            self._requests[request] = conversion, emitted.loaded()
        return request

    def _infer(self, run: Any, request: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        call = partial(run, request, inputs, *args, **kwargs)
        if request not in self._requests:
            return call()
        (conversion, loaded), values = self._requests[request], _in_order(request, inputs)
        if any(value is None for value in values):
            return self._unseen(call)
        if conversion.has_changed:
            loaded.weights_changed()
        return loaded.call(call, values, outputs=lambda results: results.to_tuple())

    def _unseen(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        if self._compiled:
            self._hooks.unchecked(_UNSEEN_CALL)
        return run(*args, **kwargs)


def _is_reduced(core: Any, compiled: Any) -> bool:
    """Whether it computes float32 in fewer bits. `AUTO` leaves that to the device that it picks."""
    key = "INFERENCE_PRECISION_HINT"
    if key in compiled.get_property("SUPPORTED_PROPERTIES"):
        types = [compiled.get_property(key)]
    else:
        devices = compiled.get_property("EXECUTION_DEVICES")
        types = [core.get_property(device.strip("()"), key) for device in devices]
    return any(each.to_string() in ("f16", "bf16") for each in types)


def _in_order(request: Any, inputs: Any) -> list[Any]:
    """A request's inputs, from one value, a sequence, or a dict by position, name or port."""
    if not isinstance(inputs, dict):
        inputs = dict(enumerate(inputs if isinstance(inputs, (list, tuple)) else [inputs]))
    values = []
    for index, port in enumerate(request.model_inputs):
        keys = (key for key in inputs if key in (index, *port.names) or _is_port(key, port))
        value = next((inputs[key] for key in keys), None)
        values.append(value.data if isinstance(value, sys.modules["openvino"].Tensor) else value)
    return values


def _is_port(key: Any, port: Any) -> bool:
    return bool(port.names & getattr(key, "names", set()))


INTEGRATION = Integration(
    _STAGE,
    {"openvino": _OpenVino},
    waive=("strides", "aliasing"),
    repro=CompilerCall("OpenVINO", with_openvino, ("openvino",)),
)
