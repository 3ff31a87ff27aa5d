"""Running the user's own model and leaving no mark on it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workbench import _torch
from workbench.errors import called_by_foreign_code
from workbench.graph.modules import named_tensors
from workbench.recording.capture.objects import parts_of, set_parts
from workbench.tensors.storage import Copier, same_bytes, whole_storage
from workbench.tensors.values import is_plain, storage_id


class Attributes:
    """The contents of every module, container and object that can be reached from some roots."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}

    def save(self, root: Any) -> list[Tensor]:
        """Returns the tensors that were found. What was saved before stays as it was then."""
        pending, tensors, seen = [root], [], set[int]()
        while pending:
            item = pending.pop()
            item = vars(item) if isinstance(item, nn.Module) else item
            if isinstance(item, Tensor):
                tensors.append(item)
            elif id(item) in self._saved or id(item) in seen:
                continue
            elif isinstance(item, torch.Generator):
                self._saved[id(item)] = item, item.get_state()
            elif isinstance(item, set):
                self._saved[id(item)] = item, set(item)
            elif (parts := parts_of(item)) is not None:
                pending += parts.values()
                if isinstance(item, tuple):
                    seen.add(id(item))
                else:
                    self._saved[id(item)] = item, parts
        return tensors

    def restore(self) -> None:
        for holder, content in self._saved.values():
            if isinstance(holder, torch.Generator):
                holder.set_state(content)
            elif isinstance(holder, set):
                holder.intersection_update(content)
                holder.update(content)
            elif not _same_parts(parts_of(holder) or {}, content):
                set_parts(holder, content)


def _same_parts(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    pairs = zip(a.items(), b.items(), strict=False)
    return len(a) == len(b) and all(
        x is y and (k is m or (isinstance(k, (str, int)) and k == m)) for (k, x), (m, y) in pairs
    )


class SavedState:
    """A model's state as it was first seen: the one real copy of the weights, which stages share.

    Copy-on-write cannot share memory with the user's tensors: mapped files do not allow it.
    `earlier` is the same model's, and lends its copies of all that has not changed since.
    """

    def __init__(self, model: nn.Module, earlier: "SavedState | None" = None) -> None:
        self._model = model
        self._earlier = earlier._copier.storages if earlier else {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._copier: Copier = Copier(self._copy_storage)
        self._stand_ins: set[int] = set()  # Storages of ours that export was shown.
        self._watched: dict[int, tuple[Tensor, Tensor]] = {}
        self._grads: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._attributes = Attributes()
        for tensor in named_tensors(model).values():
            self.keep(tensor)
        self.watch(model)

    def _copy_storage(self, data: Tensor) -> Tensor:
        _, known = self._earlier.get(storage_id(data), (None, None))
        if known is not None and same_bytes(data, known):
            return known
        return _torch.clone_bytes(data)

    def watch(self, holder: Any) -> None:
        """Make what an object holds part of the state."""
        self._keep_plain(self._attributes.save(holder))

    def _keep_plain(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if is_plain(_torch.local_tensor(tensor)):
                self.keep(tensor)

    def keep(self, tensor: Tensor) -> Tensor:
        """A tensor's value as first seen. From now on, writes to it and its `.grad` are undone."""
        shard = _torch.local_tensor(tensor)
        if storage_id(shard) in self._stand_ins:
            return tensor
        if id(tensor) not in self._grads and tensor.is_leaf:
            self._grads[id(tensor)] = tensor, tensor.grad
            if tensor.grad is not None:
                self.keep(tensor.grad)
        if id(shard) not in self._watched:
            self._watched[id(shard)] = shard, shard.data
        return self._copier(shard)

    def keep_any(self, value: Any) -> Any:
        """Like `keep`, and also for a generator that the model uses without holding it."""
        if isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
            return value.clone_state()
        return self.keep(value) if isinstance(value, Tensor) else value

    def replace_inference_tensors(self) -> None:
        """Swap inference tensors, which cannot be traced, for copies until the next restore."""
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
        attributes = Attributes()
        attributes.save(self._model)

        @called_by_foreign_code
        def save_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            self._keep_plain(attributes.save(optimizer))

        try:
            with register_optimizer_step_pre_hook(save_optimizer):
                yield
        finally:
            attributes.restore()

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

    def restore(self) -> None:
        """Put the model into this state."""
        self._attributes.restore()
        self._restore_tensors()

    def _restore_tensors(self) -> None:
        for tensor, data in self._watched.values():
            if is_plain(tensor) and not tensor.is_meta and not tensor.is_set_to(data):
                tensor.data = data
        for tensor, grad in self._grads.values():
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
        for live, saved in self._copier.storages.values():
            if not same_bytes(live, saved):
                whole_storage(live)[: len(saved)].copy_(saved)
        for generator, state in self._generators:
            generator.set_state(state)
