"""Checking what the user handed over."""

import functools
import inspect
import os
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench import _torch
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.graph.limits import require_few_nodes
from workbench.graph.modules import named_tensors
from workbench.recording.capture.export import quiet
from workbench.recording.capture.objects import tensors_inside
from workbench.recording.unlift import unlifted

_SOURCES = "an nn.Module, a function, an ExportedProgram, a GraphModule or the path of a .pt2 file"


class FunctionModule(nn.Module):
    """A function as a module. Modules that it refers to become children, to name their weights."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        used = _used_by(function)
        for name, module in used.items():
            if isinstance(module, nn.Module):
                self.add_module(f"{name}_" if hasattr(self, name) else name, module)
        # An optimizer or a cache is state too, to be put back after each call.
        held = {name: value for name, value in used.items() if tensors_inside(value)}
        self._held = SimpleNamespace(**held)
        try:
            inspect.signature(function)
        except ValueError:  # A built-in such as torch.relu.
            self.forward = lambda *args, **kwargs: function(*args, **kwargs)
        else:
            self.forward = functools.wraps(function)(lambda *a, **k: function(*a, **k))


def _used_by(function: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        found = {f"argument_{index}": arg for index, arg in enumerate(function.args)}
        found |= function.keywords | _used_by(function.func)
    elif inspect.ismethod(function):
        found = {"model": function.__self__, **getattr(function.__self__, "__dict__", {})}
        found = {"model": function.__self__} if isinstance(found["model"], nn.Module) else found
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        found = {**variables.globals, **variables.nonlocals}
    elif hasattr(function, "__dict__"):
        found = dict(vars(function))
    return found


def resolve_model(model: object) -> nn.Module | ExportedProgram:
    if isinstance(model, (str, os.PathLike)):
        return _load(Path(model))
    if inspect.ismethod(getattr(model, "exported_program", None)):  # A manager of programs.
        model = model.exported_program()  # type: ignore[attr-defined]
    if isinstance(model, ExportedProgram):
        return model
    if isinstance(model, type):
        raise WorkbenchError(
            f"`{model.__name__}` is a class, not a model",
            f"pass an instance: {model.__name__}(...)",
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise WorkbenchError(
            "a TorchScript module cannot be traced", "pass the nn.Module that it was made from"
        )
    if not callable(model):
        raise WorkbenchError(f"a {type(model).__name__} is not a model", f"pass {_SOURCES}")
    module = model if isinstance(model, nn.Module) else FunctionModule(model)
    if any(nn.parameter.is_lazy(tensor) for tensor in named_tensors(module).values()):
        raise WorkbenchError(
            "the model has lazy parameters without a shape", "call it once to initialise them"
        )
    if any(map(_torch.is_fully_sharded, module.modules())):
        raise WorkbenchError(
            "FSDP frees and refills the memory of weights in hooks, which no graph can do",
            "debug the model before it is sharded, or shard it with DTensor alone",
        )
    return module


def module_of(source: nn.Module | ExportedProgram) -> nn.Module:
    if isinstance(source, (ExportedProgram, GraphModule)):
        require_few_nodes(len(source.graph.nodes), "the graph")
    with quiet():
        return unlifted(source) if isinstance(source, ExportedProgram) else source


def is_taken_as_it_is(source: nn.Module | ExportedProgram, as_is: bool) -> bool:
    """Whether a source is not traced. For a GraphModule, `as_is` decides."""
    return isinstance(source, ExportedProgram) or (as_is and isinstance(source, GraphModule))


def _load(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise WorkbenchError(f"there is no file at {path}", f"pass {_SOURCES}")
    try:
        with quiet():
            return _torch.load_exported(path)
    except Exception as error:
        raise_if_ours(error)
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        is_whole = zipfile.is_zipfile(path) and "PytorchStreamReader" not in str(cause)
        damage = "" if is_whole else ": it is cut off, damaged or of another format"
        raise WorkbenchError(
            f"{path} is not a readable .pt2 file{damage} ({summarize(cause, 200)})",
            "import any custom operators that it uses, or write it again with torch.export.save",
        ) from error


def resolve_arguments(
    model: nn.Module | ExportedProgram, args: object, kwargs: object
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if kwargs is not None and not (hasattr(kwargs, "keys") and hasattr(kwargs, "__getitem__")):
        raise WorkbenchError(
            f"`kwargs` is a {type(kwargs).__name__}", "pass a dict of keyword arguments"
        )
    keywords: dict[str, Any] = dict(kwargs) if kwargs is not None else {}
    if args is None and not keywords:
        example = model.example_inputs if isinstance(model, ExportedProgram) else None
        if example is None:
            raise WorkbenchError(
                "the model carries no example inputs",
                "pass them as a tuple, as in wb.trace(model, (x,)); use () if it takes none",
            )
        return tuple(example[0]), dict(example[1] or {})
    if isinstance(args, Tensor):
        return (args,), keywords
    if args is not None and not isinstance(args, tuple):
        raise WorkbenchError(
            f"`args` is a {type(args).__name__}, not a tuple",
            "pass positional inputs as a tuple, as in (x,), and named ones as kwargs={...}",
        )
    return tuple(args or ()), keywords
