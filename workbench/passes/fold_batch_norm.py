"""batch_norm(conv(x, w, b))  ->  conv(x, w * scale, (b - mean) * scale + beta)"""

import operator

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from workbench.passes.support.editing import (
    dropping_unread_attributes,
    erase_unused,
    finish,
    insert_attribute,
    replace,
    set_values,
)
from workbench.passes.support.effects import Memory, is_pure
from workbench.passes.support.meta import fake_beside, is_plain, require_meta, tensor_of
from workbench.passes.support.operators import arguments, aten, aten_name, attribute, calls
from workbench.passes.support.relayout import CONVOLUTIONS, Relayout

_NORMS = (
    aten.batch_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit_no_training.default,
)
_LAYERS = CONVOLUTIONS | {"conv1d", "conv_transpose1d", "linear"}


def fold_batch_norm(gm: GraphModule) -> GraphModule:
    """Fold an inference batch norm into the convolution or `linear` that only it reads.

    The weights must be attributes that nothing writes to. They are replaced, never edited.
    """
    require_meta(gm)
    memory = Memory(gm.graph)
    with dropping_unread_attributes(gm):
        for norm in calls(gm.graph, *_NORMS):
            _fold(norm, memory)
    return finish(gm)


def _fold(norm: Node, memory: Memory) -> None:
    layer, result = arguments(norm)["input"], _result_of(norm)
    if arguments(norm).get("training") or aten_name(layer) not in _LAYERS or len(layer.users) > 1:
        return
    if result is None or any(tensor_of(n) is None for n in (result, layer)) or not is_pure(layer):
        return
    own = _weights(layer, ("weight", "bias"), memory)
    statistics = _weights(norm, ("running_mean", "running_var", "weight", "bias"), memory)
    if own is None or statistics is None or "running_var" not in statistics:
        return
    # Batch norm scales dim 1. Without a batch dim, or at another rank, that is not the channels.
    if layer.meta["val"].dim() != own["weight"].dim():
        return
    # The native forms take statistics of any shape, and read them as if they were one per channel.
    channels = layer.meta["val"].shape[1:2]
    if any(tensor.shape != channels for tensor in statistics.values()):
        return
    folded = _folded(layer, own, statistics, arguments(norm)["eps"])
    relayout = Relayout(memory)
    if folded is None or not relayout.follow({result: layer.meta["val"]}):
        return

    old = layer.all_input_nodes
    given = arguments(layer)
    prefix = str(given["weight"].target).removesuffix(".weight").replace(".", "_")
    for name, tensor in folded.items():
        fake = fake_beside(tensor, layer)
        given[name] = insert_attribute(layer, f"folded_{prefix}_{name}", tensor, fake)
    layer.args, layer.kwargs = (
        tuple(given.values())[: max(len(layer.args), 3)],
        {name: given[name] for name in layer.kwargs if name not in ("input", "weight", "bias")},
    )
    set_values(relayout.values, but=[result])
    erase_unused(*old, *(norm.users if result is not norm else ()))
    replace(result, layer)


def _result_of(norm: Node) -> Node | None:
    if norm.target is aten.batch_norm.default:
        return norm
    read = [user for user in norm.users if user.users or user.op == "output"]
    only_first = len(read) == 1 and read[0].target is operator.getitem and read[0].args[1] == 0
    return read[0] if only_first else None


def _weights(node: Node, names: tuple[str, ...], memory: Memory) -> dict[str, Tensor] | None:
    """The named arguments that are given, or None unless all of them are constant and hold data."""
    found = {}
    for name in names:
        if (source := arguments(node)[name]) is None:
            continue
        if source.op != "get_attr" or memory.is_written(source):
            return None
        found[name] = tensor = attribute(source)
        if not is_plain(tensor) or tensor.is_meta or isinstance(tensor, FakeTensor):
            return None
    return found


@torch.no_grad()
def _folded(
    layer: Node, own: dict[str, Tensor], statistics: dict[str, Tensor], eps: float
) -> dict[str, Tensor] | None:
    """The new weight and bias, in float64 so that they round once. Not every GPU has that."""
    weight, given = own["weight"], arguments(layer)
    norm = {name: tensor.cpu().double() for name, tensor in statistics.items()}
    scale = (norm["running_var"] + eps).rsqrt() * norm.get("weight", 1.0)
    shift = own["bias"].cpu().double() if "bias" in own else 0.0
    bias = (shift - norm["running_mean"]) * scale + norm.get("bias", 0.0)

    if given.get("transposed") or aten_name(layer).startswith("conv_transpose"):
        # The weight is (in, out / groups, ...), and each group has its own rows.
        per_group = scale.view(given["groups"], -1)
        scale = per_group.repeat_interleave(len(weight) // given["groups"], dim=0)
    scale = scale.view(*scale.shape, *[1] * (weight.dim() - scale.dim()))

    folded = {
        "weight": torch.empty_like(weight).copy_((weight.cpu() * scale).to(weight.dtype)),
        "bias": bias.to(weight.dtype).to(weight.device),
    }
    if not all(tensor.isfinite().all() for tensor in folded.values()):  # Half precision overflows.
        return None
    if isinstance(weight, nn.Parameter):
        return {name: nn.Parameter(t, weight.requires_grad) for name, t in folded.items()}
    return folded
