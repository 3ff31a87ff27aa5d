"""`debug(repro)`: a reduced failure as a lowering."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from workbench.api.isolation.proxy import Proxy
from workbench.api.objects.lowering import Lowering
from workbench.errors import WorkbenchError
from workbench.investigate.repro.repro import Repro
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.recording.passes.conventions import expand

_TAKEN = "model", "passes", "settings", "progress"


def debug_repro(options: Mapping[str, Any], debug: Callable[..., Any]) -> Lowering:
    """The lowering of a repro. No option may change the inputs and checks that show its fault."""
    for name, parameter in inspect.signature(debug).parameters.items():
        if name not in _TAKEN and options[name] is not parameter.default:
            raise WorkbenchError(
                f"a repro has inputs and options of its own, so it takes no `{name}`",
                "to choose them, use wb.debug(repro.before, repro.args, repro.passes, ...)",
            )
    repro, *rest = (options[name] for name in _TAKEN)
    if isinstance(repro, Proxy):
        return repro._supervisor.request(None, _lowering_of, (repro._handle, *rest))
    return _lowering_of(repro, *rest)


def _lowering_of(repro: Repro, passes: Any, settings: Any, progress: bool | None) -> Lowering:
    reduction, items = repro._reduction, expand(passes, settings)
    if reduction.failure is None and items:
        raise WorkbenchError(
            "this repro is of a compiler, and has no pass that others could replace",
            "use wb.debug(repro.before, repro.args, passes)",
        )
    pipeline = (reduction.failure or reduction).pipeline
    start = pipeline.up_to(0 if items else len(pipeline.steps) - 1)
    lowering = Lowering(CheckedPipeline(start), items, progress, settings).resume()
    if not (items or lowering.findings):
        raise WorkbenchError(
            "this fault shows only in the compiler's own call", "run the script of repro.save(path)"
        )
    return lowering
