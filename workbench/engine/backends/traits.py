"""Why a subgraph fails: it is varied one trait at a time, to see which the fault needs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.engine.backends.narrowing import Group, Narrower
from workbench.graph.modules import copy_module
from workbench.graph.program import Program, named_arguments
from workbench.graph.subgraph import Subgraph
from workbench.tensors.values import (
    dtype_name,
    facts_of,
    identity,
    is_inexact,
    is_packed,
    is_plain,
    storage_id,
    tensors_in,
)

_MOST_COMPILES = 8
_LARGE = 1e3
_OF_PLACEMENT = ("device", "layout", "pin_memory")  # Tracing spells these out.
Change = Callable[[Tensor], Tensor]


class Need(NamedTuple):
    """A trait without which the fault goes, and how to be rid of it."""

    words: str
    remedy: str = ""


_DYNAMIC = Need("only with a dynamic size", "compile for fixed sizes")
_DEAD = Need("only while a result is unused", "eliminate dead code first")


def needs_of(narrower: Narrower, group: Group) -> list[Need]:
    """The traits that a fault needs: those whose variant was compiled, called and found right."""
    trial, keeps = narrower.trial(group), narrower.cutter.keeps
    found = []
    if "sizes" in keeps and narrower.keeping(*keeps - {"sizes"}).trial(group).symptoms == ():
        found.append(_DYNAMIC)
    variants = [*_of_forms(trial.subgraph), *_of_arguments(trial.subgraph)]
    variants += _with_all_results(trial.subgraph) if "dead" in keeps else []
    for need, variant in variants[:_MOST_COMPILES]:
        if narrower.attempt(_described(variant, narrower)).symptoms == ():
            found.append(need)
    for need, variant in _of_values(trial.subgraph) if trial.code.function else ():
        if narrower.attempt(variant, trial.code).symptoms == ():
            found.append(need)
    return list(dict.fromkeys(found))


def _described(subgraph: Subgraph, narrower: Narrower) -> Subgraph:
    """The subgraph with metadata that fits its inputs, since a backend may go by that."""
    module = copy_module(subgraph.program.module, lambda tensor: tensor)
    steps = narrower.reference(subgraph).steps
    for node in module.graph.nodes:
        for key in node.meta.keys() & {"val", "example_value"}:
            node.meta[key] = steps[node.name].value
    return replace(subgraph, program=Program(module))


def _plain(subgraph: Subgraph) -> list[Tensor]:
    return [t for t in tensors_in(subgraph.values) if is_plain(t) and not is_packed(t.dtype)]


def _changed(subgraph: Subgraph, chosen: Callable[[Tensor], object], change: Change) -> Subgraph:
    plain = set(map(id, _plain(subgraph)))
    values = (change(v) if id(v) in plain and chosen(v) else v for v in subgraph.values)
    return replace(subgraph, values=tuple(values))


def _layout(tensor: Tensor) -> str:
    order, rank = facts_of(tensor).dim_order, tensor.dim()
    if tensor.is_contiguous():
        return "starts inside its storage" if tensor.storage_offset() else ""
    if any(
        step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        return "is expanded"
    if not (order and tensor.permute(order).is_contiguous()):
        return "has gaps between its elements"
    return "is channels-last" if rank > 3 and order == (0, *range(2, rank), 1) else "is transposed"


def _dense(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _resized(size: int) -> Change:
    def resize(tensor: Tensor) -> Tensor:
        shape = [3 if each == size else each for each in tensor.shape]
        return _dense(tensor.expand(shape)) if size else tensor.new_ones(shape)

    return resize


def _of_forms(subgraph: Subgraph) -> Iterator[tuple[Need, Subgraph]]:
    tensors = _plain(subgraph)
    for name, value in zip(subgraph.sources, subgraph.values, strict=True):
        if any(value is each for each in tensors) and (layout := _layout(value)):
            which = "the input" if len(tensors) == 1 else f"the input `{name}`"
            need = Need(f"only when {which} {layout}", f"give it a contiguous copy of `{name}`")
            yield need, _changed(subgraph, value.is_set_to, _dense)
    for kind in {type(t) for t in tensors_in(subgraph.values)} - {Tensor, torch.nn.Parameter}:
        if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:  # A wrapper has no data itself.
            values = tuple(v.as_subclass(Tensor) if type(v) is kind else v for v in subgraph.values)
            yield Need(f"only for the subclass `{kind.__name__}`"), replace(subgraph, values=values)
    held = [tensor for tensor in subgraph.program.tensors.values() if is_plain(tensor)]
    for dtype in dict.fromkeys(tensor.dtype for tensor in (*tensors, *held)):
        if dtype == torch.float32 or is_packed(dtype):
            continue
        need = Need(f"only for {dtype_name(dtype)}")
        yield need, _cast(subgraph, dtype, torch.float32)
        if dtype != torch.int64 and not is_inexact(torch.empty(0, dtype=dtype)):
            yield need, _cast(subgraph, dtype, torch.int64)
    for size, words in ((0, "an empty tensor"), (1, "a dim of size 1")):
        if any(size in tensor.shape for tensor in tensors):
            yield Need(f"only with {words}"), _changed(subgraph, Tensor.dim, _resized(size))
    if any(not tensor.dim() for tensor in tensors):
        variant = _changed(subgraph, lambda t: not t.dim(), lambda t: t.repeat(3))
        yield Need("only with a tensor of rank 0"), variant
    if len(set(map(storage_id, tensors))) < len(tensors):
        need = Need("only when its inputs share memory", "clone one of them")
        yield need, _changed(subgraph, Tensor.numel, Tensor.clone)


def _cast(subgraph: Subgraph, old: torch.dtype, new: torch.dtype) -> Subgraph:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.detach().real.to(new, copy=True) if tensor.dtype == old else tensor

    variant = _changed(subgraph, lambda _: True, cast)
    return replace(variant, program=Program(copy_module(subgraph.program.module, cast)))


def _of_arguments(subgraph: Subgraph) -> Iterator[tuple[Need, Subgraph]]:
    for name, node in subgraph.program.nodes.items():
        schema, given = _torch.schema_of(node.target), named_arguments(node)
        for position, argument in enumerate(schema.arguments if schema else ()):
            if not (argument.has_default_value() and argument.name in given):
                continue
            value, default = given[argument.name], _torch.default_of(argument)
            if identity(value) == identity(default) or argument.name in _OF_PLACEMENT:
                continue
            module = copy_module(subgraph.program.module, lambda tensor: tensor)
            twin = next(each for each in module.graph.nodes if each.name == name)
            if argument.name in twin.kwargs:
                twin.update_kwarg(argument.name, default)
            else:
                twin.update_arg(position, default)
            module.recompile()
            shown = argument.name + ("" if isinstance(value, Node) else f"={value}")
            yield Need(f"only with `{shown}`"), replace(subgraph, program=Program(module))


def _with_all_results(subgraph: Subgraph) -> list[tuple[Need, Subgraph]]:
    module = copy_module(subgraph.program.module, lambda tensor: tensor)
    output: Any = module.graph.output_node()
    dead = [node for node in module.graph.nodes if node.op == "call_function" and not node.users]
    if not dead:
        return []
    output.args = ((*output.args[0], *dead),)
    module.recompile()
    results = (*subgraph.results, *(node.name for node in dead))
    return [(_DEAD, replace(subgraph, program=Program(module), results=results))]


_VALUES: dict[str, tuple[Change, Change]] = {  # Which elements they are, and what replaces them.
    "NaN or infinity": (lambda t: ~t.isfinite(), torch.ones_like),
    "zeros": (lambda t: t == 0, torch.ones_like),
    f"values beyond {_LARGE:g}": (lambda t: t.isfinite() & (t.double().abs() > _LARGE), torch.sign),
    "negative values": (lambda t: t < 0, torch.abs),
}


def _of_values(subgraph: Subgraph) -> Iterator[tuple[Need, Subgraph]]:

    tensors = [t for t in _plain(subgraph) if t.dtype != torch.bool and not t.is_complex()]
    tensors = [t for t in tensors if t.dtype.itemsize > 1 or not t.is_floating_point()]
    if any(_layout(t) == "is expanded" for t in tensors):
        return
    for words, (picks, other) in _VALUES.items():
        if chosen := [t for t in tensors if t.dtype.is_signed and picks(t).any()]:
            variant = _without_elements(subgraph, chosen, picks, other)
            yield Need(f"only when the input holds {words}"), variant


def _without_elements(
    subgraph: Subgraph, inputs: list[Tensor], picks: Change, other: Change
) -> Subgraph:
    """With `other` in place of the elements of these inputs that `picks` marks."""

    def change(tensor: Tensor) -> Tensor:
        own = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        return own.to(tensor.device).copy_(torch.where(picks(tensor), other(tensor), tensor))

    return _changed(subgraph, lambda t: any(t is each for each in inputs), change)
