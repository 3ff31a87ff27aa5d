"""Python source for live objects: literals, operators, and the user's own functions."""

import ast
import copyreg
import functools
import inspect
import math
import sys
import sysconfig
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from itertools import chain, groupby
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.fx import GraphModule

from workbench import _torch
from workbench.graph.dispatch import kernels_of
from workbench.graph.layers import layer_fields
from workbench.graph.places import is_user_file
from workbench.graph.unavailable import Unavailable, UnavailableModule
from workbench.investigate.repro.definitions import (
    functions_in,
    global_names,
    text_of,
    without_decorators,
)
from workbench.investigate.repro.search_path import path_statements
from workbench.recording.passes.conventions import Lossy

# The modules of ours that a repro may import, for the names in their `__all__`.
_PUBLIC = ("workbench.examples", "workbench.ops", "workbench.passes", "workbench")
_BY_REPR = (
    *(type(None), bool, int, str, bytes, range),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme),
)
_LOAD_CONSTANTS = (
    'CONSTANTS = torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)["constants"]'
)


class NoSource(Exception):
    """An error for an object that cannot be written as code. Its text names the object."""


def _is_installed(file: str) -> bool:
    is_package = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(is_package) or file.startswith(sysconfig.get_path("stdlib"))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "workbench"


class PythonSource:
    """A writer of expressions, which collects the statements that they need ahead of them.

    A function of the user's is copied in, or with `imports_first` imported where that is possible.
    """

    def __init__(
        self,
        folder: Path,
        constants: list[torch.Tensor],
        reserved: Collection[str],
        imports_first: bool = False,
        is_script: bool = True,
    ) -> None:
        """`folder` is where the code will lie. `constants` collects tensors, for `tensors.pt`."""
        self._folder, self._constants, self._is_script = folder, constants, is_script
        self._imports_first = imports_first
        self._at_hand = {"torch", "torch.fx", *reserved}
        self._bound: dict[str, Any] = dict.fromkeys([*reserved, "CONSTANTS"], NoSource)
        self._bound |= {"torch": torch, "aten": torch.ops.aten, "sys": sys, "Path": Path}
        self._names: dict[int, tuple[Any, str]] = {}
        self._imports: dict[str, None] = {}
        self._registered: set[Any] = set()
        self._definitions: list[str] = []
        self.roots: dict[Path, None] = {}  # The folders that hold the user's imported modules.
        self.copies_code = False

    @property
    def statements(self) -> str:
        ways = (path_statements(root, self._folder, self._is_script) for root in self.roots)
        blocks = ["\n".join([*chain(*ways), *self._imports])]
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
        if hasattr(value, "_fields") and type(value).__module__ != "torch.return_types":
            return f"{self.expression(type(value))}({listing})"
        if isinstance(value, tuple):
            return f"({listing},)" if len(value) == 1 else f"({listing})"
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
        kernel, fake = _torch.custom_op_functions(operator)
        if kernel and not self._imports_first and is_user_file(kernel.__code__.co_filename):
            self._copy_operator(operator, kernel, fake)
            return
        kernels = kernels_of(operator) if _torch.is_dispatched(operator) else []
        files = {kernel.place.rpartition(":")[0] for kernel in kernels}
        for module in modules:
            file = getattr(module, "__dict__", {}).get("__file__")
            is_named_so = getattr(module, "__dict__", {}).get("__name__") == operator.namespace
            if is_named_so or (file in files and not module.__name__.startswith("torch.")):
                name = module.__name__
                self._module(next((p for p in _PUBLIC if f"{name}.".startswith(f"{p}.")), name))

    def _copy_operator(self, operator: Any, kernel: FunctionType, fake: Any) -> None:
        """Copy a `custom_op`, guarded so that a process which has it does not define it again."""
        is_written_out = type(fake) is FunctionType and is_user_file(fake.__code__.co_filename)
        name = fake and (self._copied(fake) if is_written_out else self.expression(fake))
        own = self._copied(kernel, is_kernel=True)
        lines = [self._definitions.pop()]
        if name:
            lines.append(f"{own}.register_fake({name})")
        if f"custom_op({operator.name()!r}" not in lines[0].replace('"', "'"):
            raise NoSource(f"{operator}, whose definition is not one decorated function")
        self._bound[own], packet = operator, operator.overloadpacket
        self._definitions.append(
            f"if hasattr(torch.ops.{operator.namespace}, {packet.__name__!r}):\n"
            f"    {own} = torch.ops.{packet}\nelse:\n" + textwrap.indent("\n".join(lines), "    ")
        )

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
        if isinstance(value, Constructed):
            return f"{self.expression(value.kind)}()"
        if isinstance(value, Unavailable | UnavailableModule | GraphModule):
            raise NoSource(f"`{getattr(value, '__name__', type(value).__name__)}`")
        if isinstance(value, SimpleNamespace):
            return f"{self._module('types')}.SimpleNamespace(**{self.expression(vars(value))})"
        if isinstance(value, Enum):
            return f"{self.expression(type(value))}({self.expression(value.value)})"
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
        if _is_ours(name) and name not in _PUBLIC:
            raise NoSource(f"`{name}`, which is not public")
        if file and not _is_installed(file) and not _is_ours(name):
            depth = name.count(".") + (Path(file).stem == "__init__")
            self.roots[Path(file).resolve().parents[depth]] = None
        if name not in self._at_hand:
            self._imports[f"import {name}"] = None
        return name

    def _imported(self, value: Any) -> str | None:
        name = getattr(value, "__name__", "")
        home = getattr(value, "__module__", None) or "torch"
        if _is_ours(home):
            return self._public(value, name)
        public = ("torch", "torch.fx", "torch.nn.functional") if home.startswith("torch") else ()
        for module in (*public, home.lstrip("_"), home):
            found = sys.modules.get(module)
            if module != "__main__" and getattr(found, name, None) is value:
                path = getattr(found, "__file__", None)
                if not path or _is_installed(path) or self._imports_first:
                    return name if module == "builtins" else f"{self._module(module)}.{name}"
        scope = getattr(value, "__globals__", {})
        file = Path(scope.get("__file__") or "")
        was_run = home not in sys.modules and file.is_file()  # By its path, as with runpy.
        is_importable = was_run and scope.get(name) is value and file.stem.isidentifier()
        if self._imports_first and is_importable:
            self.roots[file.resolve().parent] = self._imports[f"import {file.stem}"] = None
            return f"{file.stem}.{name}"
        return None

    def _public(self, value: Any, name: str) -> str | None:
        """Ours by its public name. What has none is copied, as it may move in any release."""
        for module in _PUBLIC:
            found = sys.modules.get(module)
            if name in getattr(found, "__all__", ()) and getattr(found, name) is value:
                return f"{self._module(module)}.{name}" if self._imports_first else None
        return None

    def _copied(self, value: Any, is_kernel: bool = False) -> str:
        definition = inspect.unwrap(value)
        if (text := text_of(definition)) is None:
            raise NoSource(f"`{definition.__name__}`, whose source is not at hand")
        if type(value) is FunctionType and value is definition and not is_kernel:
            text = without_decorators(text)  # This is the function inside them, as under `compile`.
        is_lambda = definition.__name__ == "<lambda>"
        functions = functions_in(definition)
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
        for used in global_names(text):
            if used in scope and used not in cells and used != own:
                self._bind(used, scope[used])
        # A factory keeps its variables apart from those of another closure of the same code.
        if is_nested:
            lines = [f"{key} = {self.expression(v)}" for key, v in cells.items() if key != own]
            lines += [f"return {text}"] if is_lambda else [text, f"return {own}"]
            body = textwrap.indent("\n".join(lines), "    ")
            text = f"def make_{name}():\n{body}\n\n\n{name} = make_{name}()"
        self._definitions.append(text)
        self.copies_code = True
        return name

    def _fresh_name(self, value: Any, stem: str) -> str:
        names = (f"{stem}_{number}" for number in range(1, len(self._bound) + 2))
        name = next(name for name in names if name not in self._bound)
        self._bound[name], self._names[id(value)] = value, (value, name)
        return name

    def _bind(self, name: str, value: Any) -> None:
        if name in ("__file__", "__name__") and value != "__main__":  # The script has its own.
            raise NoSource(f"a copy of code that reads `{name}`")
        if name in self._bound:
            known = self._bound[name]
            if known is not value and known is not (_torch.operator_of(value) or value):
                raise NoSource(f"`{name}`, a name that has two meanings")
            return
        if not isinstance(value, torch.library.CustomOpDef):  # Its copy takes the name itself.
            self._bound[name] = value
        expression = self.expression(value)
        self._bound.setdefault(name, value)
        if expression != name:
            self._definitions.append(f"{name} = {expression}")

    def _instance(self, value: Any) -> str:
        if type(value).__module__ == "logging":
            return f"{self._module('logging')}.getLogger({value.name!r})"
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.nn.Module):
            return self._layer(value)
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            parts: Any = reducer(value) if reducer else value.__reduce_ex__(2)
        except TypeError:  # As pickle would.
            raise NoSource(f"a {type(value).__name__}") from None
        if isinstance(parts, str) or any(parts[3:]):
            raise NoSource(f"a {type(value).__name__}")
        name, (make, given, *state) = self._fresh_name(value, "instance"), parts
        is_new = make.__name__ == "__newobj__"
        maker = f"{self.expression(given[0])}.__new__" if is_new else self.expression(make)
        self._definitions.append(f"{name} = {maker}({', '.join(map(self.expression, given))})")
        if state and state[0] is not None:
            self._definitions.append(self._restoring(name, value, state[0]))
        return name

    def _restoring(self, name: str, value: Any, state: Any) -> str:
        if hasattr(value, "__setstate__"):
            return f"{name}.__setstate__({self.expression(state)})"
        fields, slots = state if isinstance(state, tuple) else (state, {})
        lines = [f"vars({name}).update({self.expression(fields)})"] if fields else []
        given = (f"{name}, {key!r}, {self.expression(item)}" for key, item in slots.items())
        return "\n".join([*lines, *(f"object.__setattr__({each})" for each in given)])

    def _tensor(self, tensor: torch.Tensor) -> str:
        if _LOAD_CONSTANTS not in self._definitions:
            self._definitions.append(_LOAD_CONSTANTS)
        self._constants.append(tensor)
        code = f"CONSTANTS[{len(self._constants) - 1}]"
        if not tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            return self._names.setdefault(id(tensor), (tensor, code))[1]
        name, is_weight = self._fresh_name(tensor, "tensor"), isinstance(tensor, torch.nn.Parameter)
        made = f"torch.nn.Parameter({code}, {tensor.requires_grad})"
        self._definitions.append(f"{name} = {made if is_weight else f'{code}.requires_grad_()'}")
        return name

    def _layer(self, module: torch.nn.Module) -> str:
        """Its constructor's arguments are not known, so it is put together from its state."""
        name, write = self._fresh_name(module, "module"), self.expression
        lines = [
            f"{name} = object.__new__({write(type(module))})",
            f"torch.nn.Module.__init__({name})",
            f"vars({name}).update({write(layer_fields(module) | {'training': module.training})})",
        ]
        for sort, named in _torch.own_tensors(module).items():
            method = "register_parameter" if sort == "parameters" else "register_buffer"
            more = ", persistent=False" if sort == "volatile" else ""
            lines += [
                f"{name}.{method}({key!r}, {write(item)}{more})" for key, item in named.items()
            ]
        children = _torch.own_modules(module).items()
        lines += [f"{name}.add_module({key!r}, {write(child)})" for key, child in children]
        for method, hook, with_kwargs in _torch.forward_hooks(module):
            lines.append(f"{name}.{method}({write(hook)}, with_kwargs={with_kwargs})")
        self._definitions.append("\n".join(lines))
        return name


@dataclass(frozen=True)
class Constructed:
    """An instance of a class that is to be made anew, without arguments."""

    kind: type


class Verbatim:
    """Code that stands in a literal as it is, such as the name of a variable."""

    def __init__(self, text: str) -> None:
        self.text = text
