"""What a compiler leaves in a graph in the place of the nodes that it has taken over."""

from typing import Any

# The names of operators, which integrations add: those that turn a seed into random numbers without
# torch's generator, and those that take such seeds from torch's generator.
FROM_SEED: set[str] = set()
SEED_DRAWS: set[str] = set()


def is_delegate(attribute: Any) -> bool:
    """Whether it is a subgraph that has been compiled for a backend."""
    return all(hasattr(type(attribute), name) for name in ("processed_bytes", "original_module"))


def is_stand_in(target: Any) -> bool:
    """Whether it is a compiler's own function, which has been taught to run on tensors."""
    return hasattr(target, "replaced_nodes")


def computes_draws(target: Any) -> bool:
    return _name(target) in FROM_SEED


def draws_seeds(target: Any) -> bool:
    return _name(target) in SEED_DRAWS


def _name(target: Any) -> str:
    """Without the overload."""
    return getattr(target, "__name__", "").partition(".")[0]
