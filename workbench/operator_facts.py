"""What an operator does besides return a value, for both the engine and the passes."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload

_UNINITIALISED = frozenset(
    ["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"]
)
# Normalisation operators update these while training, and most of their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")


def is_uninitialised(op: OpOverload) -> bool:
    """Whether the result is sure to be a plain tensor of memory that nothing has written."""
    return op.namespace == "aten" and op.overloadpacket.__name__ in _UNINITIALISED


def may_be_uninitialised(op: OpOverload) -> bool:
    """Also true of quantized tensors, and of what other dialects call `empty`."""
    return "empty" in op.name()


@functools.cache
def declared_writes(op: OpOverload) -> tuple[str, ...]:
    """The arguments that the schema marks as written."""
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


@functools.cache
def undeclared_writes(op: OpOverload) -> tuple[str, ...]:
    """The arguments that some calls write to, whatever the schema says."""
    return tuple(a.name for a in op._schema.arguments if a.name in _STATISTICS)


def updates_statistics(op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    """Whether a call of an ATen operator makes its undeclared writes."""
    trains = arguments.get("training", arguments.get("use_input_stats", True))
    return op.namespace == "aten" and "no_training" not in op.name() and bool(trains)


def may_draw(op: OpOverload) -> bool:
    """Whether any call may draw random numbers. Outside ATen, some do so without the tag."""
    return op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags


def draws(op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    """Whether the operator is tagged as random, and no argument of the call turns that off."""
    switches = (arguments.get(name) for name in ("train", "training", "dropout_p"))
    is_off = any(isinstance(switch, (int, float)) and not switch for switch in switches)
    return torch.Tag.nondeterministic_seeded in op.tags and not is_off
