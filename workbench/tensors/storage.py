"""Copying and comparing whole storages, which keeps strides, offsets and aliasing as they are."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

import torch
from torch import Tensor

from workbench import _torch
from workbench._torch.batching import is_batched
from workbench._torch.subclasses import inner_tensors, map_inner
from workbench.tensors.nested import is_jagged
from workbench.tensors.values import has_storage, storage_id

_SAMPLED_BYTES = 48
# Sparse or constant tensors share fingerprints, and each candidate costs a full comparison.
_MOST_CANDIDATES = 4


def whole_storage(tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A flat tensor over all of a tensor's storage."""
    storage = _torch.storage_of(tensor)
    flat = torch.empty(0, dtype=dtype, device=tensor.device)
    return flat.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def rebase(tensor: Tensor, onto: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The same shape, strides and offset over another tensor's storage."""
    if tensor.is_nested:
        if not is_jagged(tensor):
            buffer = whole_storage(onto, dtype or tensor.dtype)
            return _torch.nested_from(buffer, *_torch.nested_parts(tensor))
        return _torch.jagged_like(tensor, rebase(_torch.jagged_parts(tensor)[0], onto, dtype))
    result = torch.empty(0, dtype=dtype or tensor.dtype, device=onto.device)
    result.set_(_torch.storage_of(onto), tensor.storage_offset(), tensor.shape, tensor.stride())
    _torch.share_ragged_size(result, tensor)
    return _torch.with_flags(result, tensor.is_conj(), tensor.is_neg())


def same_bytes(a: Tensor, b: Tensor) -> bool:
    """Compare two results of `whole_storage`. Meta storages hold nothing that could differ."""
    if a.shape != b.shape or a.device != b.device:
        return False
    if a.is_meta or _torch.same_memory(a, b):
        return True
    if a.numel() % 8 == 0 and a.numel():
        a, b = a.view(torch.int64), b.view(torch.int64)
    return torch.equal(a, b)


class Copier:
    """A map from tensors to copies that share storage among themselves as the originals do."""

    def __init__(self, copy_storage: Callable[[Tensor], Tensor] = _torch.copy_on_write) -> None:
        self._copy_storage = copy_storage
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._originals: dict[int, Tensor] = {}
        self.storages: dict[int, tuple[Tensor, Tensor]] = {}  # id -> (original, copy)

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            made = self._copy(tensor)
            self._copies[id(tensor)], self._originals[id(made)] = (tensor, made), tensor
        return self._copies[id(tensor)][1]

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        return self._copies[id(tensor)][1] if id(tensor) in self._copies else None

    def original_of(self, made: Tensor) -> Tensor | None:
        return self._originals.get(id(made))

    def _copy(self, tensor: Tensor) -> Tensor:
        if is_batched(tensor):  # It means something only inside its own vmap.
            return tensor
        if has_storage(tensor):
            key = storage_id(tensor)
            if key not in self.storages:
                original = whole_storage(tensor)
                self.storages[key] = original, self._copy_storage(original)
            result = rebase(tensor, self.storages[key][1])
        elif inner_tensors(tensor):
            result = map_inner(self, tensor)
        elif isinstance(tensor, torch.nn.Parameter):
            return copy.deepcopy(tensor)
        else:
            return tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(result, tensor.requires_grad)
        return result.requires_grad_() if tensor.requires_grad else result


class Block:
    """A storage that will never be written to again."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        storage = _torch.storage_of(tensor) if has_storage(tensor) else None
        self.id = id(tensor) if storage is None else _torch.storage_address(tensor)
        self.size = 0 if storage is None else storage.nbytes()

    @cached_property
    def data(self) -> Tensor:
        return whole_storage(self.tensor)

    @cached_property
    def fingerprint(self) -> Hashable:
        step = (self.size // _SAMPLED_BYTES) | 1  # Odd, to land on every byte of a number.
        return bytes(self.data[::step].tolist())


class Pool:
    """The blocks of earlier runs or snapshots, to be found by their bytes.

    A block is handed out once. Handing it to two owners would make them aliases.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.claimed: set[int] = set()
        self._blocks = blocks
        self._by_fingerprint: dict[int, dict[Hashable, list[Block]]] = {}

    @cached_property
    def _by_size(self) -> dict[int, list[Block]]:
        found = defaultdict(list)
        for block in self._blocks:
            found[block.size].append(block)
        return found

    def claim(self, block: Block) -> Block:
        """Take an unclaimed block with the same bytes, or else the given one."""
        candidates = [old for old in self._alike(block) if old.id not in self.claimed]
        equal = (old for old in candidates[:_MOST_CANDIDATES] if same_bytes(old.data, block.data))
        chosen = next(equal, block)
        self.claimed.add(chosen.id)
        return chosen

    def _alike(self, block: Block) -> list[Block]:
        if not block.size or block.size not in self._by_size or block.tensor.is_meta:
            return []
        if block.size not in self._by_fingerprint:
            index = self._by_fingerprint[block.size] = defaultdict(list)
            for old in self._by_size[block.size]:
                if not old.tensor.is_meta:
                    index[old.fingerprint].append(old)
        return self._by_fingerprint[block.size].get(block.fingerprint, [])
