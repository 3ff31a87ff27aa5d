"""Settling what a stage showed on another device with what it shows on the model's own."""

from dataclasses import replace

from workbench import _torch
from workbench.checks.explain.explanation import with_line
from workbench.engine.merge import Seen, merge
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
    return scenario.is_example and bool(result.stale)


def settled(away: Stages, home: JudgedStage, scenario: Scenario) -> JudgedStage:
    """A stage as the model's own device shows it, with the faults that only the other shows."""
    other = away[home.index]
    if any(reason.kind == "memory" for reason in home.result.unchecked):
        return other
    faults = (
        _as_only_away(fault, scenario)
        for fault in other.faults
        # Metadata describes the model's own device, so only that can prove it stale.
        if fault.finding.kind != "stale_meta"
        and (scenario.device_is_asked_for or not _is_unsupported(fault.finding, away))
    )
    result = replace(other.result, faults=tuple(faults), unchecked=())
    seen = [
        Seen(home.result),
        Seen(result, str(scenario.device), graph=scenario.device, may_follow=lambda _: True),
    ]
    stage = replace(home, result=merge(home.result, seen))
    extra = [fault for fault in stage.faults if fault not in home.faults]
    if failed := _failed_only_away(other, home):
        note = f"{failed} on {scenario.device}, so the stage was judged on {scenario.home}"
        stage = stage.but(notes=(*stage.result.notes, note))
    shows_alike = {f.kind for f in home.own_findings} <= {f.kind for f in other.own_findings}
    is_about_other = any(fault.finding.stage_index == home.index for fault in extra)
    if other.run is not None and (is_about_other or (shows_alike and not failed)):
        return replace(stage, run=other.run, lineage=other.lineage)
    return stage


def _as_only_away(fault: Fault, scenario: Scenario) -> Fault:
    """A fault marked as the other device's alone. It is an error if the user chose that device."""
    finding = fault.finding
    line = f"this shows on {scenario.device}, and does not show on {scenario.home}"
    finding = with_line(finding, f"{line}, the model's own device")
    severity = finding.severity if scenario.device_is_asked_for else "warning"
    return replace(fault, finding=replace(finding, severity=severity))


def _is_unsupported(finding: Finding, stages: Stages) -> bool:
    """Whether a finding may only mean that the device lacks a kernel. Views need none."""
    step = stages[finding.stage_index].step
    if finding.kind not in ("crash", "pass_raised"):
        return False
    if finding.node is None or step.policy.is_builtin or stages[finding.stage_index].is_compiled:
        return True
    program, name = step.program.find(finding.node)
    return not getattr(_torch.operator_of(program.nodes[name].target), "is_view", False)


def _failed_only_away(other: JudgedStage, home: JudgedStage) -> str:
    """Words for the first thing that raised on the other device alone."""
    known = {finding.kind for finding in home.own_findings}
    for finding in other.own_findings:
        if finding.raised and finding.kind not in known and (other.is_compiled or not finding.node):
            return f"`{other.name}` raises {finding.raised.type_name}"
    if other.run and home.run:
        for name in other.run.crashes:
            if name not in home.run.crashes:
                error, op = other.run.steps[name].error, op_name(other.program.nodes[name])
                return f"`{name}` ({op}) raises {error and error.type_name}"
    return ""
