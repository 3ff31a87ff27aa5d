"""From a finding to the fixes that a rerun proves, the smallest first."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from workbench.engine.pipeline import Named, Pipeline
from workbench.engine.stage import JudgedStage
from workbench.errors import listed
from workbench.graph.program import Program
from workbench.investigate.fixes.candidates import candidate_chains
from workbench.investigate.fixes.keep import KeepSearch, KeepSet
from workbench.investigate.fixes.proof import REFRESH, FixChecker, Rerun, patched
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.lineage.changes import Changes, Side
from workbench.lineage.lineage import Evidence, lineage_between
from workbench.lineage.matching import match
from workbench.recording.finished import Finished
from workbench.recording.step import StepSource
from workbench.results.finding import Finding

Scope = Literal["keep", "sites", "move", "skip"]
_MOST_MOVES, _MOST_HIDDEN = 6, 64


@dataclass(frozen=True)
class ProvenFix:
    """A pipeline that a rerun found free of the finding."""

    description: str
    scope: Scope
    passes: tuple[Named, ...]
    in_place_of: tuple[Named, ...]
    changes: Changes  # From the faulty graph to the one that takes its place.
    remaining: tuple[Finding, ...]  # Errors of other passes, which were there before.
    drift: float | None
    unchecked: tuple[str, ...]  # Stages that the rerun could not check in full.
    snr: float | None  # Of the fixed stage, if it is lossy.
    kept: KeepSet | None = None

    @property
    def size(self) -> int:
        """Sets to keep stay in the order in which they were found."""
        return 0 if self.kept else _edit_count(self.changes)


@dataclass
class FoundFixes:
    """The candidates that held, and those that did not."""

    proven: list[ProvenFix] = field(default_factory=list)
    rejected: list[tuple[str, str]] = field(default_factory=list)  # What was tried, and why not.


def find_fixes(
    checked: CheckedPipeline, finding: Finding | None, tick: Callable[[], None]
) -> FoundFixes:
    if finding is None:
        return FoundFixes()
    if obstacle := fix_obstacle(checked.pipeline, finding):
        return FoundFixes(rejected=[("change the pipeline", obstacle)])
    return _FixSearch(checked, finding, tick).run()


def fix_obstacle(pipeline: Pipeline, finding: Finding) -> str | None:
    """Why no change of the pipeline can be tried, if none can."""
    if not all(step.policy.is_repeatable for step in pipeline.steps):
        return "these passes were recorded inside a compiler, and cannot be run again"
    if finding.stage_index >= len(pipeline.graphs.stages):
        return f"`{finding.stage}` is a backend, and no edit of a pass reaches into it"
    if pipeline.is_builtin(finding.stage_index):
        return f"`{finding.stage}` is torch's work, not one of your passes"
    if any(isinstance(s, Finished) for s in pipeline.sources[finding.stage_index - 1 :]):
        return "a fix is proven by running the passes again, and a file does not have their code"
    return None


class _FixSearch:
    """The search for fixes of one finding."""

    def __init__(
        self, checked: CheckedPipeline, finding: Finding, tick: Callable[[], None]
    ) -> None:
        pipeline = self._pipeline = checked.pipeline
        self._checked, self._finding, self._tick = checked, finding, tick
        self._index, self._source = finding.stage_index, pipeline.sources[finding.stage_index - 1]
        # A fix is for the pass: it would be no use to fix one of its errors and leave another.
        self._targets = [
            other
            for other in checked.findings
            if other == finding or (other.stage == finding.stage and other.severity == "error")
        ]
        self._given = pipeline.stages[self._index - 1].program.exported
        self._checker = FixChecker(checked, self._targets, tick)
        self._found = FoundFixes()

    def run(self) -> FoundFixes:
        is_noise = self._finding.kind in ("values", "nonfinite") and self._finding.slots
        if is_noise and self._source.policy.min_snr is not None:
            self._keep_in_float32()
        if not self._found.proven:
            self._patch_or_move()
        self._first_proven("skip", self._in_place(f"skip `{self._finding.stage}`", None))
        self._found.proven.sort(key=lambda fix: (get_args(Scope).index(fix.scope), fix.size))
        return self._found

    def _keep_in_float32(self) -> None:
        for kept in KeepSearch(self._checked.showing(self._finding), self._tick).keep_sets():
            self._first_proven("keep", self._in_place(kept.description, kept.source), kept)

    def _patch_or_move(self) -> None:
        if self._finding.kind != "pass_raised":
            changes = self._checked.showing(self._finding).changes(self._index)
            for chain in candidate_chains(self._targets, changes):
                sources = (
                    (c.description, patched(self._source, self._given, c.description, c.patches))
                    for c in chain
                )
                self._first_proven(
                    "sites", (v for source in sources for v in self._in_place(*source))
                )
        if self._finding.kind in ("pass_raised", "malformed"):
            self._hide_nodes()
        self._first_proven("move", self._moves())

    def _in_place(
        self, words: str, instead: StepSource | None
    ) -> Iterator[tuple[str, list[Named]]]:
        """Pipelines with `instead` for the guilty pass: at its stage, then in later runs too."""
        named = self._pipeline.named
        later = range(self._index - 1, len(named))
        runs = [i for i in later if named[i][1].function is self._source.function]

        def replaced(positions: list[int]) -> list[Named]:
            sources = ((n, instead if i in positions else s) for i, (n, s) in enumerate(named))
            return [(name, source) for name, source in sources if source]

        yield words, replaced(runs[:1])
        if len(runs) > 1:
            yield f"{words}, each time it runs", replaced(runs)

    def _moves(self) -> Iterator[tuple[str, list[Named]]]:
        stages, index = self._pipeline.graphs.stages, self._index
        others = [r for r in stages if r.changed and not self._pipeline.is_builtin(r.index)]
        others = [r for r in others if r.index != index]
        if self._found.proven and self._finding.kind == "values":  # A patch mends the formula.
            others = list(filter(self._changes_the_sites, others))
        nearest = sorted(others, key=lambda r: abs(r.index - index))[: _MOST_MOVES - 2]
        for other in {r.index: r for r in [*nearest, *others[:1], *others[-1:]]}.values():
            named = self._pipeline.named
            named.insert(other.index - 1, named.pop(index - 1))
            side = "before" if other.index < index else "after"
            yield f"move `{self._finding.stage}` {side} `{other.name}`", named

    def _changes_the_sites(self, other: JudgedStage) -> bool:
        """Whether another pass changes a site or what it reads, so that their order may matter."""
        stages = self._pipeline.stages
        calls = stages[self._index].program.calls
        named = {*self._finding.sites, *self._finding.related}
        if not named <= calls.keys():  # Some lie in a body.
            return True
        near = named.union(*(calls[name].inputs for name in named))
        before, after = (
            lineage_between(stages, self._index, index).descendants(near)
            for index in (other.index - 1, other.index)
        )
        changes = self._pipeline.changes(other.index)
        return any(map(changes.of, after)) or not before.isdisjoint(changes.removed)

    def _hide_nodes(self) -> None:
        """Hide the nodes that make the pass raise, until it gets through."""
        hidden: list[str] = []
        before = self._pipeline.up_to(self._index - 1)
        stage, source = self._pipeline.stages[self._index], self._source
        while len(hidden) < _MOST_HIDDEN:
            fresh = [name for name in _raising_nodes(stage, before) if name not in hidden]
            if not fresh:
                break
            hidden += fresh
            words = f"keep {listed(hidden, most=2)} out of `{self._finding.stage}`"
            source = patched(self._source, self._given, words, hidden=hidden)
            stage = before.then(source, self._finding.stage).stages[-1]
        if hidden:
            self._first_proven("sites", self._in_place(words, source))

    def _first_proven(
        self, scope: Scope, options: Iterable[tuple[str, list[Named]]], kept: KeepSet | None = None
    ) -> None:
        for description, passes in options:
            rerun = self._checker.rerun(passes)
            stage = next((r for r in rerun.checked.stages if r.name == self._finding.stage), None)
            objection = rerun.objection
            if not objection and scope in ("keep", "move") and stage and not stage.changed:
                objection = "there it does nothing, as if it were skipped"
            if not objection and scope == "move" and self._finding.stage in rerun.refreshed:
                objection = "it leaves stale metadata there"
            if not objection:
                proven = self._proven(description, scope, rerun, stage)
                self._found.proven.append(replace(proven, kept=kept))
                return
            self._found.rejected.append((description, objection))

    def _proven(
        self, description: str, scope: Scope, rerun: Rerun, stage: JudgedStage | None
    ) -> ProvenFix:
        old, new, index = self._pipeline.stages, rerun.checked.stages, self._index
        if stage is None:
            faulty, fixed = old[index], old[index - 1]
            lineage = old[index].lineage.reversed()
        elif scope == "sites":
            faulty, fixed = old[index], stage
            lineage = match(faulty.program, fixed.program, _by_name(faulty.program))
        else:
            faulty, fixed = old[-1], new[-1]
            fork = min(index, stage.index) - 1
            back = lineage_between(old, faulty.index, fork)
            lineage = back.then(lineage_between(new, fork, fixed.index))
        return ProvenFix(
            f"{description}, and {REFRESH}" if rerun.refreshed else description,
            scope,
            tuple(rerun.checked.pipeline.named),
            tuple(self._pipeline.named),
            Changes(Side(faulty.program), Side(fixed.program), lineage),
            tuple(f for f in rerun.checked.findings if f.severity == "error"),
            new[-1].result.drift,
            tuple(stage.name for stage in new if stage.result.unchecked),
            stage.result.loss.snr if stage and stage.result.loss else None,
        )


def _raising_nodes(stage: JudgedStage, before: Pipeline) -> list[str]:
    own = [f.finding for f in stage.faults if f.finding.stage_index == stage.index]
    sites = [site for f in own if f.kind in ("pass_raised", "malformed") for site in f.sites]
    nodes = before.stages[-1].program.nodes
    olds = [stage.lineage.origins.get(site, "") for site in sites]
    return [old for old in dict.fromkeys(olds) if old in nodes and nodes[old].op == "call_function"]


def _by_name(faulty: Program) -> dict[str, Evidence]:
    """A patch starts from the faulty graph, so a name still means the same node."""
    paths = {prefix.rstrip("."): body for prefix, body in faulty.walk()}
    return {
        path: Evidence(kept={name: (path, name) for name in body.nodes})
        for path, body in paths.items()
    }


def _edit_count(changes: Changes) -> int:
    own = sum(change.is_edit for rewrite in changes.rewrites for change in rewrite)
    return own + sum(map(_edit_count, changes.bodies.values()))
