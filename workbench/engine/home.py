"""Settling what a stage showed on another device with what it shows on the model's own."""

from collections.abc import Sequence
from dataclasses import replace

from workbench import _torch
from workbench.engine.stage import JudgedStage, Stages
from workbench.execution.scenario import Scenario
from workbench.graph.program import op_name
from workbench.results.finding import Finding
from workbench.results.stage import Fault


def is_in_doubt(stage: JudgedStage, scenario: Scenario) -> bool:
    """Whether the model's own device could say something else of a stage.

    The metadata was made there, so a clean run that agrees with it has the same dtypes and strides.
    """
    result = stage.result
    gaps = [reason for reason in result.unchecked if reason.kind != "memory"]
    if scenario.autocast or result.faults or gaps:  # Each device casts other operators.
        return True
    return bool(result.stale) if scenario.is_example else False


def settled(away: Stages, home: JudgedStage, scenario: Scenario) -> JudgedStage:
    """The model's own device decides. What shows only on the other one is added, and says so."""
    other = away[home.index]
    if any(reason.kind == "memory" for reason in home.result.unchecked):
        return other
    faults = [
        f
        for f in other.faults
        if scenario.device_is_asked_for or not _is_unsupported(f.finding, away)
    ]
    extra = only_away(faults, home.faults, scenario)
    stage = home.but(faults=(*home.faults, *extra))
    if failed := _failed_only_away(other, home):
        note = f"{failed} on {scenario.device}, so the stage was judged on {scenario.home}"
        stage = stage.but(notes=(*stage.result.notes, note))
    shows_alike = {f.kind for f in home.own_findings} <= {f.kind for f in other.own_findings}
    is_about_other = any(fault.finding.stage_index == home.index for fault in extra)
    if other.run is not None and (is_about_other or (shows_alike and not failed)):
        return replace(stage, run=other.run, lineage=other.lineage)
    return stage


def only_away(away: Sequence[Fault], home: Sequence[Fault], scenario: Scenario) -> list[Fault]:
    """The faults that the model's own device does not show. They are errors only on request."""
    at_home = {(fault.finding.stage_index, fault.finding.kind) for fault in home}
    found = []
    for fault in away:
        finding = fault.finding
        # Metadata describes the model's own device, so only that can prove it stale.
        if finding.kind != "stale_meta" and (finding.stage_index, finding.kind) not in at_home:
            line = f"this shows on {scenario.device}, and does not show on {scenario.home}"
            cause = f"{finding.cause}\n{line}, the model's own device"
            severity = finding.severity if scenario.device_is_asked_for else "warning"
            found.append(replace(fault, finding=replace(finding, cause=cause, severity=severity)))
    return found


def _is_unsupported(finding: Finding, stages: Stages) -> bool:
    """Whether a finding is only of work that a device cannot do. A view fails for its strides."""
    step = stages[finding.stage_index].step
    if finding.kind not in ("crash", "pass_raised"):
        return False
    if finding.node is None or step.policy.is_builtin or step.compiler:
        return True
    program, name = step.program.find(finding.node)
    return not getattr(_torch.operator_of(program.nodes[name].target), "is_view", False)


def _failed_only_away(other: JudgedStage, home: JudgedStage) -> str:
    """Words for the first thing that raised on the other device alone."""
    known = {finding.kind for finding in home.own_findings}
    for finding in other.own_findings:
        if (
            finding.raised
            and finding.kind not in known
            and (other.step.compiler or not finding.node)
        ):
            return f"`{other.name}` raises {finding.raised.type_name}"
    for name in other.run.crashes if other.run and home.run else ():
        if other.run and home.run and name not in home.run.crashes:
            error, op = other.run.steps[name].error, op_name(other.program.nodes[name])
            return f"`{name}` ({op}) raises {error and error.type_name}"
    return ""
