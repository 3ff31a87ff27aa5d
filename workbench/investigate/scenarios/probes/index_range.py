"""How large an index input may be, read from the tables that it selects from."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.graph.run import Run
from workbench.tensors.values import is_plain, leaves, tensors_in

aten = torch.ops.aten
_KEEP_NUMBERS = {aten.clone, aten._to_copy, aten.to, aten.flip, aten.repeat}
_READ_NO_NUMBERS = {
    *(aten.sym_size, aten._assert_tensor_metadata),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones),
}
_COMPARE = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}


def index_limit(inputs: list[Node], run: Run) -> int | None:
    """The least number that is too large for these inputs. None if any use of them is unknown."""
    limits, pending = [], list(inputs)
    while pending:
        source = pending.pop()
        for user in source.users:
            family = getattr(user.target, "overloadpacket", None)
            if user.op == "output" or family in _READ_NO_NUMBERS or family in _COMPARE:
                continue
            if _passes_numbers_on(user, source, run):
                pending.append(user)
            elif (rows := _rows_selected_from(user, source, run)) is not None:
                limits.append(rows)
            else:
                return None
    return min(limits, default=None)


def _passes_numbers_on(user: Node, source: Node, run: Run) -> bool:
    op = user.target
    if not isinstance(op, _torch.OpOverload) or op is aten.view.dtype:
        return False
    is_wide = all(t.dtype in (torch.int32, torch.int64) for t in tensors_in(_value(user, run)))
    keeps = op.is_view or op.overloadpacket in _KEEP_NUMBERS
    return keeps and is_wide and user.all_input_nodes[0] is source


def _rows_selected_from(user: Node, source: Node, run: Run) -> int | None:
    arguments: tuple[Any, ...] = user.args
    if not arguments or source in leaves(arguments[0]):
        return None
    if user.target is aten.embedding.default:
        dims = [0]
    elif user.target in (aten.index_select.default, aten.gather.default):
        dims = [arguments[1]]
    elif user.target is aten.index.Tensor:
        others = [_value(index, run) for index in arguments[1] if index is not None]
        # A mask takes up several dims, which shifts those after it.
        if any(index.dtype in (torch.bool, torch.uint8) for index in others):
            return None
        dims = [dim for dim, index in enumerate(arguments[1]) if index is source]
    else:
        return None
    table = _value(arguments[0], run)
    if not isinstance(table, Tensor) or not is_plain(table) or not table.dim():
        return None
    return min(table.shape[dim] for dim in dims)


def _value(node: Node, run: Run) -> Any:
    return run.steps[node.name].value
