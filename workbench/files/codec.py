"""The records of `schema.py` as JSON, and back with every type checked.

A field at its default is left out, and a key that a record does not know is ignored.
"""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin

T = TypeVar("T")
Filters = Mapping[str, Callable[[str], str]]  # For each sort of annotated text.


@functools.cache
def _fields(record: type) -> dict[str, tuple[Any, Any]]:
    """The type and the default of each field."""
    hints = typing.get_type_hints(record, include_extras=True)
    return {
        f.name: (hints[f.name], f.default_factory() if callable(f.default_factory) else f.default)
        for f in dataclasses.fields(record)
    }


@functools.cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    origin = get_origin(hint)
    if origin is None:
        return "record" if dataclasses.is_dataclass(hint) else hint, ()
    return types.UnionType if origin is typing.Union else origin, get_args(hint)


def _items(items: Any, hints: tuple[Any, ...]) -> Any:
    """Each item of a tuple with its type."""
    return zip(items, hints[:1] * len(items) if hints[-1] is ... else hints, strict=True)


def _member(value: Any, members: tuple[Any, ...]) -> Any:
    """The member of a union that a value is of. Unions are of plain types, or `X | None`."""
    return type(value) if type(value) in members else members[0]


def encode(value: Any, hint: Any, filters: Filters) -> Any:
    form, given = _parts(hint)
    if form == "record":
        return {
            name: encode(item, inner, filters)
            for name, (inner, default) in _fields(hint).items()
            if (item := getattr(value, name)) != default
        }
    if form is types.UnionType:
        return encode(value, _member(value, given), filters)
    if form is tuple:
        return [encode(item, inner, filters) for item, inner in _items(value, given)]
    if form is dict:
        return {key: encode(item, given[1], filters) for key, item in value.items()}
    if form is Annotated:
        return filters[given[1]](value)
    if form is float:
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    return form(value) if form in (bool, int) else value


def decode(data: Any, hint: Any, filters: Filters) -> Any:
    """JSON as a value of type `hint`. Raises TypeError or ValueError where it does not fit."""
    form, given = _parts(hint)
    if form == "record":
        known = _fields(hint)
        present = (name for name in _typed(data, dict) if name in known)
        return hint(**{name: decode(data[name], known[name][0], filters) for name in present})
    if form is types.UnionType:
        return decode(data, _member(data, given), filters)
    if form is tuple:
        items = _items(_typed(data, list), given)
        return tuple([decode(item, inner, filters) for item, inner in items])
    if form is dict:
        return {key: decode(item, given[1], filters) for key, item in _typed(data, dict).items()}
    if form is Annotated:
        return filters.get(given[1], str)(_typed(data, str))
    if form is Literal:
        return given[given.index(data)]
    if form is float:
        return float(data["float"] if isinstance(data, dict) else _typed(data, int, float))
    return data if form is Any else _typed(data, form)


def converted(item: Any, kind: type[T], **given: Any) -> T:
    """A dataclass as another with the same fields, but for those that are `given`."""
    names = (each.name for each in dataclasses.fields(cast(Any, kind)))
    return kind(**{name: getattr(item, name) for name in names if name not in given}, **given)


def _typed(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise TypeError(f"a {type(data).__name__} stands where a {kinds[0].__name__} should")
    return data
