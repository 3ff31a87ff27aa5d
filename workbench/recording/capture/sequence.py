"""Making a sequence of calls on the user's model, and noting how each began."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from workbench._torch import pytree
from workbench.errors import WorkbenchError, called_by_foreign_code, raise_if_ours, summarize
from workbench.execution.randomness import seeded
from workbench.execution.scenario import Autocast, autocast_set, current_autocast
from workbench.graph.modules import named_tensors
from workbench.recording.capture.interface import Arguments
from workbench.recording.capture.objects import copy_arguments, is_object, walk
from workbench.recording.capture.saved_state import SavedState
from workbench.tensors.storage import Copier
from workbench.tensors.values import facts_of, identity, storage_id

MOST_CALLS = 256
_SETTINGS = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Call:
    """The arguments of one call of a model, for `calls` or `probe`."""

    def __init__(self, /, *args: object, **kwargs: object) -> None:
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"Call({', '.join([*map(repr, self.args), *named])})"


Calls = list[Call] | Callable[[Any], Any]


def as_call(given: object, where: str) -> Call:
    if isinstance(given, (tuple, Tensor)):
        return Call(*given) if isinstance(given, tuple) else Call(given)
    if not isinstance(given, Call):
        raise WorkbenchError(
            f"`{where}` is a {type(given).__name__}",
            "give each call as a tuple like `args`, or as wb.Call(*args, **kwargs)",
        )
    return given


def parse_calls(calls: Any) -> Calls | None:
    if calls is None or callable(calls):
        return calls
    is_list = isinstance(calls, Iterable) and not isinstance(calls, (str, Tensor, Mapping))
    if not (is_list and (items := list(islice(calls, MOST_CALLS + 1)))):
        raise WorkbenchError(
            f"`calls` is {calls!r:.60}",
            "pass a list with a tuple or wb.Call for each call, or a function that calls the model",
        )
    _require_few_calls(len(items))
    return [as_call(item, f"calls[{index}]") for index, item in enumerate(items)]


def _require_few_calls(count: int) -> None:
    if count > MOST_CALLS:
        raise WorkbenchError(
            f"there are more than {MOST_CALLS} calls, and the state before each is kept",
            "make fewer calls, or bring the model and its inputs to a later state first",
        )


def drive(model: Any, calls: Calls) -> None:
    """Make the calls. Those of a list get copies, in which a shared object is still one."""
    if callable(calls):
        calls(model)
        return
    for args, kwargs in copy_arguments([(c.args, c.kwargs) for c in calls], Copier(Tensor.clone)):
        model(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class CallStart:
    """The beginning of one call: copies of its arguments, the model's state, and the modes."""

    arguments: Arguments
    state: SavedState
    grad: bool
    autocast: Autocast
    form: Hashable  # Calls that differ in this cannot share a graph.

    @classmethod
    def of(
        cls, model: nn.Module, arguments: Arguments, earlier: SavedState, settings: Hashable = ()
    ) -> "CallStart":
        grad, autocast = torch.is_grad_enabled(), current_autocast()
        shapes = tuple((path, facts_of(t).shape) for path, t in named_tensors(model).items())
        form = _form(arguments), shapes, autocast, settings
        with torch.inference_mode(False):
            copies = copy_arguments(arguments, Copier(Tensor.clone))
            return cls(copies, SavedState(model, earlier), grad, autocast, form)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self.state.restore()
        with torch.set_grad_enabled(self.grad), autocast_set(self.autocast):
            yield


def _form(arguments: Arguments) -> Hashable:
    """All about arguments but what export can leave open: sizes and integers above 1."""
    leaves, spec = pytree.tree_flatten(arguments)
    storages: dict[int, int] = {}

    def of_item(item: Any) -> Hashable:
        if not isinstance(item, Tensor):
            return identity(item) if isinstance(item, _SETTINGS) else type(item).__qualname__
        facts, sharing = facts_of(item), storages.setdefault(storage_id(item), len(storages))
        if facts.strides is None:
            return facts.kind, facts.dtype, len(facts.shape)
        sizes = tuple(min(size, 2) for size in item.shape)
        return sizes, item.dtype, item.device, facts.dim_order, item.is_contiguous(), sharing

    def of_leaf(leaf: Any) -> Hashable:
        if is_object(leaf):
            return tuple((path, of_item(item)) for path, item in walk(leaf))
        return min(leaf, 2) if type(leaf) is int else of_item(leaf)

    return str(spec), *map(of_leaf, leaves)


def settings_of(model: nn.Module) -> dict[str, Any]:
    """The attributes that tracing takes for constants, by path."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, _SETTINGS)
    }


class _Listener:
    """Hooks that note the start of each call. Only one is on the model at a time."""

    def __init__(self, model: nn.Module, first: SavedState) -> None:
        self._model, self._first = model, first
        self._left, self._changed = settings_of(model), dict[str, Any]()
        self.starts: list[CallStart] = []
        self._listen()

    def _listen(self) -> None:
        self.is_in_call = False
        self._hook = self._model.register_forward_pre_hook(
            self._before, with_kwargs=True, prepend=True
        )

    @called_by_foreign_code
    def _before(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._hook.remove()
        _require_few_calls(len(self.starts) + 1)
        with torch.inference_mode(False):
            self._first.watch((args, kwargs))  # The caller may have made them before it began.
        self._changed.update(settings_of(model).items() - self._left.items())
        earlier = self.starts[-1].state if self.starts else self._first
        self.starts.append(CallStart.of(model, (args, kwargs), earlier, (*self._changed.items(),)))
        self._hook, self.is_in_call = model.register_forward_hook(self._after), True

    @called_by_foreign_code
    def _after(self, model: nn.Module, *_: Any) -> None:
        self._hook.remove()
        self._left = settings_of(model)
        self._listen()


def record_calls(model: nn.Module, calls: Calls, state: SavedState) -> list[CallStart]:
    """`state` is the model's present one, to which it returns."""
    devices = {tensor.device for tensor in named_tensors(model).values()}
    try:
        with state.everything_restored(), seeded(devices):
            listener = _Listener(model, state)
            try:
                drive(model, calls)
            except WorkbenchError:
                raise
            except Exception as error:
                raise_if_ours(error)
                who = "the model itself" if listener.is_in_call else "the function in `calls`"
                when = "on" if listener.is_in_call else "after"
                raise WorkbenchError(
                    f"{when} call {len(listener.starts)}, {who} raises {summarize(error)}",
                    "make the calls work on the model first; every stage is judged against it",
                ) from error
    finally:
        state.restore()
    if listener.is_in_call:
        raise WorkbenchError(
            f"call {len(listener.starts)} raised, and the function in `calls` went on",
            "leave out the calls that the model rejects",
        )
    if not listener.starts:
        raise WorkbenchError(
            "the function in `calls` never called the model",
            "call the model that it is given, as m(x) and not as m.forward(x)",
        )
    return listener.starts
