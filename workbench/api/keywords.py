"""Sharing the keywords of `debug` with the functions that hand them on to it."""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection
from typing import Literal, TypedDict, TypeVar, get_args

from workbench.api.annotations import (
    Calls,
    Checks,
    Decompositions,
    Device,
    DynamicShapes,
    Kwargs,
    Probes,
)

_Function = TypeVar("_Function", bound=Callable[..., object])
_ARGUMENT = re.compile(r"^    (\w+): .*(?:\n        .*)*", re.MULTILINE)


class JudgeKeywords(TypedDict, total=False):
    """The keywords that say how stages are run and judged."""

    device: Device | None
    tolerance: float | tuple[float, float] | None
    probe: Probes
    gradients: bool
    checks: Checks | None
    memory_budget: int | str | None
    reuse: bool
    progress: bool | None


class TraceKeywords(JudgeKeywords, total=False):
    """Also the keywords that say how the model is traced and the passes are called."""

    kwargs: Kwargs | None
    calls: Calls | None
    dynamic_shapes: DynamicShapes | None
    strict: bool
    decompose: bool | Decompositions | None
    settings: object


class DebugKeywords(TraceKeywords, total=False):
    """Every keyword of `debug`."""

    isolate: bool | Literal["spawn"]
    timeout: float | None


def keywords_of(
    source: Callable[..., object], but: Collection[str] = ()
) -> Callable[[_Function], _Function]:
    """Spell out a function's `**keywords: Unpack[...]` for `help` and `inspect.signature`.

    The types, defaults and descriptions are those of `source`. The function itself is not wrapped,
    so it must refuse unknown keywords. Its docstring ends with its `Args`.
    """

    def spelled_out(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        names = get_args(rest.annotation)[0].__optional_keys__ - set(but)
        shared = [p for p in inspect.signature(source).parameters.values() if p.name in names]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *shared])
        if text := inspect.getdoc(function):  # `python -OO` drops docstrings.
            described = _ARGUMENT.finditer(inspect.getdoc(source) or "")
            lines = [text, *(found[0] for found in described if found[1] in names)]
            if "\nArgs:" not in text:
                lines.insert(1, "\nArgs:")
            function.__doc__ = textwrap.indent("\n".join(lines), "    ").lstrip()
        return function

    return spelled_out
