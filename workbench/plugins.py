"""The public names that an integration is written with. docs/integrations/plugins.md is a guide."""

from workbench.api.registry import Integration
from workbench.errors import WorkbenchError, deliberate
from workbench.graph.dialects import DialectNames
from workbench.graph.subgraph import dynamic_shapes
from workbench.investigate.repro.compiler_case import CompilerCall
from workbench.investigate.repro.python_source import Constructed
from workbench.recording.passes.conventions import lossy
from workbench.recording.passes.decompose import may_decompose
from workbench.results.generated import Kernel
from workbench.watching.compiled_model import Intermediate, LoadedModel
from workbench.watching.dialect import Dialect
from workbench.watching.following import EmittedModel, FollowedGraph
from workbench.watching.hooks import Hooks
from workbench.watching.managers import debug_watched

__all__ = [
    "CompilerCall",
    "Constructed",
    "Dialect",
    "DialectNames",
    "EmittedModel",
    "FollowedGraph",
    "Hooks",
    "Integration",
    "Intermediate",
    "Kernel",
    "LoadedModel",
    "WorkbenchError",
    "debug_watched",
    "deliberate",
    "dynamic_shapes",
    "lossy",
    "may_decompose",
]
