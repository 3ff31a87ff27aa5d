"""Find the pass and the node that break a PyTorch model, and why.

PYTEST_DONT_REWRITE: or pytest warns whenever it starts after this package, which has a plugin.
"""

import importlib
from types import ModuleType

from workbench.api.comparing import compare
from workbench.api.entry import debug, trace, unfinished
from workbench.api.loading import load
from workbench.api.objects.fix import Fix
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.api.objects.stage import Stage
from workbench.api.ranks import debug_ranks
from workbench.api.registry import Integration
from workbench.checks.legality import supported_operators, verified_by
from workbench.errors import WorkbenchError
from workbench.fuzzing.entry import fuzz
from workbench.graph.overrides import run_as
from workbench.integrations.inductor.entry import debug_compile
from workbench.integrations.quantization import quantization_passes
from workbench.investigate.repro.repro import Repro
from workbench.recording.backend import backend
from workbench.recording.capture.sequence import Call
from workbench.recording.passes.conventions import lossy
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.views.diff import Diff
from workbench.views.dispatch import dispatch_table
from workbench.views.memory import explain_view
from workbench.watching.following import follow
from workbench.watching.magic import load_ipython_extension
from workbench.watching.watch import watch

__all__ = [
    "Call",
    "Diff",
    "Finding",
    "Fix",
    "Integration",
    "Lowering",
    "Probe",
    "Recording",
    "Repro",
    "Stage",
    "WorkbenchError",
    "backend",
    "compare",
    "debug",
    "debug_compile",
    "debug_ranks",
    "dispatch_table",
    "explain_view",
    "follow",
    "fuzz",
    "load",
    "load_ipython_extension",
    "lossy",
    "quantization_passes",
    "run_as",
    "supported_operators",
    "trace",
    "unfinished",
    "verified_by",
    "watch",
]


def __getattr__(name: str) -> ModuleType:
    """The engine needs none of these, and `ops` registers operators, so they load on first use."""
    if name in ("examples", "ops", "passes", "plugins", "puzzles", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
