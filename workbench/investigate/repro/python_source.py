"""Python source for live objects: literals, operators, and the user's own functions."""

import ast
import functools
import inspect
import math
import sys
import sysconfig
import textwrap
from itertools import groupby
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from workbench import _torch
from workbench.graph.dispatch import kernels_of
from workbench.recording.passes.conventions import Lossy

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_BY_REPR = (
    type(None),
    bool,
    int,
    str,
    bytes,
    range,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)


class NoSource(Exception):
    """An error for an object that cannot be written as code. Its text names the object."""


class PythonSource:
    """A writer of expressions, which collects the statements that they need ahead of them.

    A function of the user's is copied in, or with `imports_first` imported where that is possible.
    """

    def __init__(self, reserved: set[str], imports_first: bool = False) -> None:
        self._imports_first = imports_first
        self._at_hand = {"torch", "torch.fx", *reserved}
        self._bound: dict[str, Any] = dict.fromkeys(reserved, NoSource)
        self._bound |= {"torch": torch, "aten": torch.ops.aten, "sys": sys, "Path": Path}
        self._names: dict[int, tuple[Any, str]] = {}
        self._folders: dict[str, None] = {}
        self._imports: dict[str, None] = {}
        self._registered: set[Any] = set()
        self._definitions: list[str] = []
        self.copies_code = False

    @property
    def statements(self) -> str:
        paths = [f"sys.path.insert(0, {folder!r})" for folder in self._folders]
        blocks = ["\n".join([*paths, *self._imports])]
        for is_line, group in groupby(self._definitions, lambda text: "\n" not in text):
            blocks.append(("\n" if is_line else "\n\n\n").join(group))
        return "\n\n\n".join(filter(None, blocks))

    def expression(self, value: Any) -> str:
        kind = type(value)
        if kind in _BY_REPR or value is Ellipsis:
            return repr(value)
        if isinstance(value, float) and kind.__repr__ is not float.__repr__:
            return repr(value)  # As FX writes it, whether or not that is Python.
        if isinstance(value, float):
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        if isinstance(value, complex):
            return f"complex({self.expression(value.real)}, {self.expression(value.imag)})"
        if isinstance(value, torch.device):
            return f'torch.device("{value}")'
        if isinstance(value, slice):
            return f"slice{self.expression((value.start, value.stop, value.step))}"
        if isinstance(value, (list, tuple, set, frozenset, dict)):
            return self._container(value)
        if isinstance(value, Verbatim):
            return value.text
        return self._operator(value) or self._object(value)

    def _container(self, value: Any) -> str:
        if isinstance(value, dict):
            items = (f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items())
            return f"{{{', '.join(items)}}}"
        listing = ", ".join(map(self.expression, value))
        if isinstance(value, tuple):
            return f"({listing}{',' * (len(value) == 1)})"
        return f"[{listing}]" if isinstance(value, list) else f"{type(value).__name__}([{listing}])"

    def _operator(self, value: Any) -> str | None:
        if isinstance(value, _torch.HigherOrderOperator):
            return f"torch.ops.higher_order.{value.name()}"
        if isinstance(value, ModuleType) and value.__name__.startswith("torch.ops"):
            return value.__name__
        if isinstance(value, type(torch.ops.aten.add)):
            overload = getattr(value, value.overloads()[0])
            return self.expression(overload).rpartition(".")[0]
        if (overload := _torch.operator_of(value)) is None:
            return None
        if overload.namespace == "aten":
            return str(overload)
        if overload not in self._registered:
            self._registered.add(overload)
            self._register(overload)
        return f"torch.ops.{overload}"

    def _register(self, operator: Any) -> None:
        """Copy the definition of a `custom_op`, or import the modules that register an operator."""
        modules = list(sys.modules.values())
        values = (v for module in modules for v in list(getattr(module, "__dict__", {}).values()))
        for value in values if not self._imports_first else ():
            if type(value) is torch.library.CustomOpDef and _torch.operator_of(value) is operator:
                self._copied(vars(value)["_init_fn"])
                return
        kernels = kernels_of(operator) if _torch.is_dispatched(operator) else []
        files = {kernel.place.rpartition(":")[0] for kernel in kernels}
        for module in modules:
            file = getattr(module, "__dict__", {}).get("__file__")
            is_named_so = getattr(module, "__dict__", {}).get("__name__") == operator.namespace
            if is_named_so or (file in files and not module.__name__.startswith("torch.")):
                self._module(module.__name__)

    def _object(self, value: Any) -> str:
        if isinstance(value, ModuleType):
            return self._module(value.__name__)
        if isinstance(value, functools.partial):
            given = [self.expression(item) for item in (value.func, *value.args)]
            given += [f"{key}={self.expression(item)}" for key, item in value.keywords.items()]
            return f"{self._module('functools')}.partial({', '.join(given)})"
        if isinstance(value, Lossy):  # By its public name, which every release has.
            given = [self.expression(item) for item in (value.passes, value.min_snr)]
            return f"{self._module('workbench')}.lossy({', '.join(given)})"
        if inspect.ismethod(value):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if id(value) in self._names:
            return self._names[id(value)][1]
        if isinstance(value, type) or inspect.isroutine(value):
            return self._imported(value) or self._copied(value)
        return self._instance(value)

    def _module(self, name: str) -> str:
        file = getattr(sys.modules.get(name), "__file__", None)
        if name == "__main__":
            raise NoSource("something of `__main__`")
        if file and not file.startswith(_LIBRARIES):
            depth = name.count(".") + (Path(file).stem == "__init__")
            self._folders[str(Path(file).resolve().parents[depth])] = None
        if name not in self._at_hand:
            self._imports[f"import {name}"] = None
        return name

    def _imported(self, value: Any) -> str | None:
        name = getattr(value, "__name__", "")
        home = getattr(value, "__module__", None) or "torch"
        public = ("torch", "torch.fx", "torch.nn.functional") if home.startswith("torch") else ()
        for module in (*public, home.lstrip("_"), home):
            found = sys.modules.get(module)
            if module != "__main__" and getattr(found, name, None) is value:
                is_library = (getattr(found, "__file__", None) or _LIBRARIES[0]).startswith(
                    _LIBRARIES
                )
                if is_library or self._imports_first:
                    return name if module == "builtins" else f"{self._module(module)}.{name}"
        scope = getattr(value, "__globals__", {})
        file = Path(scope.get("__file__") or "")
        was_run = home not in sys.modules and file.is_file()  # By its path, as with runpy.
        if self._imports_first and was_run and scope.get(name) is value:
            return f"{self._module('runpy')}.run_path({str(file.resolve())!r})[{name!r}]"
        return None

    def _copied(self, value: Any) -> str:
        definition = inspect.unwrap(value)
        text = _text_of(definition)
        is_lambda = definition.__name__ == "<lambda>"
        functions = [f for f in (definition, *vars(definition).values()) if type(f) is FunctionType]
        scope = functions[0].__globals__ if functions else vars(sys.modules[value.__module__])
        cells = {
            name: cell.cell_contents
            for function in functions
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            )
            if name != "__class__"
        }
        tree: Any = ast.parse(text).body[0]
        own = "" if is_lambda else tree.name
        is_nested = bool(cells) or is_lambda or self._bound.get(own, value) is not value
        name = self._fresh_name(value, own or "function") if is_nested else own
        self._bound[name], self._names[id(value)] = value, (value, name)
        for used in _global_names(text):
            if used in scope and used not in cells and used != own:
                self._bind(used, scope[used])
        if (
            is_nested
        ):  # Its variables must not meet those of another function from the same factory.
            lines = [
                f"{key} = {self.expression(item)}" for key, item in cells.items() if key != own
            ]
            body = "\n".join(
                [*lines, *([f"return {text}"] if is_lambda else [text, f"return {own}"])]
            )
            text = (
                f"def make_{name}():\n{textwrap.indent(body, '    ')}\n\n\n{name} = make_{name}()"
            )
        self._definitions.append(text)
        self.copies_code = True
        return name

    def _fresh_name(self, value: Any, stem: str) -> str:
        names = (f"{stem}_{number}" for number in range(1, len(self._bound) + 2))
        name = next(name for name in names if name not in self._bound)
        self._bound[name], self._names[id(value)] = value, (value, name)
        return name

    def _bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise NoSource(f"`{name}`, a name that has two meanings")
            return
        self._bound[name] = value
        if (expression := self.expression(value)) != name:
            self._definitions.append(f"{name} = {expression}")

    def _instance(self, value: Any) -> str:
        if isinstance(value, (torch.Tensor, torch.nn.Module)) or not hasattr(value, "__dict__"):
            raise NoSource(f"a {type(value).__name__}")
        if type(value).__module__ == "logging":
            return f"{self._module('logging')}.getLogger({value.name!r})"
        name = self._fresh_name(value, "instance")
        kind, state = self.expression(type(value)), self.expression(dict(vars(value)))
        self._definitions.append(f"{name} = object.__new__({kind})\nvars({name}).update({state})")
        return name


class Verbatim:
    """Code that stands in a literal as it is, such as the name of a variable."""

    def __init__(self, text: str) -> None:
        self.text = text


def _text_of(definition: Any) -> str:
    try:
        if definition.__name__ != "<lambda>":
            text = textwrap.dedent(inspect.getsource(definition)).rstrip()
            ast.parse(text)
            return text
        code, lines = definition.__code__, inspect.findsource(definition)[0]
        names = list(code.co_varnames[: code.co_argcount])
        return next(
            ast.unparse(node)
            for node in ast.walk(ast.parse("".join(lines)))
            if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
            if [argument.arg for argument in node.args.args] == names
        )
    except (OSError, TypeError, SyntaxError, StopIteration):
        raise NoSource(f"`{definition.__name__}`, whose source is not at hand") from None


def _global_names(text: str) -> list[str]:
    """Names that the code reads and never assigns."""
    nodes = list(ast.walk(ast.parse(text)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return list(dict.fromkeys(node.id for node in names if node.id not in local))
