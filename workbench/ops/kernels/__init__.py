"""One module for each operator's kernels, and the helpers that only it uses."""

from workbench.ops.kernels import resize, to_layout

__all__ = ["resize", "to_layout"]
