"""The exception that misuse raises, and other people's exceptions as data."""

import difflib
import os
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_PASSING = re.compile(r" at 0x[0-9a-f]+|(?<=<eval_with_key>)\.\d+")  # Addresses and serial numbers.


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
    lines = _PASSING.sub("", str(error)).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= limit else text[: limit - 1] + "…"


def cell_name(path: str) -> str | None:
    """`Cell In[3]`, if this is the file under which IPython compiled that cell."""
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    cell = shell.compile.format_code_name(path) if shell else None
    return " ".join(cell) if cell else None


def short_path(place: str) -> str:
    """`path` or `path:line` with the file's name alone, or with the notebook cell that it holds."""
    path = re.sub(r":\d+$", "", place)
    return (cell_name(path) or os.path.basename(path)) + place[len(path) :]


def innermost_error(error: BaseException) -> BaseException:
    """A compiler may wrap the exceptions of its backends."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


class Fatal(Exception):
    """An error raised in place of a call that is known to kill its process, or to hang."""


class NotTried(Exception):
    """An error that stands for a call which could not be made. It is nobody's fault."""


class TracebackLine(NamedTuple):
    """One frame of a traceback."""

    function: str
    path: str
    line: int
    code: str

    def __str__(self) -> str:
        place = f"in {self.function}, {short_path(self.path)}:{self.line}"
        return f"{place}: {self.code}" if self.code else place


@dataclass(frozen=True)
class Raised:
    """An exception as data. The exception itself would keep every frame's tensors alive."""

    type_name: str
    summary: str
    outcome: str  # Completes a sentence about what raised.
    is_fatal: bool = False
    was_tried: bool = True
    frames: tuple[TracebackLine, ...] = ()

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        frames = tuple(
            TracebackLine(frame.name, frame.filename, frame.lineno or 0, (frame.line or "")[:160])
            for frame in traceback.extract_tb(error.__traceback__)
        )
        is_fatal, is_untried = isinstance(error, Fatal), isinstance(error, NotTried)
        outcome = str(error) if is_fatal or is_untried else f"raises {summarize(error)}"
        name = type(error).__name__
        return cls(name, summarize(error), outcome, is_fatal, not is_untried, frames)

    def __str__(self) -> str:
        return self.summary
