"""Following gradients from stage to stage."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from workbench.checks.explain.explanation import listed
from workbench.engine.faults import placed_in
from workbench.engine.home import only_away
from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage
from workbench.graph.collectives import communicates
from workbench.investigate.gradients.backward import Backward, CannotDifferentiate, run_backward
from workbench.investigate.gradients.comparison import GradientComparison
from workbench.investigate.gradients.locate import gradient_finding
from workbench.recording.step import Step
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import Fault
from workbench.tensors.comparison import equal, has_data
from workbench.tensors.values import is_inexact

_OF_TORCH = "this comes from torch's decompositions; later stages are judged against this graph"


@dataclass(frozen=True)
class GradientResult:
    """What the gradients showed of one stage."""

    step: Step
    faults: tuple[Fault, ...] = ()  # Of this stage and all before it.
    unchecked: tuple[Reason, ...] = ()
    runs: bool = False  # Whether backward runs, so that a later stage can be held against it.
    compared: bool = False

    def lacking(self, *texts: str) -> "GradientResult":
        return replace(self, unchecked=tuple(Reason("gradients", text) for text in texts))


def _extended(
    known: Sequence[GradientResult], pipeline: Pipeline, begin: Callable[[str], None]
) -> tuple[GradientResult, ...]:
    pairs = zip(known, pipeline.steps, strict=False)
    results = [result for result, step in pairs if result.step is step]
    checker = _GradientJudge(pipeline, results)
    for stage in pipeline.stages[len(results) :]:
        begin(f"gradients of {stage.name}")
        results.append(checker.check(stage))
    return tuple(results)


@dataclass(frozen=True)
class GradientChecks:
    """The gradients of every stage, each held against an earlier stage's."""

    results: tuple[GradientResult, ...] = ()
    _here: tuple[GradientResult, ...] = ()
    _at_home: tuple[GradientResult, ...] = ()  # Where those on another device leave a doubt.

    def following(self, pipeline: Pipeline, begin: Callable[[str], None]) -> "GradientChecks":
        here = _extended(self._here, pipeline.alone(), begin)
        in_doubt = any(result.faults or result.unchecked or not result.runs for result in here)
        if pipeline.asks_home == "never" or not in_doubt:
            return GradientChecks(here, here)
        at_home = _extended(self._at_home, pipeline.at_home(), begin)
        results = (
            replace(
                home, faults=(*home.faults, *only_away(away.faults, home.faults, pipeline.scenario))
            )
            for away, home in zip(here, at_home, strict=True)
        )
        return GradientChecks(tuple(results), here, at_home)

    def shows_at_home(self, finding: Finding) -> bool:
        return any(
            f.finding.id == finding.id for result in self._at_home[-1:] for f in result.faults
        )

    def account(self, index: int, on_probes: bool) -> str:
        done = sum(result.compared for result in self.results[1 : index + 1])
        passes = "pass" if index == 1 else "passes"
        where = "on the example and the probes" if on_probes else "on the example only"
        return f"gradients were compared for {done} of {index} {passes}, {where}"


class _GradientJudge:
    """The check of one stage after another, which extends `results`."""

    def __init__(self, pipeline: Pipeline, results: list[GradientResult]) -> None:
        self._pipeline, self._results = pipeline, results
        self._latest: tuple[int, Backward] | None = None  # One only: each holds all gradients.

    def check(self, stage: JudgedStage) -> GradientResult:
        previous = self._results[-1] if self._results else GradientResult(stage.step)
        if stage.index and not stage.changed:
            reasons = () if previous.runs else previous.unchecked
            return GradientResult(
                stage.step, previous.faults, reasons, previous.runs, previous.runs
            )
        skipped = GradientResult(stage.step, previous.faults)
        if stage.run is None or stage.run.crashes:
            return skipped  # Its status says so already.
        if not has_data([each.value for each in stage.run.outputs.values()]):
            return skipped.lacking("gradients were not compared: there is no data")
        if communicates(stage.program):
            return skipped.lacking("gradients do not cross collectives; trace the training step")
        if stage.result.is_lossy:
            return skipped.lacking("gradients are not compared across a lossy pass")
        try:
            return self._compare(stage, skipped)
        except CannotDifferentiate as error:
            return skipped.lacking(f"backward cannot run: {error}")

    def _backward(self, index: int) -> Backward:
        if self._latest is None or self._latest[0] != index:
            self._latest = None
            program = self._pipeline.stages[index].program
            self._latest = index, run_backward(program, self._pipeline.judge.runner)
        return self._latest[1]

    def _reference(self, stage: JudgedStage) -> int | None:
        """The last stage that runs backward and has the same faults going forward."""
        pairs = reversed(list(zip(self._pipeline.stages, self._results, strict=False)))
        since = takewhile(lambda pair: not pair[0].result.is_lossy, pairs)
        earlier = (stage for stage, result in since if result.runs)
        return next((r.index for r in earlier if _open_faults(r) == _open_faults(stage)), None)

    def _compare(self, stage: JudgedStage, result: GradientResult) -> GradientResult:
        reference = self._reference(stage)
        if reference is None:
            run = self._backward(stage.index)
            is_first = not stage.index or _open_faults(stage)  # Of those with its outputs.
            reasons = [] if is_first else ["backward runs in no earlier stage to compare with"]
            if not stage.index and not any(g.any() for g in run.gradients.values()):
                reasons = ["no output has a gradient, so there are none to compare"]
            return replace(result, runs=True).lacking(*reasons)
        comparison = self._comparison(reference, stage.index)
        result = replace(result, runs=True)
        if not comparison.outputs_agree:
            return result.lacking("gradients were not compared, as outputs differ")
        if left_out := comparison.left_out:
            reason = f"the pass replaced {listed(left_out)}, so their gradients were not compared"
            result = result.lacking(reason)
        if comparison.differing:
            result = replace(result, faults=self._settle(stage, comparison, result.faults))
        return replace(result, compared=True)

    def _comparison(self, start: int, end: int) -> GradientComparison:
        """A small difference must also show in float64, where that can run."""
        pair = self._pipeline.pair(start, end)
        comparison = GradientComparison(pair, self._backward(start))
        self._require_recorded_outputs(end, comparison)
        if comparison.differing and not comparison.is_beyond_doubt:
            with contextlib.suppress(CannotDifferentiate):
                wide = GradientComparison(
                    pair, run_backward(pair.before, pair.runner, wide=True), wide=True
                )
                if wide.outputs_agree and not wide.differing:
                    comparison.differing = []
        self._latest = end, comparison.new
        return comparison

    def _require_recorded_outputs(self, index: int, comparison: GradientComparison) -> None:
        """Autograd calls nodes plainly, which is not how every stage is meant to run."""
        run = self._pipeline.stages[index].run
        recorded = [each.value for each in run.outputs.values()] if run else []
        for new, old in zip(comparison.new.outputs, recorded, strict=False):
            both = is_inexact(new) and is_inexact(old)
            if not (comparison.is_close(new, old, slack=100) if both else equal(new, old)):
                raise CannotDifferentiate("under autograd the graph gives other outputs")

    def _settle(
        self, stage: JudgedStage, comparison: GradientComparison, faults: tuple[Fault, ...]
    ) -> tuple[Fault, ...]:
        """A difference from the stage before is a new fault, or else the repair of an old one."""
        for position, fault in enumerate(faults):
            start = fault.finding.stage_index - 1
            if fault.is_open and self._results[start].runs:
                lasting = self._comparison(start, stage.index)
                if lasting.outputs_agree and not lasting.differing:
                    patched = (
                        f.repaired(stage.index, stage.name) if f.is_open else f
                        for f in faults[position:]
                    )
                    return (*faults[:position], *patched)
        before = self._pipeline.steps[stage.index - 1].program
        finding = placed_in(stage, gradient_finding(comparison), before)
        if self._pipeline.is_builtin(stage.index):
            finding = replace(finding, severity="warning", help=_OF_TORCH)
        return (*faults, Fault(finding, frozenset(finding.sites)))


def _open_faults(stage: JudgedStage) -> set[tuple[int, str | None]]:
    numeric = ("shape", "dtype", "nonfinite", "values")
    findings = (fault.finding for fault in stage.faults if fault.is_open)
    return {
        (f.stage_index, f.node) for f in findings if f.kind in numeric and f.severity == "error"
    }
