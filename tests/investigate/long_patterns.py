"""Fusions of long patterns, written in the three ways in which passes match. All are sound."""

import functools

import torch
from torch._inductor import pattern_matcher
from torch._inductor.virtualized import V
from torch.fx import Node, replace_pattern

from tests.rewrites import aten, calls


def is_call(node, op):
    return isinstance(node, Node) and node.target == op


def marked(node):
    """An edit that changes nothing, since only the matching is of interest."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta.update(node.meta)
    node.replace_all_uses_with(copy, lambda user: user is not copy)


def rms_norm_by_hand(gm):
    for node in calls(gm, aten.mul.Tensor):
        x, scale = node.args
        if not is_call(scale, aten.rsqrt.default):
            continue
        total = scale.args[0]
        if not is_call(total, aten.add.Tensor) or not isinstance(total.args[1], float):
            continue
        mean = total.args[0]
        if not is_call(mean, aten.mean.dim) or tuple(mean.args[1:]) != ([-1], True):
            continue
        square = mean.args[0]
        if is_call(square, aten.mul.Tensor) and square.args[0] is x and square.args[1] is x:
            marked(node)


def rope_by_hand(gm):
    for node in calls(gm, aten.add.Tensor):
        if not all(is_call(each, aten.mul.Tensor) for each in node.args):
            continue
        x, rotated = (each.args[0] for each in node.args)
        if not is_call(rotated, aten.cat.default) or len(rotated.args[0]) != 2:
            continue
        negated, low = rotated.args[0]
        if not is_call(negated, aten.neg.default):
            continue
        halves = low, negated.args[0]
        if not all(is_call(each, aten.slice.Tensor) and each.args[0] is x for each in halves):
            continue
        if low.args[3:4] == halves[1].args[2:3] == (x.meta["val"].shape[-1] // 2,):
            marked(node)


def attention_by_hand(gm):
    for node in calls(gm, aten.bmm.default):
        source = node
        for op in (aten._softmax.default, aten.div.Tensor, aten.bmm.default):
            source = source.args[0]
            if not is_call(source, op):
                break
        else:
            if is_call(keys := source.args[1], aten.permute.default) and keys.args[1] == [0, 2, 1]:
                marked(node)


def mish_chain_by_hand(gm):
    """No block of the fuzzer's is like it, so only the failed tests lead there."""
    for node in calls(gm, aten.mul.Tensor):
        source = node.args[1]
        for op in (aten.tanh.default, aten.log1p.default, aten.exp.default, aten.clamp_max.default):
            if not is_call(source, op):
                break
            bound, source = source.args[-1], source.args[0]
        else:
            if source is node.args[0] and bound == 20.5:
                marked(node)


def rms_norm(x, weight):
    mean = aten.mean.dim(aten.pow.Tensor_Scalar(x, 2), [-1], True)
    scaled = aten.mul.Tensor(x, aten.rsqrt.default(aten.add.Tensor(mean, 1e-5)))
    return aten.mul.Tensor(weight, scaled)


def rope(x, cos, sin):
    low, high = aten.slice.Tensor(x, 3, 0, 16), aten.slice.Tensor(x, 3, 16, 2**63 - 1)
    rotated = aten.cat.default([aten.neg.default(high), low], -1)
    return aten.add.Tensor(aten.mul.Tensor(x, cos), aten.mul.Tensor(rotated, sin))


def attention(q, k, v):
    keys = aten.view.default(aten.permute.default(k, [0, 1, 3, 2]), [6, 8, 5])
    scores = aten.bmm.default(aten.view.default(q, [6, 5, 8]), keys)
    weights = aten._softmax.default(aten.mul.Tensor(scores, 0.35), -1, False)
    return aten.view.default(
        aten.bmm.default(weights, aten.view.default(v, [6, 5, 8])), [2, 3, 5, 8]
    )


def soft_capped_attention(q, k, v):
    return (((q @ k.mT) / 30).tanh() * 30).softmax(-1) @ v


def negated_twice(pattern):
    return functools.wraps(pattern)(lambda *args: pattern(*args).neg().neg())


def by_replace_pattern(pattern):
    replacement = torch.fx.symbolic_trace(pattern)
    marked(replacement.graph.output_node().args[0])

    def fuse(gm):
        replace_pattern(gm, pattern, replacement)

    return fuse


def by_register_replacement(pattern, shape):
    patterns = pattern_matcher.PatternMatcherPass()
    example = [torch.empty(shape) for _ in range(pattern.__code__.co_argcount)]
    pattern_matcher.register_replacement(
        pattern, negated_twice(pattern), example, pattern_matcher.fwd_only, patterns
    )

    def fuse(gm):
        values = [node.meta.get("val") for node in gm.graph.nodes]
        with V.set_fake_mode(torch._guards.detect_fake_mode(values)):
            patterns.apply(gm.graph)

    return fuse


FUSIONS = {
    "RMSNorm, by hand": lambda: rms_norm_by_hand,
    "RoPE, by hand": lambda: rope_by_hand,
    "attention, by hand": lambda: attention_by_hand,
    "a clamped Mish, by hand": lambda: mish_chain_by_hand,
    "RMSNorm, replace_pattern": lambda: by_replace_pattern(rms_norm),
    "RoPE, replace_pattern": lambda: by_replace_pattern(rope),
    "attention, replace_pattern": lambda: by_replace_pattern(attention),
    "RMSNorm, register_replacement": lambda: by_register_replacement(rms_norm, (2, 4)),
    "RoPE, register_replacement": lambda: by_register_replacement(rope, (1, 2, 3, 32)),
    "attention, register_replacement": lambda: by_register_replacement(
        soft_capped_attention, (2, 3, 5, 8)
    ),
}
