"""A lowering, or the soundness of a pass, as an assertion, for pytest or unittest."""

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, Protocol, Unpack, get_args

from workbench.api.annotations import Args, Model
from workbench.api.entry import debug
from workbench.api.keywords import DebugKeywords, keywords_of
from workbench.api.objects.lowering import Lowering
from workbench.api.options import require_known
from workbench.api.registry import Integration, integrations
from workbench.errors import WorkbenchError, unknown_name
from workbench.fuzzing.entry import FuzzKeywords, Seeds, fuzz, plan
from workbench.fuzzing.result import FuzzResult
from workbench.investigate.repro.repro import Repro
from workbench.recording.passes.conventions import Passes
from workbench.results.finding import Finding
from workbench.results.reasons import Reason, ReasonKind
from workbench.results.stage import Outcome
from workbench.watching.conformance import Conformance

__all__ = ["IncompleteCheckWarning", "assert_integration", "assert_lowering", "assert_sound"]

_TRIALS = 1000
_KINDS = get_args(ReasonKind)


class IncompleteCheckWarning(UserWarning):
    """The reminder that a test passes only because `allow` accepts a gap in its check."""


class Judged(Protocol):
    """A lowering, a recording or the result of the fuzzer."""

    @property
    def outcome(self) -> Outcome: ...
    @property
    def gaps(self) -> list[Reason]: ...
    @property
    def findings(self) -> Sequence[Finding]: ...


class Objection(NamedTuple):
    """Why a result should stop a build."""

    status: int  # To exit with: 1 for a finding, and 3 for a gap.
    text: str
    kinds: tuple[str, ...] = ()  # What `allow` would have to hold to accept it.


@keywords_of(debug, but=["strict"])
def assert_lowering(  # type: ignore[misc]  # `strict` means something else here.
    model: Model | Repro,
    args: Args | None = None,
    passes: Passes = (),
    *,
    strict: bool = False,
    allow: Collection[str] = (),
    **keywords: Unpack[DebugKeywords],
) -> Lowering:
    """Check a lowering as `debug` does, and raise AssertionError unless its outcome is `ok`.

    Args:
        model: A module, a function, an ExportedProgram, a GraphModule, a .pt2 path or a `Repro`.
        args: A tuple of inputs or one tensor. A program with example inputs needs none.
        passes: A pass, a list of them, or a manager with `.passes`.
        strict: Fail on warnings too.
        allow: The kinds of gap to accept.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    allowed = parse_allowed(allow)
    require_known(keywords, DebugKeywords.__optional_keys__, "testing.assert_lowering")
    lowering = debug(model, args, passes, **keywords)
    _require_no_objection(lowering, allowed, strict)
    return lowering


@keywords_of(plan)
def assert_sound(
    passes: Passes,
    seeds: Seeds | None = None,
    *,
    allow: Collection[str] = (),
    **keywords: Unpack[FuzzKeywords],
) -> FuzzResult:
    """Raise AssertionError if the fuzzer breaks a pass, or cannot make it fire.

    Without `seconds` or `trials` it tries 1,000 graphs, so that every run has the same result.

    Args:
        passes: A pass, a list of them, or a manager with `.passes`.
        seeds: Graphs on which the passes fire, as in `fuzz`.
        allow: The kinds of gap to accept.
    """
    __tracebackhide__ = True
    allowed = parse_allowed(allow)
    if "seconds" not in keywords:
        keywords.setdefault("trials", _TRIALS)
    result = fuzz(passes, seeds, **keywords)
    if result.interrupted:
        raise KeyboardInterrupt
    _require_no_objection(result, allowed, strict=False)
    return result


def assert_integration(
    integration: Integration | str,
    lower: Callable[..., Callable[..., object]] | None = None,
    *,
    allow: Collection[str] = (),
) -> None:
    """Raise AssertionError unless an integration is harmless, complete, and places faults.

    A small model is compiled and called with and without a watch. It must give the same results,
    end `ok` with its call checked, and leave no hook on. A fault is then planted in a pass, and
    one in the compiled code, and each must be blamed on its own stage.

    Args:
        integration: An `Integration`, or the name of one that is installed.
        lower: Compiles as a user would: from a model and a tuple of inputs to a callable. By
            default, the integration's `repro`.
        allow: The kinds of gap to accept.
    """
    __tracebackhide__ = True
    allowed, known = parse_allowed(allow), integrations()
    if not isinstance(integration, Integration):
        if not isinstance(integration, str) or integration not in known:
            raise unknown_name("integration", integration, known, "docs/integrations/plugins.md")
        integration = known[integration]
    if lower is None and (repro := integration.repro):
        lower = partial(repro.compile_model, kwargs={})
    if lower is None:
        raise WorkbenchError(
            f"the integration `{integration.name}` does not say how to compile a model",
            "pass a function (model, args) that returns the compiled model",
        )

    def objection(recording: Judged) -> str:
        found = objection_to(recording, allowed)
        return found.text if found else ""

    if problems := list(Conformance(integration, lower).problems(objection)):
        raise AssertionError("\n".join(problems))


def _require_no_objection(result: Judged, allowed: Sequence[str], strict: bool) -> None:
    __tracebackhide__ = True
    objection = objection_to(result, allowed, strict)
    if objection is None:
        if result.gaps:
            warnings.warn(repr(result), IncompleteCheckWarning, stacklevel=3)
        return
    lines = [] if result.outcome == "error" else [objection.text]
    if objection.kinds:
        lines.append(f"help: to accept that, pass allow={list(objection.kinds)!r}")
    raise AssertionError("\n".join([*lines, repr(result)]))


def parse_allowed(allow: object) -> list[str]:
    kinds = [allow] if isinstance(allow, str) else allow
    if not isinstance(kinds, Collection):
        raise WorkbenchError(f"`allow` is {allow!r:.60}", 'pass a list such as ["random"]')
    if unknown := [kind for kind in kinds if kind not in _KINDS]:
        raise unknown_name("kind of gap", unknown[0], _KINDS, "docs/findings.md")
    return list(kinds)


def objection_to(result: Judged, allowed: Sequence[str], strict: bool = False) -> Objection | None:
    if result.outcome == "error":
        return Objection(1, "there is an error")
    if strict and result.findings:
        return Objection(1, f"warning: {result.findings[0].headline}")
    if refused := [gap for gap in result.gaps if gap.kind not in allowed]:
        kinds = dict.fromkeys([*allowed, *(gap.kind for gap in refused)])
        return Objection(3, f"the check is incomplete: {refused[0]}", tuple(kinds))
    return None
