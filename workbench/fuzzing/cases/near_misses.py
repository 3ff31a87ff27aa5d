"""What the tests of a pass wanted to find in a graph, and did not.

`if node.args[0].target != aten.rsqrt.default: continue` asks for an `rsqrt` at one place. Giving
each failed test what it asks for builds a long pattern one node at a time.
"""

import ast
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from workbench import _torch
from workbench.fuzzing.cases.operators import can_call, registered
from workbench.fuzzing.cases.sketches import name_of
from workbench.investigate.inside.branches import Span
from workbench.investigate.inside.conditions import evaluated
from workbench.investigate.inside.control_flow import SourceFile

_MOST_LOOKS, _MOST_OPERATORS = 300, 12
_SAMENESS = ast.Eq, ast.NotEq, ast.Is, ast.IsNot, ast.In, ast.NotIn
_LITERALS = bool, int, float, torch.dtype


class Place(NamedTuple):
    """A value of a graph: the result of its nth call, or else the kth that this call reads."""

    call: int
    read: int | None = None


class NearMiss(NamedTuple):
    """A change that would get a graph past one test."""

    test: Hashable  # The test with what it asks for, whatever the graph.
    kind: Literal["operator", "reader", "same", "weight", "number", "argument"]
    place: Place | None = None
    wanted: tuple[Any, ...] = ()  # Any one of these will do.
    seen: Any = None  # The argument that is to go.


class Comparisons:
    """The comparisons that a pass has made of one graph since `reset`."""

    def __init__(self) -> None:
        self._file = functools.cache(SourceFile)
        self._sides = functools.cache(self._sides_at)
        self.reset()

    def reset(self) -> None:
        self.met: set[Hashable] = set()
        self.missed: dict[str, NearMiss] = {}
        self._looks = 0

    def note(self, frame: FrameType, tested: Span) -> None:
        path = frame.f_code.co_filename
        sides, is_comparison = self._sides(path, tested)
        if not sides or self._looks >= _MOST_LOOKS:
            return
        self._looks += 1
        values = evaluated(sides, frame).values()
        for a, b in itertools.permutations(values, 2):
            for has_it, miss in _asked(a, b, is_comparison):
                is_given = miss.kind in ("operator", "reader")
                test = path, tested, repr(miss.wanted) if is_given else ""
                if has_it:
                    self.met.add(test)
                else:
                    self.missed[repr(miss)] = miss._replace(test=test)

    def _sides_at(self, path: str, tested: Span) -> tuple[list[ast.expr], bool]:
        """What a test compares, or gives to a helper. `node.target` stands for the node."""
        test = self._file(path).test_at(tested)
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], _SAMENESS):
            sides = [test.left, test.comparators[0]]
        else:
            sides = test.args[:4] if isinstance(test, ast.Call) else []
        if len(sides) < 2 or any(ast.unparse(side).startswith("len(") for side in sides):
            return [], False
        nodes = [s.value if getattr(s, "attr", "") in ("target", "op") else s for s in sides]  # type: ignore[attr-defined]
        return nodes, isinstance(test, ast.Compare) and nodes == sides


def _asked(found: Any, sought: Any, is_comparison: bool) -> Iterator[tuple[bool, NearMiss]]:
    """Whether `found` is what a test seeks, and how to make it so."""
    is_many = isinstance(sought, (tuple, list, set, frozenset, dict))
    options = list(itertools.islice(sought, 64)) if is_many else [sought]
    if not isinstance(found, Node):
        wanted = [each for each in (*options, sought) if _is_like(found, each)]
        if is_comparison and wanted:
            found, wanted = _plain(found), sorted(map(_plain, wanted), key=repr)
            yield found in wanted, NearMiss("", "argument", None, tuple(wanted), found)
    elif ops := tuple(sorted({op for each in options for op in _operators(each)})):
        if len(options) <= _MOST_OPERATORS:
            kind: Any = "reader" if found.op == "output" else "operator"
            yield name_of(found.target) in ops, NearMiss("", kind, _place_of(found), ops)
    elif isinstance(sought, Node):
        if is_comparison and (other := _place_of(sought)):
            yield found is sought, NearMiss("", "same", _place_of(found), (other,))
    elif any(type(each) is str and each == "get_attr" for each in options):
        yield found.op == "get_attr", NearMiss("", "weight", _place_of(found))
    elif is_comparison and (numbers := [each for each in options if type(each) in (int, float)]):
        yield False, NearMiss("", "number", _place_of(found), tuple(numbers))
    elif any(each is float or each is int for each in options):  # As `isinstance` is given them.
        yield False, NearMiss("", "number", _place_of(found), (0.5, 2, 1e-5))


def _is_like(a: Any, b: Any) -> bool:
    def is_integers(value: Any) -> bool:
        return isinstance(value, (tuple, list)) and all(type(item) is int for item in value)

    return (type(a) in _LITERALS and type(b) in _LITERALS) or (is_integers(a) and is_integers(b))


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, (tuple, list)) else value


def _operators(value: Any) -> list[str]:
    if not callable(value):
        return []
    if name := name_of(value):
        return [name]
    path = _torch.operator_path(value) or ()
    return list(filter(can_call, _overloads("::".join(path)))) if len(path) == 2 else []


@functools.cache
def _overloads(name: str) -> list[str]:
    return registered().get(name, [])


def _place_of(node: Node) -> Place | None:
    def is_call(each: Node) -> bool:
        return each.op == "call_function" and each.target is not operator.getitem

    calls = list(filter(is_call, node.graph.nodes))
    if node.target is operator.getitem:
        node = node.all_input_nodes[0]
    if node in calls:
        return Place(calls.index(node))
    reader = next((each for each in node.users if each in calls), None)
    return Place(calls.index(reader), reader.all_input_nodes.index(node)) if reader else None
