"""One probe, followed through the stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from workbench.engine.follower import Followed, Follower
from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage, Stages
from workbench.execution.runner import Runner
from workbench.graph.run import Run
from workbench.recording.step import CompiledStep, Step
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.record import open_rows
from workbench.results.stage import Fault
from workbench.tensors import rounding
from workbench.tensors.comparison import computable, gap
from workbench.tensors.values import epsilon, is_inexact, is_plain

_GRAVE_GAPS = ("memory", "not_compared", "branch_not_taken")


def runner_for(probe: Probe, runner: Runner) -> Runner:
    inputs = replace(runner.inputs, values=probe.values)
    gradients = runner.scenario.gradients and probe.calls == 1
    return runner.but(
        calls=(inputs,) * probe.calls, is_example=False, rehearses=True, gradients=gradients
    )


def bodies_run(run: Run | None, prefix: str = "") -> set[str]:
    """The full paths of the branches and loop bodies that a run entered."""
    found = set()
    for step in run.steps.values() if run else ():
        for path, runs in step.bodies.items():
            for inner in runs:
                found |= {prefix + path, *bodies_run(inner, f"{prefix}{path}.")}
    return found


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbeRun(Follower):
    """One probe, and what the recorded steps give on it."""

    trusts_table: bool  # Whether the decompositions are torch's own.

    def reach(self, example: Pipeline) -> Pipeline:
        """The stages that this probe can go through: all, or all but compiled code."""
        step, values = example.steps[-1], self.probe.values
        if not isinstance(step, CompiledStep) or self.has_run(step):
            return example
        compiler = step.compiler
        if compiler.call and self.probe.calls == 1 and id(values) not in compiler.probed:
            compiler.probed[id(values)] = compiler.call(values)
        can_run = compiler.probed.get(id(values)) if compiler.was_watched else compiler.function
        return example if can_run else example.graphs

    def has_run(self, step: Step) -> bool:
        return any(each.step is step for each in self.followed)

    def _runner(self, example: Pipeline, earlier: Sequence[Follower]) -> Runner:
        return runner_for(self.probe, example.judge.runner)

    def _followed(self, judged: Pipeline, example: Pipeline, before: Followed | None) -> Followed:
        stages = judged.stages
        stage = stages[-1]
        own = [f for f in stage.own_findings if f.kind != "gradient" and f.detail != "zero_sign"]
        # Torch's decompositions assume the traced strides and sizes, as export itself does.
        excuses_torch = self.trusts_table or self.probe.family in ("layout", "size")
        is_torchs = stage.step.policy.is_builtin and not stage.is_compiled
        if own and stage.result.ran and excuses_torch and is_torchs:
            refusal = f"`{stage.name}` differs from the traced graph ({own[0].kind})"
            return Followed(stage.step, stage.result, refusal=refusal)
        faults, remarks = [], []
        for fault in stage.faults:
            finding, guilty = fault.finding, stages[fault.finding.stage_index]
            # No input has a part in a pass that raised. Torch may choose another subgradient.
            if not (guilty.result.ran or guilty.is_compiled) or (
                finding.kind == "gradient" and guilty.step.policy.is_builtin
            ):
                continue
            if (excuse := self._excuse(finding, stages)) is None:
                is_error = self.probe.family == "values" and finding.severity == "error"
                is_faint = is_error and _is_faint(finding, stages, example)
                faults.append(_as_warning(fault) if is_faint else fault)
            elif guilty is stage:
                remarks.append(excuse)
        # A lesser gap on a contrived input is a remark, and leaves the example's verdict standing.
        known, gaps = example.stages[stage.index].result.unchecked, stage.result.unchecked
        lesser = [gap for gap in gaps if gap.kind not in _GRAVE_GAPS]
        remarks[:0] = [str(gap) for gap in lesser if gap not in known]
        record = stage.result.compared
        if not faults:
            record = tuple(r._replace(result="waived") if open_rows([r]) else r for r in record)
        grave = tuple(gap for gap in gaps if gap not in lesser)
        result = replace(stage.result, faults=tuple(faults), unchecked=grave, compared=record)
        return Followed(stage.step, result, tuple(remarks))

    def _excuse(self, finding: Finding, stages: Stages) -> str | None:
        """Contrived inputs also bring out differences that a correct pass may make."""
        family = self.probe.family
        if finding.detail == "zero_sign" and family != "given":
            return f"`{finding.node}` gives a zero of the other sign"
        if finding.by_rounding and (family == "values" or finding.severity == "warning"):
            return f"`{finding.node}` magnifies a difference in rounding"
        both = stages[finding.stage_index - 1], stages[finding.stage_index]
        if finding.kind == "values" and both[1].result.is_lossy and family != "given":
            return "a lossy pass is not held to its bound on inputs unlike the example"
        if finding.kind == family == "layout" and not _changes_a_format(finding, *both):
            return "an output follows the input's strides in another way"
        return None


def _is_faint(finding: Finding, stages: Stages, example: Pipeline) -> bool:
    """Whether an error would be rounding in the example's outputs, and shows only in tiny ones."""
    index = finding.stage_index
    runs = [stage.run for stage in (stages[index], stages[index - 1], example.stages[index])]
    if finding.kind != "values" or example.judge.tolerance or not finding.slots:
        return False
    if finding.ranks:  # This rank's values alone must not decide.
        return False
    for slot in finding.slots:
        results = [run.results[slot].value for run in runs if run and slot in run.results]
        if len(results) < len(runs):
            return False
        new, old, usual = results
        if (apart := gap(new, old)) is None or apart.largest >= _rounding_in(usual):
            return False
    return True


def _rounding_in(value: Any) -> float:
    """The size of rounding in a typical element. Masks, infinities and NaN are not typical."""
    if not (isinstance(value, torch.Tensor) and is_inexact(value) and is_plain(value)):
        return 0.0
    numbers = computable(value)
    if not (finite := numbers[numbers.isfinite()]).numel():
        return 0.0
    typical = min(finite.abs().median().item(), rounding.Ruler(finite).typical)
    return 4 * epsilon(value.dtype) * typical


def _as_warning(fault: Fault) -> Fault:
    cause = f"{fault.finding.cause}\nbeside outputs as large as the example's, this is rounding"
    return replace(fault, finding=replace(fault.finding, severity="warning", cause=cause))


def _changes_a_format(finding: Finding, before: JudgedStage, after: JudgedStage) -> bool:
    """Whether either graph asks for a layout there, rather than happening to give one."""
    news = {finding.node or "", *finding.related}
    olds = {*finding.removed, *after.lineage.ancestors(finding.node or "")}
    sides = (before.program.nodes, olds), (after.program.nodes, news)
    return any(
        nodes[name].target in (torch.ops.aten.contiguous.default, "contiguous")
        or nodes[name].kwargs.get("memory_format") not in (None, torch.preserve_format)
        for nodes, names in sides
        for name in names & nodes.keys()
    )
