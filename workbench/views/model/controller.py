"""All that the widget asks of a lowering, in plain data, so that the two can live apart."""

import contextlib
import io
import sys
import uuid
from functools import cache
from typing import Any

from workbench.errors import WorkbenchError, short_path
from workbench.investigate.repro.folder import FILES
from workbench.investigate.repro.repro import can_reduce
from workbench.results.finding import Finding
from workbench.views.model.overview import overview
from workbench.views.model.queries import Queries
from workbench.views.snapshot import LoweringSnapshot, Selection

_LOWERING_METHODS = ("step", "resume", "undo", "enable", "disable", "move", "revert")
_OWN_METHODS = ("fixes", "use", "reduce", "save", "view", "why_not")  # Findings go by position.
ACTIONS = (*_LOWERING_METHODS, *_OWN_METHODS)
_MOST_EDITS, _MOST_LINES = 3, 8


class Controller:
    """The widget's way to one lowering: it answers queries, and carries out actions."""

    def __init__(self, lowering: Any, is_isolated: bool) -> None:
        """If `is_isolated`, an action's answer carries what the child process printed."""
        self._lowering, self._is_isolated = lowering, is_isolated
        self._start_from(lowering._view.snapshot)

    def _start_from(self, snapshot: LoweringSnapshot) -> None:
        lowering, findings = self._lowering, snapshot.findings
        self._queries, self._stamp = Queries(snapshot), uuid.uuid4().hex
        self._found_fixes = cache(lambda finding: lowering.fixes(findings[finding]))
        self._repro = cache(lambda finding: lowering.reduce(findings[finding]))

    def _catch_up(self) -> LoweringSnapshot:
        snapshot = self._lowering._view.snapshot
        if not snapshot.same_as(self._queries.snapshot):
            self._start_from(snapshot)
        return self._queries.snapshot

    def state(self, known: str) -> tuple[str, dict[str, Any] | None, dict[str, Any]]:
        """A stamp, the overview unless the stamp is the `known` one, and the selection."""
        snapshot = self._catch_up()
        shown = None if known == self._stamp else overview(snapshot, self._jobs)
        return self._stamp, shown, self._lowering.selection._asdict()

    def _jobs(self, finding: Finding) -> list[str]:
        """The slow jobs that the lowering would not refuse."""
        checked = self._lowering._checked
        try:
            checked.choose(finding)
        except WorkbenchError:
            return []
        if finding.probe and not checked.is_complete:
            return []
        possible = {
            "fixes": self._lowering._can_fix(finding),
            "reduce": can_reduce(checked.pipeline, finding),
        }
        return [job for job, is_possible in possible.items() if is_possible]

    def choose(self, stage: str, node: str | None) -> None:
        chosen = Selection(stage, node)
        # A click may have been made on a stage that has gone since.
        if self._catch_up().holds(chosen) and chosen != self._lowering.selection:
            self._lowering.select(*chosen)

    def ask(self, kind: str, parameters: dict[str, Any]) -> Any:
        """Answer a query, or carry out an action that leaves the lowering as it is."""
        self._catch_up()
        return (self.act if kind in ACTIONS else self._queries.ask)(kind, parameters)

    def act(self, kind: str, parameters: dict[str, Any]) -> Any:
        self._catch_up()
        # A progress bar would have no cell to appear in.
        progress, self._lowering._progress = self._lowering._progress, False
        try:
            if kind in _OWN_METHODS:
                return getattr(self, f"_{kind}")(**parameters)
            printed = io.StringIO()
            with contextlib.redirect_stdout(printed if self._is_isolated else sys.stdout):
                getattr(self._lowering, kind)(**parameters)
            return {"printed": printed.getvalue()}
        finally:
            self._lowering._progress = progress

    def _fixes(self, finding: int) -> dict[str, Any]:
        found = self._found_fixes(finding)
        return {"fixes": [_fix(fix) for fix in found], "rejected": found.rejected}

    def _use(self, finding: int, fix: int) -> None:
        self._lowering.use(self._found_fixes(finding)[fix])

    def _reduce(self, finding: int) -> dict[str, Any]:
        repro = self._repro(finding)
        symptom = repro.finding.cause.splitlines()[0]
        return {"headline": repro.headline, "code": repro.code.splitlines(), "symptom": symptom}

    def _save(self, finding: int, folder: str) -> dict[str, Any]:
        if not folder.strip():
            raise WorkbenchError("the folder has no name", "type one, such as repro")
        repro = self._repro(finding)
        saved = repro.save(folder.strip()).resolve()
        return {"folder": str(saved), "files": FILES, "aboutTest": repro.about_test}

    def _why_not(self, stage: int, name: str) -> dict[str, Any]:
        why = self._lowering[stage].why_not(name)
        place = short_path(why.source or "")
        return {"cause": why.cause.splitlines(), "place": place, "code": why.source_code}

    def _view(self, input: int | None = None) -> None:
        inputs = self._queries.snapshot.inputs
        self._lowering._view.show_run_on(None if input is None else inputs[input])


def _fix(fix: Any) -> dict[str, Any]:
    groups = fix.diff.folded
    return {
        "description": fix.description,
        "applies": not hasattr(fix, "options"),  # A compiler's setting is the user's to change.
        "counts": fix.diff.counts,
        "proof": fix.proof,
        "edits": [
            {"code": g[0].code()[:_MOST_LINES], "count": len(g)} for g in groups[:_MOST_EDITS]
        ],
        "moreEdits": max(len(groups) - _MOST_EDITS, 0),
    }
