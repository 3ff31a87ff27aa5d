"""The live values of a run.

No storage is ever written to. An operator that writes gets a copy, and every live tensor on the
old storage then moves to that copy. Aliases see the write as they would in torch, while weights,
inputs, recorded values and values shared with other stages stay as they were.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from workbench.graph.run import Whereabouts
from workbench.tensors.values import identity, map_tensors, storage_id, tensors_in


class LiveValues:
    """The live values of a run, indexed by the storages that they lie on."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Any] = {}
        self.identities: dict[Hashable, Hashable] = {}
        self.storages: dict[Hashable, list[int]] = {}
        self.writers: dict[int, tuple[str, ...]] = {}  # By storage, in order.
        self._holders: dict[int, set[Hashable]] = defaultdict(set)

    def store(self, name: Hashable, value: Any, known: Whereabouts | None = None) -> None:
        """`known` is what `whereabouts` gave for this very value, which saves asking torch."""
        self.release(name)
        self.values[name] = value
        known = known or (identity(value), [storage_id(tensor) for tensor in tensors_in(value)])
        self.identities[name], self.storages[name] = known
        for storage in known[1]:
            self._holders[storage].add(name)

    def whereabouts(self, name: Hashable) -> Whereabouts:
        return self.identities[name], self.storages[name]

    def release(self, name: Hashable) -> None:
        if name in self.values:
            for storage in self.storages.pop(name):
                self._holders[storage].discard(name)
            del self.values[name], self.identities[name]

    def move(self, storage: int, moved: Callable[[Tensor], Tensor]) -> None:
        """Replace every live tensor on a storage."""

        def move_one(tensor: Tensor) -> Tensor:
            return moved(tensor) if storage_id(tensor) == storage else tensor

        for name in list(self._holders[storage]):
            self.store(name, map_tensors(move_one, self.values[name]))

    def writers_seen_by(self, name: Hashable) -> list[str]:
        return [w for storage in self.storages[name] for w in self.writers.get(storage, ())]
