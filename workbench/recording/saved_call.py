"""A call with the state that it can reach, saved so that it can be made again on copies."""

import contextlib
import copy
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench import _torch
from workbench.recording.reachable import NotRepeatable, Reach
from workbench.tensors.storage import Copier, same_bytes, whole_storage
from workbench.tensors.values import is_plain

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.ndarray)


class Copies:
    """Copies of tensors as they are now. A storage that has not changed is copied only once."""

    def __init__(self) -> None:
        self._latest = WeakIdKeyDictionary()

    def copier(self) -> Callable[[Tensor], Tensor]:
        """Its copies share storage as the originals do, and have no gradients."""
        copy_, seen = Copier(self._storage), dict[int, tuple[Tensor, Tensor]]()

        def copied(tensor: Tensor) -> Tensor:
            if id(tensor) not in seen:
                with _torch.modes_off(), torch.inference_mode(False), torch.no_grad():
                    # A packed weight does not survive being copied.
                    seen[id(tensor)] = (
                        tensor,
                        tensor if tensor.is_mkldnn else copy_(tensor.detach()),
                    )
            return seen[id(tensor)][1]

        return copied

    def _storage(self, data: Tensor) -> Tensor:
        storage = _torch.storage_of(data)
        if storage not in self._latest or not same_bytes(self._latest[storage], data):
            self._latest[storage] = data.clone()
        return self._latest[storage]


class _Computed(torch.autograd.Function):
    """The identity, for a copy that must be no leaf, so that it may be written to."""

    @staticmethod
    def forward(_: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


class SavedCall:
    """A function and its arguments, with the state that they can reach, as they are now."""

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], copies: Copies
    ) -> None:
        self.function, self.args, self.kwargs = function, args, dict(kwargs)
        self._names = _parameter_names(function, len(args))
        self.reach = reach = self.reach_from(args, self.kwargs)
        if reach.iterators:
            raise NotRepeatable(f"may use up the iterator `{reach.iterators[0]}`")
        tensors = {id(t): t for t in reach.tensors.values()}
        if any(nn.parameter.is_lazy(t) for t in tensors.values()):
            raise NotRepeatable("initialises lazy parameters")
        if not all(map(has_own_data, tensors.values())):
            raise NotRepeatable("is being traced or transformed, so its tensors hold no data")
        tensors |= {id(base): base for t in tensors.values() if (base := _base_of(t)) is not None}
        copier = copies.copier()
        self._saved = {key: _SavedTensor(tensor, copier(tensor)) for key, tensor in tensors.items()}
        self.devices = list({tensor.device for tensor in tensors.values()})
        self.before = {path: self._saved[id(t)].data for path, t in reach.tensors.items()}
        self._generators = {
            id(item): _fresh(item)
            for item in (*args, *(item for holder in reach.holders for _, item in holder.content))
            if isinstance(item, (torch.Generator, *_GENERATORS))
        }

    def reach_from(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reach:
        named = dict(zip(self._names, args, strict=True))
        return Reach(
            {**named, **kwargs, "self": named.get("self", self.function), "": self.function}
        )

    def is_argument(self, path: str) -> bool:
        return path in self._names or path in self.kwargs

    def loan(self) -> "CallCopies":
        return CallCopies(self, self._saved, self._generators)


def has_own_data(tensor: Tensor) -> bool:
    return not (_torch.is_wrapper(tensor) or isinstance(tensor, _torch.FakeTensor))


def _fresh(generator: Any) -> Any:
    is_torch = isinstance(generator, torch.Generator)
    return generator.clone_state() if is_torch else copy.deepcopy(generator)


def _parameter_names(function: Any, count: int) -> list[str]:
    owner = getattr(function, "__self__", function)
    is_module_call = isinstance(owner, nn.Module) and (
        owner is function or function.__name__.endswith("call_impl")
    )
    code = getattr(inspect.unwrap(owner.forward if is_module_call else function), "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    names = (
        names[1:] if (is_module_call or inspect.ismethod(function)) and "self" in names else names
    )
    return [*names[:count], *(f"args[{i}]" for i in range(len(names), count))]


def _base_of(tensor: Tensor) -> Tensor | None:
    """A view stays one, since AOTAutograd compiles overlapping inputs by way of their base."""
    base = _torch.view_base(tensor)
    if base is None or not (is_plain(tensor) and is_plain(base)) or base.dtype != tensor.dtype:
        return None
    follows = base.requires_grad == tensor.requires_grad and not (
        tensor.requires_grad and tensor.is_leaf
    )
    return base if follows and not (tensor.is_conj() or tensor.is_neg()) else None


class _SavedTensor:
    """A tensor's value, and its place in autograd."""

    def __init__(self, tensor: Tensor, data: Tensor) -> None:
        self.original, self.data, self.base = tensor, data, _base_of(tensor)
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.grad = tensor.grad if tensor.is_leaf else None


class CallCopies:
    """One set of copies of a saved call's tensors, which a run may ruin."""

    def __init__(
        self, call: SavedCall, saved: dict[int, _SavedTensor], generators: dict[int, Any]
    ) -> None:
        self._call, self._saved, self._copier = call, saved, Copier()
        self._lent: dict[int, Any] = {key: _fresh(item) for key, item in generators.items()}
        with torch.inference_mode(False), torch.enable_grad():
            self.anchor = torch.zeros((), requires_grad=True)  # Below all that is no leaf.
            self.args, self.kwargs = self._lend(call.args), self._lend(call.kwargs)
            self.tensors = {path: self._lend(t) for path, t in call.reach.tensors.items()}
            self._contents = [
                [(self._lend(key), self._lend(item)) for key, item in holder.content]
                for holder in call.reach.holders
            ]
        self.kwargs = {name: self._lend(item) for name, item in call.kwargs.items()}

    @property
    def leaves(self) -> list[Tensor]:
        """Those that every gradient comes down to."""
        lent = self.tensors.values()
        return [self.anchor, *(t for t in lent if t.requires_grad and t.is_leaf)]

    def _lend(self, item: Any) -> Any:
        if id(item) in self._saved and id(item) not in self._lent:
            self._lent[id(item)] = self._copy(self._saved[id(item)])
        if isinstance(item, tuple):
            parts = list(map(self._lend, item))
            if any(new is not old for new, old in zip(parts, item, strict=True)):
                return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
        return self._lent.get(id(item), item)

    def _copy(self, saved: _SavedTensor) -> Tensor:
        data = saved.data
        if saved.base is not None:
            base = self._lend(saved.base)
            tensor = base.as_strided(data.shape, data.stride(), data.storage_offset())
        elif saved.requires_grad and not saved.is_leaf:
            tensor = _Computed.apply(self.anchor, [self._copier(data)])
        elif isinstance(saved.original, nn.Parameter):
            tensor = nn.Parameter(self._copier(data), saved.requires_grad)
        else:
            tensor = self._copier(data).requires_grad_(saved.requires_grad)
        if saved.grad is not None:
            tensor.grad = self._lend(saved.grad)
        if is_plain(tensor):  # Such as the marks of `mark_dynamic`.
            vars(tensor).update(vars(saved.original))
        return tensor

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the copies where the originals are. Afterwards all is as it was before the block."""
        holders = self._call.reach.holders
        present = [holder.read() for holder in holders]
        try:
            for holder, content in zip(holders, self._contents, strict=True):
                holder.write(content)
            yield
        finally:
            self._contents = [holder.read() for holder in holders]  # A backward pass may follow.
            for holder, content in zip(holders, present, strict=True):
                holder.write(content)

    def undo_stray_writes(self) -> bool:
        """For a run made right after saving: whether it reached an original by another way."""
        strays = [
            saved
            for saved in self._saved.values()
            if is_plain(saved.original)
            and not same_bytes(whole_storage(saved.original), whole_storage(saved.data))
        ]
        for saved in strays:
            with torch.inference_mode(saved.original.is_inference()):
                whole_storage(saved.original).copy_(whole_storage(saved.data))
        return bool(strays)
