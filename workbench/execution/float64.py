"""Calling one node in float64, by whichever way its device leaves open."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from workbench import _torch
from workbench._torch.batching import whole_batch
from workbench.errors import raise_if_ours
from workbench.execution.calls import bound_call
from workbench.graph.effects import effects_of
from workbench.graph.modules import copy_module, graph_modules
from workbench.tensors.storage import Copier, rebase, whole_storage
from workbench.tensors.values import has_storage, is_packed, map_tensors, tensors_in

aten = torch.ops.aten

_CPU = torch.device("cpu")
_ATTENTION = {
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_fused_attention_overrideable,
}


class NoFloat64(Exception):
    """A node has no float64 form: no kernel on any device, and no decomposition."""


def _wide(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point and not is_packed(dtype) else dtype


def _place(device: torch.device, on_cpu: bool) -> torch.device:
    return _CPU if on_cpu or not _torch.has_float64(device) else device


def widen_tensor(tensor: Tensor, on_cpu: bool = False) -> Tensor:
    """In float64, with the same strides, and on the CPU if its own device has no float64."""
    tensor, device = whole_batch(tensor), _place(tensor.device, on_cpu)
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.device == device and _wide(tensor.dtype) == tensor.dtype:
        return tensor
    if not has_storage(tensor):
        return tensor.to(device).to(_wide(tensor.dtype))
    data = whole_storage(tensor, tensor.dtype).to(device).to(_wide(tensor.dtype))
    return rebase(tensor, data, data.dtype)


def widen_arguments(arguments: Any, on_cpu: bool = False) -> Any:
    def widen(item: Any) -> Any:
        if isinstance(item, torch.device):
            return _place(item, on_cpu)
        return _wide(item) if isinstance(item, torch.dtype) else item

    return torch.fx.node.map_aggregate(arguments, widen)


def widen_module(module: nn.Module, on_cpu: bool = False) -> nn.Module:
    copier = Copier()
    wide = copy_module(module, lambda tensor: copier(widen_tensor(tensor.detach(), on_cpu)))
    for _, graph_module in graph_modules(wide):
        for node in list(graph_module.graph.nodes):
            if node.target is aten._assert_tensor_metadata.default:
                graph_module.graph.erase_node(node)
            elif not isinstance(node.target, _torch.HigherOrderOperator):
                node.args, node.kwargs = widen_arguments((node.args, node.kwargs), on_cpu)
        graph_module.recompile()
    return wide


def call_in_float64(node: Node, inputs: dict[str, Any], module: Any, real: Any) -> Any:
    """`inputs` are wide already, and `real` is what the node really gave. Raises NoFloat64."""
    devices = [t.device for t in tensors_in([list(inputs.values()), real])]
    device = _place(next(filter(_torch.is_accelerator, devices), _CPU), False)
    for function, on_cpu in _ways(node, real, device):
        call = _prepared(node, inputs, module, function, on_cpu)
        try:
            value = call()
        except Exception as error:  # The operator's own refusal.
            raise_if_ours(error)
            continue
        results = tensors_in(value)
        if all(t.dtype == _wide(t.dtype) for t in results if t.numel()):
            return map_tensors(lambda t: t.to(device), value) if on_cpu else value
    raise NoFloat64


def _ways(
    node: Node, real: Any, device: torch.device
) -> Iterator[tuple[Callable[..., Any] | None, bool]]:
    """What to call in the node's place, if anything, and whether on the CPU."""
    operator = _torch.operator_of(node.target)
    family = operator and operator.overloadpacket
    if operator and family in _ATTENTION:
        yield partial(_attention, operator, real), False
    elif operator and family in (aten.rms_norm, aten._fused_rms_norm):
        yield partial(_with_default_eps, operator, tensors_in(real)[0].dtype), False
    yield None, False
    if decomposition := operator and _torch.decomposition_of(operator):
        yield decomposition, False
    if device != _CPU:
        yield None, True


def _prepared(
    node: Node, inputs: dict[str, Any], module: Any, function: Any, on_cpu: bool
) -> Callable[[], Any]:
    effects = effects_of(node)
    if on_cpu:
        inputs = map_tensors(partial(widen_tensor, on_cpu=True), inputs)
    elif effects.opaque or effects.writes or effects.may_write:
        inputs = map_tensors(Copier(), inputs)
    inputs = {
        k: widen_module(v, on_cpu) if isinstance(v, nn.Module) else v for k, v in inputs.items()
    }
    target = function if module is None else widen_module(module, on_cpu)
    is_wrapper = isinstance(node.target, _torch.HigherOrderOperator)  # Autocast keeps its dtype.
    rewrite = None if is_wrapper else partial(widen_arguments, on_cpu=on_cpu)
    return bound_call(node, inputs.__getitem__, target, rewrite)


def _attention(operator: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
    """Fused attention has no float64 kernel. What it saves for backward stays as it was."""
    given = _torch.arguments_by_name(operator, args, kwargs)
    query, key, value = given["query"], given["key"], given["value"]
    bias = given.get("attn_bias")
    if given.get("is_causal"):
        rows, columns = query.shape[-2], key.shape[-2]
        # Flash attention aligns the mask with the last key, and the others with the first.
        is_flash = operator.overloadpacket is aten._scaled_dot_product_flash_attention
        diagonal = columns - rows if is_flash else 0
        hidden = query.new_full((rows, columns), -torch.inf).triu(diagonal + 1)
        bias = hidden if bias is None else bias + hidden
    options = {"scale": given.get("scale"), "enable_gqa": query.shape[1] != key.shape[1]}
    result = aten._scaled_dot_product_attention_math(query, key, value, bias, **options)[0]
    laid_out = torch.empty_like(widen_tensor(real[0])).copy_(result)
    return laid_out, *map_tensors(widen_tensor, tuple(real[1:]))


def _with_default_eps(operator: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """The default depends on the dtype, and is part of the formula."""
    given = _torch.arguments_by_name(operator, args, kwargs)
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    if given.get("eps") is None:
        given["eps"] = eps
    return operator(**{"weight": None} | given)
