"""The name under which saved repros import what XNNPACK's fused activations compute."""

from workbench.graph.dialects import fused_activation

__all__ = ["fused_activation"]
