"""The translation between a model's call, which may have objects, and a graph's, which has none."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from workbench import _torch
from workbench._torch import pytree
from workbench.errors import WorkbenchError, called_by_foreign_code
from workbench.graph.modules import named_tensors
from workbench.recording.capture.objects import closed, is_object, tensors_inside

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def argument_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"arg_{i}" for i in range(count)]


def named_arguments(model: nn.Module, arguments: Arguments) -> dict[str, Any]:
    args, kwargs = arguments
    return dict(zip(argument_names(model, len(args)), args, strict=True)) | kwargs


class UnsupportedResult(WorkbenchError):
    """The error for a model that returns something which no graph can."""


@dataclass(frozen=True)
class OpenCall:
    """A call that has begun: its arguments by name, and the tensors that were in reach."""

    arguments: dict[str, Any]
    tensors: dict[str, Tensor]


class Interface:
    """What a graph returns in place of all that its model's call leaves behind.

    An object in the result becomes a dict of its tensors. A tensor that the call puts into one of
    its arguments, or into a `.grad`, is returned too, since a graph has no other way to give it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.opened: set[str] = set()  # The types of such objects.
        self.stored: list[str] = []  # The paths at which the traced call put a new tensor.
        self.appended: list[str] = []  # Those of them that the model's own result lacks.

    def install(self, like: Arguments) -> None:
        """Make the model take and give what its graph will, until its attributes are restored."""
        calls: list[OpenCall | None] = []

        @called_by_foreign_code
        def before(_: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
            if calls:  # The model calls itself.
                calls.append(None)
                return None
            arguments = closed((args, kwargs), like)
            calls.append(self.begin(arguments))
            return arguments

        @called_by_foreign_code
        def after(_: nn.Module, __: Any, output: Any) -> Any:
            call = calls.pop()
            return self.result(call, output, is_traced=True) if call else None

        self._model.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
        self._model.register_forward_hook(after)

    def begin(self, arguments: Arguments) -> OpenCall:
        named = named_arguments(self._model, arguments)
        return OpenCall(named, self._in_reach(named))

    def _in_reach(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        leaves = {path: t for path, t in named_tensors(self._model).items() if t.is_leaf}
        grads = {f"{path}.grad": t.grad for path, t in leaves.items() if t.grad is not None}
        return tensors_inside(arguments) | {p: _torch.local_tensor(g) for p, g in grads.items()}

    def result(self, call: OpenCall, output: Any, is_traced: bool = False) -> Any:
        now = self._in_reach(call.arguments)
        # Tracing may give a new tensor where eager gives the old one back, as for `to`.
        known = () if is_traced else self.stored
        stored = {p: t for p, t in now.items() if p in known or call.tensors.get(p) is not t}
        given = {id(leaf) for leaf in pytree.tree_leaves(call.arguments) if is_object(leaf)}
        new = {id(tensor) for tensor in stored.values()}

        def open_one(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                raise UnsupportedResult(
                    "the model returns a NumPy array, which no graph can compute",
                    "return the tensor, and call .numpy() on it outside the model",
                )
            if not is_object(leaf):
                return _torch.local_tensor(leaf)
            inside = tensors_inside(leaf)
            if id(leaf) in given:  # Its other tensors are inputs, and are compared as such.
                inside = {path: tensor for path, tensor in inside.items() if id(tensor) in new}
            elif not inside:
                return leaf
            self.opened.add(type(leaf).__name__)
            return inside

        flat, spec = pytree.tree_flatten(output)
        replaced = [open_one(leaf) for leaf in flat]
        if any(a is not b for a, b in zip(flat, replaced, strict=True)):
            output = pytree.tree_unflatten(replaced, spec)
        returned = {id(leaf) for leaf in pytree.tree_leaves(replaced)}
        rest = {
            path: tensor
            for path, tensor in stored.items()
            if (path in self.appended if path in known else id(tensor) not in returned)
        }
        if is_traced:
            self.stored, self.appended = list(stored), list(rest)
        return (output, rest) if rest else output

    @property
    def notes(self) -> list[str]:
        notes = [
            f"the model's {name} is no pytree, so the graph returns a dict of its tensors instead"
            for name in sorted(self.opened)
        ]
        if self.appended:
            more = f" and {len(self.appended) - 1} more" if len(self.appended) > 1 else ""
            notes.append(
                f"the call sets `{self.appended[0]}`{more}, so the graph returns a pair: "
                "the model's result, and a dict of those tensors"
            )
        return notes
