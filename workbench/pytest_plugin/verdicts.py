"""From the recording of one test, and what its marker accepts, to that test's verdict."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

import pytest

from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import NOTHING_SEEN, Recording
from workbench.api.options import Options
from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError
from workbench.recording.hooks.recorder import RecordedPass
from workbench.recording.step import PassStep, StepSource
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import outcome_of
from workbench.testing import parse_allowed
from workbench.watching.watch import parse_options

Outcome = Literal["error", "incomplete", "expected", "ok", "idle"]
_ENDED_EARLY = Reason("raised", "the test did not run to its end")
# A test may stop wherever it likes, so these gaps are counted and fail nothing.
_ALWAYS_ALLOWED = ("unfinished", "raised")


@dataclass(frozen=True)
class Marker:
    """What the `wb_watch` markers of a test, its class and its module ask for."""

    allow: tuple[str, ...]
    error: bool | str
    skip: bool
    options: Options

    @classmethod
    def of(cls, item: pytest.Item, allowed: Collection[str]) -> "Marker":
        """Kinds of gap add up. Of anything else, the nearest marker decides."""
        given, allow = {"progress": False}, list(allowed)
        for marker in reversed(list(item.iter_markers("wb_watch"))):
            if marker.args:
                raise WorkbenchError(
                    "`wb_watch` takes keywords only", 'write wb_watch(allow=["random"])'
                )
            given |= marker.kwargs
            allow += parse_allowed(given.pop("allow", ()))
        error, skip = given.pop("error", None) or False, bool(given.pop("skip", False))
        if not isinstance(error, (bool, str)):
            raise WorkbenchError(f"`error` is {error!r:.60}", "pass True, or the name of a stage")
        return cls(tuple(allow), error, skip, parse_options(given))

    def expects(self, finding: Finding) -> bool:
        return self.error is True or self.error == pass_of(finding.stage)


@dataclass
class Verdict:
    """What the watch of one test found. It is plain data, which xdist sends to its controller."""

    outcome: Outcome
    passed: bool  # By the test's own assertions.
    reason: str = ""  # The headline of the error, or the first gap.
    objection: str = ""  # Why the test fails, if the watch makes it.
    report: str = ""
    gaps: list[str] = field(default_factory=list)  # Their kinds.
    passes: dict[str, bool] = field(default_factory=dict)  # Whether each changed a graph.
    saved: str = ""


def pass_of(stage: str) -> str:
    """The name of a stage, less the number of its round."""
    return stage.partition("#")[0]


def verdict_on(recording: Recording, marker: Marker, passed: bool) -> Verdict:
    """If a test passed although a compiler raised, it has caught that on purpose."""
    caught = [each for each in recording if passed and _raised_at(each)]
    errors = [
        finding
        for finding in recording.findings
        if finding.severity == "error" and not (passed and finding.kind == "pass_raised")
    ]
    errors.sort(key=lambda finding: not finding.is_of_behaviour)
    gaps = [gap for gap in recording.unchecked if gap != NOTHING_SEEN]
    gaps += [gap for each in recording for gap in _gaps_of(each, each in caught)]
    is_idle = not (recording or gaps)
    gaps += [] if passed or is_idle else [_ENDED_EARLY]

    verdict = Verdict("idle" if is_idle else outcome_of(errors, gaps), passed)
    verdict.gaps = list(dict.fromkeys(gap.kind for gap in gaps))
    for _, stage in (call for lowering in recording for call in calls_of_passes(lowering)):
        name = pass_of(stage.name)
        verdict.passes[name] = stage.changed or verdict.passes.get(name, False)
    refused = [gap for gap in gaps if gap.kind not in (*marker.allow, *_ALWAYS_ALLOWED)]
    if unexpected := [finding for finding in errors if not marker.expects(finding)]:
        verdict.reason = verdict.objection = unexpected[0].headline
    elif errors:
        verdict.outcome, verdict.reason = "expected", errors[0].headline
    elif marker.error and passed:
        where = "" if marker.error is True else f" in `{marker.error}`"
        verdict.objection = f"the marker expects an error{where}, and there is none"
    elif gaps:
        verdict.reason = str([*refused, *gaps][0])
        kinds = list(dict.fromkeys(gap.kind for gap in refused))
        remedy = f"help: to accept that, add @pytest.mark.wb_watch(allow={kinds!r})"
        verdict.objection = f"the check is incomplete: {refused[0]}\n{remedy}" if refused else ""
    elif caught:
        verdict.outcome, verdict.reason = "expected", "a compiler raised, and the test caught that"
    if verdict.objection or verdict.outcome == "error":
        verdict.report = repr(recording)
    return verdict


def _raised_at(lowering: Lowering) -> int | None:
    return next((f.stage_index for f in lowering.findings if f.kind == "pass_raised"), None)


def _gaps_of(lowering: Lowering, was_caught: bool) -> list[Reason]:
    """What an expected exception kept from running is no gap."""
    stages = lowering._history[: _raised_at(lowering)]
    return [gap for stage in stages for gap in stage.result.gaps] if was_caught else lowering.gaps


def calls_of_passes(lowering: Lowering) -> Iterator[tuple[StepSource, JudgedStage]]:
    """Each stage that a pass made, as opposed to edits between two passes, or compiled code."""
    for source, stage in zip(
        lowering._checked.pipeline.sources, lowering._history[1:], strict=False
    ):
        is_between = isinstance(source, RecordedPass) and source.frame.level == "between"
        if isinstance(stage.step, PassStep) and not is_between:
            yield source, stage
