"""`help` on any public name gives a description, and parameters with real names and types."""

import functools
import inspect
import re

import pytest
import torch

import workbench as wb
from workbench.api.keywords import DebugKeywords

LIBRARIES = ("examples", "ops", "plugins", "puzzles", "testing")
# Users get these from functions, and never build them.
RETURNED = ("Diff", "Fix", "Lowering", "Recording", "Repro", "Stage", "Grade", "Probe")
RETURNED += ("EmittedModel", "FollowedGraph", "Hooks", "LoadedModel", "Finding")


def members(kind):
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, (property, functools.cached_property)):
            member = getattr(member, "fget", None) or member.func
        member = getattr(member, "__func__", member)
        is_field = name in getattr(kind, "__dataclass_fields__", ())
        is_ours = inspect.isfunction(member) and member.__module__.startswith("workbench")
        if is_ours and not (name.startswith("_") or is_field or name == "forward"):
            yield name, member


def public():
    for module in (wb, *(getattr(wb, name) for name in LIBRARIES)):
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        for name in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
            if callable(subject := getattr(module, name)):
                yield name, subject
                inner = members(subject) if isinstance(subject, type) else ()
                yield from ((f"{name}.{each}", member) for each, member in inner)


def flaws(name, subject):
    text = inspect.getdoc(subject) or ""
    if not text or text.startswith(f"{name}("):  # The latter is what a dataclass makes up.
        yield "no docstring"
    if name in RETURNED or name.endswith("Warning"):
        return
    signature = inspect.signature(subject)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    # `*args, **kwargs` together are the arguments of another call.
    if inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        yield "unnamed keywords"
    if re.search(r"\bAny\b", str(signature)):
        yield "Any"


def test_every_public_name_has_a_docstring_and_a_real_signature():
    found = {name: list(flaws(name, subject)) for name, subject in public()}
    assert len(found) > 50
    assert "\n".join(f"{name}: {each}" for name, each in found.items() if each) == ""


@pytest.mark.parametrize("function", [wb.debug, wb.trace, wb.watch, wb.debug_ranks])
def test_an_entry_point_describes_each_of_its_parameters_once(function):
    described = re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert described == list(inspect.signature(function).parameters)


def test_type_checkers_see_the_same_keywords_as_debug_has():
    parameters = inspect.signature(wb.debug).parameters.values()
    keywords = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert keywords == DebugKeywords.__annotations__


def test_trace_names_the_nearest_keyword():
    with pytest.raises(wb.WorkbenchError, match="did you mean `tolerance`"):
        wb.trace(torch.sin, torch.ones(1), tolerence=1)
