"""The workbench's own dataclasses as JSON, by way of their fields and type hints.

A file names no class: the reader knows from the hints what to make. A field that a file lacks
takes its default, and one that the class lacks is ignored.
"""

import collections.abc
import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry

from workbench import _torch
from workbench.files.container import Contents
from workbench.files.graphs import GraphReader, GraphWriter, folders
from workbench.files.targets import Unavailable
from workbench.files.tensors import TensorReader, TensorWriter
from workbench.files.values import ValueReader, ValueWriter
from workbench.graph.places import Place
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.recording.step import Step

_SIMPLE = (bool, int, str)
# A run's values are computed again, and passes that come after loading draw from the usual seed.
_LEFT_OUT = {(Run, "steps"), (Run, "outline"), (Step, "random_state")}
_LIFTED_AGAIN = ("ATEN", "TRAINING")  # A program in these dialects is made anew from its module.
_Parts = tuple[ExportGraphSignature, list[ModuleCallEntry], dict[str, Any], dict[str, Any]]


class Conversion(NamedTuple):
    """The dataclass that a file has in place of another class, and the way between the two."""

    saved_as: type
    convert: Callable[[Any], Any]


Conversions = Mapping[type, Conversion]


@functools.cache
def _fields(kind: type) -> dict[str, Any]:
    names = getattr(kind, "_fields", None) or [f.name for f in dataclasses.fields(kind) if f.init]
    hints = typing.get_type_hints(kind, localns=_torch.HINTED_NAMES)
    return {name: hints[name] for name in names if (kind, name) not in _LEFT_OUT}


@functools.cache
def _form(hint: Any) -> tuple[str, Any, tuple[Any, ...]]:
    """What sort of type a hint is, its class, and its arguments."""
    origin, given = get_origin(hint) or hint, get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return "union", origin, tuple(member for member in given if member is not type(None))
    if origin is Literal:
        return "literal", origin, given
    if not isinstance(origin, type) or origin in (Any, object, collections.abc.Hashable):
        return "any", object, ()
    if origin is collections.abc.Callable:
        return "function", origin, ()
    if dataclasses.is_dataclass(origin) and not issubclass(origin, _torch.pytree.TreeSpec):
        return "record", origin, ()
    if issubclass(origin, tuple) and hasattr(origin, "_fields"):
        return "row", origin, ()
    if issubclass(origin, enum.Enum):
        return "enum", origin, ()
    if given and issubclass(origin, collections.abc.Mapping):
        return "mapping", dict, given
    if origin is tuple and given and given[-1] is not Ellipsis:
        return "fixed", tuple, given
    if given and issubclass(origin, collections.abc.Iterable):
        return "items", origin if origin in (list, set, frozenset) else tuple, given[:1]
    return "program" if origin is Program else "value", origin, ()


def _variants(kind: type) -> list[type]:
    """A record and our own subclasses of it. A file tells them apart by their fields."""
    subclasses: list[type] = kind.__subclasses__()
    own = (sub for sub in subclasses if sub.__module__.startswith("workbench."))
    return [kind, *(sub for sub in own if not sub.__module__.startswith("workbench.views"))]


def _member_name(hint: Any) -> str:
    return str(getattr(get_origin(hint) or hint, "__name__", "value"))


class Writer:
    """The contents of a file that is being written. Fields of the `live` types are left out."""

    def __init__(self, weights: bool, live: Collection[type], conversions: Conversions) -> None:
        self._weights, self._live, self._conversions = weights, live, conversions
        self._tensors = TensorWriter(weights)
        self._values = ValueWriter(self._tensors)
        self._graphs = GraphWriter(self._values)
        self._records: list[dict[str, Any]] = []
        self._known: dict[int, tuple[Any, int]] = {}

    def contents(self, value: Any, hint: Any) -> Contents:
        data = {"root": self._write(value, hint), "weights": self._weights, "folders": folders()}
        tensors, graphs = self._tensors, self._graphs
        data |= {"records": self._records, "modules": graphs.modules, "shared": graphs.shared}
        data |= {"tensors": tensors.tensors, "storages": tensors.storages}
        return Contents(data | {"symbols": tensors.symbols.table}, tensors.blobs)

    def _write(self, value: Any, hint: Any) -> Any:
        form, kind, given = _form(hint)
        if value is None or form == "function" or kind in self._live:
            return None
        match form:
            case "union":
                return self._union(value, given)
            case "record" | "program":
                if id(value) not in self._known:
                    row = self._program(value) if form == "program" else self._record(value, kind)
                    self._known[id(value)] = value, len(self._records)
                    self._records.append(row)
                return self._known[id(value)][1]
            case "row":
                return self._row(value, kind)
            case "enum":
                return value.name
            case "mapping" if given[0] is str:
                return {key: self._write(item, given[1]) for key, item in value.items()}
            case "mapping":
                return [list(map(self._write, pair, given)) for pair in value.items()]
            case "fixed":
                return list(map(self._write, value, given))
            case "items":
                return [self._write(item, given[0]) for item in value]
        return self._values.described(float(value) if kind is float else value)

    def _record(self, value: Any, kind: type) -> dict[str, Any]:
        if kind in self._conversions:
            saved_as, convert = self._conversions[kind]
            return self._row(convert(value), saved_as)
        return self._row(value, type(value) if type(value) in _variants(kind) else kind)

    def _row(self, value: Any, kind: type) -> dict[str, Any]:
        return {name: self._write(getattr(value, name), h) for name, h in _fields(kind).items()}

    def _union(self, value: Any, members: tuple[Any, ...]) -> Any:
        if len(members) == 1:
            return self._write(value, members[0])
        if type(value) in _SIMPLE:
            return value
        fitting = (m for m in members if isinstance(value, get_origin(m) or m))
        member = next(fitting, members[-1])
        return {_member_name(member): self._write(value, member)}

    def _program(self, program: Program) -> dict[str, Any]:
        bodies, share = list(program.walk()), self._graphs.share
        overrides = {id(body.module): body.overrides for _, body in bodies}
        places = {
            prefix + name: [share(place.stack_trace), share(place.module)]
            for prefix, body in bodies
            for name, place in body.places.items()
            if name in body.nodes
        }
        row: dict[str, Any] = {"module": self._graphs.write(program.module, overrides)}
        if (exported := program.exported) and exported.dialect not in _LIFTED_AGAIN:
            row["exported"] = self._exported(exported)
        return row | {"places": places}

    def _exported(self, program: ExportedProgram) -> dict[str, Any]:
        lifted = Program(program.graph_module)
        overrides = {id(body.module): body.overrides for _, body in lifted.walk()}
        parts = program.graph_signature, program.module_call_graph
        tree, ranges = self._tensors.symbols.tree, program.range_constraints.items()
        return {
            "module": self._graphs.write(program.graph_module, overrides),
            "dialect": program.dialect,
            "parts": self._write((*parts, program.state_dict, program.constants), _Parts),
            "example": self._values.described(program.example_inputs),
            "ranges": [[tree(key), tree(span.lower), tree(span.upper)] for key, span in ranges],
        }


class Reader:
    """The objects of a file. Data of another type than the hints say raises TypeError."""

    def __init__(
        self, contents: Contents, live: Collection[type], conversions: Conversions
    ) -> None:
        self._live, self._conversions = live, conversions
        self.tensors = TensorReader(*contents)
        self._values = ValueReader(self.tensors)
        self._graphs = GraphReader(contents.data, self._values)
        self._records = contents.data["records"]
        self._known: dict[int, Any] = {}

    def read(self, data: Any, hint: Any) -> Any:
        form, kind, given = _form(hint)
        if kind in self._live:
            return None
        match form:
            case "union":
                return self._union(data, hint, given)
            case "record" | "program":
                if (known := self._known.get(data)) is None:
                    row = self._records[_typed(data, int)]
                    made = self._program(row) if form == "program" else self._record(row, kind)
                    known = self._known[data] = made
                return _typed(known, kind)
            case "row":
                return self._row(data, kind)
            case "literal":
                return given[given.index(data)]
            case "enum":
                return kind[data]
            case "function":
                return Unavailable("function", "is code, which a file does not hold")
            case "mapping" if given[0] is str:
                return {key: self.read(item, given[1]) for key, item in data.items()}
            case "mapping":
                return {self.read(key, given[0]): self.read(item, given[1]) for key, item in data}
            case "fixed":
                return tuple(self.read(*pair) for pair in zip(data, given, strict=True))
            case "items":
                return kind(self.read(item, given[0]) for item in _typed(data, list))
        return _typed(self._values.read(data), kind)

    def _record(self, row: dict[str, Any], kind: type) -> Any:
        if kind in self._conversions:
            saved_as, convert = self._conversions[kind]
            return convert(self._row(row, saved_as))
        return self._row(row, max(_variants(kind), key=lambda k: len(row.keys() & _fields(k))))

    def _row(self, row: dict[str, Any], kind: type) -> Any:
        fields = {n: self.read(row[n], hint) for n, hint in _fields(kind).items() if n in row}
        return Run({}, **fields) if kind is Run else kind(**fields)

    def _union(self, data: Any, hint: Any, members: tuple[Any, ...]) -> Any:
        if data is None and len(members) < len(get_args(hint)):
            return None
        if len(members) == 1:
            return self.read(data, members[0])
        if type(data) in _SIMPLE:
            literals = [value for m in members if get_origin(m) is Literal for value in get_args(m)]
            return data if data in literals else _typed(data, tuple(set(members) & {*_SIMPLE}))
        [(name, content)] = data.items()
        return self.read(content, {_member_name(member): member for member in members}[name])

    def _program(self, row: dict[str, Any]) -> Program:
        exported = self._exported(row["exported"]) if "exported" in row else None
        program = Program(self._graphs.read(row["module"]), exported)
        for full_name, parts in row["places"].items():
            body, name = program.find(full_name)
            body.places[name] = Place(*(_typed(self._graphs.shared(part), str) for part in parts))
        return program

    def _exported(self, row: dict[str, Any]) -> ExportedProgram:
        names = "graph_signature", "module_call_graph", "state_dict", "constants"
        return _torch.exported_from(
            self._graphs.read(row["module"]),
            _typed(row["dialect"], str),
            example_inputs=self._values.read(row["example"]),
            range_constraints=self.tensors.symbols.ranges(row["ranges"]),
            **dict(zip(names, self.read(row["parts"], _Parts), strict=True)),
        )


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} stands where a {kind} should")
    return value
