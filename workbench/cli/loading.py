"""Finding the model and the passes that a command line names."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from workbench.api.entry import debug
from workbench.errors import WorkbenchError, summarize, unknown_name
from workbench.paths import as_path

_FACTORY = (
    "a factory takes no arguments, and returns (model, args), (model, args, options) "
    "or an ExportedProgram"
)


def load_object(reference: str) -> Any:
    """`package.module:name`, or `path/to/file.py:name`."""
    home, _, path = reference.rpartition(":")
    if not (home and path):
        raise WorkbenchError(
            f"`{reference}` names no object", "write it as module:name, or as file.py:name"
        )
    found: Any = import_module(home)
    for name in path.split("."):
        if not hasattr(found, name):
            raise unknown_name(f"object in `{home}`", name, dir(found), "the module")
        found = getattr(found, name)
    return found


def import_module(home: str) -> ModuleType:
    file = as_path(home).resolve() if home.endswith(".py") else None
    if file and not os.path.isfile(file):
        raise WorkbenchError(f"there is no file at {home}", "give its path from this folder")
    folders = [os.getcwd(), *([str(file.parent)] if file else [])]
    sys.path[:0] = [folder for folder in reversed(folders) if folder not in sys.path]
    try:
        module = importlib.import_module(file.stem if file else home)
    except (Exception, SystemExit) as error:
        raise WorkbenchError(
            f"cannot import `{home}`: {summarize(error)}",
            "run from the folder that holds it, and check that it imports in plain Python",
        ) from error
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise WorkbenchError(f"another module is already named `{file.stem}`", "rename the file")
    return module


def load_model(reference: str) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its `args` and further keywords of `debug`."""
    if reference.endswith(".pt2") or (":" not in reference and os.path.isfile(reference)):
        return reference, None, {}
    made = load_object(reference)
    if callable(made) and not isinstance(made, (nn.Module, ExportedProgram)):
        try:
            made = made()
        except (Exception, SystemExit) as error:
            raise WorkbenchError(f"`{reference}` raises {summarize(error)}", _FACTORY) from error
    if isinstance(made, ExportedProgram):
        return made, None, {}
    if not (isinstance(made, tuple) and len(made) in (2, 3)):
        raise WorkbenchError(f"`{reference}` gives a {type(made).__name__}", _FACTORY)
    options = made[2] if len(made) == 3 else {}
    if not isinstance(options, Mapping):
        raise WorkbenchError(f"the options of `{reference}` are not a dict", _FACTORY)
    parameters = inspect.signature(debug).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if unknown := [key for key in options if key not in known]:
        raise unknown_name("option", unknown[0], known, "help(workbench.debug)")
    return made[0], made[1], dict(options)
