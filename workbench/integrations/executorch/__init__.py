"""Watching ExecuTorch, from `to_edge` through each delegate to the runtime."""

from workbench.api.registry import Integration
from workbench.integrations.executorch.dialect import fused_activation, to_edge
from workbench.integrations.executorch.hooks import HOOKS
from workbench.integrations.executorch.managers import debug_manager
from workbench.integrations.executorch.repro import CALL

__all__ = ["INTEGRATION", "fused_activation"]  # Repros call `fused_activation` by this name.

INTEGRATION = Integration(
    "executorch",
    HOOKS,
    run_as={"XNN_FUSED_ACTIVATION": fused_activation},
    debug_manager=debug_manager,
    to_dialect=to_edge,
    repro=CALL,
)
