"""Code that was written for version 0.1.0 still works: the API may grow, and nothing else."""

import ast
import importlib
import json
import operator
import types
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.compatibility import surface

RELEASED = json.loads(Path(__file__).with_name("public_api.json").read_text())


def each(section):
    return pytest.mark.parametrize("name", RELEASED[section])


@pytest.fixture(scope="module")
def objects():
    return surface.objects()


def parse(signature):
    """The parts of a signature, and each parameter's default as source. None if it is required."""
    parts = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [*parts.posonlyargs, *parts.args]
    values = [None] * (len(positional) - len(parts.defaults)) + parts.defaults + parts.kw_defaults
    pairs = zip([*positional, *parts.kwonlyargs], values, strict=True)
    return parts, [p.arg for p in positional], {p.arg: v and ast.unparse(v) for p, v in pairs}


def accepts_every_call(new, old):
    new_parts, new_order, new_defaults = parse(new)
    old_parts, old_order, old_defaults = parse(old)
    return (
        new_order[: None if old_parts.vararg else len(old_order)] == old_order
        and len(new_parts.posonlyargs) <= len(old_parts.posonlyargs)
        and all(
            getattr(new_parts, rest) for rest in ("vararg", "kwarg") if getattr(old_parts, rest)
        )
        and new_defaults.keys() >= old_defaults.keys()
        and all(new_defaults[name] == value for name, value in old_defaults.items() if value)
        and all(value or name in old_defaults for name, value in new_defaults.items())
    )


def broken_members(subject, released):
    broken = []
    for name, old in released.items():
        try:
            member = operator.attrgetter(name)(subject)
        except AttributeError as error:
            broken.append(f"{name} is gone: {error}")
            continue
        if old and not accepts_every_call(new := surface.signature(member), old):
            broken.append(f"{name}{old} became {name}{new}")
        elif not old and isinstance(member, types.MethodType):
            broken.append(f"{name} became a method")
    return broken


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(a, b=1, *, c=2, **rest)", True),
        ("(a, b=1, d=0, *, e=0, c=2, **rest)", True),
        ("(a=0, b=1, c=2, **rest)", True),
        ("(a, *, c=2, **rest)", False),
        ("(a, b=1, **rest)", False),
        ("(a, b=1, *, c=2)", False),
        ("(z, b=1, *, c=2, **rest)", False),
        ("(a, d=0, b=1, *, c=2, **rest)", False),
        ("(a, *, b=1, c=2, **rest)", False),
        ("(a, /, b=1, *, c=2, **rest)", False),
        ("(a, b=0, *, c=2, **rest)", False),
        ("(a, b=1, *, c, **rest)", False),
        ("(a, b=1, *, c=2, d, **rest)", False),
    ],
)
def test_only_additions_to_a_signature_are_allowed(new, is_compatible):
    assert accepts_every_call(new, "(a, b=1, *, c=2, **rest)") == is_compatible


@each("modules")
def test_a_module_keeps_its_names_and_signatures(name):
    assert broken_members(importlib.import_module(name), RELEASED["modules"][name]) == []


@each("exports")
def test_a_module_keeps_its_exports(name):
    assert set(RELEASED["exports"][name]) <= set(importlib.import_module(name).__all__)


@each("objects")
def test_an_object_keeps_its_members(name, objects):
    assert broken_members(objects[name], RELEASED["objects"][name]) == []
    assert isinstance(objects[name], getattr(wb, name, object))


@each("bases")
def test_an_object_is_still_its_built_in_type(name, objects):
    assert surface.built_in_base(type(objects[name])) == RELEASED["bases"][name]


@pytest.mark.parametrize("schema", RELEASED["operators"], ids=lambda text: text.partition("(")[0])
def test_an_operator_keeps_its_schema(schema):
    old = torch._C.parse_schema(schema)
    new = operator.attrgetter(old.name.replace("::", "."))(torch.ops).default._schema
    assert new.is_backward_compatible_with(old), new


def test_tables_keep_their_index_and_the_order_of_their_columns(objects):
    tables = surface.tables(objects)
    for name, (index, *columns) in RELEASED["tables"].items():
        assert tables[name][0] == index, name
        assert [column for column in tables[name][1:] if column in columns] == columns, name


def test_the_json_keeps_the_fields_of_version_1(objects):
    assert objects["Lowering"].to_dict()["version"] == 1
    fields = surface.json_fields(objects)
    for name, released in RELEASED["json"].items():
        assert set(released) <= set(fields[name]), name


@each("commands")
def test_a_command_keeps_its_arguments(name):
    old, new = RELEASED["commands"][name], surface.commands()[name]
    count = len(old["positional"])
    assert new["positional"][:count] == old["positional"]
    assert old["flags"].items() <= new["flags"].items()
    added = [usage for flag, usage in new["flags"].items() if flag not in old["flags"]]
    assert "required" not in [*new["positional"][count:], *added]
