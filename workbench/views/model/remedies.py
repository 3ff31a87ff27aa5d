"""What the buttons for fixes, reduction and other inputs ask of a lowering."""

from functools import cache
from typing import Any, Protocol

from workbench.investigate.repro.folder import FILES
from workbench.investigate.repro.repro import Repro
from workbench.results.finding import Finding
from workbench.views.snapshot import Snapshot
from workbench.views.state import ViewState

REMEDIES = ("fixes", "use", "reduce", "save", "view")
_MOST_EDITS, _MOST_LINES = 3, 8


class Investigated(Protocol):
    """What the buttons need of a lowering."""

    _view: ViewState

    def fixes(self, finding: Finding | None = None) -> Any: ...
    def use(self, fix: Any) -> Any: ...
    def reduce(self, finding: Finding | None = None) -> Repro: ...


class Remedies:
    """The actions on a finding, which is given by its position in the banner."""

    def __init__(self, lowering: Investigated, snapshot: Snapshot) -> None:
        self._lowering, self._findings = lowering, snapshot.findings
        self._fixes = cache(lambda finding: lowering.fixes(self._findings[finding]))
        self._repro = cache(lambda finding: lowering.reduce(self._findings[finding]))

    def fixes(self, finding: int) -> dict[str, Any]:
        found = self._fixes(finding)
        return {"fixes": [_fix(fix) for fix in found], "rejected": found.rejected}

    def use(self, finding: int, fix: int) -> None:
        self._lowering.use(self._fixes(finding)[fix])

    def reduce(self, finding: int) -> dict[str, Any]:
        repro = self._repro(finding)
        symptom = repro.finding.cause.splitlines()[0]
        return {"headline": repro.headline, "code": repro.code.splitlines(), "symptom": symptom}

    def save(self, finding: int, folder: str) -> dict[str, Any]:
        return {"folder": str(self._repro(finding).save(folder).resolve()), "files": FILES}

    def view(self, finding: int | None = None) -> None:
        self._lowering._view.show_run_on(None if finding is None else self._findings[finding].probe)


def _fix(fix: Any) -> dict[str, Any]:
    groups = fix.diff.folded
    return {
        "description": fix.description,
        "counts": fix.diff.counts,
        "proof": fix.proof,
        "edits": [
            {"code": g[0].code()[:_MOST_LINES], "count": len(g)} for g in groups[:_MOST_EDITS]
        ],
        "moreEdits": max(len(groups) - _MOST_EDITS, 0),
    }
