"""The number that tracing baked into a graph, found by fitting it to eager's results."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench import _torch
from workbench.checks.compare.pair import Report
from workbench.checks.compare.symptoms import paired_results
from workbench.checks.explain.explanation import finding_at
from workbench.checks.plain import differences_from
from workbench.execution.runner import Runner
from workbench.graph.collectives import communicates
from workbench.graph.modules import copy_module
from workbench.graph.program import Program, named_arguments
from workbench.graph.run import Run
from workbench.tensors.values import is_plain

_MOST_SECONDS, _MOST_STEPS = 10.0, 8
_LEAST_ELEMENTS = 3  # With fewer, nearly any number of the graph can be made to fit.
_NEAR = 1, -1, 2, -2, 3, -3
_REMEDY = "pass that value in as a tensor, or keep it in a buffer"


class _Literal(NamedTuple):
    """A number among a node's arguments. Unless it is `real`, it is a size, a dim or an index."""

    node: str
    argument: str
    value: float
    is_real: bool


def with_baked_value(
    report: Report, eager: Run, program: Program, run: Run, runner: Runner
) -> Report:
    """Move a difference from eager to a node, if one other number there removes all of it."""
    errors = [finding for finding in report.findings if finding.severity == "error"]
    if len(errors) != 1 or errors[0].kind not in ("values", "mutation") or communicates(program):
        return report
    if runner.placement.moves:
        runner = runner.on(runner.placement.home)
        run = runner.run(program)
    fit, (finding,) = _Fit(eager, program, run, runner), errors
    deadline = time.monotonic() + _MOST_SECONDS
    for literal in _literals(program):
        for value in fit.candidates(literal):
            if time.monotonic() > deadline:
                return report
            if fit.agrees(literal, value):
                line = (
                    f"`{literal.node}` has {literal.value!r} baked in as `{literal.argument}`; "
                    f"with {value!r} there, the graph agrees with eager"
                )
                at = finding_at(finding.kind, program, literal.node, [finding.cause, line])
                return replace(report, findings=[replace(at, slots=finding.slots, help=_REMEDY)])
    return report


def _literals(program: Program) -> list[_Literal]:
    """The graph's numbers. Those that the model's line does not spell out come first."""
    found = []
    for name, node in program.nodes.items():
        schema, given = _torch.schema_of(node.target), named_arguments(node)
        for argument in schema.arguments if schema else ():
            if type(value := given.get(argument.name)) in (int, float):
                is_real = "int" not in str(argument.type)
                found.append(_Literal(name, argument.name, value, is_real))  # type: ignore[arg-type]

    def rank(literal: _Literal) -> tuple[bool, bool]:
        written = re.findall(r"-?\d[\d.]*(?:e-?\d+)?", program.place(literal.node).code)
        return str(literal.value) in written, not literal.is_real

    return sorted(found, key=rank)


class _Fit:
    """Runs of a graph with one literal changed."""

    def __init__(self, eager: Run, program: Program, run: Run, runner: Runner) -> None:
        self._eager, self._program, self._run, self._runner = eager, program, run, runner

    def _changed(self, literal: _Literal, value: Any) -> tuple[Program, Run]:
        module = copy_module(self._program.module, lambda tensor: tensor)
        node = next(each for each in module.graph.nodes if each.name == literal.node)
        if literal.argument in node.kwargs:
            node.update_kwarg(literal.argument, value)
        else:
            node.update_arg(list(named_arguments(node)).index(literal.argument), value)
        program = Program(module)
        return program, self._runner.run(program, self._run)

    def agrees(self, literal: _Literal, value: Any) -> bool:
        program, run = self._changed(literal, value)
        if run.crashes:
            return False
        return not differences_from(self._eager, program, run, self._runner.scenario, None).findings

    def _errors(self, run: Run) -> Tensor | None:
        pairs = [(new.value, old.value) for new, old in paired_results(self._eager, run).values()]
        pairs = [p for p in pairs if all(isinstance(t, Tensor) and is_plain(t) for t in p)]
        if run.crashes or not pairs or any(a.shape != b.shape or a.is_complex() for a, b in pairs):
            return None
        apart = [
            (a.detach().cpu().double() - b.detach().cpu().double()).flatten() for a, b in pairs
        ]
        return torch.cat(apart).nan_to_num(0, 0, 0)

    def candidates(self, literal: _Literal) -> Iterator[Any]:
        """Whole numbers nearby. For a real one, least squares by secants, the roundest first."""
        if type(literal.value) is int:
            yield from (literal.value + step for step in _NEAR)
        best, errors = float(literal.value), self._errors(self._run)
        if not literal.is_real or errors is None or errors.count_nonzero() < _LEAST_ELEMENTS:
            return
        start, value = errors.norm(), best + max(abs(best), 1e-3) / 8
        for _ in range(_MOST_STEPS):
            moved = self._errors(self._changed(literal, value)[1])
            if moved is None or value == best:
                break
            slope = (moved - errors) / (value - best)
            if not slope.any():
                break
            best, errors, value = value, moved, value - float(moved @ slope / (slope @ slope))
        if errors.norm() < start / 20:
            yield from dict.fromkeys(float(f"{best:.{digits}g}") for digits in (2, 4, 6, 8))
