"""Rerunning a changed pipeline, to learn whether it is a fix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from torch.export import ExportedProgram

from workbench.engine.pipeline import Named
from workbench.errors import WorkbenchError
from workbench.investigate.fixes.patched import PatchedPass
from workbench.investigate.fixes.surgery import Patch, refresh_metadata
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.recording.passes.conventions import Pass
from workbench.recording.step import StepSource
from workbench.results.finding import Finding

_STAYS, REFRESH = "the finding stays", "refresh the metadata"


def patched(
    source: StepSource,
    given: ExportedProgram | None,
    description: str,
    patches: Sequence[Patch] = (),
    hidden: Sequence[str] = (),
) -> Pass:
    """`given` is the program that the pass got, for one that is built from it or holds it."""
    assert isinstance(source, Pass)
    inner, code = source, ""
    if isinstance(earlier := source.function, PatchedPass):
        inner, code = earlier.source, earlier.code
        description = f"{earlier.description}, and {description}"
        patches, hidden = (*earlier.patches, *patches), (*earlier.hidden, *hidden)
    return replace(source, function=PatchedPass(inner, patches, hidden, given, description, code))


@dataclass(frozen=True)
class Rerun:
    """A changed pipeline, and what speaks against it."""

    checked: CheckedPipeline
    new: tuple[Finding, ...] = ()  # Findings that the fix should not leave or bring.
    objection: str = ""
    refreshed: frozenset[str] = frozenset()  # Passes that also need their metadata refreshed.


class FixChecker:
    """The test of whether a changed pipeline is rid of some findings, and has no new ones."""

    def __init__(
        self, checked: CheckedPipeline, targets: Sequence[Finding], tick: Callable[[], None]
    ) -> None:
        self._checked, self._tick, self._first = checked, tick, targets[0]
        self._targets = {_key(finding) for finding in targets}
        others = [finding for finding in checked.findings if finding not in targets]
        self._known = {_key(finding) for finding in others} - self._targets
        self._known_errors = {_key(f) for f in others if f.severity == "error"}
        self._stages = {stage.name: stage for stage in checked.stages}

    def rerun(self, passes: Sequence[Named]) -> Rerun:
        """Metadata that is stale only because of the patch is refreshed as part of it."""
        refreshed: set[str] = set()
        while True:
            rerun = self._run(passes)
            stale = {finding.stage for finding in rerun.new if finding.kind == "stale_meta"}
            is_only_stale = stale and all(f.kind == "stale_meta" for f in rerun.new)
            if not is_only_stale or stale & refreshed:
                return replace(rerun, refreshed=frozenset(refreshed))
            refreshed |= stale
            given = {b.name: a.program.exported for a, b in pairwise(rerun.checked.stages)}
            passes = [
                (n, patched(s, given[n], REFRESH, [refresh_metadata]) if n in stale else s)
                for n, s in passes
            ]

    def _run(self, passes: Sequence[Named]) -> Rerun:
        self._tick()
        pipeline, at = self._checked.pipeline, self._checked.at
        same = [a[1] is b[1] for a, b in zip(pipeline.named, passes, strict=False)]
        shared = [*same, False].index(False)
        pipeline = pipeline.up_to(shared)
        for name, source in passes[shared:]:
            try:
                pipeline = pipeline.then(source, name)
            except WorkbenchError as error:
                return Rerun(CheckedPipeline(pipeline), objection=error.cause)
            if (rerun := self._judged(CheckedPipeline(pipeline))).objection:
                return rerun
        shallow = CheckedPipeline(pipeline.confirmed())
        if (rerun := self._judged(shallow, is_whole=True)).objection:
            return rerun
        if at(shallow.pipeline).still_shows(self._first):
            return Rerun(shallow, objection=_STAYS)
        whole = at(shallow.pipeline).completed()
        rerun = self._judged(whole, is_whole=True)
        doubt = self._doubt(whole if self._first.probe else shallow)
        return rerun if rerun.objection else Rerun(whole, objection=doubt)

    def _judged(self, checked: CheckedPipeline, is_whole: bool = False) -> Rerun:
        """Until the pipeline is whole, an old error may still be waiting for its repair."""
        new = tuple(
            finding
            for finding in checked.findings
            if _key(finding) not in self._known
            or (
                is_whole and finding.severity == "error" and _key(finding) not in self._known_errors
            )
        )
        if not new:
            return Rerun(checked)
        if _key(new[0]) in self._targets:
            return Rerun(checked, new, _STAYS)
        return Rerun(checked, new, f"it brings in {new[0].kind} after `{new[0].stage}`")

    def _doubt(self, checked: CheckedPipeline) -> str:
        """Why the fault may only be hidden now: a stage that could be checked no longer can."""
        known = {reason for stage in self._stages.values() for reason in stage.result.unchecked}
        for stage in checked.stages:
            old = self._stages[stage.name]
            stops = old.result.ran and not stage.result.ran
            is_patched = stage.name == self._first.stage and stage.changed
            for reason in stage.result.unchecked if stops or is_patched else ():
                if stops or reason not in known:
                    return f"`{stage.name}` could then not be checked: {reason}"
        return ""


def _key(finding: Finding) -> tuple[str, str, bool]:
    return finding.stage, finding.kind, finding.severity == "error" or bool(finding.repaired_by)
