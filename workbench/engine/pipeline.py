"""The main path: record a step, judge it, and go on.

`Pipeline.start` holds the traced graph against the eager model. `then` has a pass make the next
step, and has that judged. `confirmed` ends with a plain call of the last graph.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

from workbench.checks.compare.pair import Pair
from workbench.checks.legality import Check
from workbench.engine.home import is_in_doubt, settled
from workbench.engine.judge import Judge, first_broken
from workbench.engine.legality import with_checks, without_checks
from workbench.engine.ranks import RankJudge
from workbench.engine.stage import JudgedStage, pair_of
from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.execution.peers import peers
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.run import Run
from workbench.lineage.changes import Changes, Side
from workbench.recording.passes.apply import PassCaller
from workbench.recording.passes.conventions import Pass
from workbench.recording.step import CompiledStep, Eager, FailedStep, Step, StepSource, same_start
from workbench.results.finding import Finding
from workbench.results.stage import Outcome, gaps_of, outcome_of, verdict_of
from workbench.tensors.comparison import Tolerance

Named = tuple[str, StepSource]  # A pass keeps the name of its stage, wherever it moves.


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A sequence of judged steps in one scenario. Every method gives a new one."""

    judge: Judge
    caller: PassCaller
    judged: tuple[JudgedStage, ...]
    sources: tuple[StepSource, ...] = ()  # `sources[i]` made stage `i + 1`.
    # Away from the model's own device, stages that are in doubt are judged there too.
    asks_home: Literal["never", "in doubt", "always"] = "never"
    home: "Pipeline | None" = None
    checks: tuple[Check, ...] = ()  # The user's own, which `confirmed` runs on the last graph.

    @classmethod
    def start(
        cls,
        step: Step,
        runner: Runner,
        eager: Eager,
        tolerance: Tolerance | None,
        budget: int | None = None,
        run: Run | None = None,
    ) -> "Pipeline":
        kind = RankJudge if peers() else Judge
        judge, first = kind.start(step, runner, eager, tolerance, budget, run)
        return cls(judge, PassCaller(runner.scenario), (first,))

    def then(self, source: StepSource, name: str) -> "Pipeline":
        """With one more pass applied and judged."""
        if self.judged[-1].is_compiled:
            raise WorkbenchError(
                f"`{name}` comes after the backend `{self.judged[-1].name}`, which gives no graph",
                "put one backend last; lowering.undo() takes it off, and replace() swaps it",
            )
        with working_conditions():
            step = source.record(name, self.steps, partial(self._call, name))
            return self.with_step(step, source)

    def _call(self, name: str, pass_: Pass) -> Step:
        steps = self.steps
        if self.caller.has_lost_nodes_of(pass_, steps):
            self.caller.catch_up(steps, self.sources)
        step = self.caller.call(name, steps, pass_)
        # A pass that trips over another's fault is not to blame.
        if isinstance(step, FailedStep) and step.error and (broken := first_broken(self.stages)):
            again = PassCaller(self.scenario).call(name, steps[:broken], pass_)
            return replace(step, error=replace(step.error, is_own=isinstance(again, FailedStep)))
        return step

    def with_step(self, step: Step, source: StepSource) -> "Pipeline":
        earlier = self.confirmed() if isinstance(step, CompiledStep) else self
        judged = (*earlier.judged[:-1], without_checks(earlier.judged[-1], self.checks))
        stage = self.judge.stage(judged, step)
        longer = replace(earlier, judged=(*judged, stage), sources=(*self.sources, source))
        return longer._with_home()

    def confirmed(self) -> "Pipeline":
        """With a plain call of the last graph. If that disagrees, nothing reused is trusted."""
        last, runner = self.judge.confirmed(self.judged), self.judge.runner
        if runner.reuse and any(reason.kind == "plain_run" for reason in last.result.unchecked):
            afresh = Runner(runner.scenario, False, runner.placement)
            afresh.starts = runner.starts
            again = self.restarted(afresh, self.judge.eager).following(self)
            return replace(self, judge=again.judge, judged=again.judged).confirmed()
        last = with_checks((*self.judged[:-1], last), self.checks) if self.checks else last
        whole = replace(self, judged=(*self.judged[:-1], last))._with_home()
        is_covered = whole.home and len(whole.home.judged) == len(self.judged)
        return replace(whole, home=whole.home.confirmed()) if whole.home and is_covered else whole

    @cached_property
    def stages(self) -> tuple[JudgedStage, ...]:
        """The stages as users are told of them."""
        at_home = self.home.judged if self.home else ()
        both = (settled(self.judged, stage, self.scenario) for stage in at_home)
        return *both, *self.judged[len(at_home) :]

    # The same steps in other scenarios

    def following(self, other: "Pipeline") -> "Pipeline":
        """With another pipeline's steps, of which the first is this one's. No pass is called."""
        same = same_start(self.steps, other.steps)
        pipeline = self.up_to(same - 1)
        for step, source in zip(other.steps[same:], other.sources[same - 1 :], strict=True):
            pipeline = pipeline.with_step(step, source)
        return pipeline

    def restarted(self, runner: Runner, eager: Eager) -> "Pipeline":
        """The first step alone, judged in another scenario."""
        judge = self.judge
        return Pipeline.start(self.steps[0], runner, eager, judge.tolerance, judge.cache.budget)

    def asking_home(self, always: bool = False) -> "Pipeline":
        if not self.scenario.is_away:
            return self
        return replace(self, asks_home="always" if always else "in doubt")._with_home()

    def _with_home(self) -> "Pipeline":
        if self.asks_home == "never":
            return self
        recent = [*self.judged[-2:], *(self.home.judged[-1:] if self.home else ())]
        if self.asks_home == "always" or any(is_in_doubt(s, self.scenario) for s in recent):
            return replace(self, home=self.at_home())
        return self

    def at_home(self) -> "Pipeline":
        runner = self.judge.runner.on(self.scenario.home)
        home = self.home or self.restarted(runner, self.judge.eager)
        return replace(home, checks=self.checks).following(self)

    def alone(self) -> "Pipeline":
        """On this scenario's device, with no word from the model's own."""
        return replace(self, asks_home="never", home=None)

    def where_it_shows(self, finding: Finding) -> "Pipeline":
        """On one device: the model's own, if a finding was seen there."""
        seen = {fault.finding.id for fault in self.home.judged[-1].faults} if self.home else ()
        return self.at_home() if replace(finding, probe=None).id in seen else self.alone()

    def up_to(self, index: int) -> "Pipeline":
        """Passes that follow get a working copy of their own."""
        return replace(
            self,
            caller=PassCaller(self.scenario),
            judged=self.judged[: index + 1],
            sources=self.sources[:index],
            home=self.home and self.home.up_to(index),
        )

    def free_values(self) -> None:
        """They are computed again if they are read."""
        for pipeline in filter(None, (self, self.home)):
            pipeline.judge.cache.clear()
            pipeline.judge.backward.clear()

    @property
    def outcome(self) -> Outcome:
        results = [stage.result for stage in self.stages]
        return outcome_of(verdict_of(results[-1].faults), gaps_of(results))

    def discard(self) -> None:
        """Free its values now. A pipeline is cyclic, so they would wait for a collection."""
        for run in {id(stage.run): stage.run for stage in self.judged if stage.run}.values():
            run.evict(keeps_outline=False)
        vars(self.judge.runner).clear()
        self.judge.baseline.results.clear()
        for stage in self.judged:
            vars(stage.step).pop("compiler", None)

    # Reading

    @property
    def scenario(self) -> Scenario:
        return self.judge.runner.scenario

    @property
    def steps(self) -> list[Step]:
        return [stage.step for stage in self.judged]

    @property
    def named(self) -> list[Named]:
        return [(s.name, source) for s, source in zip(self.judged[1:], self.sources, strict=True)]

    @property
    def graphs(self) -> "Pipeline":
        """Without a backend at its end, which gives no graph."""
        return self.up_to(len(self.judged) - 2) if self.judged[-1].is_compiled else self

    def is_builtin(self, index: int) -> bool:
        """Whether a stage is torch's work rather than that of one of the user's passes."""
        return self.judged[index].step.policy.is_builtin

    def changes(self, index: int) -> Changes:
        """What the pass of one stage did."""
        before, after = self.stages[index - 1], self.stages[index]
        return Changes(
            Side(before.program, before.run), Side(after.program, after.run), after.lineage
        )

    def pair(self, start: int, end: int) -> Pair:
        return pair_of(self.judged, start, end, self.judge.runner, self.judge.tolerance)
