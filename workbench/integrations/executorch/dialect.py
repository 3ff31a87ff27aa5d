"""What ExecuTorch's graphs mean, where eager execution would make something else of them."""

import contextlib
import copy
import functools
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench import _torch
from workbench.engine.pipeline import Pipeline
from workbench.graph.modules import attribute, graph_modules, set_attribute
from workbench.graph.overrides import run_as
from workbench.graph.program import Program
from workbench.recording.hooks.exported_recorder import ExportedRecorder, Signature, unlifted
from workbench.recording.hooks.recorder import Frame
from workbench.recording.passes.decompose import may_decompose
from workbench.recording.step import Policy, Waiver
from workbench.watching.export_history import Dialect

# Integer kernels and fused rescaling move results by a step of the quantization.
QUANTIZED_SNR = 20.0
WAIVED: frozenset[Waiver] = frozenset({"strides", "aliasing", "metadata"})
_QUANTIZED = re.compile(r"quant|qparams|^cortex_m::|_q(cs|s|d?\d)|::q\d")
_OWN_NAMESPACES = ("aten", "prims", "dim_order_ops", "quantized_decomposed")
# Their Python kernels are for tracing, and disagree with the stock passes on correct models.
_NO_REFERENCE = "cadence.quantized_"
_MOVES = re.compile(r"(view|permute|squeeze|transpose|slice|select|expand|alias)_copy|clone")
_ANNOTATIONS = (
    "input_qparams",
    "output_qparams",
)  # They turn a float operator into an integer one.


def _schema_names(program: Program) -> Iterator[str]:
    nodes = (node for _, body in program.walk() for node in body.nodes.values())
    return (schema.name for node in nodes if (schema := _torch.schema_of(node.target)))


def quantized_operators(program: Program) -> Counter[str]:
    return Counter(filter(_QUANTIZED.search, _schema_names(program)))


def _with_float_bounds(_: Any, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Vulkan's fused clamps write "no bound" as the largest double, which eager refuses."""
    is_huge = (isinstance(each, float) and abs(each) == sys.float_info.max for each in args)
    bounded = (each * math.inf if huge else each for each, huge in zip(args, is_huge, strict=True))
    return op(*bounded, **kwargs)


def _its_out(*_: Any, out: Tensor, **__: Any) -> Tensor:
    """The out variant of `empty` has nothing to do. Its Python kernel raises for any dim order."""
    return out


def open_delegates(root: GraphModule, recorder: ExportedRecorder) -> None:
    """Make each delegate a call of the graph that it was given. Its payload is judged apart."""
    for _, module in list(graph_modules(root)):
        for node in module.graph.nodes:
            if getattr(node.target, "__name__", "") == "executorch_call_delegate":
                holder: Any = node.args[0]
                lowered = attribute(module, holder.target)
                program = lowered.original_module
                body = unlifted(program.graph_module, Signature.of(program), recorder.keep)
                set_attribute(module, holder.target, body)
                node.op, node.target, node.args = "call_module", holder.target, node.args[1:]
                node.meta["delegate"] = lowered.backend_id
                module.graph.erase_node(holder)


class Edge(Dialect):
    """The edge dialect and those of the delegates."""

    def __init__(self) -> None:
        super().__init__(WAIVED)
        self._without_kernel: list[Any] = []

    def program(self, frame: Frame) -> Program:
        for _, module in graph_modules(frame.module):
            for node in module.graph.nodes:
                name = getattr(_torch.schema_of(node.target), "name", "")
                if name.startswith("tosa::") and node.target not in self._without_kernel:
                    self._without_kernel.append(node.target)  # Its kernel is a fake one.
                if name.endswith("_with_clamp"):
                    node.meta["fused_clamp"] = "inf for the largest double"
                if name == "dim_order_ops::_empty_dim_order" and "out" in node.kwargs:
                    node.meta["planned_empty"] = "its `out`"
                is_float = name.startswith("aten::") and not _MOVES.search(name)
                for key in _ANNOTATIONS:
                    if key in node.meta and not (node.meta[key] and is_float):
                        del node.meta[key]
        with contextlib.ExitStack() as stack:
            stack.enter_context(run_as("fused_clamp", _with_float_bounds))
            stack.enter_context(run_as("planned_empty", _its_out))
            for subject in (*_ANNOTATIONS, *self._without_kernel):
                stack.enter_context(run_as(subject, None))
            return super().program(frame)

    def policy(self, frame: Frame, given: Program, program: Program) -> Policy:
        """Edge operators copy where ATen's give views, and the runtime lays out its own memory."""
        requantizes = quantized_operators(given) != quantized_operators(program)
        min_snr = QUANTIZED_SNR if requantizes else None
        return Policy(True, False, min_snr, WAIVED)

    def learns_from(self, pipeline: Pipeline) -> bool:
        """A backend's operator that raises has a kernel for show, or for some arguments only."""
        known = len(self._without_kernel)
        for finding in (fault.finding for fault in pipeline.judged[-1].faults):
            is_unsound = finding.kind == "crash" or _NO_REFERENCE in (finding.op_name or "")
            if is_unsound and finding.node and finding.stage_index:
                body, name = pipeline.steps[finding.stage_index].program.find(finding.node)
                target = body.nodes[name].target
                schema = _torch.schema_of(target)
                is_foreign = schema and schema.name.partition("::")[0] not in _OWN_NAMESPACES
                if is_foreign and target not in self._without_kernel:
                    self._without_kernel.append(target)
        return len(self._without_kernel) > known


def to_edge(program: ExportedProgram) -> ExportedProgram:
    """A pass into the edge dialect. Like the backends, it lets operators outside core ATen in."""
    from executorch import exir

    if not may_decompose(program, _decomposed_operators()):
        program = copy.copy(program)
        vars(program)["run_decompositions"] = lambda _: program
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    with _torch.operators_listed_once():
        return exir.to_edge(program, compile_config=config).exported_program()


@functools.cache
def _decomposed_operators() -> set[Any]:
    """Less those copies of views that come back as they were."""
    from executorch.exir.tracer import _default_decomposition_table

    with _torch.operators_listed_once():
        table = set(_default_decomposition_table().keys())
    names = set(map(str, table))
    return {op for op in table if str(op).replace("_copy.", ".") in names}


def fused_activation(bounds: Any, op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """XNNPACK clamps the result to the bounds that `FuseActivationPass` leaves in `meta`."""
    result, limits = op(*args, **kwargs), [float(bounds.output_min), float(bounds.output_max)]
    if not result.is_floating_point():  # Clamping to a float would turn it into floats.
        whole = torch.iinfo(result.dtype)
        limits = [int(min(max(limit, whole.min), whole.max)) for limit in limits]
    return result.clamp(*limits)
