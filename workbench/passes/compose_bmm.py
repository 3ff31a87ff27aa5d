"""view(bmm(view(expand(a)), view(expand(b))))  ->  bmm(a, b) at rank 3, and matmul(a, b) above"""

import itertools

from torch import Tensor
from torch.fx import GraphModule, Node

from workbench.passes.support.editing import finish, rewrite
from workbench.passes.support.effects import Memory
from workbench.passes.support.meta import all_equal, equal, require_meta, tensor_of
from workbench.passes.support.operators import RESHAPES, aten, calls, first_input, graphs


def compose_bmm(gm: GraphModule) -> GraphModule:
    """Put a batched product that export took apart back together."""
    require_meta(gm)
    for graph in graphs(gm):
        memory = Memory(graph)
        for bmm in calls(graph, aten.bmm.default):
            if len(bmm.users) == 1 and len(bmm.args) == 2 and tensor_of(bmm) is not None:
                _compose(bmm, memory)
    return finish(gm)


def _compose(bmm: Node, memory: Memory) -> None:
    [last] = bmm.users
    result = tensor_of(last)
    if last.target not in RESHAPES or result is None:
        return
    if not all_equal(result.shape[-2:], bmm.meta["val"].shape[-2:]):
        return
    forms = [_earlier_forms(operand, result, memory) for operand in bmm.args]  # type: ignore[arg-type]
    for left, right in itertools.product(*map(reversed, forms)):
        a, b = left.meta["val"], right.meta["val"]
        if _broadcast_to(result, a, b):
            is_bmm = a.dim() == b.dim() == 3 and equal(a.shape[0], b.shape[0])
            rewrite(last, aten.bmm.default if is_bmm else aten.matmul.default, left, right)
            return


def _earlier_forms(operand: Node, result: Tensor, memory: Memory) -> list[Node]:
    """The operand before its batch dims were flattened, then before each copy and broadcast."""
    if operand.target not in RESHAPES or tensor_of(operand) is None:
        return []
    matrix = operand.meta["val"].shape[-2:]
    forms: list[Node] = []
    reader = operand
    while True:
        node = first_input(reader)
        value = tensor_of(node)
        if value is None or not all_equal(value.shape[-2:], matrix):
            return forms
        if not forms and not all_equal(value.shape[:-2], result.shape[:-2]):
            return forms
        if memory.is_written(reader, after=reader) or memory.is_written(node, after=reader):
            return forms
        forms.append(node)
        if node.target not in (aten.clone.default, aten.expand.default):
            return forms
        reader = node


def _broadcast_to(result: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether the batch dims of the operands still add up to those of the result."""
    return all(
        any(t.dim() >= -dim and equal(t.shape[dim], result.shape[dim]) for t in (a, b))
        for dim in range(-result.dim(), -2)
    )
