"""Paths that users give, the one way to write a file, and source paths fit to be shared."""

import contextlib
import functools
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from workbench.errors import WorkbenchError, cell_name, split_place

_PROJECT_MARKERS = ("pyproject.toml", "setup.py", ".git")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_ELSEWHERE = "name a file in a folder you can write to"


def as_path(path: object) -> Path:
    """A path from a user. `~/` is the home folder, and `~draft.wb` is an ordinary name."""
    text = os.fspath(path) if isinstance(path, (str, os.PathLike)) else None
    if not isinstance(text, str) or re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise WorkbenchError(
            f"{path!r:.60} is not a path", "name a file or folder with a str or a Path"
        )
    return Path(os.path.expanduser(text))


def require_writable(path: object, is_same_kind: Callable[[Path], bool], what: str) -> Path:
    """Raise now what `atomic_write` would raise before its first byte. Returns the path.

    `is_same_kind` is asked only about a regular file that is not empty. `what` names the kind,
    as in "a .wb file".
    """
    target = as_path(path)
    with writing_errors(target):
        old = _status(target)
        if old and _is_stream(old):
            return target
        if old and not stat.S_ISREG(old.st_mode):
            raise WorkbenchError(f"cannot write {target}: it is not a regular file", _ELSEWHERE)
        folder = Path(os.path.realpath(target)).parent
        if not folder.is_dir():
            raise WorkbenchError(
                f"cannot write {target}: there is no folder {folder}", "make it first"
            )
        if old and old.st_size and not is_same_kind(target):
            raise WorkbenchError(
                f"{target} exists and is not {what}, so it is not replaced",
                "name another file, or delete that one first",
            )
        # Renaming would replace even a read-only file.
        if not os.access(folder, os.W_OK | os.X_OK) or (old and not os.access(target, os.W_OK)):
            raise WorkbenchError(f"cannot write {target}: Permission denied", _ELSEWHERE)
    return target


@contextlib.contextmanager
def atomic_write(
    path: object, is_same_kind: Callable[[Path], bool], what: str
) -> Iterator[BinaryIO]:
    """A seekable binary file that takes the place of `path` if the block ends without an error.

    A reader finds the old file or the whole new one. A symbolic link is followed, and a replaced
    file keeps its permissions. A pipe or a device, such as /dev/stdout, is written to at the end.
    """
    target = require_writable(path, is_same_kind, what)
    with writing_errors(target):
        old = _status(target)
        with _sending(target, old) if old and _is_stream(old) else _replacing(target, old) as file:
            yield file


@contextlib.contextmanager
def writing_errors(target: Path) -> Iterator[None]:
    """Report an `OSError`, such as that of a full disk, as a failure to write `target`."""
    try:
        yield
    except OSError as error:
        cause = f"cannot write {target}: {error.strerror or error}"
        raise WorkbenchError(cause, f"{_ELSEWHERE}, on a disk that has room") from error


@contextlib.contextmanager
def _replacing(target: Path, old: os.stat_result | None) -> Iterator[BinaryIO]:
    real = Path(os.path.realpath(target))
    partial = real.with_name(f".{secrets.token_hex(8)}.partial")  # `real` may fill the name limit.
    try:
        with partial.open("xb") as file:
            if old:
                partial.chmod(stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _sending(target: Path, old: os.stat_result) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        sys.stdout.flush()
        number = _standard_stream(old)  # Opening it anew would start over in a redirected log.
        with open(os.dup(number) if number else target, "wb") as stream:
            shutil.copyfileobj(file, stream)


def _status(target: Path) -> os.stat_result | None:
    try:
        return target.stat()
    except FileNotFoundError:
        return None


def _is_stream(status: os.stat_result) -> bool:
    mode = status.st_mode
    return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode) or _standard_stream(status) is not None


def _standard_stream(status: os.stat_result) -> int | None:
    """The descriptor of stdout or stderr, if that is the file."""
    for number in (1, 2):
        with contextlib.suppress(OSError):  # It may be closed.
            if os.path.samestat(status, os.fstat(number)):
                return number
    return None


def shared_path(path: str) -> str:
    """A source's `path` or `path:line` relative to its project or package, for others to read.

    It never shows the user's home folder. A file in no project or package keeps only its name.
    Relative paths and notebook cells stay as they are.
    """
    if not (os.path.isabs(path) or PureWindowsPath(path).is_absolute()):
        return path
    if installed := _INSTALLED.match(path):
        return path[installed.end() :].replace("\\", "/")
    if not os.path.isabs(path):  # From a file that was saved on Windows.
        return PureWindowsPath(path).name
    file, home = Path(os.path.normpath(path)), Path(os.path.expanduser("~"))
    if cell_name(split_place(path)[0]) and not (home.name and file.is_relative_to(home)):
        return path
    return file.relative_to(_root(file.parent, home)).as_posix()


def shared_data(value: Any) -> Any:
    """Text, or JSON data, with every source named by `shared_path`, and `~` for the home folder.

    Messages of other people's exceptions hold paths too, so no field is left out.
    """
    pattern = _paths_in_text(os.path.expanduser("~"))

    def name(found: re.Match[str]) -> str:
        return shared_path(found["source"]) if found["source"] else "~"

    def shared(item: Any) -> Any:
        if isinstance(item, str):
            is_source = os.path.isabs(item) and re.fullmatch(r".+\.py:\d+", item)  # Spaces and all.
            return shared_path(item) if is_source else pattern.sub(name, item)
        if isinstance(item, dict):
            return {key: shared(each) for key, each in item.items()}
        return list(map(shared, item)) if isinstance(item, (list, tuple)) else item

    return shared(value)


@functools.cache
def _paths_in_text(home: str) -> re.Pattern[str]:
    homes = [re.escape(each) for each in (home, os.path.realpath(home)) if Path(each).name]
    start = "|".join(homes) or "(?!)"
    source = rf"""(?:{start})?[/\\][^\s"'`,:()<>]+\.py\b"""
    return re.compile(rf"(?<![\w./~:])(?P<source>{source})|(?<![\w.])(?:{start})(?![\w-])")


@functools.lru_cache(maxsize=1024)
def _root(folder: Path, home: Path) -> Path:
    """The project that `folder` is in, or else the folder that holds its outermost package."""
    homes = (home, Path(os.path.realpath(home)))
    # A path from one of the other ancestors would spell out the home folder, or someone else's.
    below = [
        parent
        for parent in (folder, *folder.parents)
        if parent.name and not any(each.is_relative_to(parent) for each in homes)
    ]
    for parent in below:
        if any(os.path.exists(parent / marker) for marker in _PROJECT_MARKERS):
            return parent
    while folder in below and os.path.exists(folder / "__init__.py"):
        folder = folder.parent
    return folder
