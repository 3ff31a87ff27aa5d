"""`fuzz`: from a pass alone to the graphs that break it."""

import math
import os
from numbers import Real
from typing import Any

import torch

from workbench.api.isolation.proxy import require_isolation_options
from workbench.api.objects.recording import Recording
from workbench.api.options import Options, require_known
from workbench.api.registry import integrations
from workbench.errors import WorkbenchError
from workbench.execution.placement import resolve_device
from workbench.fuzzing.campaign import Campaign
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.result import FuzzResult
from workbench.fuzzing.tester import PassTester, flattened
from workbench.recording.passes.conventions import expand

_MINUTE, _TIMEOUT = 60.0, 10.0
_OF_THE_JUDGE = ("device", "tolerance", "probe", "gradients", "reuse", "checks")
_OF_THE_SEARCH = ("isolate", "timeout", "progress", "max_counterexamples", "finite")
_OPTIONS = (*_OF_THE_JUDGE, "settings", *_OF_THE_SEARCH)


def fuzz(
    passes: Any,
    seeds: Any = None,
    *,
    prepare: Any = (),
    seconds: float = _MINUTE,
    trials: int | None = None,
    seed: int = 0,
    **options: Any,
) -> FuzzResult:
    """Search for small ATen graphs that the passes get wrong.

    Args:
        passes: As in `debug`.
        seeds: Graphs on which the passes fire: `(model, args)`, an ExportedProgram, a .pt2 path,
            a Lowering, a Recording, or a list of these.
        prepare: Passes that run first, and are not under test. For a pass that names ExecuTorch's
            edge operators, by default `to_edge`.
        seconds: The time to search.
        trials: The number of graphs to try, in place of a time. A seed then gives one result.
        seed: The seed of the search.
        **options: `device`, `tolerance`, `probe`, `gradients`, `checks`, `settings`, `reuse` and
            `progress`, as in `debug`. Only a node that a pass brings in fails a check.
            Here `device` is "cpu" by default, `isolate` is on, and `timeout` is 10.
            `max_counterexamples` ends the search when so many are found. `finite=True` skips
            graphs that hold an infinity or NaN, for a pass that may assume that there is none.
    """
    campaign, clues = plan(passes, prepare, seconds, trials, seed, options)
    if isinstance(seeds, tuple) and len(seeds) == 2 and not _is_seed(seeds[1]):
        seeds = [seeds]
    is_one = isinstance(seeds, Recording) or not isinstance(seeds, (list, tuple, type(None)))
    return campaign.run([seeds] if is_one else list(seeds or ()), clues)


def _is_seed(item: Any) -> bool:
    """As opposed to a model's `args`."""
    first = item[0] if isinstance(item, tuple) and len(item) == 2 else item
    return callable(first) or hasattr(first, "graph_module") or hasattr(first, "verdict")


def plan(
    passes: Any, prepare: Any, seconds: Any, trials: Any, seed: Any, options: dict[str, Any]
) -> tuple[Campaign, Clues]:
    """The run that these arguments ask for, and what the passes' code tells before it starts."""
    _require_limits(seconds, trials, seed, options.get("max_counterexamples"))
    require_known(options, _OPTIONS, "fuzz")
    isolate = options.get("isolate", os.name == "posix")
    timeout = options.get("timeout", _TIMEOUT if isolate else None)
    require_isolation_options(isolate, timeout)
    if not isinstance(Options.parse(options).probe, (int, type(None))):
        raise WorkbenchError("each graph has inputs of its own", "give `probe` as True or a number")
    judged = {name: options[name] for name in _OF_THE_JUDGE if name in options}
    judged["device"] = str(resolve_device(options.get("device") or "cpu", torch.device("cpu")))
    items = expand(passes, options.get("settings"))
    if not items:
        raise WorkbenchError("there is no pass to fuzz", "give at least one pass")
    clues = PassTester(items, ()).first_clues()
    named = (each for name, each in integrations().items() if name in clues.dialects)
    prepare = prepare or [each.to_dialect for each in named if each.to_dialect]
    preparing = flattened(expand(prepare, options.get("settings")))
    tester = PassTester(items, preparing, judged, bool(options.get("finite")))
    limit = None if trials is not None and seconds is _MINUTE else seconds
    progress, most = options.get("progress"), options.get("max_counterexamples")
    return Campaign(tester, limit, trials, seed, isolate, timeout, progress, most), clues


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
