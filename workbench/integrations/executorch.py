"""What ExecuTorch's passes take for granted. Importing this does not import ExecuTorch."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from workbench.graph.overrides import run_as
from workbench.recording.passes.conventions import LIFTED_RULES


def is_export_pass(function: Any) -> bool:
    pass_base = sys.modules.get("executorch.exir.pass_base")
    inner = inspect.unwrap(function)
    kind = inner if isinstance(inner, type) else type(inner)
    return pass_base is not None and issubclass(kind, pass_base.ExportPass)


def fused_activation(bounds: Any, op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """XNNPACK clamps the result to the bounds that `FuseActivationPass` leaves in `meta`."""
    return op(*args, **kwargs).clamp(float(bounds.output_min), float(bounds.output_max))


def register() -> None:
    LIFTED_RULES.append(is_export_pass)
    run_as("XNN_FUSED_ACTIVATION", fused_activation)
