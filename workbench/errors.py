"""The one exception that misuse raises."""

import difflib
from collections.abc import Iterable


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
    """An exception's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= limit else text[: limit - 1] + "…"
