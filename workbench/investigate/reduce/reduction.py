"""Finding the smallest cut that fails, by starting from the nodes that the finding names."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

from workbench.engine.pipeline import Named, Pipeline
from workbench.errors import WorkbenchError
from workbench.graph.changes import Changes, Side
from workbench.graph.program import CALLS
from workbench.investigate.deep_checks import DeepChecks
from workbench.investigate.reduce.cut import Cutter
from workbench.investigate.reduce.recorded import with_recorded_result
from workbench.investigate.reduce.shrink import shrunk
from workbench.investigate.reduce.trial import Failure, Trials
from workbench.recording.step import RecordedPass
from workbench.results.finding import Finding

T = TypeVar("T")
_NEARBY = 40  # Operators. A pass that needs more of the graph is replayed rather than called.
_MOST_TRIALS = 600


@dataclass(frozen=True)
class Reduction:
    failure: Failure
    start: str  # The stage that the graph was cut from.
    trials: int


@dataclass(frozen=True)
class _Ground:
    """A graph to cut from, and the passes that lead from it to the failure."""

    stage: str
    cutter: Cutter
    seeds: frozenset[str]
    passes: tuple[Named, ...]
    replayed: Changes | None = None


def reduce_finding(pipeline: Pipeline, deep: DeepChecks, finding: Finding) -> Reduction:
    if not finding.stage_index:
        raise WorkbenchError(
            "this finding lies between the model and its trace, so there is no graph to cut",
            "report it to PyTorch with the model, or choose another of lowering.findings",
        )
    if finding.stage_index >= len(pipeline.graphs.records):
        raise WorkbenchError(
            f"`{finding.stage}` is a backend, and its finding is narrowed to a subgraph already",
            "see finding.sites and finding.related",
        )
    placement = pipeline.evaluator.runner.placement
    if placement.moves and placement.device.type == "meta":
        raise WorkbenchError(
            "a run on the meta device has no values to put in a repro", "debug on a real device"
        )
    return _Search(pipeline, deep.showing(finding, pipeline), finding).run()


class _Search:
    def __init__(self, example: Pipeline, shown: Pipeline, finding: Finding) -> None:
        self._example, self._shown, self._finding = example, shown, finding
        self._index = finding.stage_index
        self._trials = Trials(shown, finding)

    def run(self) -> Reduction:
        for ground, regions in self._attempts():
            for units in regions:
                for passes in dict.fromkeys([ground.passes[-1:], ground.passes]):
                    if failure := self._try(ground, units, passes):
                        failure = shrunk(self._minimal(ground, units, failure), self._trials)
                        return Reduction(failure, ground.stage, self._trials.count)
        raise WorkbenchError(
            f"`{self._finding.stage}` does not fail in the same way when it is run again",
            "a pass that keeps state, or that raised inside a compiler, cannot be reduced: "
            "attach lowering.to_html(path) to the report instead",
        )

    def _attempts(self) -> Iterator[tuple[_Ground, Iterable[list[str]]]]:
        """Small regions that the passes fail on, then the recorded edit, then large regions."""
        grounds = self._grounds()
        for ground in grounds:
            regions = ground.cutter.regions(ground.seeds)
            limited = ground.replayed is None
            yield ground, takewhile(lambda u: len(u) <= _NEARBY, regions) if limited else regions
        for ground in reversed([ground for ground in grounds if ground.replayed is None]):
            yield ground, (u for u in ground.cutter.regions(ground.seeds) if len(u) > _NEARBY)

    def _grounds(self) -> list[_Ground]:
        shown, index, finding = self._shown, self._index, self._finding
        records, guilty = shown.records, tuple(shown.named[index - 1 : index])
        changes = shown.changes(index)
        example = self._example.changes(index).before
        places = [*_bodies(changes, example, finding), (changes, example, _seeds(changes, finding))]
        called, replayed = [], []
        for place, example_side, seeds in places:
            if cutter := self._cutter(place.before, example_side):
                stage = records[index - 1].name
                called.append(_Ground(stage, cutter, seeds, guilty))
                if finding.kind not in ("pass_raised", "malformed"):
                    replayed.append(_Ground(stage, cutter, seeds, guilty, place))
        traced = self._traced_ground(places[-1][2])
        if traced is not None:
            called.insert(len(places) - 1, traced)
        if finding.kind == "crash" and (cutter := self._cutter(changes.before, example, True)):
            called.append(_Ground(records[index - 1].name, cutter, places[-1][2], guilty))
        return replayed if isinstance(guilty[0][1], RecordedPass) else called + replayed

    def _traced_ground(self, seeds: frozenset[str]) -> _Ground | None:
        """The graph that the user's passes start from, on which a failure may need several."""
        shown, index = self._shown, self._index
        records = shown.records
        start = next(i for i in range(index) if i == index - 1 or not shown.is_builtin(i + 1))
        busy = [
            i for i in range(start + 1, index) if records[i].program is not records[i - 1].program
        ]
        for position in reversed(busy):
            seeds = frozenset(
                o for seed in seeds for o in records[position].lineage.ancestors(seed)
            )
        sides = [
            Side(p.records[start].program, p.records[start].run) for p in (shown, self._example)
        ]
        cutter = self._cutter(sides[0], sides[1]) if busy else None
        passes = tuple(shown.named[i - 1] for i in (*busy, index))
        return _Ground(records[start].name, cutter, seeds, passes) if cutter else None

    def _cutter(self, side: Side, example: Side, keeps_inputs: bool = False) -> Cutter | None:
        if side.run is None:
            return None
        home = self._shown.evaluator.runner.placement.home
        return Cutter(side.program, side.run, example.run or side.run, home, keeps_inputs)

    def _try(
        self, ground: _Ground, units: Sequence[str], passes: Sequence[Named]
    ) -> Failure | None:
        cut = ground.cutter.cut(units)
        ready = with_recorded_result(cut, ground.replayed) if ground.replayed else cut
        return self._trials.failure(ready, passes) if ready else None

    def _minimal(self, ground: _Ground, units: list[str], failure: Failure) -> Failure:
        """Fewer passes make trials cheaper, and a smaller graph may need fewer passes again."""
        guilty = failure.passes[-1]
        while True:
            cut = failure.cut
            _, failure = self._without_some(
                list(failure.passes[:-1]),
                failure,
                lambda kept, cut=cut: self._trials.failure(cut, [*kept, guilty]),  # type: ignore[misc]
            )
            passes, had = failure.passes, len(units)
            units, failure = self._without_some(
                units,
                failure,
                lambda kept, passes=passes: self._try(ground, kept, passes),  # type: ignore[misc]
            )
            if len(units) == had or len(passes) == 1:
                return failure

    def _without_some(
        self, items: list[T], failure: Failure, attempt: Callable[[list[T]], Failure | None]
    ) -> tuple[list[T], Failure]:
        """Drop halves, then quarters, and so on, until no single item can go."""
        size = (len(items) + 1) // 2
        while size:
            had, position = len(items), 0
            while position < len(items) and self._trials.count < _MOST_TRIALS:
                kept = items[:position] + items[position + size :]
                if found := attempt(kept):
                    items, failure = kept, found
                else:
                    position += size
            size = size // 2 or int(0 < len(items) < had)
        return items, failure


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
