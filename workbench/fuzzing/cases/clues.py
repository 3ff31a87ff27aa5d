"""What a pass looks for: the operators, constants and patterns in its code and its attributes."""

import contextlib
import dis
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.fuzzing.cases import sketches
from workbench.fuzzing.cases.blocks import Block, of_replacement
from workbench.fuzzing.cases.case import Case
from workbench.fuzzing.cases.operators import can_call, registered
from workbench.recording.edits.pass_lines import own_functions

_DEEPEST, _MOST_ITEMS = 6, 400
_SPELLED = re.compile(r"(?:(\w+)(?:::|\.))?(\w+)(?:\.(\w+))?")
_LOADS_VARIABLE = re.compile("LOAD_(FAST|GLOBAL|NAME|DEREF|CLOSURE)")


@dataclass(frozen=True)
class Clues:
    """What is known of a pass's interests, in the order in which it was found."""

    operators: tuple[str, ...] = ()
    constants: tuple[Any, ...] = ()  # Numbers, dtypes, words and tuples of integers.
    sketches: tuple[Case, ...] = ()
    dialects: tuple[str, ...] = ()  # The packages whose own forms of operators it names.

    def __or__(self, other: "Clues") -> "Clues":
        def both(mine: tuple[Any, ...], theirs: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple({repr(item): item for item in (*mine, *theirs)}.values())  # 1 is not 1.0.

        return Clues(*map(both, vars(self).values(), vars(other).values()))


class ClueFinder:
    """A reader of code and of objects. It calls nothing, and reads each thing once."""

    def __init__(self, follows: Callable[[str], bool]) -> None:
        """`follows` tells the files whose functions belong to the passes."""
        self._follows, self._registered = follows, registered()
        self._seen: dict[Any, Any] = {}
        self.blocks: list[Block] = []  # They hold functions, so they stay in this process.
        self._found: dict[str, list[Any]] = {name: [] for name in vars(Clues())}

    def take(self) -> Clues | None:
        """What was found since the last call, if anything was."""
        found, self._found = self._found, {name: [] for name in self._found}
        return Clues() | Clues(*map(tuple, found.values())) if any(found.values()) else None

    def read_pass(self, pass_: Any) -> None:
        self.read(pass_)
        for function in own_functions(pass_):
            self.read(function)

    def read_frame(self, frame: FrameType) -> None:
        """Read a running function, but not its arguments, which hold the graph that we gave it."""
        code = frame.f_code
        if code not in self._seen:
            own = {n: v for n, v in frame.f_locals.items() if n == "self" or n in code.co_freevars}
            self._read_code(code, frame.f_globals | own, 0)

    def read_pattern(self, graph: Graph) -> None:
        """Read a pattern once, although a pass traces it anew on every call."""
        if (key := str(graph)) not in self._seen:
            self._seen[key] = None
            self._add_sketches(filter(None, [sketches.of_graph(graph)]))

    def read(self, value: Any, depth: int = 0) -> None:
        if type(value) in (int, float, str, torch.dtype):
            return self._read_constant(value)
        if id(value) in self._seen or depth > _DEEPEST or isinstance(value, (Node, Graph)):
            return None
        self._seen[id(value)] = value
        if isinstance(value, (tuple, list)) and value and all(type(v) is int for v in value):
            self._read_integers(value)
        for part in itertools.islice(self._parts(value, depth), _MOST_ITEMS):
            self.read(part, depth + 1)
        return None

    def _parts(self, value: Any, depth: int) -> Iterator[Any]:
        kind = type(value)
        if isinstance(value, (tuple, list, dict)):
            yield from value
            yield from value.values() if isinstance(value, dict) else ()
        elif isinstance(value, (set, frozenset)) or kind.__name__ == "OrderedSet":
            yield from sorted(value, key=str)
        elif isinstance(value, slice):
            yield from (value.start, value.stop, value.step)
        elif isinstance(value, functools.partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif inspect.ismethod(value):
            yield from (value.__func__, value.__self__)
        elif inspect.isfunction(value):
            yield from self._read_function(value, depth)
        elif isinstance(value, GraphModule):
            self.read_pattern(value.graph)
        elif _is_inductors(value):
            entries = [entry for listed in value.patterns.values() for entry in listed]
            blocks = filter(None, map(of_replacement, entries))
            self.blocks += {block.function: block for block in blocks}.values()
            patterns = {id(entry.pattern): entry.pattern for entry in entries}.values()
            self._add_sketches(case for each in patterns for case in sketches.of_pattern(each))
        elif not self._read_operator(value) and self._is_own(owner := _class_of(value)):
            yield from vars(value).values() if hasattr(value, "__dict__") else ()
            for base in filter(self._is_own, owner.__mro__):
                members = (item for name, item in vars(base).items() if name[:2] != "__")
                yield from (getattr(item, "__func__", item) for item in members)

    def _is_own(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        path = vars(module).get("__file__") if module else None
        return self._follows(path) if isinstance(path, str) else kind.__module__ == "__main__"

    def _read_function(self, function: Any, depth: int) -> Iterator[Any]:
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                cells[name] = cell.cell_contents
        if self._follows(code.co_filename):
            self._read_code(code, function.__globals__ | cells, depth)
            yield from (*(function.__defaults__ or ()), *cells.values())
        yield vars(function).get("__wrapped__")

    def _read_code(self, code: CodeType, scope: Mapping[str, Any], depth: int) -> None:
        self._seen[code] = None
        scope, chain, constants = dict(scope), list[str](), list(code.co_consts)
        for instruction in dis.get_instructions(code):
            given, opname = instruction.argval, instruction.opname
            names = given if isinstance(given, tuple) else (given,)  # Two may be fused into one.
            if opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(given)
            elif opname != "EXTENDED_ARG":
                value = self._read_chain(chain, scope, depth) if chain else None
                if opname.startswith("STORE_") and value is not None:  # As in `ops = torch.ops`.
                    scope[names[0]] = value
                chain = [names[-1]] if _LOADS_VARIABLE.search(opname) else []
                if opname == "LOAD_SMALL_INT":  # Since Python 3.14, these are not in `co_consts`.
                    constants.append(given)
        for constant in constants:
            if isinstance(constant, CodeType):
                self._read_code(constant, scope, depth)
            else:
                self.read(constant, depth)

    def _read_chain(self, chain: list[str], scope: Mapping[str, Any], depth: int) -> Any:
        """A chain is `a.b.c`. An operator is known by its names, whatever object they follow."""
        value = scope.get(chain[0])
        is_namespace = isinstance(value, ModuleType) and value.__name__.startswith("torch.ops.")
        names = [value.name if is_namespace else chain[0], *chain[1:], ""]  # type: ignore[union-attr]
        for position, name in enumerate(chain):
            value = inspect.getattr_static(value, name, None) if position else value
            if value is not None and not isinstance(value, ModuleType):
                self.read(getattr(value, "__func__", value), depth + 1)
            if position + 1 < len(chain) and self._add_named(*names[position : position + 3]):
                self._add_dialect(scope.get(chain[0]))
                return None
        return value if value is not None else _Beneath.of(scope.get(chain[0]))

    def _read_operator(self, value: Any) -> bool:
        if type(value).__module__.startswith("unittest"):  # A mock has every attribute.
            return True
        if (operator := _torch.operator_of(value) if callable(value) else None) is not None:
            self._add_dialect(value)
            return self._add_named(*str(operator).split("."))
        path = _torch.operator_path(inspect.getattr_static(value, "_op", value))
        return path is not None and len(path) == 2 and self._add_named(*path, "")

    def _add_dialect(self, value: Any) -> None:
        package = value.package if isinstance(value, _Beneath) else package_of(value)
        if package not in ("torch", "builtins", "types"):
            self._found["dialects"].append(package)

    def _add_named(self, namespace: str, name: str, overload: str) -> bool:
        overloads = self._registered.get(f"{namespace}::{name}", [])
        exact = [op for op in overloads if op.endswith(f".{overload}")]
        self._found["operators"] += filter(can_call, exact or overloads)
        return bool(overloads)

    def _read_constant(self, value: Any) -> None:
        if not isinstance(value, str):
            self._found["constants"].append(value)
        elif spelled := _SPELLED.fullmatch(value.removeprefix("torch.ops.")):
            first, second, overload = spelled.groups()
            if not self._add_named(first or "aten", second, overload or ""):
                self._add_named("aten", first or "", second)
                if first is None and len(value) <= 12:
                    self._found["constants"].append(value)

    def _read_integers(self, values: Sequence[int]) -> None:
        """Keep what may be a shape or a list of dims."""
        if len(values) <= 6 and max(values) <= 64:
            self._found["constants"].append(tuple(values))

    def _add_sketches(self, cases: Any) -> None:
        for case in cases:
            self._found["sketches"].append(case)
            self._found["operators"] += [call.op for call in case.calls.values()]


@dataclass(frozen=True)
class _Beneath:
    """An attribute that only a call could get, of an object from this package."""

    package: str

    @classmethod
    def of(cls, value: Any) -> "_Beneath | None":
        return value if value is None or isinstance(value, cls) else cls(package_of(value))


def package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


def _is_inductors(value: Any) -> bool:
    return any(base.__name__ == "PatternMatcherPass" for base in type(value).__mro__)
