"""Whether a subgraph, put through some passes, fails in the way that the whole graph did."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workbench import _torch
from workbench.checks.legality import Check
from workbench.checks.raised import shown_frames
from workbench.engine.pipeline import Named, Pipeline
from workbench.errors import WorkbenchError
from workbench.graph.program import CALLS, op_name
from workbench.graph.subgraph import Subgraph
from workbench.investigate.reduce.recorded import replaying
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.recording.hooks.pass_calls import pass_name
from workbench.recording.step import Eager, Policy, TraceStep
from workbench.results.finding import Finding
from workbench.tensors.comparison import has_data
from workbench.tensors.values import is_plain

_SEEN_WITHOUT_A_PLAIN_CALL = ("check", "gradient", "pass_raised")


@dataclass(frozen=True)
class Failure:
    """A subgraph and the passes that fail on it, with the run that shows so."""

    subgraph: Subgraph
    passes: tuple[Named, ...]  # The user's, also where `subgraph.recorded` stands in for the last.
    pipeline: Pipeline
    finding: Finding

    @property
    def failed_checks(self) -> list[Check]:
        """For a finding of kind `check`, the user's check that gave it."""
        return [each for each in self.pipeline.checks if pass_name(each) == self.finding.detail]

    @property
    def calls_its_passes(self) -> bool:
        return self.subgraph.recorded is None and self.passes[-1][1].policy.is_repeatable


class Trials:
    """The test of whether a subgraph fails as the whole graph did, with a count of its uses.

    `pipeline` ends with the guilty stage, as it runs on the input that shows the finding.
    """

    def __init__(self, pipeline: Pipeline, finding: Finding) -> None:
        self._runner, self._tolerance = pipeline.judge.runner, pipeline.judge.tolerance
        self._finding, self._checks = finding, pipeline.checks
        self._signs = _signs(finding, pipeline)
        self._known = {(f.stage, f.kind) for f in CheckedPipeline(pipeline).findings}
        self._numbers = _numbers_at(finding, pipeline)
        self.is_strict = False  # Whether the faulty node must also give the numbers that it gave.
        self.count = 0

    @property
    def knows_numbers(self) -> bool:
        return self._numbers is not None

    def failure(self, subgraph: Subgraph, passes: Sequence[Named]) -> Failure | None:
        self.count += 1
        pipeline = self._start(subgraph)
        if pipeline is None:
            return None
        *earlier, (guilty, step) = passes
        last = step if subgraph.recorded is None else replaying(step, subgraph.recorded)
        try:
            for name, step in (*earlier, (guilty, last)):
                pipeline = pipeline.then(step, name)
        except WorkbenchError:
            return None
        kind = self._finding.kind
        if kind == "check":
            pipeline = replace(pipeline, checks=self._checks).confirmed()
        needs_plain_call = self._finding.node is None and kind not in _SEEN_WITHOUT_A_PLAIN_CALL
        checked = CheckedPipeline(pipeline.confirmed() if needs_plain_call else pipeline)
        if any(self._spoils(finding, guilty) for finding in checked.findings):
            return None
        for finding in checked.findings:
            is_alike = finding.stage == guilty and _signs(finding, pipeline) & self._signs
            if is_alike and self._keeps_numbers(finding, pipeline):
                return Failure(subgraph, tuple(passes), pipeline, finding)
        return None

    def _spoils(self, finding: Finding, guilty: str) -> bool:
        """Whether something raises only on the subgraph, which then proves nothing.

        An earlier pass that raises skips its work, and a graph that raises has no values to show.
        """
        if not finding.raised or (finding.stage, finding.kind) in self._known:
            return False
        return finding.stage != guilty or (
            finding.kind == "crash" and self._finding.kind != "crash"
        )

    def _keeps_numbers(self, finding: Finding, pipeline: Pipeline) -> bool:
        """Without an earlier pass or a neighbour, the same node may go wrong for another reason."""
        if not self.is_strict or self._numbers is None:
            return True
        found, (old, new) = _numbers_at(finding, pipeline), self._numbers
        if found is None or found[1].shape != new.shape:
            return False
        return max(_apart(found[0], old), _apart(found[1], new)) <= _apart(new, old) / 2

    def on_cpu_if_it_shows(self, failure: Failure) -> Failure:
        """Whoever gets a repro may have no GPU. Later trials stay where this one ends."""
        runner = self._runner
        if not _torch.is_accelerator(runner.device):
            return failure
        self._runner = runner.on(torch.device("cpu"))
        if found := self.failure(failure.subgraph, failure.passes):
            return found
        self._runner = runner
        return failure

    def _start(self, subgraph: Subgraph) -> Pipeline | None:
        calls = tuple(
            replace(subgraph.inputs, values=v) for v in (*subgraph.earlier, subgraph.values)
        )
        modes = {"is_example": True, "rehearses": True, "gradients_of": ()}
        runner = self._runner.but(calls=calls, gradients=self._finding.kind == "gradient", **modes)
        if (run := runner.run(subgraph.program)).crashes:
            return None
        step = TraceStep("trace", subgraph.program, policy=Policy(is_builtin=True))
        return Pipeline.start(step, runner, Eager(), self._tolerance, run=run)


def _numbers_at(finding: Finding, pipeline: Pipeline) -> tuple[Tensor, Tensor] | None:
    """What the faulty node gave before the pass, and after. None where that says nothing."""
    index, name = finding.stage_index, finding.node or ""
    before, after = pipeline.stages[index - 1 : index + 1]
    if finding.kind != "values" or not (before.run and after.run and name in after.run.steps):
        return None
    old, step = pipeline.pair(index - 1, index).old_value(name), after.run.steps[name]
    both = old, step.value
    if step.drew_from or not all(
        isinstance(t, Tensor) and is_plain(t) and has_data(t) for t in both
    ):
        return None
    return both if old.shape == step.value.shape and _apart(*both) else None


def _apart(a: Tensor, b: Tensor) -> float:
    a, b = (
        t.detach().cpu().to(torch.complex128 if t.is_complex() else torch.float64) for t in (a, b)
    )
    return (a - b).abs().nan_to_num(0, 0, 0).norm().item()


def _signs(finding: Finding, pipeline: Pipeline) -> set[Hashable]:
    """Two findings that share one of these are the same failure, wherever they lie."""
    graph = pipeline.stages[finding.stage_index].program
    program, name = graph.find(finding.node) if finding.node else (None, "")
    op = op_name(program.nodes[name]) if program and program.nodes[name].op in CALLS else None
    details: list[Hashable] = [finding.detail]
    if finding.kind == "pass_raised" and finding.raised:
        # A message may name other nodes now, and Python may report another line once it is warm.
        frames = tuple(shown_frames(finding.raised, pipeline.is_builtin(finding.stage_index)))
        functions = tuple(frame.function for frame in frames)
        details = [(finding.detail, frames), (finding.raised.summary, functions)]
    return {(finding.kind, op, detail) for detail in details}
