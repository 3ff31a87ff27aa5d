"""The part of a lowering that applies passes, takes them back and rearranges them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

from workbench.api.objects.reading import StageSequence
from workbench.api.objects.stage import Stage
from workbench.engine.plan import Entry, Plan
from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.execution.interpreter import reporting_nodes
from workbench.graph.limits import require_few_passes
from workbench.investigate.fixes.patched import PatchedPass
from workbench.investigate.partitions.log import PartitionLog
from workbench.investigate.partitions.placement import overlap
from workbench.recording.finished import SavedCode
from workbench.recording.passes.conventions import Item, Passes, expand
from workbench.results.stage import verdict_of
from workbench.views.progress import Progress


class EditableSequence(StageSequence):
    """The stages of a `Lowering`, with the ways to change its pipeline."""

    def fork(self) -> Self:
        """A lowering with these stages and passes, to edit while this one stays as it is.

        Nothing is run or copied: the two share their graphs, weights and activations.
        """
        with self._lock:
            checked = self._checked.at(self._checked.pipeline.up_to(len(self) - 1))
            fork = type(self)(checked, [], self._progress, self._settings)
            vars(fork).update(vars(self) | vars(fork), _plan=self._plan.copy())
            fork._partitionings = dict(self._partitionings)
            for own, forked in zip(self._stages, fork._stages, strict=True):
                forked._cost_before, forked._cost = own._cost_before, own._cost
            return fork

    def apply(self, pass_: Passes) -> Stage:
        """Apply a pass, or each pass of a manager or list. Returns the last new stage."""
        items = self._at_least_one(pass_, "apply")
        with self._editing() as plan:
            following = next(iter(plan.waiting), None)
            added = plan.add(items, following)
            try:
                self._run(lambda entry: entry is not following)
            finally:
                if added == plan.waiting[:1]:  # Interrupted: the caller's to repeat.
                    plan.remove(added[0])
        return self._stages[-1]

    def load(self, passes: Passes) -> Self:
        """Add passes to the end of the pipeline without running them. See `step` and `resume`."""
        items = self._at_least_one(passes, "load")
        with self._editing() as plan:
            plan.add(items)
        return self

    def step(self) -> Stage:
        """Run the next pending pass, and return its stage."""
        with self._editing() as plan:
            if not plan.pending:
                raise WorkbenchError("no pass is pending", "add some with lowering.load(passes)")
            first = plan.pending[0]
            self._run(lambda _: first not in plan.done)
        return self._stages[-1]

    def resume(self) -> Self:
        """Run the pending passes."""
        with self._editing(restores=False):
            self._run(lambda _: True)
        return self

    def undo(self, keep: bool = False) -> Self:
        """Drop the last stage. With `keep`, its pass becomes the next pending one."""
        with self._editing() as plan:
            if len(self) == 1:
                raise WorkbenchError("there is no pass to undo", "apply one first")
            entry = plan.find(self._stages[-1].name)
            if keep:
                plan.rewind(plan.entries.index(entry))
            else:
                plan.put(entry, [])
            self._run(lambda _: False)
        return self

    def replace(self, name: "str | int | Stage", pass_: Passes) -> Self:
        """Put another pass in a stage's place, and redo the stages from there."""
        stage, items = self[name], expand(pass_, self._settings)
        with self._redoing() as plan:
            plan.put(plan.find(stage.name), items)
        return self

    def skip(self, name: "str | int | Stage") -> Self:
        """Take a pass out of the pipeline, and redo the stages after it."""
        return self.replace(name, [])

    def disable(self, name: str) -> Self:
        """Switch a pass off and redo the stages after it. It keeps its place, for `enable`."""
        return self._switch(name, False)

    def enable(self, name: str) -> Self:
        """Switch a pass on again, and redo the stages from there."""
        return self._switch(name, True)

    def move(self, name: str, position: int) -> Self:
        """Give a pass another position in `pipeline`, and redo the stages that this affects."""
        with self._editing() as plan:
            entry, entries, waiting = plan.find(name), plan.entries, len(plan.waiting)
            if type(position) is not int or not 0 <= position < len(entries):
                raise WorkbenchError(
                    f"the pipeline has no position {position!r:.60}",
                    f"use a position from 0 to {len(entries) - 1}",
                )
            if entries[position] is not entry:
                plan.move(entry, position)
                self._run(lambda _: len(plan.waiting) > waiting)
        return self

    def revert(self, name: str | None = None) -> Self:
        """Take a fix's patch off a pass, or off every pass, and redo the stages from there."""
        with self._redoing() as plan:
            entries = plan.entries if name is None else [plan.find(name)]
            codes = [entry.source.code for entry in entries]
            entries = [e for e in entries if isinstance(e.source.function, PatchedPass)]
            if not entries and any(isinstance(code, SavedCode) and code.patch for code in codes):
                raise WorkbenchError(
                    "the pass was saved with its patch, and a file does not have its code",
                    "put the pass itself in its place, with lowering.replace(name, pass_)",
                )
            if not entries:
                raise WorkbenchError(
                    "no pass is patched" if name is None else f"`{name}` is not patched",
                    "`enable` takes back a fix that skips a pass, and `move` one that moves it",
                )
            for entry in reversed(entries):
                original = replace(entry.source, function=entry.source.function.source.function)
                position = plan.entries.index(entry)
                plan.put(entry, [original])
                if not entry.enabled:
                    plan.switch(plan.entries[position], False)
        return self

    def _switch(self, name: str, enabled: bool) -> Self:
        with self._redoing() as plan:
            if (entry := plan.find(name)).enabled != enabled:
                plan.switch(entry, enabled)
        return self

    def _at_least_one(self, passes: Any, verb: str) -> list[Item]:
        if items := expand(passes, self._settings):
            return items
        raise WorkbenchError(f"there is no pass to {verb}", "give at least one pass")

    def _run(self, goes_on: Callable[[Entry], bool]) -> None:
        """Drop the stages that the plan no longer has, and run waiting passes while `goes_on`."""
        plan, pipeline = self._plan, self._checked.pipeline
        if len(pipeline.stages) > plan.stage_count:
            pipeline = pipeline.up_to(plan.stage_count - 1)
            self._checked = self._checked.at(pipeline)
        pipeline.caller.drop_if_disturbed()
        with (
            working_conditions(),
            Progress(self._progress, len(plan.pending)) as progress,
            reporting_nodes(progress.tick),
        ):
            while (entry := next(iter(plan.waiting), None)) and goes_on(entry):
                if entry.enabled:
                    require_few_passes(len(pipeline.judged))
                    progress.begin(name := plan.names()[entry])
                    with (log := PartitionLog()).installed():
                        pipeline = pipeline.then(entry.source, name)
                    self._unplaced[pipeline.steps[-1]] = log.partitionings
                    self._checked = self._checked.at(pipeline)
                    progress.end()
                plan.done[entry] = entry.enabled and pipeline.steps[-1].modified
            progress.begin("plain run")
            self._checked = self._checked.at(pipeline.confirmed())
            self._checked = self._checked.completed(progress.begin)

    @contextlib.contextmanager
    def _editing(self, restores: bool = True) -> Iterator[Plan]:
        """Edit the plan under the lock. Misuse undoes the edit, and views hear of any outcome."""
        with self._lock:
            checked, plan = self._checked, self._plan.copy()
            try:
                yield self._plan
            except WorkbenchError:
                if restores:
                    self._checked, self._plan = checked, plan
                raise
            finally:
                del checked
                names = [stage.name for stage in self._history]
                verdict = verdict_of(self._history[-1].faults)
                self._publish()
                self._place_partitionings()
                self._view.after_edit(names, verdict)

    def _place_partitionings(self) -> None:
        """Keep each new step's partitioning that fits its graph best. Others are of subgraphs."""
        steps = [stage.step for stage in self._history]
        self._partitionings = {s: p for s, p in self._partitionings.items() if s in steps}
        for index, step in enumerate(steps):
            if made := self._unplaced.get(step):
                given = self._history[index - 1]
                best = max(reversed(made), key=lambda each: overlap(each, given.program))
                self._add_partitioning(replace(best, stage=given.index), step)
        self._unplaced.clear()

    @contextlib.contextmanager
    def _redoing(self) -> Iterator[Plan]:
        """After an edit of the plan, run again all but the passes that were pending before."""
        with self._editing() as plan:
            waiting = len(plan.waiting)
            yield plan
            self._run(lambda _: len(plan.waiting) > waiting)
