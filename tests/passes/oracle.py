"""Tracing small programs, and checking a pass with plain torch rather than with the engine."""

import copy
import itertools
from collections import Counter

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from workbench.passes.support.operators import aten_name, graphs


def traced(function, *args, dynamic=False, whole_ops=False):
    """Much quicker than export. `whole_ops` keeps `linear`, `matmul` and the like in one piece."""
    mode = "symbolic" if dynamic else "fake"
    trace = make_fx(
        function, tracing_mode=mode, pre_dispatch=whole_ops, _allow_non_fake_inputs=True
    )
    return trace(*copy.deepcopy(args))


class _Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def exported(model, *args, decompose=True, dynamic_shapes=None):
    if not isinstance(model, nn.Module):
        model, dynamic_shapes = _Function(model), dynamic_shapes and (dynamic_shapes,)
    program = torch.export.export(model, copy.deepcopy(args), dynamic_shapes=dynamic_shapes)
    return (program.run_decompositions() if decompose else program).module()


def ops(gm):
    """The names of the ATen operators called, in order, those in bodies first."""
    names = (aten_name(node) for graph in graphs(gm) for node in graph.nodes)
    return [name for name in names if name not in ("", "sym_size", "_assert_tensor_metadata")]


def counts(gm):
    return Counter(ops(gm))


def _steps(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _storage(tensor):
    return tensor.untyped_storage().data_ptr() if tensor.numel() else object()


def _attributes(gm):
    own = {name: value for name, value in vars(gm).items() if isinstance(value, torch.Tensor)}
    return dict(gm.named_parameters()) | dict(gm.named_buffers()) | own


class _MetaCheck(torch.fx.Interpreter):
    """Lists the nodes whose metadata is missing or wrong."""

    def __init__(self, gm):
        super().__init__(gm)
        self.wrong, self.symbols = set(), {}

    def run_node(self, node):
        real, claimed = super().run_node(node), node.meta.get("val")
        if not isinstance(real, torch.Tensor) or node.op == "output":
            return real
        if claimed is None:
            self.wrong.add(node.name)
            return real
        if node.op == "placeholder":
            for size, actual in zip(claimed.shape, real.shape, strict=True):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self.symbols[size.node.expr] = actual
        shape, strides = self._numbers(claimed.shape), self._numbers(claimed.stride())
        steps = [step for size, step in zip(real.shape, strides, strict=False) if size > 1]
        agrees = shape == list(real.shape) and (steps == _steps(real) or not real.numel())
        if not agrees or claimed.dtype != real.dtype:
            self.wrong.add(node.name)
        return real

    def _numbers(self, sizes):
        return [n if isinstance(n, int) else n.node.expr.xreplace(self.symbols) for n in sizes]


class Behaviour:
    """All that a caller can see of one run. The module is left as it was."""

    def __init__(self, gm, args):
        attributes = _attributes(gm)
        saved = {name: tensor.detach().clone() for name, tensor in attributes.items()}
        check = _MetaCheck(gm)
        with torch.no_grad():
            check.run(*copy.deepcopy(args))
            self._restore(attributes, saved)
            self.inputs = copy.deepcopy(args)
            torch.manual_seed(1)
            outputs = [t for t in tree_leaves(gm(*self.inputs)) if isinstance(t, torch.Tensor)]
            self.generator = torch.get_rng_state()
            self.outputs = [tensor.clone() for tensor in outputs]
            self.state = {name: tensor.clone() for name, tensor in attributes.items()}
            self._restore(attributes, saved)
        self.stale = check.wrong
        self.steps = [_steps(tensor) if tensor.numel() else None for tensor in outputs]
        storages = [_storage(tensor) for tensor in (*outputs, *self.inputs)]
        weights = {_storage(tensor) for tensor in attributes.values()}
        self.sharing = [a == b for a, b in itertools.combinations(storages, 2)]
        self.shares_weights = [storage in weights for storage in storages]

    @staticmethod
    def _restore(attributes, saved):
        for name, tensor in attributes.items():
            if not torch.equal(tensor, saved[name]):
                tensor.copy_(saved[name])

    def assert_same(self, before):
        close = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}
        torch.testing.assert_close(self.outputs, before.outputs, **close)
        torch.testing.assert_close(self.inputs, before.inputs, **close)
        for name in self.state.keys() & before.state.keys():
            torch.testing.assert_close(self.state[name], before.state[name], **close)
        assert self.steps == before.steps
        assert (self.sharing, self.shares_weights) == (before.sharing, before.shares_weights)
        assert torch.equal(self.generator, before.generator)


def _text(gm):
    return [str(graph) for graph in graphs(gm)]


def _guards(gm):
    values = tree_leaves([node.meta.get("val") for node in gm.graph.nodes])
    environments = {getattr(getattr(v, "fake_mode", None), "shape_env", None) for v in values}
    return max((len(e.guards) + len(e.replacements) for e in environments if e), default=0)


def checked(passes, gm, *inputs):
    """Apply passes, and assert after each that nothing visible changed and that `meta` is true."""
    before, guards = [Behaviour(gm, args) for args in inputs], _guards(gm)
    for step in passes if isinstance(passes, (list, tuple)) else [passes]:
        graph = _text(gm)
        assert step(gm) is gm
        gm.graph.lint()
        assert _guards(gm) <= guards, f"{step} added a guard"
        if _text(gm) == graph:
            continue
        for old, args in zip(before, inputs, strict=True):
            new = Behaviour(gm, args)
            new.assert_same(old)
            # Torch's own metadata is wrong now and then, and the passes build on it.
            if all(name.startswith("copy_") for name in old.stale):
                assert new.stale <= old.stale, f"{step} left stale metadata"
    return gm


def rewritten(step, function, *args, **options):
    """The operators of a function after a checked pass."""
    return ops(checked(step, traced(function, *args, **options), args))


def leaves_alone(step, function, *args, **options):
    gm = traced(function, *args, **options)
    before = str(gm.graph)
    return str(step(gm).graph) == before
