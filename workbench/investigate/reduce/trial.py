"""Whether a cut, put through some passes, fails in the way that the whole graph did."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from workbench.checks import metadata
from workbench.engine.pipeline import Named, Pipeline
from workbench.errors import WorkbenchError
from workbench.execution.placement import Placement
from workbench.graph.program import CALLS
from workbench.graph.subgraph import Subgraph
from workbench.investigate.deep_checks import DeepChecks
from workbench.investigate.gradients.tracking import GradientSearch
from workbench.investigate.reduce.recorded import replaying
from workbench.results.finding import Finding
from workbench.results.stage import StageRecord


@dataclass(frozen=True)
class Failure:
    """A subgraph and the passes that fail on it, with the run that shows so."""

    cut: Subgraph
    passes: tuple[Named, ...]  # The user's, also where `cut.recorded` stands in for the last.
    pipeline: Pipeline
    finding: Finding


class Trials:
    """The test of whether a subgraph fails as the whole graph did, with a count of its uses.

    `pipeline` ends with the guilty stage, as it runs on the input that shows the finding.
    """

    def __init__(self, pipeline: Pipeline, finding: Finding) -> None:
        self._evaluator, self._finding = pipeline.evaluator, finding
        self._signs = _signs(finding, pipeline)
        self.count = 0

    def failure(self, cut: Subgraph, passes: Sequence[Named]) -> Failure | None:
        self.count += 1
        pipeline = self._start(cut)
        if pipeline is None:
            return None
        *earlier, (guilty, step) = passes
        last = step if cut.recorded is None else replaying(step, cut.recorded)
        try:
            for name, step in (*earlier, (guilty, last)):
                pipeline = pipeline.then(step, name)
        except WorkbenchError:
            return None
        if self._finding.kind == "gradient":
            DeepChecks(gradients=GradientSearch()).following(pipeline)
        elif self._finding.kind == "crash" and self._finding.node is None:
            pipeline.evaluator.confirm(pipeline.records)
        for finding in pipeline.findings:
            if finding.stage == guilty and _signs(finding, pipeline) & self._signs:
                return Failure(cut, tuple(passes), pipeline, finding)
        return None

    def _start(self, cut: Subgraph) -> Pipeline | None:
        whole = self._evaluator.runner
        placement = Placement(whole.placement.home, whole.device)
        runner = replace(whole, placement=placement, inputs=cut.inputs)
        run = runner.run(cut.program)
        if run.crashes:
            return None
        first = StageRecord(0, "trace", cut.program, run=run)
        first.stale = metadata.stale_nodes(cut.program, run)
        return Pipeline(replace(self._evaluator, eager=run, runner=runner), (first,))


def _signs(finding: Finding, pipeline: Pipeline) -> set[Hashable]:
    """Two findings that share one of these are the same failure, wherever they lie."""
    record = pipeline.records[finding.stage_index]
    program, name = record.program.find(finding.node) if finding.node else (None, "")
    op = finding.op if program and program.nodes[name].op in CALLS else None
    step = record.run.find(finding.node) if record.run and finding.node else None
    details: list[Hashable] = [None]
    if finding.kind == "crash":
        details = [type(step.error).__name__ if step else None]
    elif finding.kind == "malformed":
        details = [finding.help]
    elif finding.kind == "pass_raised":
        # A message may name other nodes now, and Python may report another line once it is warm.
        raised, *lines = finding.cause.splitlines()
        frames = tuple(line for line in lines if line.startswith("in "))
        functions = tuple(frame.partition(",")[0] for frame in frames)
        details = [(raised.partition(":")[0], frames), (raised, functions)]
    elif finding.kind == "stale_meta":
        details = [record.stale.get(finding.node or "")]
    return {(finding.kind, op, detail) for detail in details}
