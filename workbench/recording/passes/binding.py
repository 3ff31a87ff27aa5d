"""Passes that are built from an ExportedProgram, or hold one, and edit it as they go.

Such a pass is given the working copy in place of the user's own, which must stay as it is, and
which earlier passes have left behind.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from workbench.graph.program import Program
from workbench.tensors.comparison import equal

_NOT_ENTERED = (types.ModuleType, ExportedProgram, Program, nn.Module, Node, Tensor)
_MOST_ITEMS = 256
_DEEPEST = 6  # Enough for a pass, its helpers, a manager and that one's dict of programs.


def holds_program(function: Any) -> bool:
    """Whether it was built around one. A function that merely mentions one was not."""
    inner = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        if any(isinstance(a, ExportedProgram) for a in (*inner.args, *inner.keywords.values())):
            return True
        inner = inspect.unwrap(inner.func)
    return not inspect.isfunction(inner) and _refers_to_program(inner)


def _refers_to_program(function: Any) -> bool:
    found: list[Any] = []
    _mapped(function, found.append)
    return any(isinstance(item, ExportedProgram) for item in found)


def referents(function: Any, depth: int = 3) -> list[Any]:
    """What a callable refers to, also inside containers and plain objects."""
    found: dict[int, Any] = {}

    def visit(item: Any, depth: int) -> Any:
        is_new = id(item) not in found
        found[id(item)] = item
        if not (is_new and depth) or isinstance(item, _NOT_ENTERED):
            return item
        if isinstance(item, (dict, list, tuple, set, frozenset)):
            parts = itertools.chain(item, item.values() if isinstance(item, dict) else ())
            for part in itertools.islice(parts, _MOST_ITEMS):
                visit(part, depth - 1)
        else:
            _mapped(item, lambda part: visit(part, depth - 1))
        return item

    visit(function, depth)
    return list(found.values())


def rebound(function: Any, program: ExportedProgram, forms: Sequence[ExportedProgram]) -> Any:
    """The pass with `program` in place of any of that program's earlier `forms`.

    Another program, such as a pattern to match or one that the pass returns, is left in place.
    """

    def swap(item: Any) -> Any:
        is_own = isinstance(item, ExportedProgram) and any(_is_same(item, form) for form in forms)
        return program if is_own else item

    return _mapped(function, swap) if _refers_to_program(function) else function


def reached_programs(
    function: Any, forms: Sequence[ExportedProgram], but: ExportedProgram | None = None
) -> list[ExportedProgram]:
    """The programs like one of `forms` that it reaches, also through other objects or functions."""
    found = referents(function, _DEEPEST) if forms else []
    programs = (item for item in found if isinstance(item, ExportedProgram) and item is not but)
    return [each for each in programs if any(_is_same(each, form) for form in forms)]


@contextlib.contextmanager
def standing_for(program: ExportedProgram, others: Sequence[ExportedProgram]) -> Iterator[None]:
    """For this block, reading or editing one of `others` reads or edits `program`."""
    with contextlib.ExitStack() as stack:
        for other in others:
            stack.callback(setattr, other, "__dict__", vars(other))
            other.__dict__ = vars(program)
        yield


def _is_same(a: ExportedProgram, b: ExportedProgram) -> bool:
    first, second = (dict(sorted((p.state_dict | p.constants).items())) for p in (a, b))
    programs = (Program(p.graph_module) for p in (a, b))
    return Program.same_computation(*programs) and equal(first, second)


def _mapped(function: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a callable, with `change` applied to all that it refers to directly."""
    if isinstance(function, type):
        return function
    if isinstance(function, functools.partial):
        keywords = {name: change(value) for name, value in function.keywords.items()}
        inner = _mapped(function.func, change)
        return functools.partial(inner, *map(change, function.args), **keywords)
    if inspect.ismethod(function):
        return types.MethodType(function.__func__, _mapped(function.__self__, change))
    if inspect.isfunction(function):
        return _mapped_function(function, change)
    attributes = getattr(function, "__dict__", {})
    changed = {name: change(value) for name, value in attributes.items()}
    if not any(isinstance(value, ExportedProgram) for value in changed.values()):
        return function
    twin = copy.copy(function)
    vars(twin).update(changed)
    return twin


def _mapped_function(function: Any, change: Callable[[Any], Any]) -> Any:
    def cell_of(cell: types.CellType) -> types.CellType:
        try:
            content = cell.cell_contents
        except ValueError:
            return cell
        # A manager wraps each of its passes in a closure.
        is_wrapped = content is getattr(function, "__wrapped__", None)
        new = _mapped(content, change) if is_wrapped else change(content)
        return cell if new is content else types.CellType(new)

    scope = function.__globals__
    used = {name: change(scope[name]) for name in function.__code__.co_names if name in scope}
    if any(value is not scope[name] for name, value in used.items()):
        scope = scope | used
    closure = function.__closure__ and tuple(map(cell_of, function.__closure__))
    defaults = function.__defaults__ and tuple(map(change, function.__defaults__))
    twin = types.FunctionType(function.__code__, scope, function.__name__, defaults, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
