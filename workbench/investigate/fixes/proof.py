"""Rerunning a changed pipeline, to learn whether it is a fix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from torch.export import ExportedProgram

from workbench.engine.pipeline import Named, Pipeline
from workbench.errors import WorkbenchError
from workbench.investigate.deep_checks import DeepChecks
from workbench.investigate.fixes.patched import PatchedPass
from workbench.investigate.fixes.surgery import Repair, refresh_metadata
from workbench.recording.passes.conventions import Pass
from workbench.results.finding import Finding

_STAYS = "the finding stays"


def patched(
    step: Pass,
    given: ExportedProgram | None,
    repairs: Sequence[Repair] = (),
    hidden: Sequence[str] = (),
) -> Pass:
    """`given` is the program that the pass got, for one that is built from it or holds it."""
    inner = step
    if isinstance(earlier := step.function, PatchedPass):
        inner = earlier.step
        repairs, hidden = (*earlier.repairs, *repairs), (*earlier.hidden, *hidden)
    return replace(step, function=PatchedPass(inner, repairs, hidden, given))


@dataclass(frozen=True)
class Trial:
    pipeline: Pipeline
    new: tuple[Finding, ...] = ()  # Findings that the fix should not leave or bring.
    objection: str = ""
    refreshed: frozenset[str] = frozenset()  # Passes that also need their metadata refreshed.


class Prover:
    def __init__(
        self,
        pipeline: Pipeline,
        deep: DeepChecks,
        targets: Sequence[Finding],
        tick: Callable[[], None],
    ) -> None:
        self._pipeline, self._deep, self._tick = pipeline, deep, tick
        self._first = targets[0]
        self._targets = {_sort(finding) for finding in targets}
        others = [finding for finding in pipeline.findings if finding not in targets]
        self._known = {_sort(finding) for finding in others} - self._targets
        self._known_errors = {_sort(f) for f in others if f.severity == "error"}
        self._stages = {record.name: record for record in pipeline.records}

    def attempt(self, passes: Sequence[Named]) -> Trial:
        """Metadata that is stale only because of the repair is refreshed as part of it."""
        refreshed: set[str] = set()
        while True:
            trial = self._run(passes)
            stale = {finding.stage for finding in trial.new if finding.kind == "stale_meta"}
            if (
                not stale
                or len(stale & refreshed)
                or any(f.kind != "stale_meta" for f in trial.new)
            ):
                return replace(trial, refreshed=frozenset(refreshed))
            refreshed |= stale
            given = {b.name: a.program.exported for a, b in pairwise(trial.pipeline.records)}
            passes = [
                (name, patched(step, given[name], [refresh_metadata]) if name in stale else step)
                for name, step in passes
            ]

    def _run(self, passes: Sequence[Named]) -> Trial:
        self._tick()
        same = [a[1] is b[1] for a, b in zip(self._pipeline.named, passes, strict=False)]
        shared = [*same, False].index(False)
        pipeline = self._pipeline.up_to(shared)
        for name, step in passes[shared:]:
            try:
                pipeline = pipeline.then(step, name)
            except WorkbenchError as error:
                return Trial(pipeline, objection=error.cause)
            if (trial := self._judged(pipeline)).objection:
                return trial
        pipeline.evaluator.confirm(pipeline.records)
        if (trial := self._judged(pipeline, is_whole=True)).objection:
            return trial
        if self._deep.still_shows(self._first, pipeline):  # One probe is quicker than all.
            return Trial(pipeline, objection=_STAYS)
        doubt = self._doubt(pipeline)
        self._deep.following(pipeline)
        trial = self._judged(pipeline, is_whole=True)
        doubt = self._doubt(pipeline) if self._first.is_hidden else doubt
        return trial if trial.objection else Trial(pipeline, objection=doubt)

    def _judged(self, pipeline: Pipeline, is_whole: bool = False) -> Trial:
        """Until the pipeline is whole, an old error may still be waiting for its repair."""
        new = tuple(
            finding
            for finding in pipeline.findings
            if _sort(finding) not in self._known
            or (
                is_whole
                and finding.severity == "error"
                and _sort(finding) not in self._known_errors
            )
        )
        if not new:
            return Trial(pipeline)
        if _sort(new[0]) in self._targets:
            return Trial(pipeline, new, _STAYS)
        return Trial(pipeline, new, f"it brings in {new[0].kind} after `{new[0].stage}`")

    def _doubt(self, pipeline: Pipeline) -> str:
        """A fault that merely can no longer be seen is not gone."""
        known = {reason for record in self._stages.values() for reason in record.unchecked}
        for record in pipeline.records:
            old = self._stages[record.name]
            stops = (old.run and not record.run) or (old.applied and not record.applied)
            is_patched = record.name == self._first.stage and record.changed
            for reason in record.unchecked if stops or is_patched else ():
                if stops or reason not in known:
                    return f"`{record.name}` could then not be checked: {reason}"
        return ""


def _sort(finding: Finding) -> tuple[str, str, bool]:
    return finding.stage, finding.kind, finding.severity == "error" or bool(finding.repaired_by)
