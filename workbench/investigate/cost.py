"""What a stage costs: its FLOPs, its peak memory, and the time of each node."""

import operator
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from workbench import _torch
from workbench.engine.stage import JudgedStage
from workbench.errors import raise_if_ours
from workbench.execution.calls import MOST_BODY_CALLS, bound_call
from workbench.execution.runner import Runner
from workbench.graph.allocations import peak_bytes
from workbench.graph.dispatch import kernels_of
from workbench.graph.modules import copy_module
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Run
from workbench.lineage.changes import Side
from workbench.tensors.storage import Copier
from workbench.tensors.values import facts_of, identity, is_plain, leaves, map_tensors, tensors_in

_MOST_TIMED_RUNS, _TIMING_SECONDS = 3, 0.3  # No further run starts after that long.

Flops = dict[str, int | None]  # By full name. None where torch's counter cannot follow a node.


class FlopCounter:
    """A counter of each node's FLOPs, as `torch.utils.flop_counter` counts them.

    An operator with a formula needs shapes alone. One that is made of others is called under
    torch's counter, once for each distinct set of shapes in the whole pipeline.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, int | None] = {}

    def count(self, program: Program, run: Run, runner: Runner) -> Flops:
        """The nodes of a body are listed too, and count towards the node that calls it."""
        found: Flops = {}
        side = Side(program, run)
        for name, node in program.nodes.items():
            if node.op not in CALLS:
                continue
            bodies = run.steps[name].bodies if program.bodies_of(name) else {}
            if not any(bodies.values()):
                found[name] = self._of_node(side, name, runner)
                continue
            parts: list[int | None] = []
            for path, runs in bodies.items():
                if len(runs) >= MOST_BODY_CALLS:
                    parts.append(None)  # Later calls were not recorded.
                for inner in runs:
                    counts = self.count(program.bodies[path], inner, runner)
                    parts.append(_total(program.bodies[path], counts))
                    for local, count in counts.items():
                        found[f"{path}.{local}"] = _sum([found.get(f"{path}.{local}", 0), count])
            found[name] = _sum(parts)
        return found

    def _of_node(self, side: Side, name: str, runner: Runner) -> int | None:
        node, call = side.program.nodes[name], side.program.calls[name]
        overload = _torch.operator_of(node.target)
        formula = overload and flop_registry.get(overload.overloadpacket)
        if node.target is operator.getitem or (
            overload and not formula and not _is_composite(overload)
        ):
            return 0
        inputs = [_form(side, source) for source in call.inputs]
        tensors, result = tensors_in(inputs), _form(side, name)
        if node.op != "call_module" and not tensors:
            return 0
        if side.run and name in side.run.crashes:
            return None
        if formula and result is not None and all(map(is_plain, tensors)):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: _form(side, n.name))
            try:
                return int(formula(*args, **kwargs, out_val=result))
            except Exception as error:  # The formula does not cover these shapes.
                raise_if_ours(error)
                return None
        if not overload:
            return _counted_call(side, name, runner)
        key = overload, call.literals, *map(_outline, leaves(inputs))
        if key not in self._known:
            self._known[key] = _counted_call(side, name, runner)
        return self._known[key]


@cache
def _is_composite(overload: Any) -> bool:
    kernels = kernels_of(overload) if _torch.is_dispatched(overload) else []
    return any(kernel.key == "CompositeImplicitAutograd" for kernel in kernels)


def _form(side: Side, name: str) -> Any:
    return side.form(name) if side.run and side.run.outline else side.value(name)


def _outline(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return identity(value)
    facts = facts_of(value)
    return repr((facts.shape, facts.strides, facts.dtype, facts.kind))


def _counted_call(side: Side, name: str, runner: Runner) -> int | None:
    assert side.run is not None
    program, step, copier = runner.placement.program(side.program), side.run.steps[name], Copier()
    if not step.has_value or step.borrowed:
        return None
    module = program.attributes.get(name)
    call = bound_call(
        program.nodes[name],
        lambda source: map_tensors(copier, step.inputs[source]),
        None if module is None else copy_module(module, copier),
    )
    with runner.scenario.entered(), FlopCounterMode(display=False) as counter:
        try:
            call()
        except Exception as error:  # It ran before, so the counter cannot follow it.
            raise_if_ours(error)
            return None
    return int(counter.get_total_flops())


def _sum(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _total(program: Program, counts: Flops) -> int | None:
    return _sum([counts.get(name, 0) for name in program.nodes])


def _peak(program: Program, run: Run) -> int:
    def needs(path: str, inner: Run) -> int:
        body = program.bodies[path]
        given = {found for name in body.placeholders for found in inner.allocations[name]}
        made = {
            found
            for name in body.calls[body.output or ""].inputs
            for found in inner.allocations[name]
        }
        return _peak(body, inner) - sum(allocation.size for allocation in given | made)

    callers = [name for name in program.nodes if program.bodies_of(name)]
    inside = {
        name: max(
            (needs(path, inner) for path, runs in run.steps[name].bodies.items() for inner in runs),
            default=0,
        )
        for name in callers
    }
    return peak_bytes(program, run.allocations, inside)


@dataclass(frozen=True)
class CostFigures:
    """The part of a cost that a file keeps, so that opening it runs nothing."""

    flops: int | None
    peak_bytes: int | None
    node_flops: dict[str, int | None]
    node_seconds: dict[str, float] | None = None  # Only if they were asked for.


class Cost:
    """The cost of one graph in one scenario. Each figure is worked out when it is first read.

    A graph that crashes or was not run has none, and neither has compiled code.
    """

    def __init__(self, stage: JudgedStage, runner: Runner, counter: FlopCounter) -> None:
        self._program, self._runner, self._counter = stage.program, runner, counter
        self._run = None if stage.is_compiled else stage.run
        self._is_timed = False

    @property
    def figures(self) -> CostFigures:
        seconds = self.node_seconds if self._is_timed else None
        return CostFigures(self.flops, self.peak_bytes, self.node_flops, seconds)

    @figures.setter
    def figures(self, known: CostFigures) -> None:
        self._is_timed = known.node_seconds is not None
        vars(self).update(vars(known))
        if not self._is_timed:
            del self.node_seconds

    def timed(self) -> dict[str, float]:
        """Each node's seconds, which from now on are part of reports and files."""
        self._is_timed = True
        return self.node_seconds

    @property
    def seconds(self) -> float | None:
        """Of all nodes together. None until `timed` is called, since times vary from run to run."""
        if not (self._is_timed and self._whole_run and self.node_seconds):
            return None
        return sum(self.node_seconds.get(name, 0.0) for name in self._program.nodes)

    @property
    def _whole_run(self) -> Run | None:
        return None if self._run is None or self._run.crashes else self._run

    @cached_property
    def node_flops(self) -> Flops:
        return self._counter.count(self._program, self._run, self._runner) if self._run else {}

    @cached_property
    def flops(self) -> int | None:
        return _total(self._program, self.node_flops) if self._whole_run else None

    @cached_property
    def peak_bytes(self) -> int | None:
        return _peak(self._program, run) if (run := self._whole_run) else None

    @property
    def rough_node_seconds(self) -> dict[str, float]:
        """As `node_seconds`, but from the checked run if that took too long to repeat."""
        if self._run and "node_seconds" not in vars(self) and not self._run.is_evicted:
            checked = dict(_seconds(self._program, self._run))
            if sum(checked.values()) > _TIMING_SECONDS:
                return checked
        return self.node_seconds

    @cached_property
    def node_seconds(self) -> dict[str, float]:
        """The best of a few runs of its own. The checked run reuses the stage before's values."""
        best: dict[str, float] = {}
        deadline = time.perf_counter() + _TIMING_SECONDS
        for _ in range(_MOST_TIMED_RUNS if self._run and self._runner.device.type != "meta" else 0):
            for name, seconds in _seconds(self._program, self._runner.run(self._program)):
                best[name] = min(seconds, best.get(name, seconds))
            if time.perf_counter() > deadline:
                break
        return best


def _seconds(program: Program, run: Run) -> Iterator[tuple[str, float]]:
    for prefix, body in program.walk():
        for name, node in body.nodes.items():
            if node.op in CALLS and (step := run.find(prefix + name)) and step.has_value:
                yield prefix + name, step.seconds
