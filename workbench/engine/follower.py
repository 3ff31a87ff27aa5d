"""The one follower: the steps of a pipeline, judged again on another input. No pass is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from workbench.engine.pipeline import Pipeline
from workbench.execution.runner import Runner
from workbench.graph.run import Slot
from workbench.recording.step import Eager, Step
from workbench.results.probe import Probe
from workbench.results.stage import StageResult


class ProbeRow(NamedTuple):
    """One line of `lowering.probes` or `lowering.calls`."""

    probe: Probe
    outcome: str  # "agrees", "differs", "remark" or "refused".
    detail: str


@dataclass(frozen=True)
class Followed:
    """What another input showed of one step."""

    step: Step
    result: StageResult
    remarks: tuple[str, ...] = ()  # Differences that are no faults.
    refusal: str | None = None  # Why the input stops counting here.
    # For the calls that follow: where the stage has left the eager model's course, and the
    # attributes that passes made.
    carried: Mapping[Slot, Any] = field(default_factory=dict)
    added: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Follower:
    """A probe or a call, with what each step so far gives on it."""

    probe: Probe
    eager: Eager
    followed: tuple[Followed, ...] = ()
    judged: Pipeline | None = None  # Without its values, as there are many followers.

    def following(self, example: Pipeline, earlier: Sequence["Follower"] = ()) -> Self:
        """Brought up to date, from the last step that it shares with the pipeline.

        `earlier` has the calls before this one, which are up to date already.
        """
        pairs = zip(self.followed, example.steps, strict=False)
        followed, judged = [each for each, step in pairs if each.step is step], self.judged
        runner = judged.judge.runner if judged else self._runner(example, earlier)
        for index, step in list(enumerate(example.steps))[len(followed) :]:
            before = followed[-1] if followed else None
            if before and before.refusal:
                followed.append(replace(before, step=step))
                continue
            self._prepare(runner, step, index, earlier)
            judged = (judged or self._started(example, runner)).following(example.up_to(index))
            followed.append(self._followed(judged, example, before))
        if judged:
            judged.free_values()
        return replace(self, followed=tuple(followed), judged=judged)

    def whole(self, example: Pipeline) -> Pipeline:
        """The pipeline as it runs on this input, with its values."""
        assert self.judged is not None
        return self.judged.following(example)

    def row(self, index: int = -1, prefix: Sequence[str] = ()) -> ProbeRow:
        followed = self.followed[: index + 1 or None]
        if refusal := followed[-1].refusal:
            return ProbeRow(self.probe, "refused", refusal)
        errors = [fault.finding for fault in followed[-1].result.faults if fault.is_open]
        errors = [finding for finding in errors if not finding.is_models_own]
        remarks = [
            f"in `{each.step.name}`, {text}" for each in followed for text in self._said(each)
        ]
        details = [f"{finding.kind} after `{finding.stage}`" for finding in errors] or remarks
        outcome = "differs" if errors else "remark" if remarks else "agrees"
        return ProbeRow(self.probe, outcome, "; ".join([*prefix, *details]))

    def _said(self, followed: Followed) -> list[str]:
        gaps = (gap for gap in followed.result.unchecked if gap.kind != "branch_not_taken")
        return [*map(str, gaps), *followed.remarks]

    def _started(self, example: Pipeline, runner: Runner) -> Pipeline:
        return example.restarted(runner, self.eager).asking_home(always=example.home is not None)

    def _runner(self, example: Pipeline, earlier: Sequence["Follower"]) -> Runner:
        raise NotImplementedError

    def _prepare(self, runner: Runner, step: Step, index: int, earlier: Sequence[Any]) -> None:
        """Called before a step is judged."""

    def _followed(self, judged: Pipeline, example: Pipeline, before: Followed | None) -> Followed:
        """What counts of the last stage of `judged`."""
        raise NotImplementedError
