"""Recognising passes, naming them, and telling what each wants to be given."""

import copy
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, Protocol

from torch import Tensor, nn
from torch.export import ExportedProgram
from typing_extensions import TypeAliasType

from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.graph.dialects import NAMES, if_imported
from workbench.graph.limits import require_few_passes
from workbench.recording.passes.binding import (
    holds_program,
    reached_programs,
    rebound,
    standing_for,
)
from workbench.recording.step import Step, StepSource


class HasPasses(Protocol):
    """A manager of passes, such as `torch.fx.PassManager`."""

    @property
    def passes(self) -> Iterable[object]: ...


Passes = TypeAliasType("Passes", Callable[..., object] | StepSource | HasPasses | Iterable[object])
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
    "program": "program",
    "edge_program": "program",
}
_SHAPES = "a pass is a callable that takes a GraphModule, a Graph or an ExportedProgram"


@dataclass(frozen=True)
class Pass(StepSource):
    """A callable that edits or replaces a graph."""

    form: Form | None = None  # None when nothing in its signature says.

    @property
    def as_given(self) -> Any:
        min_snr = self.policy.min_snr
        return self.function if min_snr is None else Lossy(self.function, min_snr)

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        return call(self)

    @property
    def needs_program(self) -> bool:
        """Whether it works on the graph inside an ExportedProgram, whose weights are inputs."""
        return self.form != "program" and (
            _program_parameter(self.function) is not None
            or holds_program(self.function)
            or _is_lifted_pass(_innermost(self.function))
        )

    @property
    def counts(self) -> bool:
        """Whether it declares that it returns a number of rewrites, as Inductor's patterns do."""
        signature = _signature(self.function)
        return signature is not None and signature.return_annotation in (int, "int")

    @property
    def hint(self) -> str:
        """Why it is given a Graph, if only a name says so."""
        named = [p for p in _parameters(self.function)[:1] if p.annotation is p.empty]
        if self.form != "graph" or not named:
            return ""
        why = f"it was given a Graph, because its parameter is named `{named[0].name}`"
        return f"{why}; annotate that as GraphModule to get the module"

    def __call__(
        self, subject: Any, program: ExportedProgram | None = None, earlier: Sequence[Step] = ()
    ) -> Any:
        if program is None:
            return self._built(self.function, None)(subject)
        forms = _exported_forms(earlier)
        function = rebound(self.function, program, forms)
        others = reached_programs(function, forms, but=program)
        with standing_for(program, others):
            result = self._built(function, program)(subject)
        return program if any(result is other for other in others) else result

    def edits_a_program(self, earlier: Sequence[Step]) -> bool:
        """Whether it was built around the user's program, however deep inside it holds that."""
        is_function = inspect.isfunction(_innermost(inspect.unwrap(self.function)))
        return not is_function and bool(reached_programs(self.function, _exported_forms(earlier)))

    @staticmethod
    def _built(function: Any, program: ExportedProgram | None) -> Any:
        if parameter := _program_parameter(function):
            return function(**{parameter: program})
        return function() if _is_class(function) else function


def _exported_forms(steps: Sequence[Step]) -> list[ExportedProgram]:
    return [step.program.exported for step in steps if step.program.exported]


@dataclass(frozen=True)
class Lossy:
    """A pass with a bound on its noise. Outside the workbench it is the pass itself."""

    passes: Any
    min_snr: float

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.passes(*args, **kwargs)


def lossy(pass_: Passes, min_snr: float = 20.0) -> Lossy:
    """Declare that a pass changes numbers on purpose, as quantization does.

    Its outputs must then keep a signal-to-noise ratio of `min_snr` decibels against the stage
    before.

    Args:
        pass_: A pass. Of a list or manager, each pass is held to the bound.
        min_snr: The bound, in decibels.
    """
    if isinstance(min_snr, bool) or not isinstance(min_snr, Real) or not math.isfinite(min_snr):
        raise WorkbenchError(
            f"{min_snr!r:.60} is not a signal-to-noise ratio", "pass decibels, such as min_snr=20"
        )
    return Lossy(pass_, float(min_snr))


@dataclass(frozen=True)
class Manager:
    """Passes that run again while one of them reports a change, for at most `rounds` rounds."""

    items: tuple["Item", ...]
    rounds: int


Item = StepSource | Manager


def expand(passes: object, settings: Any = None) -> list[Item]:
    """Flatten a pass, a manager, or any nesting of lists of them."""
    if isinstance(passes, (StepSource, Manager)):
        return [passes]
    if isinstance(passes, Lossy):
        return [_bounded(item, passes.min_snr) for item in expand(passes.passes, settings)]
    if not isinstance(passes, type) and isinstance(getattr(passes, "passes", None), Iterable):
        return _expand_manager(passes, settings)
    if callable(passes) or isinstance(passes, (str, bytes, dict, set, Tensor)):
        item, own = _recognise(passes, settings), getattr(passes, "min_snr", None)
        return [_bounded(item, own) if isinstance(own, float) else item]  # As `to_dtype` has.
    if isinstance(passes, Iterable):
        found: list[Item] = []
        for entry in passes:
            found += expand(entry, settings)
            require_few_passes(len(found))
        return found
    return [_recognise(passes, settings)]


def _bounded(item: Item, min_snr: float) -> Item:
    if isinstance(item, Manager):
        return replace(item, items=tuple(_bounded(inner, min_snr) for inner in item.items))
    return replace(item, policy=replace(item.policy, min_snr=min_snr))


def _expand_manager(manager: Any, settings: Any) -> list[Item]:
    if getattr(manager, "constraints", None) and hasattr(manager, "solve_constraints"):
        manager = copy.copy(manager)
        try:
            manager.solve_constraints()
        except RuntimeError as error:
            raise_if_ours(error)
            raise WorkbenchError(
                f"the manager's constraints cannot be met: {summarize(error)}",
                "remove the circular constraint, or pass the passes as a list",
            ) from error
    inner = expand(iter(manager.passes), settings)
    rounds = getattr(manager, "steps", 1)
    repeats = inner and isinstance(rounds, int) and rounds > 1
    return [Manager(tuple(inner), rounds)] if repeats else inner


def _is_lifted_pass(function: Any) -> bool:
    """Some dialects' passes expect weights as placeholders, and their signatures do not say so."""
    bases = (if_imported(name) for names in NAMES.values() for name in names.lifted_passes)
    inner = inspect.unwrap(function)
    return issubclass(inner if isinstance(inner, type) else type(inner), (*filter(None, bases),))


def _recognise(function: Any, settings: Any) -> Pass:
    if not callable(function) or isinstance(function, (nn.Module, ExportedProgram)):
        shown = f"{function!r:.60}" if isinstance(function, (str, int, float)) else ""
        kind = "None" if function is None else f"the {type(function).__name__} {shown}".strip()
        raise WorkbenchError(f"{kind} is not a pass", _SHAPES)
    name = _name_of(function)
    if not _is_class(function):
        function = _with_settings(function, settings)
        _require_call(function, (None,), name)
        return Pass(name, function, _form_of(_decorated(function), 0))
    kind = _innermost(function)
    if not any("__call__" in vars(base) for base in kind.__mro__):
        raise WorkbenchError(f"instances of `{name}` are not callable, so it is no pass", _SHAPES)
    parameter = _program_parameter(function)
    built = functools.partial(function, **{parameter: None}) if parameter else function
    _require_call(built, (), name)
    return Pass(name, function, _form_of(kind, 1))


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _is_class(function: Any) -> bool:
    return isinstance(_innermost(function), type)


def _parameters(function: Any) -> list[inspect.Parameter]:
    signature = _signature(function)
    return list(signature.parameters.values()) if signature else []


def _program_parameter(function: Any) -> str | None:
    """The argument through which a class takes the program that it is to work on."""
    parameters = _parameters(function) if _is_class(function) else []
    return next((p.name for p in parameters[:1] if _form_named([p]) == "program"), None)


def _with_settings(function: Any, settings: Any) -> Any:
    """Bind the second argument of a `(gm, settings)` pass."""
    if settings is None or len(parameters := _parameters(function)) < 2:
        return function
    second = parameters[1]
    is_bound = second.name in getattr(function, "keywords", ())
    is_named = second.kind in (second.POSITIONAL_OR_KEYWORD, second.KEYWORD_ONLY)
    is_wanted = second.default is second.empty or second.name == "settings"
    if is_named and is_wanted and not is_bound:
        return functools.partial(function, **{second.name: settings})
    return function


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(_decorated(function), "__name__", type(function).__name__))


def _decorated(function: Any) -> Any:
    """See through a decorator that does not use `functools.wraps`."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return function
    passes_on = function.__code__.co_flags & inspect.CO_VARARGS
    inner = list(filter(inspect.isfunction, inspect.getclosurevars(function).nonlocals.values()))
    return inner[0] if passes_on and len(inner) == 1 else function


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
        raise_if_ours(error)
        if _is_class(function):
            cause, remedy = "be built without arguments", f"pass an instance: {name}(...)"
        else:
            cause = "be called with a graph alone"
            remedy = (
                f"{_SHAPES}; give `settings=` for a second argument that all passes take, "
                f"or bind other arguments with functools.partial({name}, ...)"
            )
        raise WorkbenchError(f"`{name}` cannot {cause}: {error}", remedy) from None


def _form_of(function: Any, position: int) -> Form | None:
    """Read the parameter that receives the graph: first its annotation, then its name."""
    main = function.__call__ if isinstance(function, type) else function
    signatures = [_signature(f) for f in (main, getattr(function, "call", None)) if callable(f)]
    lists = [list(signature.parameters.values()) for signature in signatures if signature]
    parameters = [found[position] for found in lists if len(found) > position]
    return _form_named(parameters)


def _form_named(parameters: list[inspect.Parameter]) -> Form | None:
    for parameter in parameters:
        for word in re.findall(r"\w+", str(parameter.annotation)):  # Of a union, the first.
            if form := _BY_ANNOTATION.get(word):
                return form
    return next((_BY_PARAMETER[p.name] for p in parameters if p.name in _BY_PARAMETER), None)
