"""Random faults among random correct rewrites. Plain torch says which faults matter."""

import copy
import functools
import operator
import os
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

import workbench as wb
from tests import models
from tests.rewrites import append, aten, done, emit, retracing, swap

pytestmark = pytest.mark.slow

TRIALS = int(os.environ.get("WORKBENCH_TRIALS", "8"))
BATCH_NORM = aten._native_batch_norm_legit_no_training.default
TUPLE_OPS = (BATCH_NORM, aten.native_layer_norm.default)


def rewrite_to(node, op, *args):
    new = emit(node, op, *args)
    swap(node, new)
    return new


def split_addmm(node):
    rewrite_to(node, aten.add.Tensor, emit(node, aten.mm.default, *node.args[1:]), node.args[0])


def transpose_bmm(node):
    a, b = (emit(node, aten.transpose.int, arg, 1, 2) for arg in node.args)
    product = emit(node, aten.transpose.int, emit(node, aten.bmm.default, b, a), 1, 2)
    rewrite_to(node, aten.contiguous.default, product)


def expand_gelu(node):
    (x,) = node.args
    erf = emit(node, aten.erf.default, emit(node, aten.mul.Tensor, x, 0.5**0.5))
    half = emit(node, aten.mul.Tensor, x, 0.5)
    rewrite_to(node, aten.mul.Tensor, half, emit(node, aten.add.Tensor, erf, 1))


def expand_softmax(node):
    x, dim, _ = node.args
    shifted = emit(node, aten.sub.Tensor, x, emit(node, aten.amax.default, x, [dim], True))
    exp = emit(node, aten.exp.default, shifted)
    rewrite_to(node, aten.div.Tensor, exp, emit(node, aten.sum.dim_IntList, exp, [dim], True))


def expand_layer_norm(node):
    x, _, weight, bias, eps = node.args
    centred = emit(node, aten.sub.Tensor, x, emit(node, aten.mean.dim, x, [-1], True))
    variance = emit(node, aten.mean.dim, emit(node, aten.square.default, centred), [-1], True)
    scale = emit(node, aten.rsqrt.default, emit(node, aten.add.Tensor, variance, eps))
    unit = emit(node, aten.mul.Tensor, centred, scale)
    swap(next(iter(node.users)), emit(node, aten.addcmul.default, bias, unit, weight))


def fold_batch_norm(node):
    """Writes folded weights, so they are rounded before the graph ever runs."""
    gm, conv = node.graph.owning_module, node.args[0]
    if conv.target is not aten.convolution.default or conv.args[1].op != "get_attr":
        return
    read = (operator.attrgetter(n.target)(gm).data for n in (conv.args[1], *node.args[1:5]))
    weight, gamma, beta, mean, variance = read
    scale = gamma.float() / (variance.float() + node.args[6]).sqrt()
    weight.copy_(weight * scale.view(-1, 1, 1, 1))
    beta.copy_(beta - mean * scale)
    conv.update_arg(2, node.args[2])
    swap(next(iter(node.users)), conv)


def scale_and_unscale(node):
    """Changes the node's own value, and makes up for it afterwards."""
    node.update_arg(0, emit(node, aten.mul.Tensor, node.args[0], 3.0))
    append(node, aten.div.Tensor, 3.0)


def in_float64(node):
    dtype = node.meta["val"].dtype
    wide = emit(node, node.target, emit(node, aten.to.dtype, node.args[0], torch.float64))
    rewrite_to(node, aten.to.dtype, wide, dtype)


def divide_instead(node):
    if isinstance(node.args[1], float):
        node.target, node.args = aten.div.Tensor, (node.args[0], 1 / node.args[1])


CORRECT = {
    aten.addmm.default: [split_addmm],
    aten.bmm.default: [transpose_bmm, scale_and_unscale],
    aten.gelu.default: [expand_gelu, in_float64],
    aten._softmax.default: [expand_softmax],
    aten.native_layer_norm.default: [expand_layer_norm],
    BATCH_NORM: [fold_batch_norm],
    aten.tanh.default: [in_float64],
    aten.relu.default: [lambda n: rewrite_to(n, aten.clamp_min.default, n.args[0], 0)],
    aten.mul.Tensor: [divide_instead],
    aten.view.default: [lambda n: rewrite_to(n, aten.reshape.default, *n.args)],
}


def setting(index, value):
    def plant(node):
        node.update_arg(index, value)
        return node

    return plant


def with_options(**options):
    def plant(node):
        node.kwargs = options
        return node

    return plant


def becoming(op):
    def plant(node):
        node.target = op
        return node

    return plant


def replaced_by(op):
    return lambda node: rewrite_to(node, op, *node.args)


def followed_by(op, *args):
    return lambda node: append(node, op, *args)


# Each gives the node that must be blamed.
FAULTS = {
    aten.addmm.default: [
        with_options(beta=0.0),
        with_options(alpha=1.25),
        with_options(alpha=1.001),
    ],
    aten.bmm.default: [followed_by(aten.mul.Tensor, 1.5), followed_by(aten.flip.default, [-1])],
    aten.gelu.default: [with_options(approximate="tanh"), replaced_by(aten.silu.default)],
    aten._softmax.default: [setting(1, -2), becoming(aten._log_softmax.default)],
    aten.native_layer_norm.default: [setting(4, 0.3), setting(2, None), setting(4, 1e-3)],
    BATCH_NORM: [setting(6, 0.3), setting(2, None)],
    aten.convolution.default: [followed_by(aten.add.Tensor, 0.2)],
    aten.tanh.default: [becoming(aten.sigmoid.default), replaced_by(aten.hardtanh.default)],
    aten.relu.default: [becoming(aten.leaky_relu.default), replaced_by(aten.abs.default)],
    aten.add.Tensor: [becoming(aten.sub.Tensor), with_options(alpha=2)],
    aten.mul.Tensor: [becoming(aten.add.Tensor), followed_by(aten.neg.default)],
}


@functools.cache
def exported(build, dtype):
    model, args = build()
    args = tuple(arg.to(dtype) if arg.is_floating_point() else arg for arg in args)
    program = wb.trace(model.to(dtype), args)["decompose"].graph_module
    return program, args


def rewrite_randomly(gm, seed, leave=()):
    rng = random.Random(seed)
    for node in list(gm.graph.nodes):
        if node.target in CORRECT and rng.random() < 0.5 and node not in leave:
            rng.choice(CORRECT[node.target])(node)
    return done(gm)


def rewrite_lightly(gm, seed):
    """Only rewrites that hold for any shape and dtype, since the metadata may be stale."""
    rng = random.Random(seed)
    for node in list(gm.graph.nodes):
        if node.target in (aten.addmm.default, aten._softmax.default, aten.relu.default):
            if rng.random() < 0.5 and not node.kwargs:
                CORRECT[node.target][0](node)
        elif node.target is aten.view.default and node.args[0].target is aten.view.default:
            node.update_arg(0, node.args[0].args[0])
    return done(gm)


def plant(gm, seed, planted):
    rng = random.Random(seed)
    floats = [n for n in gm.graph.nodes if n.target in FAULTS and "val" in n.meta]
    floats = [n for n in floats if tree_leaves(n.meta["val"])[0].is_floating_point()]
    op = rng.choice(list(dict.fromkeys(node.target for node in floats)))
    node = rng.choice([node for node in floats if node.target is op])
    faulty = rng.choice(FAULTS[op])(node)
    planted.append(faulty.name)
    return rewrite_randomly(gm, seed, leave={node, faulty, *faulty.users})


def outputs(gm, args):
    with torch.no_grad():
        return [leaf.double() for leaf in tree_leaves(gm(*args))]


def largest_move(new, old):
    moves = [(a - b).norm() / b.norm() for a, b in zip(new, old, strict=True)]
    return torch.stack(moves).nan_to_num(1.0).max().item()


every_setting = pytest.mark.parametrize(
    ("build", "dtype"),
    [
        pytest.param(build, dtype, id=f"{build.__name__}-{str(dtype)[6:]}")
        for build in (models.bert, models.gpt2, models.resnet)
        for dtype in (torch.float32, torch.bfloat16)
    ],
)


@every_setting
def test_correct_rewrites_raise_nothing(build, dtype):
    gm, args = exported(build, dtype)
    lowering = wb.trace(gm, args)
    for seed in range(TRIALS):
        stage = lowering.apply(functools.partial(rewrite_randomly, seed=seed))
        assert stage.status in ("exact", "close"), (seed, lowering)
        assert lowering.findings == [], seed
        lowering.undo()


@every_setting
def test_faults_beyond_rounding_are_located_exactly(build, dtype):
    gm, args = exported(build, dtype)
    lowering, reference, located = wb.trace(gm, args), outputs(gm, args), 0
    for seed in range(TRIALS):
        rewritten = outputs(rewrite_randomly(copy.deepcopy(gm), seed), args)
        rounding = max(largest_move(rewritten, reference), torch.finfo(dtype).eps)
        planted = []
        stage = lowering.apply(functools.partial(plant, seed=seed, planted=planted))
        move = largest_move(outputs(stage.graph_module, args), reference)
        if lowering.verdict or move > rounding * (4 if dtype is torch.bfloat16 else 32):
            assert lowering.verdict, (seed, move, rounding, planted)
            assert [(f.stage, f.sites) for f in lowering.findings] == [("plant", (*planted,))], seed
            located += 1
        lowering.undo()
    assert located >= TRIALS // 3


def change_form(gm, seed):
    """Gives one node another dtype, shape or layout, which may crash far downstream."""
    rng = random.Random(seed)
    nodes = [n for n in gm.graph.nodes if n.target in FAULTS and n.target not in TUPLE_OPS]
    node = rng.choice([n for n in nodes if n.meta["val"].is_floating_point()])
    meta = node.meta["val"]
    edits = [
        (aten.to.dtype, torch.float64),
        (aten.slice.Tensor, -1, 1),
        (aten.unsqueeze.default, 0),
    ]
    append(node, *rng.choice(edits)).meta["val"] = meta
    return done(gm)


def plainly_broken(gm, args, reference):
    """Whether a float32 graph raises, or its outputs change shape or move far beyond rounding."""
    try:
        new = outputs(gm, args)
    except (RuntimeError, IndexError):
        return True
    if [leaf.shape for leaf in new] != [leaf.shape for leaf in reference]:
        return True
    return largest_move(new, reference) > 1e-3


@pytest.mark.parametrize("build", [models.bert, models.gpt2, models.resnet])
def test_later_correct_passes_are_never_blamed(build):
    gm, args = exported(build, torch.float32)
    lowering, reference, blamed = wb.trace(gm, args), outputs(gm, args), 0
    for seed in range(TRIALS):
        faults = [functools.partial(plant, seed=seed, planted=[])] if seed % 3 == 0 else []
        guilty = lowering.apply(faults or functools.partial(change_form, seed=seed))
        found, is_broken = lowering.verdict, plainly_broken(guilty.graph_module, args, reference)
        later = [functools.partial(rewrite_lightly, seed=seed + k) for k in (1, 2)]
        lowering.apply([*later, retracing])
        errors = [f for f in lowering.findings if f.severity == "error"]
        allowed = [[guilty.name]] if is_broken else [[], [guilty.name]]
        assert [finding.stage for finding in errors] in allowed, (seed, lowering)
        blamed += is_broken
        # Retracing drops all metadata, and the stale part with it.
        assert lowering.verdict == found or found.kind == "stale_meta", (seed, lowering)
        while len(lowering) > 1:
            lowering.undo()
    assert blamed >= TRIALS // 2
