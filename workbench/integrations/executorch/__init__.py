"""Watching ExecuTorch, from `to_edge` through each delegate to the runtime."""

from workbench.graph.dialects import fused_activation  # Saved repros import it from here.
from workbench.integrations.executorch.hooks import hooks

__all__ = ["fused_activation", "hooks"]
