"""Holding a graph's gradients against an earlier stage's."""

import contextlib
from dataclasses import replace
from itertools import takewhile

from workbench.checks.compare.comparison import Comparison
from workbench.checks.compare.gradients import GradientPair
from workbench.checks.locate.gradient import gradient_finding
from workbench.engine.faults import NUMERIC, FaultTracker
from workbench.engine.stage import JudgedStage, Stages, Terms, pair_of
from workbench.errors import listed
from workbench.execution.backward import CannotDifferentiate, run_backward
from workbench.graph.collectives import communicates
from workbench.graph.run import Run
from workbench.results.reasons import Reason
from workbench.results.record import Compared, was_compared
from workbench.tensors.comparison import has_data

_OF_TORCH = "this comes from torch's decompositions; later stages are judged against this graph"
_SLACK = 100  # How many gradient tolerances autograd's outputs may be from the recorded ones.


class GradientCheck:
    """The backward run of one stage that has run forward. What it finds goes to the tracker."""

    def __init__(
        self, earlier: Stages, stage: JudgedStage, tracker: FaultTracker, terms: Terms
    ) -> None:
        self._earlier, self._stage, self._tracker, self._terms = earlier, stage, tracker, terms

    def judged(self) -> JudgedStage:
        stage = self._stage
        if self._earlier and not stage.changed:
            return self._as_before(self._earlier[-1])
        if stage.run is None or stage.run.crashes:
            return stage  # Its status says so already.
        if not has_data([each.value for each in stage.run.outputs.values()]):
            return _lacking(stage, "gradients were not compared: there is no data")
        if communicates(stage.program):
            return _lacking(stage, "gradients do not cross collectives; trace the training step")
        if stage.result.is_lossy:
            return _lacking(stage, "gradients are not compared across a lossy pass")
        try:
            return self._compared()
        except CannotDifferentiate as error:
            return _lacking(stage, f"backward cannot run: {error}")

    def _as_before(self, previous: JudgedStage) -> JudgedStage:
        if not previous.result.runs_backward:
            gaps = (gap for gap in previous.result.unchecked if gap.kind == "gradients")
            return self._stage.with_gaps(*gaps)
        row = Compared("every gradient", "gradients", previous.name, "equal")
        return self._stage.but(runs_backward=True).with_record((row,))

    def _backward(self, stage: JudgedStage) -> Run:
        latest = self._terms.backward
        if stage.program not in latest:
            latest.clear()
            latest[stage.program] = run_backward(stage.program, self._terms.runner)
        return latest[stage.program]

    def _reference(self) -> JudgedStage | None:
        """The last stage that runs backward and has the same faults going forward."""
        since = takewhile(lambda stage: not stage.result.is_lossy, reversed(self._earlier))
        alike = (s for s in since if _open_faults(s) == _open_faults(self._stage))
        return next((stage for stage in alike if stage.result.runs_backward), None)

    def _compared(self) -> JudgedStage:
        stage, reference = self._stage.but(runs_backward=True), self._reference()
        if reference is None:
            run = self._backward(stage)
            if not stage.index and not any(gradient.any() for gradient in run.gradients.values()):
                return _lacking(stage, "no output has a gradient, so there are none to compare")
            is_first = not stage.index or _open_faults(stage)  # Of those with its outputs.
            text = "backward runs in no earlier stage to compare with"
            return stage if is_first else _lacking(stage, text)
        pair, both = self._against(reference)
        if not pair.outputs_agree:
            return _lacking(stage, "gradients were not compared, as outputs differ")
        stage = stage.with_record(both.record(reference.name))
        if left_out := pair.left_out:
            text = f"the pass replaced {listed(left_out)}, so their gradients were not compared"
            stage = _lacking(stage, text)
        if both.errors and not self._repairs():
            finding = gradient_finding(pair, both.errors)
            if stage.step.policy.is_builtin:
                finding = replace(finding, severity="warning", help=_OF_TORCH)
            self._tracker.add([finding])
        had_gradients = any(gradient.any() for gradient in pair.old.gradients.values())
        is_proven = was_compared(stage.result.compared, "gradients") or not had_gradients
        return stage if is_proven else _lacking(stage, "no gradient was compared")

    def _against(self, reference: JudgedStage) -> tuple[GradientPair, Comparison]:
        """Compare gradients with a stage's. A small difference must also show in float64."""
        stage, terms = self._stage, self._terms
        stages = [*self._earlier, stage]
        graphs = pair_of(stages, reference.index, stage.index, terms.runner, terms.tolerance)
        pair = GradientPair(graphs, self._backward(reference))
        # Autograd calls nodes plainly, which is not how every stage is meant to run.
        if not pair.gives_outputs_of(graphs.after_run, _SLACK):
            raise CannotDifferentiate("under autograd the graph gives other outputs")
        both = pair.comparison
        in_numbers = [symptom for symptom in both.errors if symptom.in_numbers]
        if in_numbers and not any(
            pair.bound.is_gross(s.new.value, s.old.value) for s in in_numbers
        ):
            with contextlib.suppress(CannotDifferentiate):
                wide = GradientPair(graphs, run_backward(graphs.before, terms.runner, True), True)
                if wide.outputs_agree and not wide.comparison.errors:
                    both = both.settled((symptom, "rounding") for symptom in in_numbers)
        terms.backward.clear()
        terms.backward[stage.program] = pair.new
        return pair, both

    def _repairs(self) -> bool:
        """Whether the difference from the stage before undoes earlier faults."""
        faults = self._tracker.open("gradient")
        for count, position in enumerate(faults):
            start = self._earlier[self._tracker.faults[position].finding.stage_index - 1]
            if start.result.runs_backward:
                pair, lasting = self._against(start)
                if pair.outputs_agree and not lasting.errors:
                    self._tracker.repair(faults[count:])
                    return True
        return False


def _lacking(stage: JudgedStage, text: str) -> JudgedStage:
    return stage.with_gaps(Reason("gradients", text))


def _open_faults(stage: JudgedStage) -> set[tuple[int, str | None]]:
    findings = (fault.finding for fault in stage.faults if fault.is_open)
    return {
        (f.stage_index, f.node) for f in findings if f.kind in NUMERIC and f.severity == "error"
    }
