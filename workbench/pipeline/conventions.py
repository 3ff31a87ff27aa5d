"""Recognising passes, naming them, and telling what each wants to be given."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.export import ExportedProgram

from workbench.core.errors import WorkbenchError, summarize

Form = Literal["module", "graph", "program"]

_BY_ANNOTATION: dict[str, Form] = {
    "GraphModule": "module",
    "Module": "module",
    "Graph": "graph",
    "ExportedProgram": "program",
}
_BY_PARAMETER: dict[str, Form] = {
    "gm": "module",
    "graph_module": "module",
    "graph": "graph",
    "ep": "program",
    "exported_program": "program",
}
_SHAPES = "a pass is a callable that takes a GraphModule, a Graph or an ExportedProgram"


@dataclass(frozen=True)
class Pass:
    name: str
    function: Any
    form: Form | None  # None when nothing in its signature says.
    is_builtin: bool = False  # Torch's own, whose metadata is what later passes start from.

    def __call__(self, subject: Any) -> Any:
        function = self.function() if isinstance(self.function, type) else self.function
        return function(subject)


@dataclass(frozen=True)
class Repeat:
    """Stands after a manager's passes: run them again if one of them reported a change."""

    passes: tuple["Pass | Repeat", ...]
    rounds_left: int
    stages: int  # How many stages one round makes.


def expand(passes: object) -> list[Pass | Repeat]:
    """Flatten a pass, a manager, or any nesting of lists of them."""
    if not isinstance(passes, type) and isinstance(getattr(passes, "passes", None), Iterable):
        return _expand_manager(passes)
    if callable(passes) or isinstance(passes, (str, bytes, dict, set, Tensor)):
        return [_recognise(passes)]
    if isinstance(passes, Iterable):
        return [item for entry in passes for item in expand(entry)]
    return [_recognise(passes)]


def _expand_manager(manager: Any) -> list[Pass | Repeat]:
    if getattr(manager, "constraints", None) and hasattr(manager, "solve_constraints"):
        manager = copy.copy(manager)
        try:
            manager.solve_constraints()
        except RuntimeError as error:
            raise WorkbenchError(
                f"the manager's constraints cannot be met: {summarize(error)}",
                "remove the circular constraint, or pass the passes as a list",
            ) from error
    inner = expand(list(manager.passes))
    rounds = getattr(manager, "steps", 1)
    if inner and isinstance(rounds, int) and rounds > 1:
        stages = sum(isinstance(item, Pass) for item in inner)
        return [*inner, Repeat(tuple(inner), rounds - 1, stages)]
    return inner


def _recognise(function: Any) -> Pass:
    if not callable(function) or isinstance(function, (nn.Module, ExportedProgram)):
        shown = f"{function!r:.60}" if isinstance(function, (str, int, float)) else ""
        kind = "None" if function is None else f"the {type(function).__name__} {shown}".strip()
        raise WorkbenchError(f"{kind} is not a pass", _SHAPES)
    name = _name_of(function)
    if not isinstance(function, type):
        _require_call(function, (None,), name)
        return Pass(name, function, _form_of(function, 0))
    if not any("__call__" in vars(base) for base in function.__mro__):
        raise WorkbenchError(f"instances of `{name}` are not callable, so it is no pass", _SHAPES)
    _require_call(function, (), name)
    return Pass(name, function, _form_of(function, 1))


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def _require_call(function: Any, args: tuple[Any, ...], name: str) -> None:
    try:
        if inspect.isfunction(function):  # A decorator may supply some arguments itself.
            inspect.signature(function, follow_wrapped=False).bind(*args)
        elif signature := _signature(function):
            signature.bind(*args)
    except TypeError as error:
        if isinstance(function, type):
            cause, remedy = "be built without arguments", f"pass an instance: {name}(...)"
        else:
            cause = "be called with a graph alone"
            remedy = f"{_SHAPES}; bind other arguments with functools.partial({name}, ...)"
        raise WorkbenchError(f"`{name}` cannot {cause}: {error}", remedy) from None


def _form_of(function: Any, position: int) -> Form | None:
    """Read the parameter that receives the graph: first its annotation, then its name."""
    main = function.__call__ if isinstance(function, type) else function
    signatures = [_signature(f) for f in (main, getattr(function, "call", None)) if callable(f)]
    lists = [list(signature.parameters.values()) for signature in signatures if signature]
    parameters = [found[position] for found in lists if len(found) > position]
    for parameter in parameters:
        annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
        if form := _BY_ANNOTATION.get(annotation.strip("'\"").rpartition(".")[2]):
            return form
    return next((_BY_PARAMETER[p.name] for p in parameters if p.name in _BY_PARAMETER), None)
