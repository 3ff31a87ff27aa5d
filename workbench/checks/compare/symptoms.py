"""What a caller would see differently after two runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from workbench.graph.run import Result, Run, Slot
from workbench.results.finding import Finding, Kind
from workbench.tensors import rounding
from workbench.tensors.comparison import (
    Tolerance,
    computable,
    equal,
    gap,
    nonfinite_mismatch,
    numbers_of,
)
from workbench.tensors.values import aspect, leaves, show_aspect

_OF_FORM: tuple[Kind, ...] = ("shape", "dtype")


@dataclass(frozen=True, eq=False)
class Symptom:
    """One difference between two calls. One in numbers may yet prove to be rounding."""

    difference: Kind
    slot: Slot
    new: Result
    old: Result
    line: str = ""  # Its description, unless it is one of shape, dtype or numbers.
    is_harmless: bool = False  # No result depends on it, so it is a warning.
    other: Slot | None = None  # What it has `gained` or lost as an alias.
    gained: bool = False

    @property
    def kind(self) -> Kind:
        is_write = self.slot.kind != "output" and self.difference != "gradient"
        return "mutation" if is_write else self.difference

    @property
    def in_numbers(self) -> bool:
        """Whether it lies in the numbers of a tensor or a float, where rounding could cause it."""
        is_of_numbers = self.difference in ("values", "nonfinite") or (
            self.difference == "gradient" and self.slot.kind != "output"
        )
        return is_of_numbers and isinstance(self.old.value, (Tensor, float))

    @property
    def is_slight(self) -> bool:
        return self.in_numbers and rounding.is_near("loose", self.new.value, self.old.value)

    @property
    def slots(self) -> frozenset[Slot]:
        """The slots that it makes wrong, which for a harmless one are none."""
        return frozenset([] if self.is_harmless else [self.slot])

    def finding(self, located: Finding) -> Finding:
        """A finding that says where and why, with this as its first line."""
        cause = "\n".join(filter(None, [self.describe(), located.cause]))
        found = replace(located, cause=cause, slots=self.slots)
        return replace(found, severity="warning", detail="zero_sign") if self.is_harmless else found

    def describe(self) -> str:
        if self.line:
            return self.line
        label, new, old = self.new.label, self.new.value, self.old.value
        label = label if self.slot.kind == "output" else f"after the call, {label}"
        if self.difference in _OF_FORM:
            was, now = show_aspect(old, self.difference), show_aspect(new, self.difference)
            return f"{label} has {self.difference} {now}; it was {was}"
        return f"{label} {describe_gap(new, old)}"


def most_telling(symptoms: Iterable[Symptom]) -> Symptom:
    """The one to report: an output before a write, and a shape or a NaN before wrong values."""
    return min(symptoms, key=lambda s: (s.kind == "mutation", s.kind == "values"))


def describe_gap(new: Any, old: Any) -> str:
    differing = [(a, b) for a, b in zip(leaves(new), leaves(old), strict=False) if not equal(a, b)]
    new, old = differing[0] if differing else (new, old)
    found, mismatch = gap(new, old), nonfinite_mismatch(new, old)
    if found is None:
        return f"is {new!r:.60}; it was {old!r:.60}"
    place = f" at {list(found.where)}" if found.where else ""
    example = f"{found.old:.6g} became {found.new:.6g}{place}"
    if mismatch is not None:
        now = computable(numbers_of(new))[mismatch]
        if now.isnan().any():
            what = "NaN"
        else:
            what = "infinite" if now.isinf().any() else "no longer infinite or NaN"
        return f"is {what} in {int(mismatch.sum())} of {found.total} elements: {example}"
    share = f"in {found.count} of {found.total} elements"
    return f"differs by up to {found.largest:.3g}, {share}: {example}"


def paired_results(
    before: Run, after: Run, moved: Mapping[Slot, Slot | None] | None = None
) -> dict[Slot, tuple[Result, Result]]:
    """(new, old) for each output, and for each input and attribute that either run wrote to.

    `moved` gives the new slot of an old one, or None for one to leave out.
    """
    pairs = {}
    by_label = {result.label: result for result in after.outputs.values()}
    has_keys = len(by_label) == len(after.outputs) and by_label.keys() == {
        result.label for result in before.outputs.values()
    }
    for slot, old in before.results.items():
        if (place := moved.get(slot, slot) if moved else slot) is None:
            continue
        new = after.results.get(place)
        if slot.kind == "output":
            if new is not None:
                pairs[slot] = by_label[old.label] if has_keys else new, old
        elif old.written and (new is None or not new.written):
            pairs[slot] = Result(old.label, old.initial), old
        elif new is not None and new.written:
            pairs[slot] = new, old if old.written else replace(old, value=new.initial)
    return pairs


def difference_between(
    new: Any, old: Any, tolerance: Tolerance | None = None, has_formulas: bool = False
) -> Kind | None:
    """The first kind of difference that applies, leaving out what is plainly rounding.

    With `has_formulas`, both graphs are at hand, and nothing in half precision is plain.
    """
    if new is old:
        return None
    for name in _OF_FORM:
        if aspect(new, name) != aspect(old, name):
            return name
    differing = [(a, b) for a, b in zip(leaves(new), leaves(old), strict=True) if not equal(a, b)]
    if any(nonfinite_mismatch(a, b) is not None for a, b in differing):
        return "nonfinite"

    def is_plain(a: Any, b: Any) -> bool:
        is_coarse = rounding.can_round(b) and rounding.is_half_precision(rounding.epsilon_of(b))
        return not (has_formulas and is_coarse) and rounding.is_near("plain", a, b)

    accepts = tolerance.accepts if tolerance else is_plain
    return None if all(accepts(a, b) for a, b in differing) else "values"
