"""split_with_sizes(x, [4, 4, 2], dim)  ->  chunk(x, 3, dim)"""

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from workbench.passes.support.editing import finish, rewrite
from workbench.passes.support.meta import equal, require_meta, tensor_of
from workbench.passes.support.operators import arguments, aten, calls, first_input, graphs


def compose_chunk(gm: GraphModule) -> GraphModule:
    """Turn a split into `chunk` where that cuts at the same places."""
    require_meta(gm)
    for graph in graphs(gm):
        for split in calls(graph, aten.split_with_sizes.default, aten.split.Tensor):
            if count := _chunks(split):
                rewrite(
                    split, aten.chunk.default, first_input(split), count, arguments(split)["dim"]
                )
    return finish(gm)


def _chunks(split: Node) -> int | None:
    whole, parts = tensor_of(first_input(split)), split.meta.get("val")
    if whole is None or not isinstance(parts, (list, tuple)) or len(parts) < 2:
        return None
    dim, count = arguments(split)["dim"], len(parts)
    *full, rest = [part.shape[dim] for part in parts]
    size = whole.shape[dim]
    length = (size + count - 1) // count
    if not all(equal(part, length) for part in full) or equal(length, 0):
        return None
    # `chunk` returns fewer parts rather than an empty one.
    fills_all = statically_known_true(rest > 0) or equal((size + length - 1) // length, count)
    return count if fills_all else None
