"""Telling failures apart, so that each cause gives one counterexample."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from workbench.fuzzing.cases.case import Case
from workbench.fuzzing.cases.traits import EXTREMES
from workbench.results.finding import Finding

# Wrong results come before what a user would notice anyway.
_ORDER = (
    *("values", "nonfinite", "shape", "dtype", "mutation", "aliasing", "gradient", "crash"),
    *("malformed", "layout", "stale_meta", "check", "pass_raised"),
)
_NUMERIC = ("values", "nonfinite")
_MOST_TRIES, _MOST_ALIKE = 2, 4


class FindingKey(NamedTuple):
    """What is compared of the findings of different graphs."""

    stage: str
    kind: str
    pass_source: str | None
    detail: str  # Of a pass that raises, the type of its exception.
    is_on_probe: bool = False
    is_fatal: bool = False
    hangs: bool = False
    text: str = ""  # The diagnostic, for when there is no time to make a repro.

    @classmethod
    def of(cls, finding: Finding) -> "FindingKey":
        raised, is_raise = finding.raised, finding.kind == "pass_raised"
        is_fatal = bool(raised and raised.is_fatal)
        hangs = is_fatal and raised is not None and raised.outcome.startswith("hangs")
        detail = ("hangs" if hangs else finding.detail) if is_raise else ""
        site = finding.stage, finding.kind, finding.pass_source, detail
        return cls(*site, finding.probe is not None, is_fatal, hangs, str(finding))

    @property
    def site(self) -> tuple[str, str, str | None, str]:
        return self.stage, self.kind, self.pass_source, self.detail

    def is_like(self, other: "FindingKey") -> bool:
        return self.site == other.site


class Cause(NamedTuple):
    """A symptom, with the smallest case that shows it and the traits that this needs."""

    symptom: FindingKey
    case: Case
    needs: frozenset[str]

    def covers(self, other: "Cause") -> bool:
        """Whether the other is this fault again, with more around it."""
        mine, theirs = self.symptom, other.symptom
        lines = mine.pass_source, theirs.pass_source
        if mine.stage != theirs.stage or (lines[0] != lines[1] and None not in lines):
            return False
        if (mine.kind, theirs.kind) == ("dtype", "nonfinite"):  # Such as 0 / 0 after truncation.
            return bool(self.needs) and self.needs == other.needs - {EXTREMES}
        if mine.kind != theirs.kind:
            # Extreme values turn any wrong number into an infinity.
            is_magnified = theirs.is_on_probe or EXTREMES in other.needs
            is_plain = not mine.is_on_probe and EXTREMES not in self.needs
            is_nested = self.needs <= other.needs and is_magnified and is_plain
            return is_nested and mine.kind in _NUMERIC and theirs.kind in _NUMERIC
        if mine.kind not in _NUMERIC:
            return mine.detail == theirs.detail
        # An argument that is ignored is a fault of its own, also if a plainer graph fails too.
        has_own_argument = any(need.endswith("=") for need in other.needs - self.needs)
        return self.needs - {EXTREMES} <= other.needs and not (has_own_argument and not self.needs)

    @property
    def size(self) -> tuple[int, ...]:
        return self.symptom.is_on_probe, len(self.needs), len(self.case.calls)


class Causes:
    """The distinct causes that were found."""

    def __init__(self) -> None:
        self._causes: list[Cause] = []
        self._tries = Counter[tuple[object, ...]]()

    def __len__(self) -> int:
        return len(self._causes)

    def __iter__(self) -> Iterator[Cause]:
        return iter(sorted(self._causes, key=lambda c: (_ORDER.index(c.symptom.kind), c.size)))

    def is_worth_reducing(self, symptom: FindingKey, needs: frozenset[str], has_time: bool) -> bool:
        """Always for a new symptom. For a known one, while it comes with something new."""
        site = symptom.site
        reasons = ["", *sorted(needs)] if symptom.kind in _NUMERIC else [""]
        untried = [need for need in reasons if self._tries[site, need] < _MOST_TRIES]
        alike = sum(cause.symptom.is_like(symptom) for cause in self._causes)
        is_worth = not self._tries[site, ""] or (has_time and bool(untried) and alike < _MOST_ALIKE)
        if is_worth:
            self._tries.update((site, need) for need in reasons)
        return is_worth

    def add(self, symptom: FindingKey, case: Case, needs: frozenset[str]) -> None:
        new = Cause(symptom, case, needs)
        for old in self._causes:
            if old.covers(new) and not (new.covers(old) and new.size < old.size):
                return
        self._causes = [*(old for old in self._causes if not new.covers(old)), new]
