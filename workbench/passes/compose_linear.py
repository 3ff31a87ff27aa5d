"""view(addmm(bias, view(x), permute(w)))  ->  linear(x, w, bias)"""

from torch.fx import GraphModule, Node

from workbench.passes.support.editing import finish, insert, rewrite
from workbench.passes.support.effects import Memory
from workbench.passes.support.meta import all_equal, equal, require_meta, tensor_of
from workbench.passes.support.operators import (
    RESHAPES,
    arguments,
    aten,
    calls,
    first_input,
    graphs,
)
from workbench.passes.support.strides import is_ambiguous, is_contiguous, same_strides

_OPERANDS: dict[object, tuple[str, str]] = {
    aten.addmm.default: ("mat1", "mat2"),
    aten.mm.default: ("self", "mat2"),
    aten.matmul.default: ("self", "other"),
}


def compose_linear(gm: GraphModule) -> GraphModule:
    """Turn a product with a transposed matrix, and the reshapes and bias around it, into `linear`.

    A weight that is stored the other way round, as GPT-2's are, gets a transpose where that saves
    the reshapes. `fold_constants` takes it out.
    """
    require_meta(gm)
    for graph in graphs(gm):
        memory = Memory(graph)
        for product in calls(graph, *_OPERANDS):
            _compose(product, memory)
    return finish(gm)


def _compose(product: Node, memory: Memory) -> None:
    given = arguments(product)
    x, matrix = (given[name] for name in _OPERANDS[product.target])
    if any(tensor_of(node) is None for node in (product, x, matrix)):
        return
    if matrix.meta["val"].dim() != 2 or x.meta["val"].dim() < 2:
        return
    bias = given["self"] if product.target is aten.addmm.default else None
    if bias is not None and not (given["beta"] == given["alpha"] == 1 and _is_bias(bias, product)):
        return

    last, read = product, [x, matrix, bias]
    if unflattened := _unflattened(x, product):
        x, last = first_input(x), unflattened
    if bias is None and (added := _added_bias(last)):
        last, bias = added
    is_transposed = _is_transpose(matrix)
    if not is_transposed and not (unflattened and matrix.op == "get_attr"):
        return
    # `linear` reads its operands later than the nodes that it replaces did.
    if any(memory.is_written(node, after=node) for node in [*read, bias] if node is not None):
        return
    weight = first_input(matrix) if is_transposed else insert(last, aten.t.default, matrix)
    rewrite(last, aten.linear.default, x, weight, *([] if bias is None else [bias]))


def _is_transpose(node: Node) -> bool:
    given = arguments(node)
    if node.target is aten.permute.default:
        return [dim % 2 for dim in given["dims"]] == [1, 0]
    if node.target is aten.transpose.int:
        return bool((given["dim0"] - given["dim1"]) % 2)
    return node.target is aten.t.default


def _is_bias(node: object, product: Node) -> bool:
    bias, result = tensor_of(node), product.meta["val"]
    if bias is None or bias.dtype != result.dtype:
        return False
    return bias.dim() == 1 and equal(bias.shape[0], result.shape[-1])


def _unflattened(x: Node, product: Node) -> Node | None:
    """The reshape that gives the product the leading dims that were flattened in `x`."""
    if x.target not in RESHAPES or len(product.users) != 1:
        return None
    [user] = product.users
    before, after = tensor_of(first_input(x)), tensor_of(user)
    if user.target not in RESHAPES or before is None or after is None or not before.dim():
        return None
    keeps_features = equal(before.shape[-1], x.meta["val"].shape[-1])
    restores = all_equal(after.shape, [*before.shape[:-1], product.meta["val"].shape[-1]])
    return user if keeps_features and restores else None


def _added_bias(product: Node) -> tuple[Node, Node] | None:
    if len(product.users) != 1:
        return None
    [add] = product.users
    given, total = arguments(add), tensor_of(add)
    if add.target is not aten.add.Tensor or given["alpha"] != 1 or total is None:
        return None
    bias = given["other"] if given["self"] is product else given["self"]
    if bias is product or not _is_bias(bias, product) or not is_contiguous(total):
        return None
    if is_ambiguous(total) and not same_strides(total, product.meta["val"]):
        return None
    return add, bias
