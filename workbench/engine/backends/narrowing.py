"""Finding the smallest subgraph that a backend gets wrong, and the others like it."""

import copy
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from workbench.checks.compare.rounding import is_rounding_in_every_element
from workbench.checks.compare.symptoms import Symptom, difference_between
from workbench.engine.backends.trial import (
    OF_STORAGE,
    CompiledCode,
    aligned,
    compare_with_graph,
    stderr_kept,
)
from workbench.errors import Raised
from workbench.execution.region import Region
from workbench.execution.runner import Runner
from workbench.graph.collectives import communicates
from workbench.graph.inputs import Inputs
from workbench.graph.minimise import minimise
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.graph.subgraph import Cutter, Kept, Subgraph, operator_count, whole
from workbench.recording.capture.export import quiet
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import is_plain, tensors_in

MOST_UNITS = 12  # A larger subgraph says too little to name a node for.
MOST_SECONDS = 90.0
_MOST_SITES_COMPILED, _MOST_LAYOUTS = 16, 2
Group = tuple[str, ...]


@dataclass(frozen=True)
class CompiledSubgraph:
    """A subgraph that was compiled by itself, and how its results differ from eager ones."""

    subgraph: Subgraph
    code: CompiledCode
    run: Run
    symptoms: tuple[Symptom, ...] | None  # None if there was nothing to compare.
    stderr: str = ""  # What native code wrote meanwhile.

    def node_of(self, symptom: Symptom) -> str | None:
        is_output = symptom.slot.kind == "output"
        return self.subgraph.results[int(symptom.slot.key)] if is_output else None


class Narrower:
    """A search that compiles subgraphs of a graph which a backend gets wrong, each only once.

    `failure` is how the whole graph raised, or None where it gave wrong results.
    """

    def __init__(
        self,
        compile_function: Callable[..., Any],
        cutter: Cutter,
        runner: Runner,
        tolerance: Tolerance | None,
        failure: Raised | None,
        watches_state: bool,
    ) -> None:
        self._compile, self.cutter, self._tolerance = compile_function, cutter, tolerance
        self._runner, self.failure, self._watches_state = runner, failure, watches_state
        self._trials: dict[Group, CompiledSubgraph] = {}
        self._started = time.monotonic()
        self._skipped: list[Subgraph] = []  # For want of time. Copies of this narrower share it.

    @property
    def is_out_of_time(self) -> bool:
        """Whether a subgraph was left untried, and so counts as right."""
        return bool(self._skipped)

    def _has_time_for(self, subgraph: Subgraph) -> bool:
        """Whether to try it. Small subgraphs get longer, as some compilers are as slow on those."""
        is_small = operator_count(subgraph.program) <= MOST_UNITS
        if time.monotonic() - self._started > MOST_SECONDS * (3 if is_small else 1):
            self._skipped[:] = [subgraph]
            return False
        return True

    def reference(self, subgraph: Subgraph) -> Run:
        return self._runner.but(calls=(subgraph.inputs,), rehearses=True, gradients_of=()).run(
            subgraph.program, self.cutter.run
        )

    def attempt(self, subgraph: Subgraph, code: CompiledCode | None = None) -> CompiledSubgraph:
        """Compile and call a subgraph, and compare that with eager.

        `code` saves the compile, where only the numbers in the inputs have changed.
        """
        untried = CompiledSubgraph(subgraph, CompiledCode(), Run({}, {}), None)
        # The other ranks are trying other subgraphs.
        if communicates(subgraph.program) or not self._has_time_for(subgraph):
            return untried
        reference, runner = self.reference(subgraph), self._runner
        if reference.crashes or not (subgraph.results or self._watches_state or self.failure):
            return untried
        with quiet(), stderr_kept() as written:
            code = code or CompiledCode.of(self._compile, subgraph, runner)
            with runner.scenario.entered():
                run = aligned(code.call(subgraph.values, runner.device), reference)
        if run.error or run.output_count != reference.output_count:
            return CompiledSubgraph(subgraph, code, run, None, "".join(written))
        waived = OF_STORAGE if self._watches_state else {*OF_STORAGE, "writes"}
        both, _ = compare_with_graph(
            run, subgraph.program, reference, runner, self._tolerance, waived
        )
        # A write to a value at the cut is seen by no caller of the whole graph.
        given = self.cutter.program.placeholders
        symptoms = (
            s
            for s in both.errors
            if s.slot.kind != "input" or subgraph.sources[int(s.slot.key)] in given
        )
        return CompiledSubgraph(subgraph, code, run, tuple(symptoms))

    def trial(self, group: Collection[str]) -> CompiledSubgraph:
        key = tuple(group)
        if key not in self._trials:
            self._trials[key] = self.attempt(self.cutter.cut(key))
        return self._trials[key]

    def fails(self, group: Collection[str]) -> bool:
        trial = self.trial(group)
        if self.failure is None:
            return bool(trial.symptoms)
        return trial.run.error is not None and trial.run.error.root == self.failure.root

    def reproduces(self, units: Group) -> bool:
        """Whether the whole graph raises when cut as a subgraph. That error is then the one sought.

        It may come from another line than the first did, since we call the compiler differently.
        """
        error = self.trial(units).run.error if units else None
        if error and self.failure and error.root[0] == self.failure.root[0]:
            self.failure = error
        return bool(units) and self.fails(units)

    def cutting(self, cutter: Cutter) -> "Narrower":
        """The same search, with the time that it has left, in subgraphs that are cut otherwise."""
        other = copy.copy(self)
        other.cutter, other._trials = cutter, {}
        return other

    def keeping(self, *keeps: Kept) -> "Narrower":
        return self.cutting(self.cutter.keeping(keeps))

    def handles_any_graph(self, example: Tensor | None = None) -> bool:
        """Whether a trivial graph works. If not, the first node would get the blame for it."""
        if example is None:
            example = torch.tensor([[1.0, -2.0], [0.5, 4.0]], device=self._runner.device)
        aten = torch.ops.aten
        for target, count in ((aten.relu.default, 1), (aten.add.Tensor, 2)):
            graph = Graph()
            graph.output((graph.call_function(target, (graph.placeholder("x"),) * count),))
            trial = self.attempt(whole(Program(GraphModule({}, graph)), [example]))
            if trial.symptoms == () or self.is_out_of_time:
                return True
        return False

    def smallest(self, units: Group) -> Group:
        """A part of these failing units that fails, and in which every unit is needed for that."""
        return minimise(
            units, lambda group: bool(group) and self.fails(group), self._cone, 2 * MOST_UNITS
        )

    def is_conclusive(self, group: Group) -> bool:
        """Whether a smallest group names a node. If time ran out, its last may be innocent."""
        return len(group) == 1 or (len(group) <= MOST_UNITS and not self.is_out_of_time)

    def refined(self, group: Group) -> tuple["Narrower", Group, str]:
        """A smallest group, less the nodes that only lay out a value, or else inside its body.

        It comes with the narrower that cuts it, and with the prefix of its nodes' full names.
        """
        program, steps = self.cutter.program, self.cutter.run.steps
        values = tensors_in([list(steps[unit].inputs.values()) for unit in group[1:]])
        odd = [value for value in values if is_plain(value) and not value.is_contiguous()]
        if odd and all(map(self.handles_any_graph, odd[:_MOST_LAYOUTS])):
            strided = self.keeping(*self.cutter.keeps, "strides")
            fewer = strided.smallest(group) if strided.fails(group) else group
            if fewer != group and strided.is_conclusive(fewer):
                return strided, fewer, ""
        for path, run in self._body_runs(group[0]) if len(group) == 1 else ():
            cutter = Cutter(program.bodies[path], run, flat=True, keeps=self.cutter.keeps)
            inside, units = self.cutting(cutter), tuple(cutter.units)
            fewer = inside.smallest(units) if units and inside.fails(units) else ()
            if fewer and inside.is_conclusive(fewer):
                inside, group, prefix = inside.refined(fewer)
                return inside, group, f"{path}.{prefix}"
        return self, group, ""

    def _body_runs(self, name: str) -> Iterator[tuple[str, Run]]:
        """A run of each body of a node. A branch not taken gets the operands of the other."""
        bodies = self.cutter.run.steps[name].bodies
        calls = [run.body_call for runs in bodies.values() for run in runs if run.body_call]
        for path, runs in bodies.items():
            body = self.cutter.program.bodies[path]
            if calls and not runs and len(calls[0].inputs.values) == len(body.placeholders):
                inputs = Inputs(calls[0].inputs.values, tuple(body.placeholders))
                runs = [self._runner.but(calls=(inputs,), rehearses=True).run(body)]
            yield from ((path, run) for run in runs[:1] if not run.crashes)

    def _cone(self, group: Group) -> Group:
        """The units that the first wrong result depends on."""
        trial = self.trial(group)
        name = trial.node_of(trial.symptoms[0]) if trial.symptoms else None
        needed = self.cutter.upstream([name], group) if name else group
        return tuple(unit for unit in group if unit in needed)

    def sites_like(self, group: Group, among: Group) -> list[str]:
        """The last unit of each group that has the same operators and fails too."""
        found = (self._group_like(group, unit, among) for unit in among if unit != group[-1])
        groups = [other for other in found if other]
        if groups and not self.failure:
            trial = self.attempt(self.cutter.cut(*groups))
            if trial.symptoms is not None:
                wrong = {self.cutter.unit_of.get(trial.node_of(s) or "") for s in trial.symptoms}
                return [other[-1] for other in groups if other[-1] in wrong]
        return [other[-1] for other in groups[:_MOST_SITES_COMPILED] if self.fails(other)]

    def _group_like(self, group: Group, last: str, among: Group) -> Group | None:
        program, unit_of = self.cutter.program, self.cutter.unit_of
        twins = {group[-1]: last}
        for unit in reversed(group):
            twin = twins.get(unit)
            if twin not in among or program.nodes[twin].target != program.nodes[unit].target:
                return None
            for a, b in zip(program.calls[unit].inputs, program.calls[twin].inputs, strict=False):
                if unit_of.get(a) in group:
                    twins[unit_of[a]] = unit_of.get(b, b)
        return tuple(sorted(set(twins.values()), key=program.order.__getitem__))

    def _only_rounds(self, name: str, value: Any, group: Group) -> bool:
        cutter, placed = self.cutter, self._runner.placement.program(self.cutter.program)
        region = Region(
            placed, cutter.run.steps, name, lambda n: cutter.unit_of.get(n) not in group
        )
        return is_rounding_in_every_element(value, region, self._runner.scenario)

    def magnifies_rounding(self, group: Group) -> bool:
        """Whether the last unit, run eagerly on the backend's numbers, gives its result."""
        if len(group) == 1 or self.failure or self._tolerance:
            return False
        ahead, both = self.trial(group[:-1]), self.trial(group)
        if ahead.symptoms != () or any(s.difference != "values" for s in both.symptoms or ()):
            return False
        values = (result.value for result in ahead.run.outputs.values())
        rounded = dict(zip(ahead.subgraph.results, values, strict=True))
        if not all(self._only_rounds(name, value, group) for name, value in rounded.items()):
            return False
        last = self.cutter.cut(group[-1:], values=rounded)
        eager = self.reference(last).outputs.values()
        expected = dict(zip(last.results, (result.value for result in eager), strict=False))
        return all(
            (name := both.node_of(symptom)) in expected
            and difference_between(symptom.new.value, expected[name]) is None
            for symptom in both.symptoms or ()
        )
