"""The first node at which one graph behaves differently on two devices."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from workbench.checks.explain.explanation import finding_at
from workbench.checks.locate.replay import all_rounding, judge_nodes, take_numbers
from workbench.checks.locate.symptoms import describe_gap, difference_between
from workbench.engine.faults import placed_in
from workbench.errors import WorkbenchError, summarize
from workbench.execution.execution import Execution
from workbench.execution.float64 import Float64Region
from workbench.execution.hazards import NotTried
from workbench.execution.placement import Placement
from workbench.execution.runner import Runner
from workbench.graph.program import CALLS, op_name
from workbench.graph.run import NodeRun
from workbench.results.finding import Finding, Kind
from workbench.results.stage import StageRecord
from workbench.tensors.comparison import Tolerance, has_data
from workbench.tensors.values import aspect, show_aspect, tensors_in

Devices = tuple[torch.device, torch.device]
Parting = tuple[Kind, str] | None
_HELP = "both kernels were given the same inputs, so the difference is this operator's own"


def parting_finding(
    record: StageRecord,
    runner: Runner,
    devices: Devices,
    tolerance: Tolerance | None,
) -> Finding | None:
    """Each node on the second device goes on from the first one's result, and inherits nothing."""
    if record.run is None:
        raise WorkbenchError(f"`{record.name}` could not be run", "choose another `stage`")
    if devices[0].type == "meta":  # It has no numbers for the other device to go on from.
        devices = devices[1], devices[0]
    program, home = record.program, runner.placement.home
    first, second = (replace(runner, placement=Placement(home, device)) for device in devices)
    reference, onto_second = first.run(program), Placement(*devices)
    old = Float64Region(first.placement.program(program), reference.steps, lambda _: True)
    partings: list[tuple[str, Kind, str]] = []
    with second.execution(program) as execution:
        new = Float64Region(execution.program, execution.steps, lambda _: True)
        for name, node in program.nodes.items():
            step, expected = execution.step(name), reference.steps[name]
            if node.op not in CALLS:
                continue
            parting = _by_failure(name, step, expected, devices)
            if step.has_value and expected.has_value:
                parting = _by_result(node, step, expected, devices, (new, old), tolerance)
            partings += [(name, *parting)] if parting else []
            if expected.has_value:
                _take(execution, name, onto_second.value(expected.value))
    if not partings:
        return None
    name, kind, cause = partings[0]
    alike = program.nodes[name].target
    sites = [n for n, k, _ in partings if k == kind and program.nodes[n].target == alike]
    finding = finding_at(kind, program, name, [cause], sites=sites)
    op = op_name(program.nodes[name])
    title = f"{devices[0]} and {devices[1]} part at `{name}` ({op}) in `{record.name}`"
    severity = "warning" if kind == "layout" else "error"
    return placed_in(record, replace(finding, help=_HELP, title=title, severity=severity))  # type: ignore[arg-type]


def _by_failure(name: str, step: NodeRun, expected: NodeRun, devices: Devices) -> Parting:
    errors = expected.error, step.error
    for error, other, device in zip(errors, errors[::-1], devices, strict=True):
        if error is not None and other is None and not isinstance(error, NotTried):
            return "crash", f"only on {device}, `{name}` raises {summarize(error)}"
    return None


def _read_parts(node: Node, value: Any) -> Any:
    """Kernels are loose about the results that nothing reads, such as saved statistics."""
    if not isinstance(value, (tuple, list)) or any(
        user.target is not operator.getitem for user in node.users
    ):
        return value
    read = {user.args[1] for user in node.users if user.users}
    return [part if index in read else None for index, part in enumerate(value)]


def _by_result(
    node: Node,
    step: NodeRun,
    reference: NodeRun,
    devices: Devices,
    regions: tuple[Float64Region, Float64Region],
    tolerance: Tolerance | None,
) -> Parting:
    name, (first, second) = node.name, devices
    value, expected = _read_parts(node, step.value), _read_parts(node, reference.value)
    if node.target is operator.getitem:
        return None
    kind = difference_between(value, expected, tolerance)
    if kind in ("values", "nonfinite"):
        is_random = step.drew_from is not None  # Each device has a generator of its own.
        nodes = ((region, name) for region in regions)
        if not (
            is_random or (not tolerance and all_rounding(judge_nodes(value, expected, *nodes)))
        ):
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
