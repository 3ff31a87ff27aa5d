"""What a file may say of the user's machine and data, in text that the user did not write."""

import functools
import os
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from workbench.errors import cell_name, split_place
from workbench.files.codec import Filters
from workbench.paths import shared_data, shared_path

_FRAME = re.compile(r'(?<=File ")[^"\n]+(?=", line \d)')
_PACKAGES = {"torch": Path(torch.__file__).parents[1], "workbench": Path(__file__).parents[2]}

# Without weights, a sentence keeps its words, and of numbers and quotations only these.
_MAY_STAY = (
    r"`[^`\n]*`",  # A name.
    r"(?:\bCell In\[\d+\]|[\w-]+\.\w+):\d+",  # A line of source.
    r"""\boutput(?: \d+|(?:\[(?:\d+|'\w+')\])+)""",
    r"\b(?:shape|strides|sizes?|bool|b?float\d+|u?int\d+) [(\[][\d, ]*[)\]]",
    r"\bdims \d+ and \d+|\bstride\[\d+\] == \d+(?:, and it is \d+)?",
    r"\b\d+ of \d+\b",  # Elements or calls.
    r"\b(?:rank|pass|stage|graph|dim) \d+\b",
    r"[^\W\d]\w*(?:'\w+)?",  # A word, such as float32.
)
_QUOTED = r"""'.*?(?:'(?!\w)|$)|".*?(?:"|$)|-?\d(?:[\w.]*\w)?(?:(?<=e)[-+]\d+)?"""
_TOKEN = re.compile(f"({'|'.join(_MAY_STAY)})|{_QUOTED}", re.MULTILINE)
WITHHELD = "…"


def _shared_source(source: str) -> str:
    path, line = split_place(source)
    return (cell_name(path) or shared_path(path)) + line


def _in_frames(change: Callable[[str], str], text: str) -> str:
    return _FRAME.sub(lambda path: change(path[0]), text)


def without_paths(data: Any) -> Any:
    """Text or JSON with each source named relative to its project, and without the home folder."""
    return shared_data(_in_frames(_shared_source, data) if isinstance(data, str) else data)


def _without_values(withheld: Collection[str], text: str) -> str:
    for secret in sorted((secret for secret in withheld if secret in text), key=len, reverse=True):
        text = re.sub(rf"(?<![\w`]){re.escape(secret)}(?![\w`])", WITHHELD, text)
    return _TOKEN.sub(lambda token: token[1] or WITHHELD, text)


def for_sharing(withheld: Collection[str] | None) -> Filters:
    """The filters for writing. A file without weights gives the texts that it has `withheld`."""

    def prose(text: str) -> str:
        text = without_paths(text)
        return text if withheld is None else _without_values(withheld, text)

    source = functools.cache(_shared_source)
    return {
        "label": shared_data,
        "source": source,
        "traceback": functools.partial(_in_frames, source),
        "prose": functools.cache(prose),
    }


def for_this_machine() -> Filters:
    """The filters for reading. A source that this process could import gets its full path back."""
    searched = [Path(os.path.abspath(folder)) for folder in ("", *sys.path)]
    roots = dict.fromkeys([*searched, *(parent for each in searched for parent in each.parents)])

    @functools.cache
    def full_path(path: str) -> str:
        if root := _PACKAGES.get(path.partition("/")[0]):  # Their frames are not the model's.
            return str(root / path)
        found = (os.path.join(root, path) for root in roots)
        return next((f for f in found if os.path.isfile(f) and shared_path(f) == path), path)

    def source(text: str) -> str:
        path, line = split_place(text)
        return full_path(path) + line

    return {"source": source, "traceback": functools.partial(_in_frames, full_path)}
