"""What a run of the fuzzer found."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import pandas as pd

from workbench.errors import short_path
from workbench.fuzzing.display import Counterexamples
from workbench.investigate.repro.repro import Repro
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import Outcome, outcome_of
from workbench.views.data import finding_dict
from workbench.views.text import printable

_MOST_SHOWN = 8


@dataclass(frozen=True)
class PassCoverage:
    """How far the fuzzer got into one pass."""

    name: str
    fired: int  # The trials in which it changed the graph.
    unreached: tuple[tuple[str, int], ...]  # Files and lines.
    unchecked: int = 0  # Of the trials in which it fired, those that could not be compared.

    @property
    def unreached_text(self) -> str:
        """The lines that never ran, as ranges."""
        files = groupby(self.unreached, lambda line: line[0])
        return "; ".join(f"{short_path(p)}: {_ranges([n for _, n in lines])}" for p, lines in files)


@dataclass(frozen=True, repr=False)
class FuzzResult:
    """The counterexamples to some passes, and how hard those were tried.

    Attributes:
        counterexamples: A reduced `Repro` for each cause, with wrong results first.
        trials: The number of graphs that the passes were given.
        fired: How many of those a pass changed.
        passes: For each pass, how often it fired and which of its lines never ran.
        unchecked: How many of the changed graphs could not be compared.
        notes: Remarks on the search.
        interrupted: Whether Ctrl-C ended it.
        seconds: The time that it took.
        unreduced: The diagnostics of causes that an interrupt left without a repro.
        unconfirmed: How many failures were seen once, and not on a second run.
    """

    counterexamples: list[Repro]
    trials: int
    fired: int
    passes: tuple[PassCoverage, ...]
    unchecked: int
    notes: tuple[str, ...]
    interrupted: bool
    seconds: float
    unreduced: tuple[str, ...] = ()
    unconfirmed: int = 0

    @property
    def outcome(self) -> Outcome:
        """`error`, `incomplete`, or `ok` if every pass fired and its graphs were compared."""
        return outcome_of(self.counterexamples or self.unreduced, self.gaps)

    @property
    def findings(self) -> list[Finding]:
        """The finding of each counterexample."""
        return [repro.finding for repro in self.counterexamples]

    @property
    def gaps(self) -> list[Reason]:
        """Every reason why the outcome cannot be `ok`. Each has a `kind` and a `text`."""
        idle = ", ".join(f"`{each.name}`" for each in self.passes if not each.fired)
        never = f"{idle} never fired, so nothing is known; give `seeds` or `prepare`"
        unknown = [f"`{each.name}`" for each in self.passes if each.unchecked * 2 > each.fired]
        is_most = self.unchecked * 2 > self.fired
        changed = "were changed" if is_most else f"{' or '.join(unknown)} changed"
        most = f"most of the graphs that {changed} could not be compared"
        possible = {
            Reason("never_fired", never): idle,
            Reason("not_compared", most): is_most or unknown,
            Reason("varies", "a failure was seen and could not be repeated"): self.unconfirmed,
            Reason("interrupted", "the search was interrupted"): self.interrupted,
        }
        return [reason for reason, applies in possible.items() if applies]

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each pass: trials, how often it fired, and the lines never reached."""
        guilty = [repro.finding.stage for repro in self.counterexamples]
        rows = [
            (each.name, self.trials, each.fired, guilty.count(each.name), _sources(each.unreached))
            for each in self.passes
        ]
        columns = ["pass", "trials", "fired", "counterexamples", "unreached"]
        return pd.DataFrame(rows, columns=columns).set_index("pass")

    def to_dict(self) -> dict[str, object]:
        """As plain data, for JSON."""
        found = [finding_dict(r.finding) | {"graphs": r.code} for r in self.counterexamples]
        return {
            "version": 1,
            "outcome": self.outcome,
            "trials": self.trials,
            "fired": self.fired,
            "counterexamples": found,
            "unreduced": list(self.unreduced),
            "passes": self.summary.reset_index().to_dict("records"),
            "notes": list(self.notes),
            "report": repr(self),
        }

    @property
    def headline(self) -> str:
        """The outcome and the counts, in one line."""
        count = len(self.counterexamples) + len(self.unreduced)
        found = f"{count or 'no'} counterexample{'s' * (count > 1)}"
        tried = f"{found} in {self.trials:,} trials, of which {self.fired:,} changed the graph"
        why = f"; {self.gaps[0]}" if self.outcome == "incomplete" else ""
        return f"{self.outcome}: {tried}{why}"

    @property
    def _remarks(self) -> list[str]:
        hidden = len(self.counterexamples) - _MOST_SHOWN
        notes = [f"{hidden} more are in .counterexamples"] if hidden > 0 else []
        notes += self.notes
        notes += [
            f"in `{each.name}`, never reached: {each.unreached_text}"
            for each in self.passes
            if each.unreached
        ]
        return [f"note: {note}" for note in notes]

    @property
    def _unreduced_texts(self) -> list[str]:
        return [f"interrupted before this got a repro:\n{text}" for text in self.unreduced]

    def __repr__(self) -> str:
        blocks = [*map(repr, self.counterexamples[:_MOST_SHOWN]), *self._unreduced_texts]
        return printable("\n\n".join([*blocks, "\n".join([*self._remarks, self.headline])]))

    def _ipython_display_(self) -> None:
        lines = [self.headline, *self._remarks, *self._unreduced_texts]
        shown = self.counterexamples[:_MOST_SHOWN]
        Counterexamples(shown, self.outcome, lines, repr(self))._ipython_display_()


def _sources(lines: Sequence[tuple[str, int]]) -> list[str]:
    return [f"{path}:{number}" for path, number in lines]


def _ranges(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
