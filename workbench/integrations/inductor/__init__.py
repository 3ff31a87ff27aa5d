"""Watching a real `torch.compile`. Inductor is slow to import, so it loads on first use."""

from workbench.api.recording import CompiledGraphs
from workbench.integrations.inductor.entry import debug_compile

__all__ = ["CompiledGraphs", "debug_compile"]
