"""What a node may do besides return a value."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from workbench import _torch
from workbench.graph.program import named_arguments

aten = torch.ops.aten
_UNINITIALISED = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
# Normalisation operators update these while training, and their schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var")


@dataclass(frozen=True)
class Effects:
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
    schema = _torch.schema_of(target)
    arguments = schema.arguments if schema else []
    foreign = target.namespace not in ("aten", "prims")
    return Effects(
        opaque=foreign,
        writes=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        may_write=tuple(a.name for a in arguments if a.name in _UNDECLARED_WRITES),
        # Some prims draw without the tag.
        may_draw=target.namespace != "aten" or torch.Tag.nondeterministic_seeded in target.tags,
        uninitialised=target.overloadpacket in _UNINITIALISED,
    )


def inputs_named(node: Node, arguments: tuple[str, ...]) -> list[str]:
    """The nodes that are passed as the given arguments."""
    found: list[str] = []
    if arguments:
        given = named_arguments(node)
        torch.fx.map_arg([given.get(name) for name in arguments], lambda n: found.append(n.name))
    return found


def needs_data(node: Node, error: Exception) -> bool:
    """Whether a failure on the meta device says nothing of how the node does on a real one."""
    tags = getattr(_torch.operator_of(node.target), "tags", ())
    by_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(tags)
    is_indexing = getattr(node.target, "overloadpacket", None) is aten.index  # Only by a mask.
    return isinstance(error, NotImplementedError) or (bool(by_data) and not is_indexing)


def poison(tensor: torch.Tensor) -> None:
    """Make uninitialised memory the same in every run, and a read of it easy to see."""
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)
