"""The one comparison of two calls. It says what differs, and leaves the why to its callers.

Every way in goes through `compare`: a pass against the stage before, a graph against the eager
model, compiled code against its graph, and a compiled function against the user's own.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checks.compare.symptoms import (
    Symptom,
    describe_gap,
    difference_between,
    paired_results,
)
from workbench.graph.run import Result, Run, Slot
from workbench.results.record import ASPECTS, Agreement, Aspect, Compared, Record
from workbench.tensors.comparison import Tolerance, equal, has_data, zero_sign_mismatch
from workbench.tensors.rounding import GradientBound
from workbench.tensors.values import aspect, is_plain, show_aspect, storage_id, tensors_in

THE_CALL = Slot("output", "")  # For what concerns no single result.
_NO_RESULT = Result("the call", None)
# Passes rename and merge weights freely, so it matters only whether an output shares with any.
_ANY_ATTRIBUTE = Slot("attribute", "")
_DICT_CLASS = re.compile(r"\w+(?=\{)")
_FORMATS = {
    "contiguous": torch.contiguous_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
}


class _Row(NamedTuple):
    """What one check says of one slot: an agreement, or how the slot differs."""

    label: str
    says: Agreement | Symptom


@dataclass(frozen=True)
class Comparison:
    """Two calls side by side. A difference stays one until a caller has `settled` it."""

    old: Run
    new: Run
    tolerance: Tolerance | None = None
    # The new slot of each old one that has moved, or None for one that no caller sees.
    moved: Mapping[Slot, Slot | None] | None = None
    has_formulas: bool = False  # Both graphs are at hand, so nothing in half precision is close.
    rows: tuple[tuple[Aspect, _Row], ...] = ()

    @cached_property
    def results(self) -> dict[Slot, tuple[Result, Result]]:
        """(new, old) for each output, and for each input and attribute that either wrote to."""
        return paired_results(self.old, self.new, self.moved)

    @property
    def outputs(self) -> dict[Slot, tuple[Result, Result]]:
        return {slot: both for slot, both in self.results.items() if slot.kind == "output"}

    def symptoms(self, *aspects: Aspect) -> list[Symptom]:
        """The differences in these aspects, or in all."""
        rows = (row for name, row in self.rows if name in aspects or not aspects)
        return [row.says for row in rows if isinstance(row.says, Symptom)]

    @property
    def errors(self) -> list[Symptom]:
        return [symptom for symptom in self.symptoms() if not symptom.is_harmless]

    def settled(self, answers: Iterable[tuple[Symptom, Agreement]]) -> "Comparison":
        """With what a closer look has shown of some symptoms."""
        known = {id(symptom): answer for symptom, answer in answers}
        rows = ((a, _Row(row.label, known.get(id(row.says), row.says))) for a, row in self.rows)
        return replace(self, rows=tuple(rows))

    def record(self, against: str) -> Record:
        return tuple(
            Compared(label, name, against, "differs" if isinstance(says, Symptom) else says)
            for name, (label, says) in self.rows
        )


def compare(
    old: Run,
    new: Run,
    tolerance: Tolerance | None = None,
    waived: Collection[str] = (),
    aspects: Iterable[Aspect] = ASPECTS,
    **fields: Any,
) -> Comparison:
    """Hold one call against another in each aspect. `fields` are those of `Comparison`."""
    both, rows = Comparison(old, new, tolerance, **fields), list[tuple[Aspect, _Row]]()
    has_results = not (old.error or new.error) and old.output_count == new.output_count
    for name in aspects:
        if name in waived:
            rows.append((name, _Row("the call", "waived")))
        elif has_results or name in ("errors", "structure"):
            rows += ((name, row) for row in CHECKS[name](both))
        else:
            rows.append((name, _Row("the call", "unchecked")))
    return replace(both, rows=tuple(rows))


def _of_the_call(kind: Any, line: str, **fields: Any) -> _Row:
    return _Row("the call", Symptom(kind, THE_CALL, _NO_RESULT, _NO_RESULT, line, **fields))


def _or_else(rows: Iterable[_Row], label: str, says: Agreement = "equal") -> list[_Row]:
    return list(rows) or [_Row(label, says)]


def _errors(both: Comparison) -> Iterator[_Row]:
    now, was = both.new.raised, both.old.raised
    if now and not was:
        yield _of_the_call("crash", f"the call raises {now}, and did not before")
    elif was and not now:
        yield _of_the_call("crash", f"the call raises nothing; it raised {was}")
    else:
        yield _Row("the call", "equal")


def _structure(both: Comparison) -> Iterator[_Row]:
    old, new = both.old, both.new
    now, was, count = new.structure, old.structure, new.output_count
    if old.error or new.error:
        yield _Row("the call", "unchecked")
    elif count != old.output_count:
        line = f"the graph returns {count} value{'s' * (count != 1)}"
        yield _of_the_call("shape", f"{line}; it returned {old.output_count}")
    elif gone := [
        r.label for s, r in old.outputs.items() if s not in new.results and s not in new.blocked
    ]:
        yield _of_the_call("shape", f"{gone[0]} is missing")
    elif now is None or was is None or now == was:
        yield _Row("the call", "equal")
    else:
        shown = ["one bare value" if each == "_" else f"{each:.120}" for each in (now, was)]
        line = f"the graph returns {shown[0]}; it returned {shown[1]}"
        is_harmless = _DICT_CLASS.sub("", now) == _DICT_CLASS.sub("", was)
        if is_harmless:
            line += "\nthe keys are the same, and the class is not"
        yield _of_the_call("shape", line, is_harmless=is_harmless)


def _numbers(both: Comparison, slot: Slot, new: Result, old: Result) -> _Row:
    if kind := difference_between(new.value, old.value, both.tolerance, both.has_formulas):
        return _Row(new.label, Symptom(kind, slot, new, old))
    if not has_data([new.value, old.value]):
        return _Row(new.label, "unchecked")
    return _Row(new.label, "equal" if equal(new.value, old.value) else "close")


def _values(both: Comparison) -> list[_Row]:
    rows = [_numbers(both, slot, *pair) for slot, pair in both.outputs.items()]
    if both.old.blocked or both.new.blocked:
        rows.append(_Row("an output", "unchecked"))
    return _or_else(rows, "no output")


def _writes(both: Comparison) -> list[_Row]:
    written = ((slot, pair) for slot, pair in both.results.items() if slot.kind != "output")
    rows = (_numbers(both, slot, *pair) for slot, pair in written)
    # A plain call may have written anywhere, and a row for each untouched weight would be noise.
    telling = (row for row in rows if row.says not in ("equal", "unchecked"))
    return [*telling, _Row("all other state", "equal")]


def _zero_signs(both: Comparison) -> list[_Row]:
    rows = []
    for slot, (new, old) in both.results.items():
        if words := zero_sign_mismatch(new.value, old.value):
            line = f"{new.label} has a zero of the other sign {words}"
            rows.append(_Row(new.label, Symptom("values", slot, new, old, line, True)))
    return _or_else(rows, "every result")


def _has_real_storage(both: Comparison) -> bool:
    """A node that crashed has borrowed its value, with the strides and storage of that."""
    return not (both.old.crashes or both.new.crashes)


def _strides(both: Comparison) -> list[_Row]:
    if not _has_real_storage(both):
        return [_Row("the call", "unchecked")]
    rows = []
    for slot, (new, old) in both.outputs.items():
        if aspect(new.value, "shape") != aspect(old.value, "shape"):
            rows.append(_Row(new.label, "unchecked"))
        elif any(aspect(new.value, a) != aspect(old.value, a) for a in ("layout", "device")):
            symptom = Symptom("layout", slot, new, old)
            rows.append(_Row(new.label, replace(symptom, line=describe_form(symptom))))
        else:
            rows.append(_Row(new.label, "equal"))
    return _or_else(rows, "no output")


def form_aspect(symptom: Symptom) -> str:
    """The field of `Facts` in which a result differs."""
    moved = aspect(symptom.new.value, "device") != aspect(symptom.old.value, "device")
    return "device" if symptom.difference == "layout" and moved else symptom.difference


def show_form(value: object, name: str) -> str:
    if name != "layout":
        return f"{name} {show_aspect(value, name)}"
    if any(aspect(value, "kind")):
        return f"layout {show_aspect(value, 'strides')}"
    text = f"strides {show_aspect(value, 'strides')}"
    if isinstance(value, Tensor) and is_plain(value):
        formats = (word for word, f in _FORMATS.items() if value.is_contiguous(memory_format=f))
        return f"{text} ({next(formats, 'not contiguous')})"
    return text


def describe_form(symptom: Symptom) -> str:
    name = form_aspect(symptom)
    now, was = show_form(symptom.new.value, name), show_form(symptom.old.value, name)
    return f"{symptom.new.label} has {now}; it had {was}"


def storages(value: object) -> set[int]:
    return {storage_id(tensor) for tensor in tensors_in(value) if tensor.numel()}


def _sharers(run: Run) -> dict[Slot, dict[Slot, str]]:
    """For each output, the labels of the inputs, attributes and earlier outputs on its storage."""
    holders: dict[int, dict[Slot, str]] = {}
    found: dict[Slot, dict[Slot, str]] = {}
    for slot, result in sorted(run.results.items(), key=lambda item: item[0].kind == "output"):
        keys = storages(result.value)
        if slot.kind == "output":
            found[slot] = {s: label for key in keys for s, label in holders.get(key, {}).items()}
        for key in keys:
            holder = _ANY_ATTRIBUTE if slot.kind == "attribute" else slot
            holders.setdefault(key, {}).setdefault(holder, result.label)
    return found


def _aliasing(both: Comparison) -> list[_Row]:
    if not _has_real_storage(both):
        return [_Row("the call", "unchecked")]
    rows, before = [], _sharers(both.old)
    for slot, now in _sharers(both.new).items():
        was, new = before.get(slot, now), both.new.results[slot]
        gained = [
            (o, f"shares storage with {now[o]}, and did not before") for o in now if o not in was
        ]
        lost = [(o, f"no longer shares storage with {was[o]}") for o in was if o not in now]
        changes = [
            Symptom("aliasing", slot, new, new, f"{new.label} {words}", other=other, gained=is_gain)
            for is_gain, found in ((True, gained), (False, lost))
            for other, words in found[:1]
        ]
        rows += _or_else((_Row(new.label, change) for change in changes), new.label)
    return _or_else(rows, "no output")


def _gradients(both: Comparison) -> list[_Row]:
    """Whether each output is still differentiable, and the gradients of a backward pass."""
    rows, error = [], both.new.backward_error
    if error and not both.old.backward_error:
        return [_of_the_call("gradient", f"the backward pass raises {error}, and did not before")]
    for slot, (new, old) in both.outputs.items():
        if old.needs_grad and new.needs_grad is False:
            line = f"{new.label} has lost its `grad_fn`, so no gradient flows back from it"
            rows.append(_Row(new.label, Symptom("gradient", slot, new, old, line)))
        elif old.needs_grad and new.needs_grad:
            rows.append(_Row(f"the grad_fn of {new.label}", "equal"))
    is_given = isinstance(both.tolerance, GradientBound)
    bound: Any = both.tolerance if is_given else GradientBound.of(both.old.gradients.values())
    for slot, was in both.old.gradients.items():
        now = both.new.gradients.get((both.moved or {}).get(slot, slot) or THE_CALL)
        if now is None:
            continue
        label = f"the gradient of {both.old.results[slot].label}"
        if equal(now, was):
            rows.append(_Row(label, "equal"))
        elif bound.accepts(now, was) or (both.tolerance and both.tolerance.accepts(now, was)):
            rows.append(_Row(label, "close"))
        else:
            results = Result(label, now), Result(label, was)
            line = f"{label} {_describe_gradient(now, was)}"
            rows.append(_Row(label, Symptom("gradient", slot, *results, line)))
    return _or_else(rows, "no gradient", "waived")


def _describe_gradient(new: Tensor, old: Tensor) -> str:
    if old.any() and not new.any():
        return "is now zero"
    return describe_gap(new, old) if old.any() else "was zero, and no longer is"


# Each check gives at least one row. An aspect without one makes its stage `unchecked`.
CHECKS: dict[Aspect, Callable[[Comparison], Iterable[_Row]]] = {
    "errors": _errors,
    "structure": _structure,
    "values": _values,
    "writes": _writes,
    "zero_signs": _zero_signs,
    "strides": _strides,
    "aliasing": _aliasing,
    "gradients": _gradients,
}
