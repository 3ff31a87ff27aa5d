"""The public names that an integration is written with. docs/integrations/plugins.md is a guide."""

from workbench.api.registry import Integration
from workbench.errors import WorkbenchError
from workbench.investigate.repro.compiler_case import CompilerCall
from workbench.recording.passes.conventions import lossy
from workbench.results.generated import Kernel
from workbench.watching.compiled_model import LoadedModel
from workbench.watching.following import EmittedModel, FollowedGraph
from workbench.watching.hooks import Hooks

__all__ = [
    "CompilerCall",
    "EmittedModel",
    "FollowedGraph",
    "Hooks",
    "Integration",
    "Kernel",
    "LoadedModel",
    "WorkbenchError",
    "lossy",
]
