"""The runs of a lowering that was loaded. Each is computed when its values are first read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from workbench.engine.judge import Judge
from workbench.engine.stage import JudgedStage
from workbench.graph.program import CALLS
from workbench.graph.run import NodeRun, Run
from workbench.lineage.lineage import lineage_between


@dataclass(frozen=True, eq=False)
class SavedRun:
    """What is known of a stage's run before its values are computed again."""

    outline: dict[str, Any]  # Values without their data.
    crashes: tuple[str, ...]
    compiled: Run | None  # The results of compiled code, which cannot be computed again.


class _Outline(dict[str, Any]):
    """The forms that a file has of a run's values. Asking for another computes the run."""

    run: Run

    def get(self, name: str, default: Any = None) -> Any:
        if name in self:
            return self[name]
        return self.run.steps[name].value if name in self.run.steps else default


class LazyRuns:
    """The stages of a file, each with a run that is yet to be computed."""

    def __init__(
        self, stages: Sequence[JudgedStage], saved: Sequence[SavedRun | None], judge: Judge
    ) -> None:
        self._judge, self._saved = judge, saved
        self._done: list[int] = []
        runs: dict[SavedRun | None, Run | None] = {None: None}
        self._firsts: list[int] = []  # The first stage of each run.
        for index, each in enumerate(saved):
            if each is not None and each not in runs:
                runs[each] = self._waiting(each, len(self._firsts))
                self._firsts.append(index)
        self.stages = tuple(replace(s, run=runs[r]) for s, r in zip(stages, saved, strict=True))

    def _waiting(self, saved: SavedRun, number: int) -> Run:
        run, outline = Run({}, {}), _Outline(saved.outline)
        run.evict(keeps_outline=False)
        run.outline, outline.run, run.restore = outline, run, partial(self._compute, number)
        vars(run).update(crashes=list(saved.crashes))
        del vars(run)["has_jagged"]
        return run

    def _run(self, number: int) -> Run:
        run = self.stages[self._firsts[number]].run
        assert run is not None
        return run

    def _compute(self, number: int, run: Run) -> None:
        """A node that fails takes a value of the run before, which may need the same in turn."""
        unfinished = []
        while number not in self._done and not self._finish_alone(number):
            unfinished.append(number)
            number -= 1
        for number in reversed(unfinished):
            self._finish(number, self._after_previous(number))

    def _finish_alone(self, number: int) -> bool:
        stage, runner = self.stages[self._firsts[number]], self._judge.runner
        if number and (stage.is_compiled or self._run(number).crashes):
            return False
        latest = self._run(self._done[-1]) if self._done else None
        found = runner.run(stage.program, None if latest is None or latest.is_evicted else latest)
        if number and found.crashes:
            return False
        self._finish(number, found)
        return True

    def _after_previous(self, number: int) -> Run:
        start, end = self._firsts[number - 1 : number + 1]
        stage, previous, saved = self.stages[end], self._run(number - 1), self._saved[end]
        if saved is None or saved.compiled is None:
            lineage = lineage_between(self.stages, start, end)
            return self._judge.runner.run(stage.program, previous, lineage)
        steps = {name: NodeRun() for name in stage.program.nodes}
        # A compiler may have been given an earlier graph than the last.
        runs = (each.run for each in self.stages[:end] if each.program is stage.program)
        if given := next(filter(None, runs), None):
            names = (
                n for n, node in stage.program.nodes.items() if node.op not in (*CALLS, "output")
            )
            steps |= {name: given.steps[name] for name in names}
        for result in saved.compiled.results.values():
            if result.node and saved.outline.get(result.node, result) is not None:
                steps[result.node] = NodeRun(result.value, has_value=True)
        return Run(steps, saved.compiled.results)

    def _finish(self, number: int, found: Run) -> None:
        """From here on, the cache evicts and restores the run like any other."""
        run, stage = self._run(number), self.stages[self._firsts[number]]
        vars(run).update(vars(found), crashes=found.crashes)
        self._done.append(number)
        if not stage.is_compiled:
            with self._judge.cache.in_use():
                self._judge.cache.admit(run, stage.program, self._judge.runner)
