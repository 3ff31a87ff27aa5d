"""What ExecuTorch's graphs mean, where eager execution would make something else of them."""

import copy
import functools
import math
import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from workbench.plugins import Dialect, may_decompose

# Integer kernels and fused rescaling move results by a step of the quantization.
_QUANTIZED_SNR = 20.0
_QUANTIZED = re.compile(r"quant|qparams|^cortex_m::|_q(cs|s|d?\d)|::q\d")
_OWN_NAMESPACES = ("aten", "prims", "dim_order_ops", "quantized_decomposed")
# Their Python kernels are for tracing, and disagree with the stock passes on correct models.
_NO_REFERENCE = "cadence::quantized_"
_MOVES = re.compile(r"(view|permute|squeeze|transpose|slice|select|expand|alias)_copy|clone")
# They turn a float operator into an integer one.
_ANNOTATIONS = "input_qparams", "output_qparams"


def _nodes(root: GraphModule) -> list[Node]:
    modules = (each for each in root.modules() if isinstance(each, GraphModule))
    return [node for module in modules for node in module.graph.nodes]


def _schema_name(operator: Any) -> str:
    return getattr(getattr(operator, "_schema", None), "name", "")


def quantized_operators(module: GraphModule) -> Counter[str]:
    return Counter(filter(_QUANTIZED.search, (_schema_name(n.target) for n in _nodes(module))))


def _with_float_bounds(_: Any, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a Vulkan clamp with `inf` in place of the largest double, which eager refuses."""
    is_huge = (isinstance(each, float) and abs(each) == sys.float_info.max for each in args)
    bounded = (each * math.inf if huge else each for each, huge in zip(args, is_huge, strict=True))
    return op(*bounded, **kwargs)


def _its_out(*_: Any, out: Tensor, **__: Any) -> Tensor:
    """The out variant of `empty` has nothing to do. Its Python kernel raises for any dim order."""
    return out


def open_delegates(root: GraphModule, as_module: Callable[..., GraphModule]) -> None:
    """Make each delegate a call of the graph that it was given. Its payload is judged apart."""
    for module in [each for each in root.modules() if isinstance(each, GraphModule)]:
        for node in module.graph.nodes:
            if getattr(node.target, "__name__", "") == "executorch_call_delegate":
                holder: Any = node.args[0]
                lowered = module.get_submodule(holder.target)
                module.add_submodule(holder.target, as_module(lowered.original_module))
                node.op, node.target, node.args = "call_module", holder.target, node.args[1:]
                node.meta["delegate"] = lowered.backend_id
                module.graph.erase_node(holder)


class Edge(Dialect):
    """The edge dialect and those of the delegates."""

    def run_as(self, module: GraphModule) -> dict[Any, Any]:
        rules: dict[Any, Any] = {"fused_clamp": _with_float_bounds, "planned_empty": _its_out}
        rules |= dict.fromkeys(_ANNOTATIONS)
        for node in _nodes(module):
            name = _schema_name(node.target)
            if name.startswith("tosa::"):
                rules[node.target] = None  # Its kernel is a fake one.
            if name.endswith("_with_clamp"):
                node.meta["fused_clamp"] = "inf for the largest double"
            if name == "dim_order_ops::_empty_dim_order" and "out" in node.kwargs:
                node.meta["planned_empty"] = "its `out`"
            is_float = name.startswith("aten::") and not _MOVES.search(name)
            for key in _ANNOTATIONS:
                if key in node.meta and not (node.meta[key] and is_float):
                    del node.meta[key]
        return rules

    def min_snr(self, before: GraphModule, after: GraphModule | None) -> float | None:
        left = Counter[str]() if after is None else quantized_operators(after)
        return _QUANTIZED_SNR if quantized_operators(before) != left else None

    def inputs_after(self, pass_: Any, inputs: list[Any]) -> list[Any] | None:
        """Two passes leave quantizing the inputs, and dequantizing the outputs, to the caller."""
        passes = sys.modules.get("executorch.exir.passes.quantize_io_pass")
        if passes is None or not isinstance(pass_, (passes.QuantizeInputs, passes.QuantizeOutputs)):
            return None
        for index, arguments in getattr(pass_, "quant_args", {}).items():
            quantize = torch.ops.quantized_decomposed.quantize_per_tensor
            inputs[index] = quantize(inputs[index], *arguments)
        return inputs

    def is_unreliable(self, operator: Any, has_raised: bool) -> bool:
        """A backend's operator that raises has a kernel for show, or for some arguments only."""
        name = _schema_name(operator)
        is_foreign = name.partition("::")[0] not in ("", *_OWN_NAMESPACES)
        return is_foreign and (has_raised or name.startswith(_NO_REFERENCE))


def to_edge(program: ExportedProgram) -> ExportedProgram:
    """A pass into the edge dialect. Like the backends, it lets operators outside core ATen in."""
    from executorch import exir

    if not may_decompose(program, _decomposed_operators()):
        program = copy.copy(program)
        vars(program)["run_decompositions"] = lambda _: program
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    return exir.to_edge(program, compile_config=config).exported_program()


@functools.cache
def _decomposed_operators() -> set[Any]:
    """The operators that `to_edge` decomposes, less view copies that come back unchanged."""
    from executorch.exir.tracer import _default_decomposition_table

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
