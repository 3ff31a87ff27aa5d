"""The files that a command writes, and the checks that keep them from replacing anything."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench import paths
from workbench.errors import WorkbenchError
from workbench.files import container
from workbench.investigate.repro import folder as repro_folder
from workbench.investigate.repro.repro import Repro
from workbench.views.pages import html_file

_REPORT = "a JSON report of the workbench"


def require_outputs(parsed: argparse.Namespace, inputs: Iterable[str | None]) -> None:
    """Refuse a bad output now, not after minutes of work.

    `inputs` are the command's other words, each of which may be a path or `file.py:name`.
    """
    words = [word for word in inputs if word]
    homes = [*words, *(word.rpartition(":")[0] for word in words if ":" in word)]
    taken = {_identity(paths.as_path(home)): f"the input `{home}`" for home in homes}
    checks = {"html": html_file.require_writable, "save": container.require_writable}
    checks["json"] = lambda path: paths.require_writable(path, _is_report, _REPORT)
    outputs = [(flag, path) for flag in checks if (path := getattr(parsed, flag, None))]
    if folder := getattr(parsed, "repro", None):
        repro_folder.require_room(folder)
        outputs += [("repro", folder / name) for name in repro_folder.FILES]
        taken |= dict.fromkeys(map(_identity, (folder, *folder.parents)), "the folder of --repro")
    for flag, path in outputs:
        key = _identity(path)
        if key in taken and not os.path.isdir(path) and not _is_device(path):
            raise WorkbenchError(
                f"--{flag} would write {path}, which is also {taken[key]}",
                f"give --{flag} a name of its own",
            )
        taken[key] = f"the output of --{flag}"
        if flag in checks:
            checks[flag](path)


def _identity(path: Path) -> object:
    """A key that is the same for all names of one file, whether or not it exists yet."""
    if os.path.exists(path):
        status = path.stat()
        return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def _is_device(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(1) != b"{":
            return False
    try:
        return {"version", "outcome", "report"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, RecursionError):
        return False


def write_json(path: Path, content: Mapping[str, Any]) -> Path:
    with paths.atomic_write(path, _is_report, _REPORT) as file:
        file.write(f"{json.dumps(paths.shared_data(content), indent=2)}\n".encode())
    return path


def save_repro(make: Callable[[], Repro], folder: Path) -> None:
    """Save a repro, or print why not. Either way the finding decides the exit status."""
    try:
        print(f"wrote {make().save(folder) / 'repro.py'}")
    except WorkbenchError as error:
        print(f"no repro: {error}", file=sys.stderr)
