"""The first node at which one graph behaves differently on two devices."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from workbench.checks.compare.rounding import judge_rounding
from workbench.checks.compare.symptoms import describe_gap, difference_between
from workbench.checks.explain.explanation import finding_at
from workbench.checks.explain.operators import missing_kernel
from workbench.checks.locate.replay import take_numbers
from workbench.engine.faults import placed_in
from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError
from workbench.execution.execution import Execution
from workbench.execution.placement import Placement
from workbench.execution.region import Region
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.program import CALLS, Program, op_name
from workbench.graph.run import NodeRun, Run
from workbench.graph.subgraph import read_results
from workbench.results.finding import Finding, Kind
from workbench.tensors.comparison import Tolerance, has_data
from workbench.tensors.values import aspect, show_aspect, tensors_in

Devices = tuple[torch.device, torch.device]
Divergence = tuple[Kind, str] | None
_HELP = "both kernels were given the same inputs, so the difference is this operator's own"


def diverging_finding(
    stage: JudgedStage,
    runner: Runner,
    devices: Devices,
    tolerance: Tolerance | None,
) -> Finding | None:
    """Each node on the second device goes on from the first one's result, and inherits nothing."""
    if stage.run is None:
        raise WorkbenchError(f"`{stage.name}` could not be run", "choose another `stage`")
    if devices[0].type == "meta":  # It has no numbers for the other device to go on from.
        devices = devices[1], devices[0]
    program = stage.program
    first, second = (runner.on(device) for device in devices)
    onto_second = Placement(*devices)
    reference = _run_with_help(program, first, second)
    placed = first.placement.program(program)
    divergences: list[tuple[str, Kind, str]] = []

    def compare(execution: Execution, name: str) -> None:
        node, step, expected = program.nodes[name], execution.steps[name], reference.steps[name]
        if node.op not in CALLS:
            return
        divergence = _by_failure(node, step, expected, devices)
        if step.has_value and expected.has_value and not expected.borrowed:
            region = Region(placed, reference.steps, name, lambda _: True)
            divergence = _by_result(node, step, region, devices, first.scenario, tolerance)
        if divergence:
            divergences.append((name, *divergence))
        if expected.has_value:
            _take(execution, name, onto_second.value(expected.value))

    second.run(program, hook=compare)
    if not divergences:
        return None
    name, kind, cause = divergences[0]
    alike = program.nodes[name].target
    sites = [n for n, k, _ in divergences if k == kind and program.nodes[n].target == alike]
    finding = finding_at(kind, program, name, [cause], sites=sites)
    op = op_name(program.nodes[name])
    title = f"{devices[0]} and {devices[1]} diverge at `{name}` ({op}) in `{stage.name}`"
    severity = "warning" if kind == "layout" else "error"
    return placed_in(stage, replace(finding, help=_HELP, title=title, severity=severity))  # type: ignore[arg-type]


def _run_with_help(program: Program, first: Runner, second: Runner) -> Run:
    """A node that the first device cannot run takes the second one's value."""
    run = first.run(program)
    if not run.crashes or second.device.type == "meta":
        return run
    other, onto_first = second.run(program), Placement(second.device, first.device)

    def fill_in(execution: Execution, name: str) -> None:
        if execution.steps[name].error and other.steps[name].has_value:
            execution.substitute(name, onto_first.value(other.steps[name].value), borrowed=True)

    return first.run(program, run, hook=fill_in)


def _by_failure(node: Node, step: NodeRun, expected: NodeRun, devices: Devices) -> Divergence:
    """A crash on one device alone, unless that device merely lacks the kernel."""
    for own, other, device in zip((expected, step), (step, expected), devices, strict=True):
        if own.error and other.error is None and own.error.was_tried:
            if own.error.type_name == "NotImplementedError" or missing_kernel(node, own).lines:
                return None
            return "crash", f"only on {device}, `{node.name}` raises {own.error}"
    return None


def _read_parts(node: Node, value: Any) -> Any:
    if not isinstance(value, (tuple, list)) or (read := read_results(node)) is None:
        return value
    return [part if index in read else None for index, part in enumerate(value)]


def _by_result(
    node: Node,
    step: NodeRun,
    region: Region,
    devices: Devices,
    scenario: Scenario,
    tolerance: Tolerance | None,
) -> Divergence:
    if node.target is operator.getitem:
        return None
    name, (first, second), reference = node.name, devices, region.steps[node.name]
    value, expected = _read_parts(node, step.value), _read_parts(node, reference.value)
    kind = difference_between(value, expected, tolerance)
    if kind in ("values", "nonfinite"):
        is_random = step.drew_from is not None  # Each device has a generator of its own.
        is_rounding = (
            not tolerance and judge_rounding(value, expected, None, region, scenario).is_rounding
        )
        if not (is_random or is_rounding):
            return kind, f"from {first} to {second}, `{name}` {describe_gap(value, expected)}"
        kind = None
    kind = kind or ("layout" if aspect(value, "layout") != aspect(expected, "layout") else None)
    if kind is None:
        return None
    word = "strides" if kind == "layout" else kind
    shown = [show_aspect(each, word) for each in (expected, value)]
    return kind, f"`{name}` has {word} {shown[0]} on {first}, and {shown[1]} on {second}"


def _take(execution: Execution, name: str, expected: Any) -> None:
    """Where the forms agree only the numbers are taken, so that aliases stay aliases."""
    step = execution.steps[name]
    forms = ("shape", "dtype", "layout")
    if not step.has_value or any(aspect(step.value, f) != aspect(expected, f) for f in forms):
        execution.substitute(name, expected)
    elif has_data(expected) and tensors_in(expected):
        take_numbers(execution, name, expected)
