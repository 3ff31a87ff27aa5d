"""Find the pass and the node that break a PyTorch model, and why."""

from workbench.core.errors import WorkbenchError
from workbench.core.finding import Finding
from workbench.entry import debug, trace, unfinished
from workbench.lowering import Lowering
from workbench.stage import Stage
from workbench.views.diff import Diff
from workbench.views.memory import explain_view

__all__ = [
    "Diff",
    "Finding",
    "Lowering",
    "Stage",
    "WorkbenchError",
    "debug",
    "explain_view",
    "trace",
    "unfinished",
]
