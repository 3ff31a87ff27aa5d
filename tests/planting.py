"""Random faults among random correct rewrites and retraces. A plain loop says which matter."""

import copy
import functools
import operator
import random
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import workbench as wb
from tests import models
from tests.rewrites import append, aten, bypass, done, emit, swap

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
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


def sigmoid_by_tanh(node):
    half = emit(node, aten.tanh.default, emit(node, aten.mul.Tensor, node.args[0], 0.5))
    rewrite_to(node, aten.add.Tensor, emit(node, aten.mul.Tensor, half, 0.5), 0.5)


def tanh_by_sigmoid(node):
    twice = emit(node, aten.sigmoid.default, emit(node, aten.mul.Tensor, node.args[0], 2.0))
    rewrite_to(node, aten.sub.Tensor, emit(node, aten.mul.Tensor, twice, 2.0), 1.0)


def split_the_sum(node):
    """Two products over half of the inner dim each, as tensor parallelism makes."""
    a, b = node.args
    middle = a.meta["val"].shape[-1] // 2
    parts = [
        emit(
            node,
            node.target,
            emit(node, aten.slice.Tensor, a, -1, *span),
            emit(node, aten.slice.Tensor, b, -2, *span),
        )
        for span in ((0, middle), (middle, None))
    ]
    rewrite_to(node, aten.add.Tensor, *parts)


def mean_by_sum(node):
    count = node.args[0].meta["val"].numel() // node.meta["val"].numel()
    rewrite_to(node, aten.div.Tensor, emit(node, aten.sum.dim_IntList, *node.args), count)


def commute(node):
    strides = [source.meta["val"].stride() for source in node.all_input_nodes]
    if not node.kwargs and len(strides) == 2 and strides[0] == strides[1]:
        node.args = node.args[::-1]


CORRECT = {
    aten.mm.default: [split_the_sum],
    aten.sigmoid.default: [sigmoid_by_tanh, in_float64],
    aten.mean.dim: [mean_by_sum],
    aten.add.Tensor: [commute],
    aten.rsqrt.default: [
        lambda n: rewrite_to(n, aten.reciprocal.default, emit(n, aten.sqrt.default, *n.args))
    ],
    aten.pow.Tensor_Scalar: [
        lambda n: rewrite_to(
            n, aten.mul.Tensor, emit(n, n.target, n.args[0], n.args[1] - 1), n.args[0]
        )
    ],
    aten.addmm.default: [split_addmm],
    aten.bmm.default: [transpose_bmm, scale_and_unscale, split_the_sum],
    aten.gelu.default: [expand_gelu, in_float64],
    aten._softmax.default: [expand_softmax],
    aten.native_layer_norm.default: [expand_layer_norm],
    BATCH_NORM: [fold_batch_norm],
    aten.tanh.default: [in_float64, tanh_by_sigmoid],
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
    aten.mm.default: [followed_by(aten.mul.Tensor, 1.02), followed_by(aten.roll.default, [1], [0])],
    aten.sigmoid.default: [becoming(aten.hardsigmoid.default), replaced_by(aten.tanh.default)],
    aten.mean.dim: [becoming(aten.sum.dim_IntList), replaced_by(aten.amax.default)],
    aten.rsqrt.default: [becoming(aten.sqrt.default), replaced_by(aten.reciprocal.default)],
    aten.pow.Tensor_Scalar: [setting(1, 4), setting(1, 1)],
    aten.neg.default: [becoming(aten.abs.default)],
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


def gpt2():
    return models.gpt2(layers=1)


def llama():
    return models.llama(layers=1)


@functools.cache
def exported(build, dtype):
    model, args = build()
    args = tuple(arg.to(dtype) if arg.is_floating_point() else arg for arg in args)
    return wb.trace(model.to(dtype), args)["decompose"].graph_module, args


def rewrite_randomly(gm, seed, leave=()):
    for node in list(gm.graph.nodes):
        if node.target in CORRECT and _is_real(node) and node not in leave:
            rng = random.Random(f"{seed} {node.name}")  # The same with and without a fault.
            if rng.random() < 0.5:
                rng.choice(CORRECT[node.target])(node)
    return done(gm)


def _is_real(node):
    return "val" in node.meta and tree_leaves(node.meta["val"])[0].is_floating_point()


def plant(gm, seed, planted, is_faulty=True):
    """Without `is_faulty`, it makes only the correct rewrites that go with the fault."""
    rng = random.Random(seed)
    nodes = [node for node in gm.graph.nodes if node.target in FAULTS and _is_real(node)]
    op = rng.choice(list(dict.fromkeys(node.target for node in nodes)))
    node = rng.choice([node for node in nodes if node.target is op])
    leave, fault = {node, *node.users}, rng.choice(FAULTS[op])
    faulty = fault(node) if is_faulty else node
    planted.append(faulty.name)
    return rewrite_randomly(gm, seed, leave | {faulty})


def rsqrt_to_pow(node):
    node.target, node.args = aten.pow.Tensor_Scalar, (node.args[0], -0.5)


def _adds_square_maps(node):
    """An attention mask to the scores, or a residual to a feature map."""
    shape = node.meta["val"].shape if node.target is aten.add.Tensor and _is_real(node) else ()
    return len(shape) == 4 and shape[-1] == shape[-2] and node.args[0].meta["val"].shape == shape


def plant_crowded(gm, seed, planted, is_faulty=True):
    """As `plant`, with the fault's readers rewritten too. One fault in three drops an addend."""
    rng = random.Random(seed)
    if rng.random() < 1 / 3:
        add = rng.choice([node for node in gm.graph.nodes if _adds_square_maps(node)])
        # The sum's reader is to blame, or whatever a correct rewrite puts in its place.
        kept = next(iter(next(iter(add.users)).users))
        if is_faulty:
            bypass(add)
        rewrite_randomly(gm, seed, {add, kept})
        planted.append(kept.args[0].name)
        return gm
    nodes = [node for node in gm.graph.nodes if node.target in FAULTS and _is_real(node)]
    op = rng.choice(list(dict.fromkeys(node.target for node in nodes)))
    node = rng.choice([node for node in nodes if node.target is op])
    faults = FAULTS[op] + [setting(1, [-2])] * (op is aten.mean.dim and node.args[1] == [-1])
    fault = rng.choice(faults)
    for other in nodes:
        if other.target is aten.rsqrt.default and other is not node and rng.random() < 0.5:
            rsqrt_to_pow(other)
    # Folding a batch norm would rewrite the faulty convolution itself.
    leave = {node, *(user for user in node.users if user.target is BATCH_NORM)}
    faulty = fault(node) if is_faulty else node
    planted.append(faulty.name)
    return rewrite_randomly(gm, seed, leave | {faulty})


def _rebuilt_by_hand(gm, args):
    """No function of FX runs or copies a node here."""
    graph, made = fx.Graph(), {}
    for node in gm.graph.nodes:
        arguments = fx.map_arg((node.args, node.kwargs), made.get)
        made[node] = graph.create_node(node.op, node.target, *arguments)
        made[node].meta.update({key: node.meta[key] for key in node.meta.keys() & {"val"}})
    graph.set_codegen(gm.graph._codegen)
    return fx.GraphModule(gm, graph)


def _copied_bare(gm, args):
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    graph.set_codegen(gm.graph._codegen)
    for number, node in enumerate(graph.nodes):
        node.meta = {key: value for key, value in node.meta.items() if key == "val"}
        if node.op == "call_function":
            node._rename(f"n{number}")
    return fx.GraphModule(gm, graph)


RETRACES = {
    "none": lambda gm, args: gm,
    "deepcopy": lambda gm, args: copy.deepcopy(gm),
    "Transformer": lambda gm, args: fx.Transformer(gm).transform(),
    "bare copy": _copied_bare,
    "make_fx": lambda gm, args: make_fx(gm)(*args),
    "export": lambda gm, args: torch.export.export(gm, args).module(check_guards=False),
}


INSIDE = {**RETRACES, "by hand": _rebuilt_by_hand}


def outputs(gm, args):
    with torch.no_grad():
        return [leaf.double() for leaf in tree_leaves(gm(*args))]


def largest_move(new, old):
    moves = [(a - b).norm() / b.norm() for a, b in zip(new, old, strict=True)]
    return torch.stack(moves).nan_to_num(1.0).max().item()


def _in_float64(gm, args):
    def widen(item):
        return torch.float64 if item in DTYPES else item

    wide = copy.deepcopy(gm).double()
    for node in list(wide.graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            wide.graph.erase_node(node)
        else:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), widen)
    wide.recompile()
    return outputs(wide, [arg.double() if arg.is_floating_point() else arg for arg in args])


def _values(gm, args):
    interpreter = fx.Interpreter(gm, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*args)
    return {node: value for node, value in interpreter.env.items() if node.op == "call_function"}


def _node_with_value_of(name, gm, retraced, args):
    """What a retrace made of a node: the first to give its value, by choice with its operator."""
    node, value = next(item for item in _values(gm, args).items() if item[0].name == name)
    wanted = tree_leaves(value)[0]
    found = [
        other
        for other, given in _values(retraced, args).items()
        for first in tree_leaves(given)[:1]
        if isinstance(first, torch.Tensor) and first.shape == wanted.shape
        if torch.equal(first.nan_to_num(), wanted.nan_to_num())
    ]
    return min(found, key=lambda other: other.target is not node.target).name


@dataclass(frozen=True)
class Trial:
    """One pipeline. Its seed picks the model, the dtype, the rewrites and both retraces."""

    seed: int
    plant = staticmethod(plant)

    @property
    def dtype(self):
        return DTYPES[self.seed % 3]

    @property
    def inside(self):
        return list(RETRACES)[self.seed // 3 % len(RETRACES)]

    @property
    def after(self):
        return random.Random(f"after {self.seed}").choice(list(RETRACES))

    @property
    def build(self):
        builds = models.bert, gpt2, llama, models.resnet
        return random.Random(f"model {self.seed}").choice(builds)

    def __str__(self):
        setting = f"{self.build.__name__} in {self.dtype}"
        return f"seed {self.seed}: {setting}, {self.inside} inside, {self.after} after"

    def _debug(self, edit):
        gm, args = exported(self.build, self.dtype)

        def under_test(gm):
            return INSIDE[self.inside](edit(gm), args)

        def later(gm):
            return RETRACES[self.after](rewrite_lightly(gm, self.seed), args)

        return wb.debug(gm, args, [under_test, later])

    def without_fault(self):
        """What is said of two rounds of correct rewrites, and the lowering."""
        twice = (self.seed, self.seed + 1)
        lowering = self._debug(lambda gm: functools.reduce(rewrite_randomly, twice, gm))
        # These warnings are true: retraces drop metadata, and turn a ModelOutput into a dict.
        true = [("warning", "stale_meta"), ("warning", "shape")]
        if any((finding.severity, finding.kind) not in true for finding in lowering.findings):
            return "alarm", lowering
        return "clean" if lowering.to_dict()["outcome"] == "ok" else "incomplete", lowering

    def with_fault(self):
        """How the fault was placed, and the lowering. None if a plain loop shows no fault."""
        gm, args = exported(self.build, self.dtype)
        planted = []
        faulty, sound = (
            self.plant(copy.deepcopy(gm), self.seed, planted, each) for each in (True, False)
        )
        if largest_move(outputs(faulty, args), outputs(sound, args)) == 0:
            return None
        if largest_move(_in_float64(faulty, args), _in_float64(sound, args)) < 1e-5:
            return None
        lowering = self._debug(lambda gm: self.plant(gm, self.seed, []))
        errors = [finding for finding in lowering.findings if finding.severity == "error"]
        if not errors:
            return "missed" if lowering.to_dict()["outcome"] == "ok" else "incomplete", lowering
        if any(finding.stage != "under_test" for finding in errors):
            return "wrong pass", lowering
        node = _node_with_value_of(planted[0], faulty, lowering[1].graph_module, args)
        is_exact = [finding.sites for finding in errors] == [(node,)]
        return "exact" if is_exact else "misplaced", lowering


class CrowdedTrial(Trial):
    """A pipeline whose guilty pass makes correct edits next to the fault, and always retraces."""

    plant = staticmethod(plant_crowded)

    @property
    def inside(self):
        ways = list(INSIDE)[1:]
        return ways[self.seed // 3 % len(ways)]


def rewrite_lightly(gm, seed):
    """Only rewrites that hold for any shape and dtype, since the metadata may be stale."""
    rng = random.Random(seed)
    for node in list(gm.graph.nodes):
        if node.target in (aten.addmm.default, aten._softmax.default, aten.relu.default):
            if rng.random() < 0.5 and not node.kwargs and _has_values(node):
                CORRECT[node.target][0](node)
        elif node.target is aten.view.default and node.args[0].target is aten.view.default:
            node.update_arg(0, node.args[0].args[0])
    return done(gm)


def _has_values(node):
    return all("val" in each.meta for each in (node, *node.all_input_nodes))
