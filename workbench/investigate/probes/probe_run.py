"""One probe, followed through the stages."""

from dataclasses import dataclass, replace

import torch

from workbench.engine.pipeline import Pipeline
from workbench.errors import summarize
from workbench.graph.run import Run
from workbench.investigate.probes.rerun import bodies_run, rejudged, runner_for
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.stage import Fault, StageRecord
from workbench.tensors.comparison import gap
from workbench.tensors.values import epsilon, is_inexact, is_plain

NOT_ENTERED = "which these inputs do not run"  # Ends the reason that an idle branch gives.


@dataclass(frozen=True)
class Outcome:
    """What a probe showed of one stage. Activations are not kept, as there are many probes."""

    source: StageRecord
    faults: tuple[Fault, ...] = ()  # Of this stage and all before it.
    bodies: frozenset[str] = frozenset()
    remarks: tuple[str, ...] = ()  # Differences that are no faults, and what was not compared.
    refusal: str | None = None  # Why the probe stops counting here.
    is_clean: bool = False  # No stage so far has differed, so the next needs this one alone.


@dataclass(frozen=True)
class ProbeRun:
    probe: Probe
    eager: Run
    outcomes: tuple[Outcome, ...] = ()

    def whole(self, pipeline: Pipeline) -> Pipeline:
        """The pipeline as it runs on this probe, with every value kept."""
        on = self._empty(pipeline)
        for source in pipeline.records:
            record = rejudged(source, on.records, on.evaluator)
            on = replace(on, records=(*on.records, record))
        return on

    def _empty(self, pipeline: Pipeline) -> Pipeline:
        runner = runner_for(self.probe, pipeline.evaluator.runner)
        evaluator = replace(pipeline.evaluator, eager=self.eager, runner=runner)
        return replace(pipeline, evaluator=evaluator, records=())

    def following(self, pipeline: Pipeline, trusts_table: bool) -> "ProbeRun":
        """Bring the outcomes up to date, from the last stage that they share with the pipeline."""
        pairs = zip(self.outcomes, pipeline.records, strict=False)
        outcomes = [outcome for outcome, record in pairs if outcome.source is record]
        if len(outcomes) < len(pipeline.records) and not (outcomes and outcomes[-1].refusal):
            try:
                self._extend(outcomes, pipeline, trusts_table)
            except Exception as error:
                refusal = f"it could not be judged: {summarize(error)}"
                outcomes.append(Outcome(pipeline.records[len(outcomes)], refusal=refusal))
        rest = pipeline.records[len(outcomes) :]
        outcomes += [Outcome(record, refusal=outcomes[-1].refusal) for record in rest]
        return replace(self, outcomes=tuple(outcomes))

    def _extend(self, outcomes: list[Outcome], pipeline: Pipeline, trusts_table: bool) -> None:
        on, records = self._empty(pipeline).evaluator, list[StageRecord]()
        if outcomes and outcomes[-1].is_clean and outcomes[-1].source.run:
            *skipped, last = pipeline.records[: len(outcomes)]
            records = [*(replace(r, run=None, faults=()) for r in skipped), rejudged(last, (), on)]
        else:
            outcomes.clear()
        for source in pipeline.records[len(records) :]:
            record = rejudged(source, records, on)
            records.append(record)
            own = [f.finding for f in record.faults if f.finding.stage_index == record.index]
            # Torch's decompositions assume the traced strides and sizes, as export itself does.
            excused = trusts_table or self.probe.family in ("layout", "size")
            if own and excused and pipeline.is_builtin(record.index):
                refusal = f"`{record.name}` differs from the traced graph ({own[0].kind})"
                outcomes.append(Outcome(source, refusal=refusal))
                return
            outcomes.append(self._outcome(pipeline, records))

    def _outcome(self, pipeline: Pipeline, records: list[StageRecord]) -> Outcome:
        record, source = records[-1], pipeline.records[len(records) - 1]
        faults, remarks = [], [r for r in record.unchecked if r not in source.unchecked]
        for fault in record.faults:
            finding = fault.finding
            if (excuse := self._excuse(finding, records)) is None:
                is_faint = self.probe.family == "values" and _is_faint(finding, records, pipeline)
                faults.append(_as_warning(fault) if is_faint else fault)
            elif finding.stage_index == record.index:
                remarks.append(excuse)
        remarks = [remark for remark in remarks if not remark.endswith(NOT_ENTERED)]
        bodies = frozenset(bodies_run(record.run))
        return Outcome(source, tuple(faults), bodies, tuple(remarks), None, not record.faults)

    def _excuse(self, finding: Finding, records: list[StageRecord]) -> str | None:
        """Contrived inputs also bring out differences that a correct pass may make."""
        family = self.probe.family
        if finding.by_rounding and (family == "values" or finding.severity == "warning"):
            return f"`{finding.node}` magnifies a difference in rounding"
        stages = records[finding.stage_index - 1], records[finding.stage_index]
        if finding.kind == "values" and stages[1].min_snr is not None and family != "given":
            return "a lossy pass is not held to its bound on inputs unlike the example"
        if finding.kind == family == "layout" and not _dropped_a_format(finding, *stages):
            return "an output follows the input's strides in another way"
        return None


def _is_faint(finding: Finding, records: list[StageRecord], example: Pipeline) -> bool:
    """Whether an error would be rounding in the example's outputs, and shows only in tiny ones."""
    index = finding.stage_index
    runs = [record.run for record in (records[index], records[index - 1], example.records[index])]
    if finding.kind != "values" or example.evaluator.tolerance or not finding.slots:
        return False
    for slot in finding.slots:
        results = [run.results[slot].value for run in runs if run and slot in run.results]
        apart, usual = (
            (gap(results[0], results[1]), results[2]) if len(results) == 3 else (None, None)
        )
        if apart is None or not (
            isinstance(usual, torch.Tensor) and is_inexact(usual) and is_plain(usual)
        ):
            return False
        if apart.largest > epsilon(usual.dtype) * 4 * usual.abs().float().median().item():
            return False
    return True


def _as_warning(fault: Fault) -> Fault:
    cause = f"{fault.finding.cause}\nbeside outputs as large as the example's, this is rounding"
    return replace(fault, finding=replace(fault.finding, severity="warning", cause=cause))


def _dropped_a_format(finding: Finding, before: StageRecord, after: StageRecord) -> bool:
    """Whether the old graph asked for a layout there, rather than happening to give one."""
    olds = {*finding.removed, *after.lineage.ancestors(finding.node or "")}
    nodes = [before.program.nodes[old] for old in olds if old in before.program.nodes]
    return any(
        node.target is torch.ops.aten.contiguous.default
        or node.kwargs.get("memory_format") not in (None, torch.preserve_format)
        for node in nodes
    )
