"""The result of watching compilers: several lowerings with one verdict."""

import operator
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pandas as pd
import torch

from workbench.api.objects.lowering import Lowering
from workbench.api.objects.transfer import in_this_process
from workbench.errors import WorkbenchError
from workbench.files import container, writer
from workbench.files.parts import FileParts
from workbench.investigate.repro.report import versions
from workbench.lineage.changes import Changes
from workbench.lineage.matching import match
from workbench.results.finding import Finding
from workbench.results.frames import Frames
from workbench.results.reasons import Reason
from workbench.results.stage import Outcome, outcome_of
from workbench.views import data
from workbench.views.diff import Diff
from workbench.views.frames import breaks_table, recompiles_table
from workbench.views.pages import display, recording

NOTHING_SEEN = Reason("no_result", "no compiler ran, so nothing was checked")


class Recording(list[Lowering]):
    """A list with a `Lowering` for each graph or delegate partition that a compiler worked on.

    Attributes:
        notes: Remarks that concern no single lowering.
        unchecked: Gaps that concern no single lowering.
        calls: Of compiled functions, how many calls were checked and how many were made.
    """

    _saved_as: ClassVar[Literal["recording", "ranks"]] = "recording"

    def __init__(
        self,
        titled: Iterable[tuple[str, Lowering]] = (),
        notes: Iterable[str] = (),
        unchecked: Iterable[Reason] = (),
        calls: tuple[int, int] = (0, 0),
        frames: Frames | None = None,
    ) -> None:
        pairs = list(titled)
        super().__init__(lowering for _, lowering in pairs)
        self._titles = [(lowering, title) for title, lowering in pairs]
        self._frames_as_made = frames or Frames()  # Its positions are those in `_titles`.
        self.calls = calls
        self.notes = tuple(notes)
        self.unchecked = tuple(unchecked)
        if not (pairs or self.unchecked):
            self.unchecked = (NOTHING_SEEN,)

    @classmethod
    def _from_parts(cls, parts: FileParts) -> Self:
        titled = [(each.title, Lowering._from_parts(each)) for each in parts.lowerings]
        return cls(titled, parts.notes, parts.unchecked, parts.calls, parts.frames)

    @property
    def titles(self) -> list[str]:
        """Which lowering is which."""
        known = {id(lowering): title for lowering, title in self._titles}
        return [known.get(id(each), f"lowering {index + 1}") for index, each in enumerate(self)]

    @property
    def _frames(self) -> Frames:
        """The breaks and recompiles, with the positions that their lowerings have now."""
        now = {id(lowering): position for position, lowering in enumerate(self)}
        made = enumerate(id(lowering) for lowering, _ in self._titles)
        return self._frames_as_made.moved({old: now[key] for old, key in made if key in now})

    def extend(self, lowerings: Iterable[Lowering]) -> None:
        """Another recording brings its titles, notes, gaps, breaks and recompiles along."""
        if isinstance(lowerings, Recording):
            own = (gap for gap in self.unchecked if gap != NOTHING_SEEN or self._titles)
            self.unchecked = tuple(dict.fromkeys([*own, *lowerings.unchecked]))
            self.notes = tuple(dict.fromkeys([*self.notes, *lowerings.notes]))
            self.calls = self.calls[0] + lowerings.calls[0], self.calls[1] + lowerings.calls[1]
            shifted = {old: len(self._titles) + old for old in range(len(lowerings._titles))}
            self._frames_as_made += lowerings._frames_as_made.moved(shifted)
            self._titles = [*self._titles, *lowerings._titles]
        super().extend(list(lowerings))

    def __iadd__(self, lowerings: Iterable[Lowering]) -> Self:  # type: ignore[override, misc]
        self.extend(lowerings)
        return self

    @property
    def gaps(self) -> list[Reason]:
        """Every reason why the outcome cannot be `ok`: its own, and those of each lowering."""
        own = self.unchecked if self or self.unchecked else (NOTHING_SEEN,)
        return list(dict.fromkeys([*own, *(gap for lowering in self for gap in lowering.gaps)]))

    @property
    def findings(self) -> list[Finding]:
        """The errors and warnings of all lowerings."""
        return [finding for lowering in self for finding in lowering.findings]

    @property
    def verdict(self) -> Finding | None:
        """The first verdict of any lowering. A change of behaviour outranks any other."""
        verdicts = filter(None, (lowering.verdict for lowering in self))
        return min(verdicts, key=lambda finding: not finding.is_of_behaviour, default=None)

    @property
    def outcome(self) -> Outcome:
        """`ok`, `error`, or `incomplete` if there is no error and something was not checked."""
        return outcome_of(self.verdict, self.gaps)

    @property
    def breaks(self) -> pd.DataFrame:
        """A row for each graph break, with its `function`, `source`, `reason` and Dynamo's `hint`.

        Its `effect` is `graph` if Dynamo resumes after it, `eager` if not, or `raises`.
        """
        return breaks_table(self._frames)

    @property
    def recompiles(self) -> pd.DataFrame:
        """A row for each recompile, with its `function`, `source`, `reason` and `effect`.

        The `guard` that failed had the value `old`, and got `new`. `lowering` is the position of
        the new graph, and `previous` that of the graph with the guard.
        """
        return recompiles_table(self._frames)

    def diff(self, a: int, b: int) -> Diff:
        """What differs between the first graphs of two lowerings, such as two recompiles.

        Args:
            a: The position of one, as in the column `previous` of `recompiles`.
            b: The position of the other.
        """
        try:
            both = [(self[operator.index(each)], self.titles[each]) for each in (a, b)]
        except (IndexError, TypeError):
            raise WorkbenchError(
                f"{a!r:.40} and {b!r:.40} are not both positions of lowerings",
                f"use positions below {len(self)}; a recompile that gave no graph has none",
            ) from None
        old, new = (in_this_process(lowering)[0] for lowering, _ in both)
        before, after = old._changes.after, new._changes.after
        changes = Changes(before, after, match(before.program, after.program, {}))
        return Diff(changes, both[0][1], both[1][1], (old._cost, new._cost))

    def _overview(self) -> recording.Overview:
        verdict = self.verdict
        rows = [
            recording.LoweringRow.of(
                title, lowering, verdict is not None and lowering.verdict == verdict
            )
            for title, lowering in zip(self.titles, self, strict=False)
        ]
        facts = self.notes, self.unchecked, self.outcome, self.calls, self._frames
        return recording.Overview(rows, *facts)

    def to_dict(self) -> data.Json:
        """The results as plain data for `json.dump`. docs/ci.md gives the format."""
        overview, parts = self._overview(), [lowering.to_dict() for lowering in self]
        guilty = (part for part, row in zip(parts, overview.rows, strict=False) if row.has_verdict)
        return {
            "version": data.VERSION,
            "outcome": overview.outcome,
            "verdict": next((part["verdict"] for part in guilty), None),
            "findings": [finding for part in parts for finding in part["findings"]],
            "lowerings": [{"title": t} | p for t, p in zip(self.titles, parts, strict=False)],
            "notes": [*self.notes, *map(str, self.unchecked)],
            "unchecked": [reason._asdict() for reason in self.unchecked],
            "breaks": list(map(asdict, overview.frames.breaks)),
            "recompiles": list(map(asdict, overview.frames.recompiles)),
            "report": overview.text(),
            "environment": versions(self[0].device if self else torch.device("cpu")),
        }

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write one file with the workbench of every lowering. It needs no kernel or network."""
        return self._overview().write(path, [lowering.to_html for lowering in self])

    def save(self, path: str | os.PathLike[str], *, weights: bool = True) -> Path:
        """Write one file that `wb.load` opens. With `weights=False` it holds no values."""
        target = container.require_writable(path)
        titled = zip(self, self.titles, strict=True)
        lowerings = [in_this_process(lowering)._parts(title) for lowering, title in titled]
        facts = self.notes, self.unchecked, self.calls, self._frames
        return writer.write(FileParts(self._saved_as, lowerings, *facts), target, weights)

    def __repr__(self) -> str:
        return self._overview().text()

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def _ipython_display_(self) -> None:
        display.show_recording(self)


class RankLowerings(Recording):
    """A list with each rank's `Lowering`. They all have the same findings."""

    _saved_as = "ranks"

    @property
    def findings(self) -> list[Finding]:
        """Those that every rank has."""
        return self[0].findings

    def __repr__(self) -> str:
        return f"{self[0]!r}, on {len(self)} {'rank' if len(self) == 1 else 'ranks'}"
