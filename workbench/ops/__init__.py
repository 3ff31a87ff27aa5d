"""Operators that the passes lower to, registered under `torch.ops.workbench`."""

from workbench.ops import schemas  # noqa: F401  (Importing registers them.)

# isort: split
from workbench.ops import kernels  # noqa: F401
from workbench.ops.functions import resize, to_layout

__all__ = ["resize", "to_layout"]
