"""Finding the smallest subgraph that fails, by starting from the nodes that the finding names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from workbench.engine.pipeline import Named, Pipeline
from workbench.errors import WorkbenchError
from workbench.execution.placement import Placement
from workbench.graph.minimise import minimise
from workbench.graph.program import CALLS
from workbench.graph.subgraph import Cutter, Subgraph
from workbench.investigate.reduce.recorded import with_recorded_result
from workbench.investigate.reduce.shrink import shrunk
from workbench.investigate.reduce.trial import Failure, Trials
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.lineage.changes import Changes, Side
from workbench.recording.step import FailedStep
from workbench.results.finding import Finding

_FEW = 8  # Up to this many operators, a region grows by one step at a time.
_NEARBY = 40  # Operators. A pass that needs more of the graph is replayed rather than called.
_MOST_TRIALS = 600


@dataclass(frozen=True)
class Reduction:
    """The smallest failure that was found, and how it was reached."""

    finding: Finding
    pipeline: Pipeline  # Up to the finding's stage, on the input that shows it.
    failure: Failure | None = None  # None where no edit of a graph brings the finding about.
    start: str = ""  # The stage that the graph was cut from.

    def obstacle(self) -> WorkbenchError:
        """Why there is no failure."""
        index, remedy = self.finding.stage_index, "attach the file of lowering.save(path) instead"
        if not index:
            return WorkbenchError(
                "this finding is of the model itself, which is not at hand", remedy
            )
        if (
            not self.pipeline.sources[-1].policy.is_repeatable
            or self.pipeline.judged[-1].is_compiled
        ):
            cause = f"`{self.finding.stage}` cannot be run again: this lowering lacks its code"
            return WorkbenchError(cause, "reduce the finding in the process that has the pass")
        return WorkbenchError(
            f"`{self.finding.stage}` does not fail in the same way when it is run again",
            f"a pass that keeps state cannot be reduced: {remedy}",
        )


@dataclass(frozen=True)
class _Origin:
    """A graph to cut from, and the passes that lead from it to the failure."""

    stage: str
    cutter: Cutter
    seeds: frozenset[str]
    passes: tuple[Named, ...]
    replayed: Changes | None = None
    earlier: tuple[Cutter, ...] = ()  # For each call before the last, if those are needed.
    inputs: Sequence[str] = ()  # Of the graph, to keep even if a subgraph does not read them.


def reduce_finding(checked: CheckedPipeline, finding: Finding) -> Reduction:
    pipeline = checked.pipeline
    placement = pipeline.judge.runner.placement
    if placement.moves and placement.device.type == "meta":
        raise WorkbenchError(
            "a run on the meta device has no values to put in a repro",
            "debug on a real device, or save with weights",
        )
    shown = checked.showing(finding)
    if not finding.stage_index or shown.judged[-1].is_compiled:
        return Reduction(finding, shown)
    return _Reducer(pipeline, shown, finding).run()


class _Reducer:
    """The search for the smallest failure behind one finding."""

    def __init__(self, example: Pipeline, shown: Pipeline, finding: Finding) -> None:
        self._example, self._shown, self._finding = example, shown, finding
        self._index = finding.stage_index
        self._trials = Trials(shown, finding)
        self._smallest: Failure | None = None  # The latest that was found.
        self._to_home = Placement(example.scenario.device, example.scenario.home)

    def run(self) -> Reduction:
        """A failure with the very numbers of the original is preferred to any of its kind."""
        for is_strict in (True, False) if self._trials.knows_numbers else (False,):
            self._trials.is_strict = is_strict
            for origin, regions in self._attempts():
                for units in regions:
                    for passes in dict.fromkeys([origin.passes[-1:], origin.passes]):
                        if self._fails(origin, passes, units):
                            return self._finished(self._minimal(origin, units), origin.stage)
        return self._unreduced()

    def _finished(self, failure: Failure, start: str) -> Reduction:
        self._trials.is_strict = False  # Other sizes and devices give other numbers.
        failure = shrunk(self._trials.on_cpu_if_it_shows(failure), self._trials)
        return Reduction(self._finding, self._shown, failure, start)

    def _unreduced(self) -> Reduction:
        """What cannot be cut up, as a recorded edit or a graph of no calls, still fails whole."""
        shown, failure = self._shown, None
        before, values = shown.stages[-2], shown.scenario.inputs.values
        if shown.sources[-1].policy.is_repeatable or not isinstance(shown.steps[-1], FailedStep):
            subgraph = Subgraph(
                before.program, values, values, tuple(before.program.placeholders), ()
            )
            failure = self._trials.failure(subgraph, shown.named[-1:])
        return Reduction(self._finding, shown, failure, before.name)

    def _attempts(self) -> Iterator[tuple[_Origin, Iterable[list[str]]]]:
        """Small regions that the passes fail on, then the recorded edit, then large regions."""
        origins = self._origins()
        for origin in origins:
            regions = regions_around(origin.cutter, origin.seeds)
            limited = origin.replayed is None
            yield origin, takewhile(lambda u: len(u) <= _NEARBY, regions) if limited else regions
        for origin in reversed([origin for origin in origins if origin.replayed is None]):
            regions = regions_around(origin.cutter, origin.seeds)
            yield origin, (units for units in regions if len(units) > _NEARBY)

    def _origins(self) -> list[_Origin]:
        shown, index, finding = self._shown, self._index, self._finding
        stages, guilty = shown.stages, tuple(shown.named[index - 1 : index])
        changes = shown.changes(index)
        example = self._example.changes(index).before
        places = [*_bodies(changes, example, finding), (changes, example, _seeds(changes, finding))]
        called, replayed = [], []
        for place, example_side, seeds in places:
            if cutter := _cutter(place.before, example_side):
                stage = stages[index - 1].name
                called.append(_Origin(stage, cutter, seeds, guilty))
                if finding.kind not in ("pass_raised", "malformed"):
                    replayed.append(_Origin(stage, cutter, seeds, guilty, place))
        traced = self._traced_origin(places[-1][2])
        if traced is not None:
            # A lossy pass is best given the statistics that the passes before it have gathered.
            is_lossy = guilty[0][1].policy.min_snr is not None
            called.insert(len(places) if is_lossy else len(places) - 1, traced)
        if finding.kind == "crash" and (cutter := _cutter(changes.before, example)):
            stage, inputs = stages[index - 1].name, cutter.program.placeholders
            called.append(_Origin(stage, cutter, places[-1][2], guilty, inputs=inputs))
        sorts = [called, replayed] if guilty[0][1].policy.is_repeatable else [replayed]
        both = ([*each, *map(self._with_earlier_calls, each)] for each in sorts)
        return [origin for each in both for origin in each if origin]

    def _with_earlier_calls(self, origin: _Origin) -> _Origin | None:
        """State that a pass adds or bakes in goes wrong only over several calls."""
        program, runners = origin.cutter.program, self._shown.judge.runner.earlier()
        if not runners or all(step.program is not program for step in self._shown.steps):
            return None
        return replace(origin, earlier=tuple(Cutter(program, r.run(program)) for r in runners))

    def _traced_origin(self, seeds: frozenset[str]) -> _Origin | None:
        """The graph that the user's passes start from, on which a failure may need several."""
        shown, index = self._shown, self._index
        stages = shown.stages
        start = next(i for i in range(index) if i == index - 1 or not shown.is_builtin(i + 1))
        busy = [
            i for i in range(start + 1, index) if stages[i].program is not stages[i - 1].program
        ]
        for position in reversed(busy):
            seeds = frozenset(o for seed in seeds for o in stages[position].lineage.ancestors(seed))
        sides = [Side(p.stages[start].program, p.stages[start].run) for p in (shown, self._example)]
        cutter = _cutter(sides[0], sides[1]) if busy else None
        passes = tuple(shown.named[i - 1] for i in (*busy, index))
        return _Origin(stages[start].name, cutter, seeds, passes) if cutter else None

    def _fails(self, origin: _Origin, passes: Sequence[Named], units: Sequence[str]) -> bool:
        if self._smallest and self._trials.count >= _MOST_TRIALS:
            return False
        home, first = self._to_home.value, (*origin.earlier, origin.cutter)[0]
        subgraph = origin.cutter.cut(units, inputs=origin.inputs, state=home(first.state))
        earlier = tuple(c.cut(units, inputs=origin.inputs).values for c in origin.earlier)
        values, example, earlier = home((subgraph.values, subgraph.example, earlier))
        subgraph = replace(subgraph, values=values, example=example, earlier=earlier)
        ready = with_recorded_result(subgraph, origin.replayed) if origin.replayed else subgraph
        if failure := ready and self._trials.failure(ready, passes):
            self._smallest = failure
        return failure is not None

    def _minimal(self, origin: _Origin, units: Sequence[str]) -> Failure:
        """Fewer passes make trials cheaper, and a smaller graph may need fewer passes again."""
        assert self._smallest is not None
        earlier, guilty = self._smallest.passes[:-1], origin.passes[-1]
        while True:
            earlier = minimise(earlier, lambda kept: self._fails(origin, [*kept, guilty], units))  # noqa: B023
            had = len(units)
            units = minimise(units, partial(self._fails, origin, [*earlier, guilty]))
            if len(units) == had or not earlier:
                return self._smallest


def _cutter(side: Side, example: Side) -> Cutter | None:
    return Cutter(side.program, side.run, example.run) if side.run else None


def regions_around(cutter: Cutter, seeds: Iterable[str]) -> Iterator[list[str]]:
    """The units of the seeds, then ever more of their surroundings, and last the whole graph."""
    nodes = cutter.program.nodes
    reached = {name for name in seeds if name in nodes and name != cutter.program.output}
    region, reach = cutter.units_of(reached), 1
    yield region
    while reached:
        known = len(reached)
        for _ in range(reach):
            beside = (n for r in reached for n in (*nodes[r].all_input_nodes, *nodes[r].users))
            reached |= {node.name for node in beside if node.op != "output"}
        if len(reached) == known:
            break
        if (wider := cutter.units_of(reached)) != region:
            region = wider
            yield region
        if len(region) > _FEW:
            reach *= 2
    if cutter.units != region:
        yield cutter.units


def _seeds(
    changes: Changes, finding: Finding, prefix: str = "", old_prefix: str = ""
) -> frozenset[str]:
    """The old nodes behind the finding's first site and its cause."""
    before, after = changes.before.program, changes.after.program
    named = [name.removeprefix(prefix) for name in (finding.node or "", *finding.related)]
    # A node inside a body stands for the node that calls the body.
    named += [n for n in after.nodes for p in after.bodies_of(n) if named[0].startswith(f"{p}.")]
    named = [name for name in named if name in after.nodes]
    seeds = {old for name in named for old in changes.lineage.ancestors(name)}
    seeds |= {name.removeprefix(old_prefix) for name in finding.removed}
    if changes.before.run and not (named and after.nodes[named[0]].op in CALLS):
        results = (changes.before.run.results.get(slot) for slot in finding.slots)
        seeds |= {result.node for result in results if result and result.node}
    return frozenset(seeds & before.nodes.keys())


def _bodies(
    changes: Changes, example: Side, finding: Finding, prefix: str = "", old_prefix: str = ""
) -> Iterator[tuple[Changes, Side, frozenset[str]]]:
    """The bodies around the finding's node, the innermost first. One may fail by itself."""
    for path, body in changes.bodies.items():
        old = changes.lineage.bodies[path][0]
        inner = f"{prefix}{path}.", f"{old_prefix}{old}."
        if (finding.node or "").startswith(inner[0]):
            yield from _bodies(body, example.body(old), finding, *inner)
            yield body, example.body(old), _seeds(body, finding, *inner)
