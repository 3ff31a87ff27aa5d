"""Running an ONNX model on the inputs of the graph that it was made from."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule

from workbench.plugins import Intermediate, Kernel, WorkbenchError, dynamic_shapes

TRANSLATION, OPTIMIZER, RUNTIME = "translation", "optimizer", "onnxruntime"


class Interface:
    """The map from a graph's values to ONNX's: no constants, and complex numbers as pairs."""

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

    def call(self, run: Callable[..., Any], *values: Any) -> list[Any]:
        given = (v for v, is_taken in zip(values, self.takes, strict=True) if is_taken)
        return self.outputs(run(*(v.contiguous() if isinstance(v, Tensor) else v for v in given)))


def _is_complex(node: Any) -> bool:
    like = getattr(node, "meta", {}).get("val")
    return isinstance(like, Tensor) and like.is_complex()


def _as_complex(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    if len(values) != len(flags):
        return list(values)
    pairs = zip(values, flags, strict=True)
    return [torch.view_as_complex(torch.as_tensor(v)) if is_pair else v for v, is_pair in pairs]


def session_of(program: Any) -> Callable[..., Any]:
    """A running session. It starts at once, since the weights that it shares may change."""
    own = torch.onnx.ONNXProgram(program.model, None)
    with contextlib.suppress(Exception):  # Its first call raises that again.
        own.initialize_inference_session()
    return partial(Interface(program).call, own)


def _literal_session(model: str | bytes) -> Any:
    """A session that runs each node as it stands, without the runtime's own rewrites."""
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3  # Errors only.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class ModelCopy:
    """A model as one step has left it. It shares its weights with the user's."""

    def __init__(self, program: Any) -> None:
        self._interface = Interface(program)
        self._program = torch.onnx.ONNXProgram(program.model.clone(), None)
        self._weights = _weights_of(self._program)

    def as_stage(self, name: str, keywords: Mapping[str, Any]) -> Intermediate:
        """The copy as a stage. The reference evaluator tells a wrong model from a wrong kernel."""
        keywords = {**keywords, "optimize": name == OPTIMIZER}
        backend = partial(recompile, keywords, lambda program: ModelCopy(program)._on_runtime())
        return Intermediate(name, [self._on_runtime, self._on_reference], backend)

    def _on_runtime(self) -> Callable[..., Any]:
        if _weights_of(self._program) != self._weights:
            raise WorkbenchError("the model's weights have changed since, so it was not run")
        self._program.initialize_inference_session(_literal_session)
        return partial(self._interface.call, self._program)

    def _on_reference(self) -> Callable[..., Any]:
        return partial(self._interface.call, self._program.call_reference)


def recompile(
    keywords: Mapping[str, Any], load: Callable[[Any], Any], module: GraphModule, inputs: list[Any]
) -> Any:
    keywords = {**keywords, "dynamic_shapes": dynamic_shapes(module)}
    try:
        program = torch.onnx.export(module, tuple(inputs), verbose=False, **keywords)
    except Exception as error:
        raise root_cause(error) from None
    return load(program)


def root_cause(error: BaseException) -> BaseException:
    """The first error of a chain. The exporter wraps every failure in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def source_of(program: Any) -> list[Kernel]:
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


def state_of(program: Any) -> Hashable:
    """A key that changes with any edit of the model, and with any write to a weight."""
    return hash(str(program.model.graph)), _weights_of(program)


def _weights_of(program: Any) -> Hashable:
    values = program.model.graph.initializers.values()
    weights = (getattr(value.const_value, "raw", None) for value in values)
    return tuple((id(each), getattr(each, "_version", 0)) for each in weights)
