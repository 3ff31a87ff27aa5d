"""What a compiler leaves in a graph in the place of the nodes that it has taken over."""

import sys
from dataclasses import dataclass
from typing import Any

# The names of operators, which integrations add: those that turn a seed into random numbers without
# torch's generator, and those that take such seeds from torch's generator.
FROM_SEED: set[str] = set()
SEED_DRAWS: set[str] = set()


@dataclass(frozen=True)
class DialectNames:
    """What a dialect has of its own, by full name, so that nothing has to be imported.

    Args:
        title: Its name in messages.
        package: What a user imports to get it.
        wrappers: The module whose `ops.PREFIX.library.operator` wrap torch's operators.
        prefixes: Those that it has. A wrapper's class lies in a package of that name beside it.
        functions: Plain functions that its graphs call, and that a file may call too.
        twins: Libraries in which it registers ATen operators again, on demand.
        lifted_passes: Classes of passes that expect weights as placeholders.
    """

    title: str
    package: str
    wrappers: str = ""
    prefixes: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()
    twins: tuple[str, ...] = ()
    lifted_passes: tuple[str, ...] = ()


NAMES: dict[str, DialectNames] = {}  # By integration.


def if_imported(full_name: str) -> Any:
    """A member of a module, or None."""
    module, _, name = full_name.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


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
