"""Proven fixes, as users see them."""

from html import escape
from typing import Any

from workbench.engine.pipeline import Pipeline
from workbench.engine.plan import Plan
from workbench.errors import WorkbenchError, listed
from workbench.investigate.fixes.finder import FoundFixes, ProvenFix
from workbench.results.finding import Finding
from workbench.views.diff import Diff


class Fix:
    """A repaired pipeline. On a rerun the finding was gone, none was new, and outputs matched.

    Attributes:
        description: What it changes, in words.
        scope: `keep` leaves nodes in float32, `sites` patches the pass, `move` and `skip` do that.
        finding: What it fixes.
        passes: The whole repaired pipeline, for `debug` or for use without the workbench.
        diff: From the faulty graph to the fixed one.
        remaining: Errors of other passes, which were there before.
        keep: The nodes or modules that stay in float32. Empty in another scope.
        flops_share: Their share of the graph's FLOPs, from 0 to 1. None in another scope.
        snr: The decibels that a lossy pass keeps with this fix. None for another pass.
    """

    def __init__(self, proven: ProvenFix, finding: Finding, pending: list[Any]) -> None:
        self._proven, self.finding = proven, finding
        self.description, self.scope = proven.description, proven.scope
        sources = dict(proven.passes)
        self.passes = [s.as_given for s in sources.values() if not s.policy.is_builtin] + pending
        self.remaining = list(proven.remaining)
        self.diff = Diff(proven.changes, finding.stage, "fixed")
        self.keep = list(proven.kept.names) if proven.kept else []
        self.flops_share, self.snr = proven.kept and proven.kept.flops_share, proven.snr
        if proven.scope == "sites":
            patched = sources[finding.stage].function
            patched.code = "\n".join(filter(None, (patched.code, self.diff.code)))

    @property
    def proof(self) -> str:
        """What the rerun showed, in words."""
        if names := self._proven.unchecked:
            return f"{self._result}; {listed(names)} could not be fully checked"
        return self._result

    @property
    def _result(self) -> str:
        if self.remaining:
            stages = listed(dict.fromkeys(finding.stage for finding in self.remaining))
            return f"this finding is gone and none is new; the errors of {stages} remain"
        if self.keep and self.snr is not None:
            return f"no error is left, and the outputs keep {self.snr:.1f} dB"
        drift = self._proven.drift
        if drift is None:
            return "no error is left"
        distance = f"are {drift:.1e} from eager" if drift else "equal eager's"
        return f"no error is left, and the outputs {distance}"

    def __repr__(self) -> str:
        if self.keep:  # Its diff is mostly casts.
            return f"{self.description}\n  rerun: {self.proof}"
        edits = repr(self.diff).splitlines()[1:]
        head = f"{self.description} ({self.diff.counts})"
        return "\n  ".join([head, *edits, f"rerun: {self.proof}"])

    def _repr_html_(self) -> str:
        head = f"<b>{escape(self.description)}</b><br>Rerun: {escape(self.proof)}."
        return f'<div class="tex2jax_ignore mathjax_ignore">{head}{self.diff._repr_html_()}</div>'


def put_in_plan(fix: object, pipeline: Pipeline, plan: Plan) -> None:
    """Edit a plan as a fix says. A skipped pass is switched off, so `enable` can undo that."""
    if not isinstance(fix, Fix):
        raise WorkbenchError(f"a {type(fix).__name__} is not a fix", "pass one of lowering.fixes()")
    old, new = dict(fix._proven.in_place_of), dict(fix._proven.passes)
    if list(map(id, old.values())) != list(map(id, pipeline.sources)):
        raise WorkbenchError("that fix was proven for another pipeline", "call fixes() again")
    plan.adopt(list((old | new if fix.scope == "skip" else new).values()))
    enabled = [entry for entry in plan.entries if entry.enabled]
    for name, entry in zip(old, enabled, strict=False):
        if name not in new:
            plan.switch(entry, False)


class Fixes(list[Fix]):
    """The fixes, smallest first. `rejected` pairs each other candidate with the reason."""

    def __init__(self, outcome: FoundFixes, finding: Finding | None, pending: list[Any]) -> None:
        super().__init__(Fix(proven, finding, pending) for proven in outcome.proven if finding)
        self.rejected = outcome.rejected

    def _closing(self) -> list[str]:
        if not self.rejected:
            return [] if self else ["there is nothing to fix"]
        if self:
            return [f"{len(self.rejected)} more did not hold; see .rejected"]
        return ["no fix held", *(f"  {tried}: {reason}" for tried, reason in self.rejected)]

    def __repr__(self) -> str:
        return "\n".join([*(f"[{i}] {fix!r}" for i, fix in enumerate(self)), *self._closing()])

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        items = "".join(f'<li style="margin:8px 0">{fix._repr_html_()}</li>' for fix in self)
        closing = escape("\n".join(self._closing()))
        return f'<ol start="0">{items}</ol><pre style="white-space:pre-wrap">{closing}</pre>'
