"""arange, mul, floor, index, ... (160 nodes for bicubic)  ->  upsample_bicubic2d(x, size, ...)

Decomposition leaves on each node the name of the operator that it came from. That only proposes a
replacement, since other passes may have been at the nodes. Upsampling is linear, so one random
input then shows whether the two compute the same.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.passes.support.editing import erase_unused, finish, rewrite
from workbench.passes.support.effects import is_pure
from workbench.passes.support.meta import require_meta, tensor_of
from workbench.passes.support.operators import aten, aten_name, graphs, is_metadata_check
from workbench.passes.support.strides import same_layout

_TAKEN_APART = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
)


def compose_upsampling(gm: GraphModule) -> GraphModule:
    """Put decomposed upsampling operators back together, if no size but the batch's is dynamic."""
    require_meta(gm)
    for graph in graphs(gm):
        for (name, _), nodes in _regions(graph).items():
            _compose(getattr(aten, name).default, nodes)
    return finish(gm)


def _regions(graph: Graph) -> dict[tuple[str, str], list[Node]]:
    """Nodes by the operator and the name of the node that they came from."""
    regions = defaultdict(list)
    for node in graph.nodes:
        sources = node.meta.get("from_node") if node.op == "call_function" else None
        while sources:
            namespace, name, *_ = f"{sources[0].target}.".split(".")
            if namespace == "aten" and name in _TAKEN_APART:
                regions[name, sources[0].name].append(node)
                break
            sources = sources[0].from_node
    return regions


def _compose(op: Any, nodes: list[Node]) -> None:
    checks = [node for node in nodes if is_metadata_check(node)]
    steps = [node for node in nodes if node not in checks and not node._erased]
    inputs = {source for node in steps for source in node.all_input_nodes}.difference(steps)
    if len(steps) < 2 or len(inputs) != 1 or not all(map(is_pure, steps)):
        return
    (source,), last = inputs, steps[-1]
    x, result = tensor_of(source), tensor_of(last)
    if x is None or result is None or x.is_meta or x.dtype != result.dtype:
        return
    if not all(isinstance(n, int) for n in (*x.shape[1:], *x.stride(), *result.shape[1:])):
        return
    if not _runs_unbroken(steps) or ("nearest" not in op.name() and not x.is_floating_point()):
        return
    probe = _probe(x)
    expected = _run(steps, {source: probe})
    for options in _candidates(op, steps, list(result.shape[2:])):
        if _reproduces(op, probe, options, expected):
            for check in checks:
                check.graph.erase_node(check)
            rewrite(last, op, source, *options)
            erase_unused(*steps)
            return


def _runs_unbroken(steps: list[Node]) -> bool:
    """Whether nothing between the steps could write to what they read."""
    node = steps[0]
    while node is not steps[-1]:
        node = node.next
        if not (is_pure(node) or is_metadata_check(node)):
            return False
    return True


def _probe(x: Tensor) -> Tensor:
    """Numbers below 100, in the dim order of `x`."""
    shape = (1, *x.shape[1:])
    numbers = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    pattern = torch.empty_strided(shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.empty_like(pattern, device=x.device).copy_(numbers * 100)


def _run(steps: list[Node], values: dict[Node, Any]) -> Tensor:
    for node in steps:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[steps[-1]]


def _candidates(op: Any, steps: list[Node], size: list[int]) -> Iterator[tuple[Any, ...]]:
    """The arguments after `x` that the operator may have had."""
    corners = () if "nearest" in op.name() else (False,)
    yield size, *corners
    if corners:
        yield size, True
    strides = [_stride_of(node) for node in steps if aten_name(node) == "arange"]
    if len(strides) == len(size) and all(strides):
        yield size, *corners, *(1 / stride for stride in strides)


def _stride_of(node: Node) -> float:
    """The number that an axis's output indices are multiplied by, or 0."""
    while node.target is not aten.mul.Tensor:
        users = [user for user in node.users if user.users]
        if len(users) != 1:
            return 0
        (node,) = users
    return node.args[1] if isinstance(node.args[1], (int, float)) else 0


def _reproduces(op: Any, probe: Tensor, options: tuple[Any, ...], expected: Tensor) -> bool:
    try:
        actual = op(probe, *options)
    except RuntimeError:  # The nodes no longer give a result that the operator could.
        return False
    if actual.shape != expected.shape or not same_layout(actual, expected):
        return False
    if "nearest" in op.name():
        return torch.equal(actual, expected)
    # A coordinate's rounding error grows with the length of its axis.
    coordinates = torch.finfo(torch.promote_types(probe.dtype, torch.float32)).eps
    slack = 8 * torch.finfo(probe.dtype).eps + 2 * coordinates * sum(probe.shape[2:])
    return torch.allclose(actual, expected, rtol=0, atol=100 * slack)
