"""Copies of the user's tensors, which are all that a watch runs anything on."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench import _torch
from workbench.tensors.storage import Copier, same_bytes


class Copies:
    """Copies of tensors as they are now. A storage that has not changed is copied only once."""

    def __init__(self) -> None:
        self._latest = WeakIdKeyDictionary()  # Weak both ways: a copy lives while a call needs it.

    def copier(self) -> Callable[[Tensor], Tensor]:
        """A copy function. Its copies share storage as the originals do, and need no gradient."""
        copy, seen = Copier(self._storage), dict[int, tuple[Tensor, Tensor]]()

        def copied(tensor: Tensor) -> Tensor:
            if id(tensor) not in seen:
                with _torch.modes_off(), torch.inference_mode(False), torch.no_grad():
                    # A packed weight does not survive being copied.
                    made = tensor if tensor.is_mkldnn else copy(tensor.detach())
                seen[id(tensor)] = tensor, made
            return seen[id(tensor)][1]

        return copied

    def of(self, value: Any) -> Any:
        """A value with its tensors copied. It enters only plain containers, to run no user code."""
        copy = self.copier()

        def copied(item: Any) -> Any:
            if type(item) in (tuple, list):
                return type(item)(map(copied, item))
            if type(item) is dict:
                return {key: copied(part) for key, part in item.items()}
            return copy(item) if isinstance(item, Tensor) and has_own_data(item) else item

        return copied(value)

    def _storage(self, data: Tensor) -> Tensor:
        storage = _torch.storage_of(data)
        known = self._latest[storage]() if storage in self._latest else None
        if known is not None and same_bytes(copy := data.new_empty(0).set_(known), data):
            return copy
        copy = data.clone()
        self._latest[storage] = weakref.ref(copy.untyped_storage())
        return copy


def has_own_data(tensor: Tensor) -> bool:
    return not (_torch.is_wrapper(tensor) or isinstance(tensor, _torch.FakeTensor))
