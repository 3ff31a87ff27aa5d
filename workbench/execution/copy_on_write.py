"""Letting an operator write to copy-on-write stand-ins, and finding out whether it did."""

from collections.abc import Collection, Iterable
from functools import partial

from torch import Tensor

from workbench import _torch
from workbench.execution.live_values import LiveValues
from workbench.tensors.storage import Block, Copier, Pool, rebase, same_bytes
from workbench.tensors.values import has_storage, storage_id

_MOST_WRITERS = 7  # How many earlier writers of a storage are remembered.


def _stand_in(certain: Collection[int], data: Tensor) -> Tensor:
    """What is sure to be written may also be resized, which a shared storage does not survive."""
    return data.clone() if storage_id(data) in certain else _torch.copy_on_write(data)


class CopyOnWrite:
    """Private copies of the storages that one call is certain to write to, or may."""

    def __init__(self, certain: Iterable[Tensor], possible: Iterable[Tensor]) -> None:
        self._certain = {storage_id(tensor): tensor for tensor in certain}
        self._covered = self._certain.keys() | {storage_id(tensor) for tensor in possible}
        self._copier = Copier(partial(_stand_in, self._certain.keys()))
        self._homes: dict[int, Tensor] = {}  # Stand-in storage -> where its tensors end up.
        self._settled: dict[int, tuple[Tensor, Tensor]] = {}
        self.written: dict[int, Block] = {}

    def cover(self, tensor: Tensor) -> Tensor:
        return self._copier(tensor) if storage_id(tensor) in self._covered else tensor

    def commit(self, writer: str, memory: LiveValues, pool: Pool) -> None:
        """Show the writes to every live alias."""
        for storage, (original, stand_in) in self._copier.storages.items():
            if storage in self._certain or not same_bytes(original, stand_in):
                self.written[storage] = pool.claim(Block(stand_in))
            home = self.written[storage].tensor if storage in self.written else original
            self._homes[storage_id(stand_in)] = home
        for storage, tensor in self._certain.items():
            if not has_storage(tensor):
                self.written[storage] = Block(self._copier(tensor))
        for storage, block in self.written.items():
            memory.move(storage, lambda tensor: self.settle(self._copier(tensor)))
            earlier = memory.writers.get(storage, ())[-_MOST_WRITERS:]
            memory.writers[block.id] = (*earlier, writer)

    def settle(self, tensor: Tensor) -> Tensor:
        """Take a tensor off its stand-in storage."""
        home = self._homes.get(storage_id(tensor))
        if home is None:
            return tensor
        if id(tensor) not in self._settled:
            self._settled[id(tensor)] = tensor, rebase(tensor, home)
        return self._settled[id(tensor)][1]
