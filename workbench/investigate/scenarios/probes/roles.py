"""What an input is for, which decides the values that it may legally take."""

import operator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.tensors.values import is_inexact, is_packed, is_plain, leaves, tensors_in

aten = torch.ops.aten
Role = Literal["real", "mask", "integer", "index", "wrapping index"]
MASKED_OUT = -1e4  # An additive mask holds zeros and numbers below this.

# These take any integer, as do pointwise operators and views.
_ARITHMETIC = {
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.cumsum, aten.sort),
    *(aten.cat, aten.stack, aten.flip, aten.clone, aten._to_copy, aten.to, aten.type_as),
    *(aten.floor_divide, aten.where, aten.argmax, aten.argmin, aten.matmul, aten.mm),
    *(aten._assert_tensor_metadata, aten.sym_size),
}
_LOOKUPS = (aten.index.Tensor, aten.index_select.default, aten.gather.default)
_WRAPPING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


def role_of(name: str, program: Program, run: Run) -> Role | None:
    """None for an input whose values are left alone."""
    value = run.steps[name].value
    if not isinstance(value, Tensor) or not is_plain(value) or value.is_meta or not value.numel():
        return None
    if not _has_arithmetic(value.dtype):
        return None
    if value.dtype == torch.bool or _holds_two_mask_values(value):
        return "mask"
    if value.is_floating_point():
        return "real"
    node = program.nodes[name]
    if _is_only_computed_with(node, run):
        return "integer"
    wraps = all(user.target in _WRAPPING and user.args[0] is not node for user in node.users)
    return "wrapping index" if wraps else "index"


def _has_arithmetic(dtype: torch.dtype) -> bool:
    """Whether torch has the kernels that make variants. Complex numbers have no order."""
    is_narrow = dtype.is_floating_point and dtype.itemsize == 1
    is_unsigned = dtype in (torch.uint16, torch.uint32, torch.uint64)
    return not (dtype.is_complex or is_packed(dtype) or is_narrow or is_unsigned)


def _holds_two_mask_values(value: Tensor) -> bool:
    if not value.is_floating_point():
        return bool(((value == 0) | (value == 1)).all() and value.any())
    numbers = value.float()
    others = numbers[numbers != 0]
    has_both = 0 < others.numel() < value.numel()
    return has_both and bool((others <= MASKED_OUT).all() or (others == 1).all())


def _is_only_computed_with(start: Node, run: Run) -> bool:
    """Whether no integer that depends on this input can become an index or a size."""
    pending, seen = [start], set[Node]()
    while pending:
        source = pending.pop()
        for user in source.users:
            is_table = user.target in _LOOKUPS and source not in leaves(user.args[1:])
            if not (user.op == "output" or is_table or _takes_any_integer(user.target)):
                return False
            if user in seen:
                continue
            seen.add(user)
            results = tensors_in(run.steps[user.name].value)
            if any(not is_inexact(t) and t.dtype != torch.bool for t in results):
                pending.append(user)
    return True


def _takes_any_integer(target: Any) -> bool:
    if not isinstance(target, _torch.OpOverload):
        return target is operator.getitem
    pointwise = torch.Tag.pointwise in target.tags
    return pointwise or target.is_view or target.overloadpacket in _ARITHMETIC
