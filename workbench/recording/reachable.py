"""All that a call can read and write, saved so that the call can be made again on copies."""

import argparse
import contextlib
import copy
import functools
import inspect
import random
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench import _torch
from workbench.graph.places import is_user_file
from workbench.tensors.storage import Copier, same_bytes, whole_storage
from workbench.tensors.values import is_plain

PLAIN_VALUES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.ndarray)
_OPEN_CLASSES = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.distributions.Distribution,
    SimpleNamespace,
    argparse.Namespace,
)
_CLOSED_PACKAGES = {*sys.stdlib_module_names, "torch", "workbench", "_pytest", "IPython", "tqdm"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_MOST_OBJECTS = 300_000
_ABSENT = object()


class NotRepeatable(Exception):
    """The reason why a call cannot be made a second time. It completes "the call…"."""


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


class _Holder:
    """A container or a namespace, with what it held. `keys` limits it to some of its names."""

    def __init__(self, target: Any, keys: list[str] | None = None) -> None:
        self.target, self.keys = target, keys
        self.content = self.read()

    def read(self) -> list[tuple[Any, Any]]:
        target = self.target
        if isinstance(target, CellType):
            return [("", _cell_value(target))]
        if self.keys is not None:
            names = target if isinstance(target, dict) else vars(target)
            return [(key, names.get(key, _ABSENT)) for key in self.keys]
        if isinstance(target, dict):
            return list(_dict_type(target).items(target))
        return list(enumerate(target))

    def write(self, content: list[tuple[Any, Any]]) -> None:
        """What is right already is not touched: Dynamo's guards notice any write to a dict."""
        target, now = self.target, self.read()
        same_keys = len(now) == len(content) and all(
            a is b or isinstance(a, int) and isinstance(b, int) and a == b  # noqa: RUF021
            for (a, _), (b, _) in zip(now, content, strict=True)
        )
        changed = [new for new, old in zip(content, now, strict=False) if new[1] is not old[1]]
        if same_keys and not changed:
            return
        if isinstance(target, CellType) or self.keys is not None:
            for key, value in changed:
                _assign(target, key or "cell_contents", value)
        elif isinstance(target, dict):
            if not same_keys:
                _dict_type(target).clear(target)
            for key, value in changed if same_keys else content:
                _dict_type(target).__setitem__(target, key, value)
        else:
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(v for _, v in content)


def _dict_type(target: dict[Any, Any]) -> Any:
    """Subclasses, such as transformers' outputs, refuse some edits."""
    return OrderedDict if isinstance(target, OrderedDict) else dict


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _assign(target: Any, name: str, value: Any) -> None:
    if isinstance(target, dict):
        target.pop(name) if value is _ABSENT else target.__setitem__(name, value)
    else:
        delattr(target, name) if value is _ABSENT else setattr(target, name, value)


def _is_own_file(path: str | None) -> bool:
    """Whether a file is the user's own. The globals of installed libraries are not followed."""
    return path is not None and is_user_file(path) and not path.startswith(_INSTALLED)


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_closed = kind.__module__.partition(".")[0] in _CLOSED_PACKAGES
    return not is_closed and _is_own_file(getattr(module, "__file__", "<interactive>"))


def _names_in(code: CodeType) -> list[str]:
    inner = (n for const in code.co_consts if isinstance(const, CodeType) for n in _names_in(const))
    return list(dict.fromkeys([*code.co_names, *inner]))


class Reach:
    """The containers, tensors and plain values that some objects lead to, each under its path."""

    def __init__(self, roots: dict[str, Any], follows_code: bool = True) -> None:
        self.holders: list[_Holder] = []
        self.leaves: dict[str, Any] = {}
        self.forms: dict[str, str] = {}  # The type and length of each container.
        self.iterators: list[str] = []
        self._follows_code, self._seen = follows_code, dict[int, Any]()
        self._queue = deque(roots.items())
        while self._queue:
            self._visit(*self._queue.popleft())
            if len(self._seen) > _MOST_OBJECTS:
                raise NotRepeatable(f"can reach more than {_MOST_OBJECTS:,} objects")

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    def _hold(self, target: Any, path: Callable[[Any], str], keys: list[str] | None = None) -> None:
        self.holders.append(holder := _Holder(target, keys))
        self._queue.extend((path(key), item) for key, item in holder.content if item is not _ABSENT)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, (Tensor, np.ndarray, np.generic, *PLAIN_VALUES)):
            self.leaves.setdefault(path, value)
            if isinstance(value, Tensor) and value.is_leaf and value.grad is not None:
                self.leaves[f"{path}.grad"] = value.grad
            return
        if id(value) in self._seen and not isinstance(value, tuple):
            return
        self._seen[id(value)] = value
        if isinstance(value, (dict, list, tuple, set, deque)):
            self._visit_container(path, value)
        if isinstance(value, (type, ModuleType, functools.partial)) or inspect.isroutine(value):
            if self._follows_code:
                self._visit_code(path, value)
            return
        kind = type(value)
        is_open = kind.__module__.partition(".")[0] not in _CLOSED_PACKAGES
        if isinstance(value, _OPEN_CLASSES) or is_open:
            if isinstance(names := getattr(value, "__dict__", None), dict):
                self.forms.setdefault(path, kind.__name__)
                self._hold(names, lambda name: f"{path}.{name}")
            self._queue.append((kind.__name__, kind))
        elif hasattr(kind, "__next__") and not hasattr(kind, "write"):
            self.iterators.append(path)

    def _visit_container(self, path: str, value: Any) -> None:
        owner, _, name = path.rpartition(".")
        if name in ("_modules", "_parameters", "_buffers"):
            return self._hold(value, lambda key: f"{owner}.{key}")
        self.forms[path] = f"{type(value).__name__} of {len(value)}"
        if isinstance(value, tuple):
            return self._queue.extend((f"{path}[{i}]", item) for i, item in enumerate(value))
        if isinstance(value, set):
            return self.holders.append(_Holder(value))
        keys = value if isinstance(value, dict) else ()
        places = {id(k): i for i, k in enumerate(keys) if not isinstance(k, (str, int))}
        return self._hold(value, lambda key: f"{path}[{places.get(id(key), key)!r}]")

    def _visit_code(self, path: str, value: Any) -> None:
        if isinstance(value, functools.partial):
            self._queue.extend([(path, value.func), (path, value.args), (path, value.keywords)])
        elif inspect.ismethod(value):
            self._queue.extend([("self", value.__self__), (path, value.__func__)])
        elif isinstance(value, (staticmethod, classmethod)):
            self._queue.append((path, value.__func__))
        elif isinstance(value, type):
            for base in filter(_is_own_class, value.__mro__):
                names = [n for n in vars(base) if n == "__call__" or not n.startswith("__")]
                self._hold(base, lambda name, base=base: f"{base.__name__}.{name}", names)  # type: ignore[misc]
        elif inspect.isfunction(value):
            self._visit_function(value)

    def _visit_function(self, function: Any) -> None:
        code = function.__code__
        if hasattr(function, "__wrapped__"):
            self._queue.append((function.__name__, function.__wrapped__))
        if not is_user_file(code.co_filename):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._hold(cell, lambda _, name=name: name)  # type: ignore[misc]
        if _is_own_file(code.co_filename):
            names = [name for name in _names_in(code) if not name.startswith("__")]
            self._hold(function.__globals__, str, names)
            self._hold(vars(function), lambda name: f"{function.__name__}.{name}")
            self._queue.append((f"{function.__name__}.__defaults__", function.__defaults__))
            for module in map(function.__globals__.get, names):
                if isinstance(module, ModuleType) and _is_own_file(vars(module).get("__file__")):
                    self._hold(module, lambda name, m=module: f"{m.__name__}.{name}", names)  # type: ignore[misc]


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
