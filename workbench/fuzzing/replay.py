"""Calling a watched pass on another graph, as its own runner called it."""

import copy
import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph

from workbench.recording.hooks.pass_calls import PassCall, innermost_pass
from workbench.recording.passes.conventions import Form, Lossy, Pass
from workbench.recording.step import Step

_PLAIN = (bool, int, float, str, type(None), torch.dtype, enum.Enum)


class _Subject:
    """Stands for the graph that the pass is given."""


class _Program:
    """Stands for the ExportedProgram around that graph."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ReplayedPass(Pass):
    """A pass as it was just before a call, with that call's arguments and without its graph."""

    args: tuple[Any, ...] = (_Subject,)
    kwargs: dict[str, Any]
    is_lifted: bool = False  # Its graph was a program's own, whose weights are inputs.

    @classmethod
    def of(cls, call: PassCall) -> "ReplayedPass":
        """To be called before the pass runs, since a pass may keep what it learns of a graph."""

        def emptied(item: Any) -> Any:
            if item is call.subject:
                return _Subject
            return _Program if isinstance(item, ExportedProgram) else item

        function, (args, kwargs) = pass_called(call), call.arguments
        owner = getattr(function, "__self__", function)
        args = args[1:] if args and args[0] is owner else args
        forms: dict[type, Form] = {ExportedProgram: "program", Graph: "graph"}
        form: Form = next(
            (f for kind, f in forms.items() if isinstance(call.subject, kind)), "module"
        )
        return cls(
            call.name,
            _copied(function, emptied),
            form,
            args=tuple(map(emptied, args)),
            kwargs={name: emptied(value) for name, value in kwargs.items()},
        )

    @property
    def as_given(self) -> Any:
        return self

    @property
    def needs_program(self) -> bool:
        return self.form != "program" and (self.is_lifted or any(v is _Program for v in self._held))

    @property
    def hint(self) -> str:
        return ""

    @property
    def _held(self) -> list[Any]:
        owner = getattr(self.function, "__self__", self.function)
        return [*self.args, *self.kwargs.values(), *getattr(owner, "__dict__", {}).values()]

    @property
    def settings(self) -> str:
        """Its plain arguments and attributes, which tell one use of a class from another."""
        return repr([value for value in self._held if isinstance(value, _PLAIN)])

    def __call__(
        self, subject: Any, program: ExportedProgram | None = None, earlier: Sequence[Step] = ()
    ) -> Any:
        def filled(item: Any) -> Any:
            return subject if item is _Subject else program if item is _Program else item

        kwargs = {name: filled(value) for name, value in self.kwargs.items()}
        return _copied(self.function, filled)(*map(filled, self.args), **kwargs)


def pass_called(call: PassCall) -> Any:
    function = call.function
    return innermost_pass(function.passes) if isinstance(function, Lossy) else function


def _copied(function: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a pass with containers of its own, so that no call sees what another has left."""
    if inspect.ismethod(function):
        return function.__func__.__get__(_copied(function.__self__, change))
    if (
        inspect.isroutine(function)
        or inspect.isclass(function)
        or not hasattr(function, "__dict__")
    ):
        return function
    twin = copy.copy(function)
    for name, value in vars(function).items():
        is_container = isinstance(value, (dict, list, set))
        vars(twin)[name] = copy.copy(value) if is_container else change(value)
    return twin
