"""A solution to each puzzle of the course. Each reads as a lesson, with no helper of its own."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from workbench.puzzles.tools import alike, arguments, calls, emit, escapes, is_call, replace, val

aten = torch.ops.aten


def drop_times_one(gm: GraphModule) -> None:
    for node in calls(gm, aten.mul.Tensor):
        x, factor = arguments(node).values()
        # `counts * 1.0` is a cast, and any product is a dense copy that the caller may write to.
        if factor == 1 and alike(x, node) and not escapes(node):
            replace(node, x)


def sub_to_add(gm: GraphModule) -> None:
    for node in calls(gm, aten.sub.Tensor):
        x, other, alpha = arguments(node).values()
        if not isinstance(other, Node):
            replace(node, emit(node, aten.add.Tensor, x, -other, alpha=alpha))


def square_to_mul(gm: GraphModule) -> None:
    for node in calls(gm, aten.pow.Tensor_Scalar):
        x, exponent = arguments(node).values()
        # 2 == 2.0, but integers to the power of 2.0 are floats.
        if exponent == 2 and alike(x, node):
            replace(node, emit(node, aten.mul.Tensor, x, x))


def div_to_mul(gm: GraphModule) -> None:
    for node in calls(gm, aten.div.Tensor):  # The overload with a `rounding_mode` also rounds.
        x, divisor = arguments(node).values()
        if not isinstance(divisor, Node) and divisor != 0:
            replace(node, emit(node, aten.mul.Tensor, x, 1 / divisor))


def cancel_transposes(gm: GraphModule) -> None:
    for node in calls(gm, aten.transpose.int):
        inner, *dims = arguments(node).values()
        if is_call(inner, aten.transpose.int):
            x, *others = arguments(inner).values()
            rank = max(val(x).dim(), 1)  # A tensor of rank 0 takes the dims 0 and -1.
            if {dim % rank for dim in dims} == {dim % rank for dim in others}:
                replace(node, x)


def drop_clones(gm: GraphModule) -> None:
    for node in calls(gm, aten.clone.default):
        x = arguments(node)["self"]
        # A view further down may need the clone's strides.
        if alike(x, node) and not escapes(node):
            replace(node, x)


def merge_clamps(gm: GraphModule) -> None:
    for node in calls(gm, aten.clamp.default):
        inner, low, high = arguments(node).values()
        if not is_call(inner, aten.clamp.default) or not val(inner).is_floating_point():
            continue
        x, *bounds = arguments(inner).values()
        lows = [bound for bound in (low, bounds[0]) if bound is not None]
        highs = [bound for bound in (high, bounds[1]) if bound is not None]
        # Of ranges that do not meet, the outer one decides.
        if alike(x, node) and all(a <= b for a in lows for b in highs):
            merged = max(lows, default=None), min(highs, default=None)
            replace(node, emit(node, aten.clamp.default, x, *merged))


def flatten_cats(gm: GraphModule) -> None:
    for node in calls(gm, aten.cat.default):
        tensors, dim = arguments(node).values()
        rank, parts = val(node).dim(), list[Any]()
        for part in tensors:
            # An inner cat of another dtype rounds, and one along another dim is no part of this.
            is_flat = is_call(part, aten.cat.default) and val(part).dtype == val(node).dtype
            is_flat = is_flat and (arguments(part)["dim"] - dim) % rank == 0
            parts += part.args[0] if is_flat else [part]
        if parts != tensors and alike(flat := emit(node, aten.cat.default, parts, dim), node):
            replace(node, flat)


def fuse_silu(gm: GraphModule) -> None:
    for node in calls(gm, aten.mul.Tensor):
        a, b = arguments(node).values()
        for x, gate in ((a, b), (b, a)):
            # The sigmoid may have other readers, so it stays. SiLU has no kernel for integers.
            if is_call(gate, aten.sigmoid.default) and gate.args[0] is x and alike(x, node):
                replace(node, emit(node, aten.silu.default, x))
                break


def fuse_addmm(gm: GraphModule) -> None:
    for node in calls(gm, aten.add.Tensor):
        a, b, alpha = arguments(node).values()
        for product, bias, scale in ((a, b, {"beta": alpha}), (b, a, {"alpha": alpha})):
            if not (is_call(product, aten.mm.default) and isinstance(bias, Node)):
                continue
            # addmm neither promotes nor broadcasts the product, and a factor of 0 hides a NaN.
            if alike(product, node) and val(bias).dtype == val(node).dtype and alpha != 0:
                replace(node, emit(node, aten.addmm.default, bias, *product.args, **scale))
                break


def share_subexpressions(gm: GraphModule) -> None:
    seen: dict[Any, Node] = {}
    for node in list(gm.graph.nodes):
        tags = getattr(node.target, "tags", None)
        if tags is None or torch.Tag.nondeterministic_seeded in tags:
            continue
        # As text, 1, 1.0 and True differ. Two results that the caller gets must stay two.
        first = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if first is not node and isinstance(val(node), torch.Tensor) and not escapes(node):
            replace(node, first)


def fuse_attention(gm: GraphModule) -> None:
    for node in calls(gm, aten.matmul.default):
        weights, v = arguments(node).values()
        if not is_call(weights, aten.softmax.int):
            continue
        scaled, dim, dtype = arguments(weights).values()
        if not is_call(scaled, aten.mul.Tensor):
            continue
        scores, scale = arguments(scaled).values()
        if not (is_call(scores, aten.matmul.default) and is_call(scores.args[1], aten.transpose)):
            continue
        q, (k, *dims) = scores.args[0], scores.args[1].args
        rank, batches = val(q).dim(), {val(each).shape[:-2] for each in (q, k, v)}
        if rank < 2 or {val(k).dim(), val(v).dim()} != {rank} or len(batches) > 1:
            continue
        over_keys = dim % rank == rank - 1 and {d % rank for d in dims} == {rank - 2, rank - 1}
        is_plain = dtype is None and val(q).dtype == val(node).dtype and 0 not in val(q).shape
        # The kernel scales q and k by a root of the scale, and picks strides of its own.
        if over_keys and is_plain and not isinstance(scale, Node) and 0 < scale <= 1:
            fused = emit(node, aten.scaled_dot_product_attention.default, q, k, v, scale=scale)
            if alike(fused, node):
                replace(node, fused)
