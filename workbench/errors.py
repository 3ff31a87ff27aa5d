"""The exception for misuse, the test of whose error an exception is, and exceptions as data."""

import difflib
import dis
import functools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, TracebackType
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound=Exception)

# Addresses and serial numbers, which differ in every run.
_VOLATILE = re.compile(r" at 0x[0-9a-f]+|(?<=<eval_with_key>)\.\d+")


class WorkbenchError(Exception):
    """The workbench was given something it cannot work with. A failing pass is never one."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}\n  help: {self.remedy}" if self.remedy else self.cause


def unknown_name(what: str, name: object, known: Iterable[str], listing: str) -> WorkbenchError:
    nearest = difflib.get_close_matches(str(name), list(known), n=1, cutoff=0.4)
    guess = f"did you mean `{nearest[0]}`? " if nearest else ""
    return WorkbenchError(f"there is no {what} named `{name}`", f"{guess}{listing} lists them all")


def summarize(error: BaseException, limit: int = 300) -> str:
    """An exception's type and the first line of its message, less what differs in every run."""
    lines = _VOLATILE.sub("", str(error)).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= limit else text[: limit - 1] + "…"


def cell_name(path: str) -> str | None:
    """`Cell In[3]`, if this is the file under which IPython compiled that cell."""
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    cell = shell.compile.format_code_name(path) if shell else None
    return " ".join(cell) if cell else None


def split_place(place: str) -> tuple[str, str]:
    """`path:line` as the path and `:line`. The second is empty if there is no line."""
    path = re.sub(r":\d+$", "", place)
    return path, place[len(path) :]


def short_path(place: str) -> str:
    """`path` or `path:line` with the file's name alone, or with the notebook cell that it holds."""
    path, line = split_place(place)
    return (cell_name(path) or os.path.basename(path)) + line


def listed(names: Iterable[str], most: int = 3) -> str:
    quoted = [f"`{name}`" for name in names]
    if len(quoted) > most:
        return f"{', '.join(quoted[:most])} and {len(quoted) - most} more"
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))


class Fatal(Exception):
    """An error raised in place of a call that is known to kill its process, or to hang."""


class PatchMisfit(ValueError):
    """An error of a fix's patch, on a graph that it was not made for. The pass is not at fault."""


class NotTried(Exception):
    """An error that stands for a call which could not be made. It is nobody's fault."""


_OUR_MODULE = re.compile(r"workbench(?!\.(passes|ops|examples|puzzles)\b)(\.|$)")
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_DESCRIPTORS = staticmethod, classmethod, property, functools.cached_property
_WRAPPED = "__func__", "fget", "func"  # Where these keep their function.
_ESCAPED: list[BaseException] = []  # Errors of ours that went into foreign code.


def raise_if_ours(error: BaseException) -> None:
    """The first line of every broad handler: a bug of the workbench goes on to the caller.

    An error is ours if the frame that raised it is, also where foreign code has wrapped it in its
    own. Foreign code is the user's, a library's, and our passes, operators, examples and puzzles.
    """
    raise_escaped()
    if own := _own_error(error):
        raise own


def deliberate(error: E) -> E:
    """Mark an error that our code raises about foreign code, so that it is not taken for a bug."""
    vars(error)["is_deliberate"] = True
    return error


def called_by_foreign_code(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a hook or a mode of ours, whose caller may swallow its errors or reword them."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if own := _own_error(error):
                _ESCAPED.append(own)
            raise

    return call


def raise_escaped() -> None:
    """Raise the first bug that a function which is `called_by_foreign_code` has had, if any."""
    if _ESCAPED:
        first = _ESCAPED[0]
        _ESCAPED.clear()
        raise first


def _own_error(error: BaseException) -> BaseException | None:
    """The bug of ours that an error is, or that it wraps."""
    pending, seen = [error], set[int]()
    while pending:
        error = pending.pop()
        is_meant = isinstance(error, (WorkbenchError, Fatal, NotTried))
        if id(error) in seen or is_meant or "is_deliberate" in vars(error):
            continue
        seen.add(id(error))
        if isinstance(error, Exception) and _was_raised_by_us(error):
            return error
        wrapped = [error.__cause__, vars(error).get("inner_exception")]
        caught_at = error.__context__ and error.__context__.__traceback__
        if caught_at and not _is_ours(caught_at.tb_frame.f_globals):  # Or we have dealt with it.
            wrapped.append(error.__context__)
        pending += [each for each in wrapped if isinstance(each, BaseException)]
    return None


def _is_ours(namespace: dict[str, Any]) -> bool:
    return bool(_OUR_MODULE.match(str(namespace.get("__name__"))))


def _was_raised_by_us(error: Exception) -> bool:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    ours = [i for i, entry in enumerate(entries) if _is_ours(entry.tb_frame.f_globals)]
    if isinstance(error, RecursionError):  # The stack can end in anyone's frame.
        return len(ours) > 0.9 * len(entries)
    if len(entries) < 2:  # The `try` block itself, which holds only what it is meant to catch.
        return False
    if beneath := entries[ours[-1] + 1 if ours else 0 :]:
        # The search is slow, and the fuzzer makes torch raise thousands of times.
        code, name = beneath[0].tb_frame.f_code, beneath[0].tb_frame.f_globals.get("__name__", "")
        is_library = str(name).startswith("torch.") or code.co_filename.startswith(_LIBRARIES)
        return not is_library and code in _patched_in()
    if isinstance(error, AttributeError) and entries[-1].tb_frame.f_code.co_name == "__getattr__":
        return False
    return not _passes_call_on(entries[-1])


def _passes_call_on(entry: TracebackType) -> bool:
    """Whether a frame is at `f(*args)`, or calls a function that it holds in a variable.

    A kernel in C++ has no frame, and neither has a function that refuses its arguments. So their
    errors seem to come from the line of ours that passed the call on.
    """
    code = entry.tb_frame.f_code
    at = _instruction_at(code, entry.tb_lasti)
    if at.opname == "CALL_FUNCTION_EX":
        return True
    if "CALL" not in at.opname or not at.positions:
        return False
    line = linecache.getline(code.co_filename, at.positions.lineno or 0)
    called = re.match(r"(\w+)\(", line[at.positions.col_offset :])
    return bool(called and called[1] in (*code.co_varnames, *code.co_cellvars, *code.co_freevars))


@functools.cache
def _instruction_at(code: CodeType, offset: int) -> dis.Instruction:
    return [each for each in dis.get_instructions(code) if each.offset <= offset][-1]


def _patched_in() -> Iterator[CodeType]:
    """The code of outside functions that have been put in the place of ours."""
    for name, module in list(sys.modules.items()):
        values = list(vars(module).values()) if module and _OUR_MODULE.match(name) else []
        classes = [v for v in values if issubclass(type(v), type) and v.__module__ == name]
        for value in (*values, *(member for kind in classes for member in vars(kind).values())):
            if issubclass(type(value), _DESCRIPTORS):
                value = next(getattr(value, n) for n in _WRAPPED if hasattr(value, n))
            if type(value) is FunctionType:
                package = str(value.__globals__.get("__name__")).partition(".")[0]
                if package not in ("workbench", "torch"):
                    yield value.__code__


class TracebackLine(NamedTuple):
    """One frame of a traceback."""

    function: str
    path: str
    line: int
    code: str

    def __str__(self) -> str:
        place = f"in {self.function}, {short_path(self.path)}:{self.line}"
        return f"{place}: {self.code}" if self.code else place


class Suspect(NamedTuple):
    """A node that a frame of a traceback was working on, or else only its operator."""

    op: str
    name: str = ""
    graph_inputs: tuple[str, ...] = ()  # By these its graph is told from a pattern's.


def innermost_error(error: BaseException) -> BaseException:
    """The error that a compiler has wrapped in one of its own, or else `error` itself.

    Unlike `error_chain`, this does not follow `raise ... from`: such an error is what the code
    meant to raise.
    """
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def error_chain(error: BaseException) -> list[BaseException]:
    """An error and those that it wraps or was raised from, the outermost first."""
    chain = [error]
    while True:
        inner = vars(chain[-1]).get("inner_exception") or chain[-1].__cause__
        if not isinstance(inner, BaseException) or inner in chain:
            return chain
        chain.append(inner)


def _whole_message(chain: list[BaseException]) -> str:
    """The messages of a chain, less those that a wrapper has quoted already."""
    text = ""
    for error in chain:
        own = _VOLATILE.sub("", str(error)).strip()
        if not text or own not in text:
            text += f"{type(error).__name__}: {own}".removesuffix(": ") + "\n"
    return text.rstrip()


@dataclass(frozen=True)
class Raised:
    """An exception as data. The exception itself would keep every frame's tensors alive."""

    type_name: str
    summary: str
    outcome: str  # Completes a sentence about what raised.
    is_fatal: bool = False
    was_tried: bool = True
    frames: tuple[TracebackLine, ...] = ()
    # All of it, with the errors that it wraps.
    message: str = field(default="", compare=False, repr=False)
    # The type and the function that it began with. Wrappers change with the way in.
    root: tuple[str, str] = field(default=("", ""), compare=False, repr=False)
    suspects: tuple[Suspect, ...] = field(default=(), compare=False, repr=False)  # Likeliest first.

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        frames = tuple(
            TracebackLine(frame.name, frame.filename, frame.lineno or 0, (frame.line or "")[:160])
            for frame in traceback.extract_tb(error.__traceback__)
        )
        is_fatal, is_untried = isinstance(error, Fatal), isinstance(error, NotTried)
        outcome = str(error) if is_fatal or is_untried else f"raises {summarize(error)}"
        name, chain = type(error).__name__, error_chain(error)
        ends = [frame.f_code.co_name for frame, _ in traceback.walk_tb(chain[-1].__traceback__)]
        root = type(chain[-1]).__name__, "".join(ends[-1:])
        summary, message = summarize(error), _whole_message(chain)
        return cls(name, summary, outcome, is_fatal, not is_untried, frames, message, root)

    def __str__(self) -> str:
        return self.summary
