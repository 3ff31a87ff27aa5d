"""A lowering, or the soundness of a pass, as an assertion, for pytest or unittest."""

import warnings
from typing import Any

from workbench.api.entry import debug
from workbench.api.fuzzing.result import FuzzResult
from workbench.api.lowering import Lowering
from workbench.api.recording import Recording
from workbench.integrations.fuzz import fuzz

__all__ = ["IncompleteCheckWarning", "assert_lowering", "assert_sound"]

_TRIALS = 1000


class IncompleteCheckWarning(UserWarning):
    """The warning that no error was found, and part of a stage could not be compared."""


def assert_lowering(
    model: Any, args: Any = None, passes: Any = (), *, strict: bool = False, **options: Any
) -> Lowering:
    """Raise AssertionError with the diagnostic if a pass breaks the model or a stage did not run.

    Takes the keywords of `debug`. With `strict`, warnings and unchecked stages fail too.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    lowering = debug(model, args, passes, **options)
    if objection := objection_to(lowering, strict):
        raise AssertionError(repr(lowering) if lowering.verdict else f"{objection}\n{lowering}")
    if any(stage.status == "unchecked" for stage in lowering):
        warnings.warn(repr(lowering), IncompleteCheckWarning, stacklevel=2)
    return lowering


def assert_sound(passes: Any, seeds: Any = None, **options: Any) -> FuzzResult:
    """Raise AssertionError if the fuzzer breaks a pass, or cannot make it fire.

    Takes the keywords of `fuzz`. Without `seconds` or `trials` it tries 1,000 graphs, so that a
    test has the same result on every run.
    """
    __tracebackhide__ = True
    limit = {} if options.keys() & {"seconds", "trials"} else {"trials": _TRIALS}
    result = fuzz(passes, seeds, **limit, **options)
    if result.interrupted:
        raise KeyboardInterrupt(repr(result))
    if result.outcome != "ok":
        raise AssertionError(repr(result))
    return result


def objection_to(lowering: Lowering, strict: bool) -> str | None:
    """Why a lowering should stop a build, if it should."""
    if lowering.verdict:
        return lowering.verdict.headline
    for stage in lowering:
        if stage.status == "not run":
            return f"`{stage.name}` could not be run"
        if strict and stage.status == "unchecked":
            return f"`{stage.name}` was not fully checked"
    return f"warning: {lowering.findings[0].headline}" if strict and lowering.findings else None


def objection_to_recording(recording: Recording, strict: bool) -> str | None:
    """A delegate's own dialect may have no way to run, which fails only a strict check."""
    if recording.verdict:
        return recording.verdict.headline
    if not recording or (strict and recording.unchecked):
        return recording.unchecked[0].text
    objections = (objection_to(lowering, strict) for lowering in recording if strict)
    return next(filter(None, objections), None)
