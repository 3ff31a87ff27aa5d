"""Find the pass and the node that break a PyTorch model, and why."""

import importlib
from types import ModuleType

from workbench.backends.step import backend
from workbench.core.errors import WorkbenchError
from workbench.core.finding import Finding
from workbench.core.meaning import run_as
from workbench.core.probe import Probe
from workbench.entry import debug, trace, unfinished
from workbench.integrations import executorch as _executorch
from workbench.integrations.inductor import CompiledGraphs, debug_compile
from workbench.integrations.quantization import quantization_passes
from workbench.investigate.repro.repro import Repro
from workbench.lowering import Lowering
from workbench.pipeline.conventions import lossy
from workbench.stage import Stage
from workbench.views.diff import Diff
from workbench.views.dispatch import dispatch_table
from workbench.views.fixes import Fix
from workbench.views.memory import explain_view

__all__ = [
    "CompiledGraphs",
    "Diff",
    "Finding",
    "Fix",
    "Lowering",
    "Probe",
    "Repro",
    "Stage",
    "WorkbenchError",
    "backend",
    "debug",
    "debug_compile",
    "dispatch_table",
    "explain_view",
    "lossy",
    "quantization_passes",
    "run_as",
    "trace",
    "unfinished",
]

_executorch.register()


def __getattr__(name: str) -> ModuleType:
    """The engine needs none of these, and `ops` registers operators, so they load on first use."""
    if name in ("examples", "ops", "passes", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
