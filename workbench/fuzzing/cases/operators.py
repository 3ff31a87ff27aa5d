"""The operators that the fuzzer may call, as their schemas and tags tell."""

import functools
from typing import Any

import torch

from workbench import _torch
from workbench.fuzzing.cases.case import operator_named, parameters
from workbench.operator_facts import declared_writes, may_be_uninitialised

_DRAWN = {"Tensor", "List[Tensor]", "List[Optional[Tensor]]", "int", "List[int]", "float", "bool"}
_DRAWN |= {"number", "List[float]", "List[bool]", "str", "ScalarType", "MemoryFormat"}

# What shows a change in a tensor that its numbers do not, and what else passes often meet.
READERS = tuple(
    f"aten.{name}"
    for name in (
        *("view.default", "view.default", "as_strided.default", "permute.default"),
        *("transpose.int", "slice.Tensor", "select.int", "expand.default", "clone.default"),
        *("add.Tensor", "mul.Tensor", "relu.default", "tanh.default", "sum.dim_IntList"),
        *("cat.default", "_to_copy.default", "unsqueeze.default", "mm.default"),
    )
)
WRITERS = ("aten.add_.Tensor", "aten.mul_.Tensor", "aten.copy_.default", "aten.relu_.default")
FACTORIES = ("aten.full.default", "aten.zeros.default", "aten.arange.default")
RANDOM = ("aten.rand_like.default", "aten.randn_like.default", "aten.native_dropout.default")


@functools.cache
def can_call(op: str) -> bool:
    """False where a graph could not have true static metadata, or would read unwritten memory."""
    operator = operator_named(op)
    schema: Any = _torch.schema_of(operator)
    declared, tags = parameters(op), set(operator.tags)
    has_indices = any(parameter.kind == "List[Optional[Tensor]]" for parameter in declared)
    return (
        _torch.is_dispatched(operator)
        and any("Tensor" in str(result.type) for result in schema.returns)
        and all(p.kind in _DRAWN or p.has_default or p.is_nullable for p in declared)
        and not any(p.kwarg_only and p.name in declared_writes(operator) for p in declared)
        and not tags & {torch.Tag.inplace_view, torch.Tag.data_dependent_output}
        and (has_indices or torch.Tag.dynamic_output_shape not in tags)
        and not may_be_uninitialised(operator)
        and "c10d" not in operator.namespace
    )


def registered() -> dict[str, list[str]]:
    """The overloads of every operator, by "namespace::name"."""
    return _by_name(frozenset(_torch.operator_names()))


@functools.lru_cache(1)
def _by_name(full_names: frozenset[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for full_name in sorted(full_names):
        name, _, overload = full_name.partition(".")
        found.setdefault(name, []).append(f"{name.replace('::', '.')}.{overload or 'default'}")
    return found


@functools.cache
def siblings(op: str) -> list[str]:
    """An operator's other overloads, and its in-place, functional and copying forms."""
    namespace, name, _ = op.split(".")
    stem, known = name.removesuffix("_copy").removesuffix("_"), registered()
    forms = (f"{namespace}::{stem}{suffix}" for suffix in ("", "_", "_copy"))
    return [
        other for form in forms for other in known.get(form, ()) if other != op and can_call(other)
    ]


@functools.cache
def core() -> list[str]:
    """Core ATen, less the backward kernels, which trust their arguments."""
    names = (op for name, ops in registered().items() if name.startswith("aten::") for op in ops)
    forward = (op for op in names if "backward" not in op)
    return [op for op in forward if torch.Tag.core in operator_named(op).tags and can_call(op)]
