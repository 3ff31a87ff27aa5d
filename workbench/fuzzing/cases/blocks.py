"""Long graphs that chance does not build: the blocks of real models, and traced patterns."""

import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from workbench import _torch
from workbench.errors import raise_if_ours
from workbench.fuzzing.cases import sketches
from workbench.fuzzing.cases.case import Case, Invalid, Ref, operator_named
from workbench.fuzzing.cases.inputs import Input

Tracer = Callable[[Callable[..., Any], Sequence[Tensor]], GraphModule]


def as_exported(function: Callable[..., Any], args: Sequence[Tensor]) -> GraphModule:
    return make_fx(function, pre_dispatch=True)(*args)


def as_dispatched(function: Callable[..., Any], args: Sequence[Tensor]) -> GraphModule:
    return make_fx(function)(*args)


def as_core_aten(function: Callable[..., Any], args: Sequence[Tensor]) -> GraphModule:
    return make_fx(function, _torch.core_decompositions())(*args)


@dataclass(frozen=True)
class Block:
    """A function of tensors, which is traced on inputs that its parameters' names suggest."""

    function: Callable[..., Any]
    tracers: tuple[Tracer, ...] = (as_exported, as_core_aten, as_core_aten, as_dispatched)
    scalars: Mapping[str, Any] = field(default_factory=dict)  # Its parameters that are no tensors.

    def case(self, rng: random.Random) -> Case:
        """It raises `Invalid` if the shapes that were drawn do not fit."""
        parameters = inspect.signature(self.function).parameters
        names = [name for name in parameters if name not in self.scalars]
        size = rng.choice((4, 4, 4, 8))
        shape = (*(2, size)[rng.choice((0, 0, 1, 2)) :], size, size)
        constants = getattr(getattr(self.function, "__code__", None), "co_consts", ())
        if (
            hints := [c for c in constants if type(c) is int and 4 < c <= 128]
        ) and rng.random() < 0.5:
            shape = (*shape[:-1], rng.choice(hints) * rng.choice((1, 2)))

        def function(*tensors: Tensor) -> Any:
            return self.function(**dict(zip(names, tensors, strict=True)), **self.scalars)

        inputs = [_input(name, shape, rng) for name in names]
        return _traced(function, inputs, rng.choice(self.tracers))


def _input(name: str, shape: tuple[int, ...], rng: random.Random) -> Input:
    """With equal sizes, a tensor of almost any rank fits."""
    node = Input(shape, seed=rng.randrange(1000))
    if name in _RANKS:
        rank = _RANKS[name] or len(shape)
        rank = rng.choice((1, 2)) if name in ("weight", "w") else rank
        fill = "positive" if name == "var" else "normal"
        role: Any = "buffer" if name in ("mean", "var") else "parameter"
        return replace(node, shape=shape[-1:] * rank, role=role, fill=fill)
    is_mask = "mask" in name and rng.random() < 0.5
    return replace(node, dtype=torch.bool) if is_mask else node


# The names of weights, and their ranks. 0 stands for that of the input.
_RANKS = dict.fromkeys(("weight", "w", "gain", "bias", "mean", "var"), 1) | {
    "matrix": 2,
    "kernel": 0,
}


def _traced(function: Callable[..., Any], inputs: Sequence[Input], tracer: Tracer) -> Case:
    args = [each.fresh() for each in inputs]
    try:
        function(*map(torch.clone, args))  # It refuses sooner than a tracer does.
        graph = tracer(function, args).graph
    except (RuntimeError, ValueError, IndexError, AssertionError):  # How torch refuses a shape.
        raise Invalid from None
    except Exception as error:
        raise_if_ours(error)
        raise Invalid from None
    graph.eliminate_dead_code()
    names = (node.name for node in graph.find_nodes(op="placeholder"))
    if (case := sketches.of_graph(graph, dict(zip(names, inputs, strict=False)))) is None:
        raise Invalid
    return case


def decomposed(case: Case) -> Case:
    """The same case in core ATen. A pass that builds an operator often matches its parts."""
    outputs = case.outputs(case.run())

    def function(*tensors: Tensor) -> Any:
        values = dict(zip(map(Ref, case.inputs), tensors, strict=True))
        for key, call in case.calls.items():
            args, kwargs = call.bound(values.__getitem__)
            result = operator_named(call.op)(*args, **kwargs)
            parts = [(None, result)] if isinstance(result, Tensor) else enumerate(result)
            values |= {Ref(key, part): value for part, value in parts}
        return [values[ref] for ref in outputs]

    return _traced(function, list(case.inputs.values()), as_core_aten)


def of_replacement(entry: Any) -> Block | None:
    """The pattern of `register_replacement`. Its matcher traces that again for each match."""
    check = getattr(entry, "extra_check", None)
    known = inspect.getclosurevars(check).nonlocals if inspect.isfunction(check) else {}
    if "search_fn" not in known or getattr(known["trace_fn"], "__name__", "") != "fwd_only":
        return None
    return Block(known["search_fn"], (known["trace_fn"],), known["scalar_workaround"] or {})


def _rms_norm(x: Tensor, gain: Tensor, upcasts: bool) -> Tensor:
    y = x.float() if upcasts else x
    y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
    return gain * y.to(x.dtype) if upcasts else y * gain


def _layer_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * gain + bias


def _rope(x: Tensor, cos: Tensor, sin: Tensor, chunks: bool) -> Tensor:
    half = x.shape[-1] // 2
    low, high = x.chunk(2, -1) if chunks else (x[..., :half], x[..., half:])
    return x * cos + torch.cat((-high, low), -1) * sin


def _interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def _attention(q: Tensor, k: Tensor, v: Tensor, divides: bool, bias_: Any = None) -> Tensor:
    scores, scale = q @ k.transpose(-2, -1), q.shape[-1] ** 0.5
    scores = scores / scale if divides else scores * (1 / scale)
    return (scores if bias_ is None else scores + bias_).softmax(-1) @ v


def _batch_norm(
    x: Tensor, kernel: Tensor, mean: Tensor, var: Tensor, gain: Tensor, bias: Tensor
) -> Tensor:
    layer: Any = (F.linear, F.conv1d, F.conv2d)[x.dim() - 2]
    return F.batch_norm(layer(x, kernel), mean, var, gain, bias)


def _with(function: Callable[..., Any], **scalars: Any) -> Block:
    return Block(function, scalars=scalars)


BLOCKS = (
    *(_with(_rms_norm, upcasts=each) for each in (False, True)),
    *(_with(_rope, chunks=each) for each in (False, False, True)),
    *(_with(_attention, divides=each, bias_=None) for each in (False, True)),
    _with(_attention, divides=False),
    Block(_layer_norm),
    Block(_interleaved_rope),
    Block(_batch_norm),
    Block(lambda x, y: x @ y),
    Block(lambda q, k, v: F.scaled_dot_product_attention(q, k, v)),
    Block(lambda x, matrix, bias: F.linear(x, matrix, bias).relu()),
    Block(lambda x, y: F.silu(x) * y),
    Block(lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5))),
    Block(lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x.pow(3))))),
)
