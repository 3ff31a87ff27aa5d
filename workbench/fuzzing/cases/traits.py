"""What sets a case apart from the plainest graph.

A failing case is reduced by taking traits away. Those that are left tell one cause from another.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import torch

from workbench.fuzzing.cases.case import (
    Case,
    Invalid,
    Ref,
    operator_named,
    parameters,
    resized,
    without_call,
)
from workbench.fuzzing.cases.inputs import EXTREME, Input
from workbench.operator_facts import draws

EXTREMES = "extreme values"


class Trait(NamedTuple):
    """Something that can be taken from a case. `need` is words for it, if it may be a cause."""

    kind: str
    where: Any = None
    need: str = ""


def traits_of(case: Case) -> list[Trait]:
    """All that can be taken from a case. Calls come last, since other traits refer to them."""
    found = [Trait("in_cond", need="a `cond`")] if case.in_cond else []
    if case.dynamic is not None:
        found.append(Trait("dynamic", need="a dynamic size"))
    found += [Trait("returned", ref, "a second reader") for ref in dict.fromkeys(case.returned)]
    found += [Trait("dead", key, "a dead node") for key in case.dead]
    found += _of_inputs(case)
    readers = Counter[Ref]()
    for key, call in case.calls.items():
        for parameter in parameters(call.op):
            name, value = parameter.name, call.arguments.get(parameter.name)
            if parameter.has_default and name in call.arguments:
                # `Cause.covers` knows a numeric argument by the "=".
                need = f"`{name}`=" if parameter.kind in ("number", "float") else f"`{name}`"
                found.append(Trait("argument", (key, name), need))
            if isinstance(value, Ref):
                if readers[value]:
                    found.append(Trait("shared", (key, name), "a second reader"))
                readers[value] += 1
    for key, call in case.calls.items():
        is_random = draws(operator_named(call.op), call.arguments)
        found.append(
            Trait("call", key, "a write" if call.writes else "chance" if is_random else "")
        )
    return found


def _of_inputs(case: Case) -> Iterator[Trait]:
    inputs = case.inputs
    for dtype in dict.fromkeys(node.dtype for node in inputs.values() if node.fill != "index"):
        if dtype != torch.float32:
            is_whole = not (dtype.is_floating_point or dtype.is_complex)
            yield Trait("dtype", dtype, "integers" if is_whole else "another precision")
    if any(0 in node.shape for node in inputs.values()):
        yield Trait("size", 0, "size 0")
    if any(1 in node.shape for node in inputs.values()):
        yield Trait("size", 1)
    if any(not node.shape for node in inputs.values()):
        yield Trait("rank", need="rank 0")
    for key, node in inputs.items():
        if node.layout != "contiguous":
            yield Trait("layout", key)
        if node.role != "input":
            yield Trait("role", key)
        if node.fill not in ("normal", "index", "positive"):
            yield Trait("fill", key, EXTREMES if node.fill in EXTREME else "")


def needs_of(traits: Iterable[Trait]) -> frozenset[str]:
    return frozenset(trait.need for trait in traits if trait.need)


def circumstances(case: Case) -> set[tuple[str, ...]]:
    """What is unusual about a case, singly and in pairs: most faults need two things at once."""
    marks = {*needs_of(traits_of(case)), *(node.fill for node in case.inputs.values())}
    marks |= {"strided" for node in case.inputs.values() if node.layout != "contiguous"}
    for call in case.calls.values():
        tensors = (call.arguments.get(p.name) for p in parameters(call.op) if p.kind == "Tensor")
        marks |= {"a number as a tensor" for value in tensors if isinstance(value, (int, float))}
    shapes = (node.shape for node in case.inputs.values() if len(node.shape) > 1)
    marks |= {f"{len(shape)} equal sizes" for shape in shapes if len(set(shape)) == 1}
    marks -= {"normal"}
    return {(mark,) for mark in marks} | set(combinations(sorted(marks - EXTREME.keys()), 2))


def without(case: Case, traits: Iterable[Trait]) -> Case:
    """The case without these traits. It may not run."""
    values = case.run()
    for kind, where, _ in traits:
        if kind == "call":
            case = without_call(case, where, values)
        elif kind == "shared":
            key, name = where
            if name not in case.calls[key].arguments:  # It went with the optional arguments.
                continue
            value, new = values[case.calls[key].arguments[name]], case.next_key
            own = Input(tuple(value.shape), value.dtype, seed=new)
            case = case.put({new: own, key: case.calls[key].but(**{name: Ref(new)})}, key)
        else:
            case = _without(case, kind, where)
    if not (case := case.pruned()).calls:
        raise Invalid
    return case


def _without(case: Case, kind: str, where: Any) -> Case:
    inputs = case.inputs
    match kind:
        case "in_cond":
            return replace(case, in_cond=False)
        case "dynamic":
            return replace(case, dynamic=None)
        case "returned":
            return replace(case, returned=tuple(ref for ref in case.returned if ref != where))
        case "dead":
            return replace(case, dead=tuple(key for key in case.dead if key != where))
        case "argument":
            return case.put({where[0]: case.calls[where[0]].without(where[1])})
        case "size":
            return resized(case, lambda size: 3 if size == where else size)
        case "rank":
            return case.put({k: replace(n, shape=(1,)) for k, n in inputs.items() if not n.shape})
        case "dtype":
            own = {k: n for k, n in inputs.items() if n.dtype == where and n.fill != "index"}
            return case.put({k: replace(n, dtype=torch.float32) for k, n in own.items()})
    return case.put({where: replace(inputs[where], **{kind: getattr(Input(()), kind)})})
