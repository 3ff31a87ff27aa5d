"""What a compiler leaves in a graph in the place of nodes that it has taken over."""

from typing import Any


def is_delegate(attribute: Any) -> bool:
    """Whether it is a subgraph that has been compiled for a backend."""
    return all(hasattr(type(attribute), name) for name in ("processed_bytes", "original_module"))


def is_stand_in(target: Any) -> bool:
    """Whether it is a compiler's own function, which has been taught to run on tensors."""
    return hasattr(target, "replaced_nodes")
