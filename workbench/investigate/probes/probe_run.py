"""One probe, followed through the stages."""

from dataclasses import dataclass, replace

import torch

from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage, Stages
from workbench.execution.runner import Runner
from workbench.graph.run import Run
from workbench.investigate.gradients.tracking import GradientChecks
from workbench.recording.step import Eager, Step
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Fault
from workbench.tensors.comparison import gap
from workbench.tensors.values import epsilon, is_inexact, is_plain


@dataclass(frozen=True)
class ProbeResult:
    """What a probe showed of one stage."""

    step: Step
    faults: tuple[Fault, ...] = ()  # Of this stage and all before it.
    bodies: frozenset[str] = frozenset()
    remarks: tuple[str, ...] = ()  # Differences that are no faults.
    unchecked: tuple[Reason, ...] = ()  # What was compared on the example, and not on this.
    refusal: str | None = None  # Why the probe stops counting here.


def runner_for(probe: Probe, runner: Runner) -> Runner:
    inputs = replace(runner.inputs, values=probe.values)
    return runner.but(calls=(inputs,) * probe.calls, is_example=False, rehearses=True)


def bodies_run(run: Run | None, prefix: str = "") -> set[str]:
    """The full paths of the branches and loop bodies that a run entered."""
    found = set()
    for step in run.steps.values() if run else ():
        for path, runs in step.bodies.items():
            for inner in runs:
                found |= {prefix + path, *bodies_run(inner, f"{prefix}{path}.")}
    return found


@dataclass(frozen=True)
class ProbeRun:
    """One probe, and what the recorded steps give on it. The passes are not called again."""

    probe: Probe
    eager: Run
    gradients: GradientChecks | None = None
    results: tuple[ProbeResult, ...] = ()
    _judged: Pipeline | None = None  # Without its values, as there are many probes.

    def _started(self, example: Pipeline) -> Pipeline:
        started = example.restarted(runner_for(self.probe, example.judge.runner), Eager(self.eager))
        return started.asking_home(always=example.home is not None)

    def whole(self, example: Pipeline) -> Pipeline:
        """The pipeline as it runs on this probe, with its values."""
        return self._started(example).following(example)

    def following(self, example: Pipeline, trusts_table: bool) -> "ProbeRun":
        """Bring the results up to date, from the last step that they share with the pipeline."""
        pairs = zip(self.results, example.steps, strict=False)
        results, judged = [result for result, step in pairs if result.step is step], self._judged
        # Torch's decompositions assume the traced strides and sizes, as export itself does.
        excuses_torch = trusts_table or self.probe.family in ("layout", "size")
        for step in example.steps[len(results) :]:
            index, refusal = len(results), results[-1].refusal if results else None
            if not refusal:
                judged = (judged or self._started(example)).following(example.up_to(index))
                own = judged.stages[-1].own_findings if step.gave_graph else []
                if own and excuses_torch and step.policy.is_builtin:
                    refusal = f"`{step.name}` differs from the traced graph ({own[0].kind})"
            results.append(
                ProbeResult(step, refusal=refusal)
                if refusal or judged is None
                else self._result(example, judged.stages)
            )
        gradients, counted = self.gradients, sum(not result.refusal for result in results)
        if judged and gradients and counted:
            gradients = gradients.following(judged.up_to(counted - 1), lambda _: None)
        if judged:
            judged.free_values()
        return replace(self, results=tuple(results), gradients=gradients, _judged=judged)

    def faults(self, index: int) -> tuple[Fault, ...]:
        """Of a stage and all before it. Torch's own work may choose another subgradient."""
        result = self.results[index]
        if result.refusal or not self.gradients:
            return result.faults
        found = self.gradients.results[index].faults
        steps = [each.step for each in self.results]
        own = (f for f in found if not steps[f.finding.stage_index].policy.is_builtin)
        return (*result.faults, *own)

    def _result(self, example: Pipeline, stages: Stages) -> ProbeResult:
        stage, known = stages[-1], example.stages[len(stages) - 1].result.unchecked
        faults, remarks = [], []
        for fault in stage.faults:
            finding = fault.finding
            if not stages[finding.stage_index].result.ran:  # No input has a part in that.
                continue
            if (excuse := self._excuse(finding, stages)) is None:
                is_error = self.probe.family == "values" and finding.severity == "error"
                is_faint = is_error and _is_faint(finding, stages, example)
                faults.append(_as_warning(fault) if is_faint else fault)
            elif finding.stage_index == stage.index:
                remarks.append(excuse)
        gaps = (
            r for r in stage.result.unchecked if r not in known and r.kind != "branch_not_taken"
        )
        bodies = frozenset(bodies_run(stage.run))
        return ProbeResult(stage.step, tuple(faults), bodies, tuple(remarks), tuple(gaps))

    def _excuse(self, finding: Finding, stages: Stages) -> str | None:
        """Contrived inputs also bring out differences that a correct pass may make."""
        family = self.probe.family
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
