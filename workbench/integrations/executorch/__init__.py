"""Watching ExecuTorch, from `to_edge` through each delegate to the runtime."""

from collections.abc import Mapping
from typing import Any

from workbench.integrations.executorch.dialect import Edge, fused_activation, to_edge
from workbench.integrations.executorch.hooks import HOOKS
from workbench.integrations.executorch.managers import runner_of
from workbench.integrations.executorch.repro import CALL
from workbench.plugins import DialectNames, Integration, debug_watched

__all__ = ["INTEGRATION", "fused_activation"]  # Repros call `fused_activation` by this name.


def _debug_manager(given: Mapping[str, Any]) -> Any:
    run = runner_of(given["passes"])
    return run and debug_watched(INTEGRATION, run, given)


INTEGRATION = Integration(
    "executorch",
    HOOKS,
    # Edge operators copy where ATen's give views, and the runtime lays out its own memory.
    waive=("strides", "aliasing", "metadata"),
    run_as={"XNN_FUSED_ACTIVATION": fused_activation},
    dialect=Edge,
    names=DialectNames(
        "ExecuTorch",
        "executorch.exir",
        wrappers="executorch.exir.dialects._ops",
        prefixes=("edge", "backend"),
        functions=tuple(f"executorch.exir.memory.{name}" for name in ("alloc", "view", "free")),
        twins=("EDGE_DO_NOT_DECOMP",),
        lifted_passes=("executorch.exir.pass_base.ExportPass",),
    ),
    repro=CALL,
    debug_manager=_debug_manager,
    to_dialect=to_edge,
)
