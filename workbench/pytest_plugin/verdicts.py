"""From the recording of one test, and what its marker accepts, to that test's verdict."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import pytest

from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import NOTHING_SEEN, Recording
from workbench.api.options import Options
from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError
from workbench.fuzzing.fired import pass_of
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
        """Merge a test's markers. Kinds of gap add up, and otherwise the nearest one decides."""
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


def verdict_on(recording: Recording, marker: Marker, passed: bool, awaits_raise: bool) -> Verdict:
    """A test's verdict. One that passed although a compiler raised has caught that on purpose.

    `awaits_raise` says whether the test has used `pytest.raises` or `assertRaises`.
    """
    ends = [_refused_from(each, awaits_raise) if passed else None for each in recording]
    caught = any(end is not None for end in ends)
    errors = [
        finding
        for lowering, end in zip(recording, ends, strict=True)
        for finding in lowering.findings
        if finding.severity == "error" and (end is None or finding.stage_index < end)
    ]
    errors.sort(key=lambda finding: not finding.is_of_behaviour)
    follow_from_it = ("unseen", "unfinished") if caught else ()
    gaps = [g for g in recording.unchecked if g != NOTHING_SEEN and g.kind not in follow_from_it]
    gaps += [gap for pair in zip(recording, ends, strict=True) for gap in _gaps_of(*pair)]
    is_idle = not (recording or gaps)
    if not (passed or is_idle):
        gaps.append(_ENDED_EARLY)

    verdict = Verdict("idle" if is_idle else outcome_of(errors, gaps), passed)
    verdict.gaps = list(dict.fromkeys(gap.kind for gap in gaps))
    for stage in (each for lowering in recording for each in _stages_of_passes(lowering)):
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


def _refused_from(lowering: Lowering, awaits_raise: bool) -> int | None:
    """The index of the first stage that a passing test meant to fail, if there is one.

    That is a pass that raised, or an edit between passes by a test that expects an exception.
    """
    sources = lowering._checked.pipeline.sources
    for finding in lowering.findings:
        is_edit = finding.stage_index and finding.severity == "error"
        is_by_hand = is_edit and _is_between(sources[finding.stage_index - 1])
        if finding.kind == "pass_raised" or (awaits_raise and is_by_hand):
            return finding.stage_index
    return None


def _is_between(source: StepSource) -> bool:
    return isinstance(source, RecordedPass) and source.frame.level == "between"


def _gaps_of(lowering: Lowering, end: int | None) -> list[Reason]:
    """The gaps before stage `end`. What an expected exception kept from running is no gap."""
    before = [gap for stage in lowering._history[:end] for gap in stage.result.gaps]
    return lowering.gaps if end is None else before


def _stages_of_passes(lowering: Lowering) -> list[JudgedStage]:
    """The stages that passes made, without edits between passes and without compiled code."""
    calls = zip(lowering._checked.pipeline.sources, lowering._history[1:], strict=False)
    return [s for source, s in calls if isinstance(s.step, PassStep) and not _is_between(source)]
