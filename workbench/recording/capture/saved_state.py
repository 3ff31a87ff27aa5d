"""Running the user's own model and leaving no mark on it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from workbench import _torch
from workbench.graph.modules import named_tensors
from workbench.tensors.storage import Copier, same_bytes, whole_storage
from workbench.tensors.values import is_plain, storage_id


class SavedState:
    """A model's state as it was first seen: the one real copy of the weights, which stages share.

    Copy-on-write cannot share memory with the user's tensors: mapped files do not allow it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._copier = Copier(Tensor.clone)
        self._stand_ins: set[int] = set()  # Storages of ours that export was shown.
        self._watched: dict[int, tuple[Tensor, Tensor]] = {}
        for tensor in named_tensors(model).values():
            self.keep(tensor)

    def keep(self, tensor: Tensor) -> Tensor:
        """A tensor's value as first seen. From now on, writes to it are undone."""
        if storage_id(tensor) in self._stand_ins:
            return tensor
        if id(tensor) not in self._watched:
            self._watched[id(tensor)] = tensor, tensor.data
        return self._copier(tensor)

    def keep_any(self, value: Any) -> Any:
        """Like `keep`, and also for a generator that the model uses without holding it."""
        if isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
            return value.clone_state()
        return self.keep(value) if isinstance(value, Tensor) else value

    def replace_inference_tensors(self) -> None:
        """They cannot be traced. Restoring the attributes brings them back."""
        for path, tensor in named_tensors(self._model).items():
            if tensor.is_inference():
                owner, _, name = path.rpartition(".")
                kept = self.keep(tensor)
                self._stand_ins.add(storage_id(kept))
                setattr(self._model.get_submodule(owner), name, kept)

    def original_of(self, kept: Tensor) -> Tensor | None:
        return self._copier.original_of(kept)

    def is_intact(self, tensor: Tensor) -> bool:
        pair = self._copier.storages.get(storage_id(tensor))
        return pair is not None and same_bytes(*pair)

    @contextlib.contextmanager
    def attributes_restored(self) -> Iterator[None]:
        saved: dict[int, tuple[Any, Any]] = {}
        _save(self._model, saved)
        try:
            yield
        finally:
            for holder, content in saved.values():
                if isinstance(holder, torch.Generator):
                    holder.set_state(content)
                elif isinstance(holder, list):
                    holder[:] = content
                else:
                    holder.clear()
                    holder.update(content)

    @contextlib.contextmanager
    def everything_restored(self) -> Iterator[None]:
        watched = [tensor for tensor, _ in self._watched.values()]
        # A model that was built in inference mode can write to its state only there.
        inference = any(tensor.is_inference() for tensor in watched)
        mode = torch.inference_mode() if inference else contextlib.nullcontext()
        with self.attributes_restored(), _torch.version_kept(watched), mode:
            try:
                yield
            finally:
                self._restore_tensors()
                for generator, state in self._generators:
                    generator.set_state(state)

    def _restore_tensors(self) -> None:
        for tensor, data in self._watched.values():
            if is_plain(tensor) and not tensor.is_meta and not tensor.is_set_to(data):
                tensor.data = data
        for live, saved in self._copier.storages.values():
            if not same_bytes(live, saved):
                whole_storage(live)[: len(saved)].copy_(saved)


def _save(value: Any, saved: dict[int, tuple[Any, Any]]) -> None:
    if isinstance(value, nn.Module):
        value = vars(value)
    if id(value) in saved:
        return
    if isinstance(value, torch.Generator):
        saved[id(value)] = value, value.get_state()
    elif isinstance(value, (dict, list, set, tuple)):
        is_dict = isinstance(value, dict)
        if type(value).__module__ in ("builtins", "collections") and not isinstance(value, tuple):
            saved[id(value)] = value, dict(value) if is_dict else list(value)
        for item in value.values() if isinstance(value, dict) else value:
            _save(item, saved)
