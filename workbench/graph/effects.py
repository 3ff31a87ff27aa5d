"""What a node may do besides return a value."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from workbench import _torch, operator_facts
from workbench.graph.program import named_arguments
from workbench.tensors.storage import whole_storage
from workbench.tensors.values import is_packed


@dataclass(frozen=True)
class Effects:
    """What a run must watch for when it calls a node."""

    opaque: bool = False  # Not torch's own: it may write to any input and hold state.
    writes: tuple[str, ...] = ()  # Arguments, by name.
    may_write: tuple[str, ...] = ()
    may_draw: bool = False
    uninitialised: bool = False


_OPAQUE = Effects(opaque=True, may_draw=True)


def effects_of(node: Node) -> Effects:
    if node.op != "call_function":
        return _OPAQUE
    if (overload := _torch.operator_of(node.target)) is not None:
        return _operator_effects(overload)
    return Effects() if node.target is operator.getitem else _OPAQUE


@functools.cache
def _operator_effects(target: Any) -> Effects:
    return Effects(
        opaque=target.namespace not in ("aten", "prims"),
        writes=operator_facts.declared_writes(target),
        may_write=operator_facts.undeclared_writes(target),
        may_draw=operator_facts.may_draw(target),
        uninitialised=operator_facts.is_uninitialised(target),
    )


def is_collective(node: Node) -> bool:
    """Whether a node exchanges tensors with other ranks, or waits for that."""
    namespace = getattr(_torch.operator_of(node.target), "namespace", "")
    return "c10d" in namespace or namespace == "_dtensor"


def inputs_named(node: Node, arguments: tuple[str, ...]) -> list[str]:
    """The nodes that are passed as the given arguments."""
    found: list[str] = []
    if arguments:
        given = named_arguments(node)
        torch.fx.map_arg([given.get(name) for name in arguments], lambda n: found.append(n.name))
    return found


def is_blank(node: Node) -> bool:
    """Whether a node only provides memory, as `empty` does, or whatever makes an `out` argument."""

    def only_writes(user: Node) -> bool:
        if user.target is operator.getitem:
            return is_blank(user)
        outs = tuple(name for name in effects_of(user).writes if name in user.kwargs)
        return node.name in inputs_named(user, outs) and node not in user.args

    is_out = node.op == "call_function" and bool(node.users) and all(map(only_writes, node.users))
    return is_out or effects_of(node).uninitialised


def needs_data(node: Node, error: Exception) -> bool:
    """Whether a failure on the meta device says nothing of how the node does on a real one."""
    tags = getattr(_torch.operator_of(node.target), "tags", ())
    by_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(tags)
    is_indexing = getattr(node.target, "overloadpacket", None) is torch.ops.aten.index
    # The shape of an indexing depends on data only if it is by a mask.
    return isinstance(error, NotImplementedError) or (bool(by_data) and not is_indexing)


def poison(tensor: torch.Tensor) -> None:
    """Make uninitialised memory the same in every run, and a read of it easy to see."""
    if is_packed(tensor.dtype):  # It has no `fill_`.
        whole_storage(tensor).fill_(255)
    elif tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)
