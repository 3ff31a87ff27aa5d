"""Following gradients from stage to stage."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile

from workbench.checks.explain.explanation import listed
from workbench.engine.faults import placed_in
from workbench.engine.pipeline import Pipeline
from workbench.investigate.gradients.backward import Backward, CannotDifferentiate, run_backward
from workbench.investigate.gradients.contrast import Contrast
from workbench.investigate.gradients.locate import gradient_finding
from workbench.results.stage import Fault, StageRecord
from workbench.tensors.comparison import equal, has_data
from workbench.tensors.values import is_inexact

_OF_TORCH = "this comes from torch's decompositions; later stages are judged against this graph"


@dataclass(frozen=True)
class Outcome:
    source: StageRecord
    faults: tuple[Fault, ...] = ()  # Of this stage and all before it.
    unchecked: tuple[str, ...] = ()
    runs: bool = False  # Whether backward runs, so that a later stage can be held against it.
    compared: bool = False


@dataclass(frozen=True)
class GradientSearch:
    outcomes: tuple[Outcome, ...] = ()

    def following(self, pipeline: Pipeline, begin: Callable[[str], None]) -> "GradientSearch":
        pairs = zip(self.outcomes, pipeline.records, strict=False)
        outcomes = [outcome for outcome, record in pairs if outcome.source is record]
        checker = _Checker(pipeline, outcomes)
        for record in pipeline.records[len(outcomes) :]:
            begin(f"gradients of {record.name}")
            outcomes.append(checker.check(record))
        return GradientSearch(tuple(outcomes))

    def account(self, index: int) -> str:
        done = sum(outcome.compared for outcome in self.outcomes[1 : index + 1])
        passes = "pass" if index == 1 else "passes"
        return f"gradients were compared for {done} of {index} {passes}, on the example only"


class _Checker:
    def __init__(self, pipeline: Pipeline, outcomes: list[Outcome]) -> None:
        self._pipeline, self._outcomes = pipeline, outcomes
        self._latest: tuple[int, Backward] | None = None  # One only: each holds all gradients.

    def check(self, record: StageRecord) -> Outcome:
        previous = self._outcomes[-1] if self._outcomes else Outcome(record)
        if record.index and not record.changed:
            reasons = () if previous.runs else previous.unchecked
            return Outcome(record, previous.faults, reasons, previous.runs, previous.runs)
        skipped = Outcome(record, previous.faults)
        if record.run is None or record.run.crashes:
            return skipped  # Its status says so already.
        if not has_data([result.value for result in record.run.outputs.values()]):
            return replace(skipped, unchecked=("gradients were not compared: there is no data",))
        if record.min_snr is not None:
            reason = "gradients are not compared across a lossy pass"
            return replace(skipped, unchecked=(reason,))
        try:
            return self._compare(record, skipped)
        except CannotDifferentiate as error:
            return replace(skipped, unchecked=(f"backward cannot run: {error}",))

    def _backward(self, index: int) -> Backward:
        if self._latest is None or self._latest[0] != index:
            self._latest = None
            program = self._pipeline.records[index].program
            self._latest = index, run_backward(program, self._pipeline.evaluator.runner)
        return self._latest[1]

    def _reference(self, record: StageRecord) -> int | None:
        """The last stage that runs backward and has the same faults going forward."""
        since = takewhile(lambda o: o.source.min_snr is None, reversed(self._outcomes))
        earlier = (o.source for o in since if o.runs)
        return next((r.index for r in earlier if _open_faults(r) == _open_faults(record)), None)

    def _compare(self, record: StageRecord, outcome: Outcome) -> Outcome:
        reference = self._reference(record)
        if reference is None:
            run = self._backward(record.index)
            is_first = not record.index or _open_faults(record)  # Of those with its outputs.
            reasons = [] if is_first else ["backward runs in no earlier stage to compare with"]
            if not record.index and not any(g.any() for g in run.gradients.values()):
                reasons = ["no output has a gradient, so there are none to compare"]
            return replace(outcome, unchecked=tuple(reasons), runs=True)
        contrast = self._contrast(reference, record.index)
        outcome = replace(outcome, runs=True)
        if not contrast.outputs_agree:
            return replace(outcome, unchecked=("gradients were not compared, as outputs differ",))
        if left_out := contrast.left_out:
            reason = f"the pass replaced {listed(left_out)}, so their gradients were not compared"
            outcome = replace(outcome, unchecked=(reason,))
        if contrast.differing:
            outcome = replace(outcome, faults=self._settle(record, contrast, outcome.faults))
        return replace(outcome, compared=True)

    def _contrast(self, start: int, end: int) -> Contrast:
        """A small difference must also show in float64, where that can run."""
        pair = self._pipeline.pair(start, end)
        contrast = Contrast(pair, self._backward(start))
        self._require_recorded_outputs(end, contrast)
        if contrast.differing and not contrast.is_beyond_doubt:
            with contextlib.suppress(CannotDifferentiate):
                wide = Contrast(pair, run_backward(pair.before, pair.runner, wide=True), wide=True)
                if wide.outputs_agree and not wide.differing:
                    contrast.differing = []
        self._latest = end, contrast.new
        return contrast

    def _require_recorded_outputs(self, index: int, contrast: Contrast) -> None:
        """Autograd calls nodes plainly, which is not how every stage is meant to run."""
        run = self._pipeline.records[index].run
        recorded = [result.value for result in run.outputs.values()] if run else []
        for new, old in zip(contrast.new.outputs, recorded, strict=False):
            both = is_inexact(new) and is_inexact(old)
            if not (contrast.is_close(new, old, slack=100) if both else equal(new, old)):
                raise CannotDifferentiate("under autograd the graph gives other outputs")

    def _settle(
        self, record: StageRecord, contrast: Contrast, faults: tuple[Fault, ...]
    ) -> tuple[Fault, ...]:
        """A difference from the stage before is a new fault, or else the repair of an old one."""
        for position, fault in enumerate(faults):
            start = fault.finding.stage_index - 1
            if fault.is_open and self._outcomes[start].runs:
                lasting = self._contrast(start, record.index)
                if lasting.outputs_agree and not lasting.differing:
                    patched = (
                        f.repaired(record.index, record.name) if f.is_open else f
                        for f in faults[position:]
                    )
                    return (*faults[:position], *patched)
        finding = placed_in(record, gradient_finding(contrast))
        if self._pipeline.is_builtin(record.index):
            finding = replace(finding, severity="warning", help=_OF_TORCH)
        return (*faults, Fault(finding, frozenset(finding.sites)))


def _open_faults(record: StageRecord) -> set[tuple[int, str | None]]:
    numeric = ("shape", "dtype", "nonfinite", "values")
    findings = (fault.finding for fault in record.faults if fault.is_open)
    return {
        (f.stage_index, f.node)
        for f in findings
        if f.kind in numeric and f.severity == "error" and not f.is_hidden
    }
