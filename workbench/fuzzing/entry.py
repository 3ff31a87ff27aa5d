"""`fuzz`: from a pass alone to the graphs that break it."""

import math
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, TypedDict, Unpack

import torch
from typing_extensions import TypeAliasType

from workbench.api.annotations import Args, Checks, Device, Model
from workbench.api.isolation.proxy import require_isolation_options
from workbench.api.keywords import keywords_of
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.api.options import Options, require_known
from workbench.api.registry import integrations
from workbench.errors import WorkbenchError
from workbench.execution.placement import resolve_device
from workbench.fuzzing.campaign import Campaign
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.corpus import Corpus
from workbench.fuzzing.result import FuzzResult
from workbench.fuzzing.tester import PROBES, PassTester, flattened
from workbench.paths import as_path
from workbench.recording.passes.conventions import Passes, expand

_MINUTE, _TIMEOUT = 60.0, 10.0  # Defaults. `is` tells them from the same numbers when given.

Seed = TypeAliasType("Seed", tuple[Model, Args] | Model | Lowering | Recording)
Seeds = TypeAliasType("Seeds", Seed | Sequence[Seed])


class FuzzKeywords(TypedDict, total=False):
    """The keywords of `plan`."""

    prepare: Passes
    seconds: float
    trials: int | None
    seed: int
    max_counterexamples: int | None
    finite: bool
    corpus: str | os.PathLike[str] | None
    device: Device | None
    tolerance: float | tuple[float, float] | None
    probe: bool | int
    gradients: bool
    checks: Checks | None
    settings: object
    isolate: bool | Literal["spawn"]
    timeout: float | None
    reuse: bool
    progress: bool | None


def plan(
    passes: Passes,
    *,
    prepare: Passes = (),
    seconds: float = _MINUTE,
    trials: int | None = None,
    seed: int = 0,
    max_counterexamples: int | None = None,
    finite: bool = False,
    corpus: str | os.PathLike[str] | None = None,
    device: Device | None = "cpu",
    tolerance: float | tuple[float, float] | None = None,
    probe: bool | int = PROBES,
    gradients: bool = False,
    checks: Checks | None = None,
    settings: object = None,
    isolate: bool | Literal["spawn"] = os.name == "posix",
    timeout: float | None = _TIMEOUT,
    reuse: bool = True,
    progress: bool | None = None,
) -> tuple[Campaign, Clues]:
    """The run that these arguments ask for, and what the passes' code tells before it starts.

    Args:
        prepare: Passes that run first, and are not under test. For a pass that names ExecuTorch's
            edge operators, by default `to_edge`.
        seconds: The time to search.
        trials: The number of graphs to try, in place of a time. A seed then gives one result.
        seed: The seed of the search.
        max_counterexamples: End the search when so many are found.
        finite: Skip graphs that hold an infinity or NaN, which the pass may assume away.
        corpus: A folder that keeps graphs for the next run, which tries old failures first.
        device: Where graphs run.
        tolerance: A bound, or `(rtol, atol)`, in place of the default judgement of rounding.
        probe: The most other inputs to try, on a sample of the graphs.
        gradients: Also compare gradients.
        checks: As in `debug`. Only a node that a pass brings in fails one.
        settings: The second argument of every `(gm, settings)` pass.
        isolate: Work in a child process, so that a death or a hang becomes a counterexample.
        timeout: With `isolate`, the seconds after which one pass or node counts as hanging.
        reuse: False computes every node of every stage afresh. The findings are the same.
        progress: Whether to show a progress bar. By default, on long work that someone watches.
    """
    _require_limits(seconds, trials, seed, max_counterexamples)
    timeout = None if timeout is _TIMEOUT and not isolate else timeout
    require_isolation_options(isolate, timeout)
    judged: dict[str, Any] = {"tolerance": tolerance, "probe": probe, "gradients": gradients}
    judged |= {"checks": checks}
    judged |= {"device": str(resolve_device(device or "cpu", torch.device("cpu"))), "reuse": reuse}
    if not isinstance(Options.parse(judged).probe, (int, type(None))):
        raise WorkbenchError("each graph has inputs of its own", "give `probe` as True or a number")
    items = expand(passes, settings)
    if not items:
        raise WorkbenchError("there is no pass to fuzz", "give at least one pass")
    clues = PassTester(items, ()).first_clues()
    named = (each for name, each in integrations().items() if name in clues.dialects)
    prepare = prepare or [each.to_dialect for each in named if each.to_dialect]
    tester = PassTester(items, flattened(expand(prepare, settings)), judged, bool(finite))
    limit = None if trials is not None and seconds is _MINUTE else seconds
    kept = None if corpus is None else Corpus(as_path(corpus).absolute())
    limits = limit, trials, seed, isolate, timeout, progress, max_counterexamples
    return Campaign(tester, *limits, corpus=kept), clues


@keywords_of(plan)
def fuzz(
    passes: Passes, seeds: Seeds | None = None, **keywords: Unpack[FuzzKeywords]
) -> FuzzResult:
    """Search for small ATen graphs that the passes get wrong.

    Args:
        passes: A pass, a list of them, or a manager with `.passes`.
        seeds: Graphs on which the passes fire: `(model, args)`, an ExportedProgram, a .pt2 path,
            a Lowering, a Recording, or a list of these.
    """
    require_known(keywords, FuzzKeywords.__optional_keys__, "fuzz")
    campaign, clues = plan(passes, **keywords)
    return campaign.run(_listed(seeds), clues)


def _listed(seeds: Any) -> list[Any]:
    is_pair = isinstance(seeds, tuple) and len(seeds) == 2 and not _is_seed(seeds[1])
    is_one = isinstance(seeds, Recording) or not isinstance(seeds, (list, tuple, type(None)))
    return [seeds] if is_pair or is_one else list(seeds or ())


def _is_seed(item: Any) -> bool:
    """Whether an item is a seed itself, and not a model's `args`."""
    first = item[0] if isinstance(item, tuple) and len(item) == 2 else item
    return callable(first) or hasattr(first, "graph_module") or hasattr(first, "verdict")


def _require_limits(seconds: Any, trials: Any, seed: Any, most: Any) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:  # type: ignore[operator]
        raise WorkbenchError(f"`seconds` is {seconds!r:.60}", "pass a time, such as seconds=30")
    for name, count in {"trials": trials, "max_counterexamples": most}.items():
        if count is not None and (type(count) is not int or count < 1):
            raise WorkbenchError(f"`{name}` is {count!r:.60}", f"pass a count, such as {name}=5")
    if type(seed) is not int:
        raise WorkbenchError(
            f"`seed` is {seed!r:.60}", "pass an integer; models to start from go in `seeds`"
        )
