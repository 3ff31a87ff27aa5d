"""Where a `repro.py` that version 0.1.0 saved looks for the override of a packed linear layer."""

from workbench.graph.dialects import _unpacked_linear

__all__ = ["_unpacked_linear"]
