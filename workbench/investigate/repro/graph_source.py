"""A graph as the source of a plain `nn.Module`."""

import ast
import keyword
import operator
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from workbench.graph.overrides import Override
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.investigate.repro.python_source import PythonSource, Verbatim
from workbench.tensors.values import is_plain, show_value

_TAKEN = ("aten", "torch", "self", "operator")


def _variable(name: str) -> str:
    return f"{name}_" if name in _TAKEN else name


def _reference(path: str) -> str:
    """Attributes keep their paths, since a pass may look a weight up by its name."""
    code = "self"
    for name in filter(None, path.split(".")):
        code = f"{code}.{name}" if _is_name(name) else f"getattr({code}, {name!r})"
    return code


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def _assignment(path: str, value: str) -> str:
    owner, _, name = path.rpartition(".")
    if _is_name(name):
        return f"{_reference(path)} = {value}"
    return f"setattr({_reference(owner)}, {name!r}, {value})"


def _is_built_by_its_repr(module: nn.Module) -> bool:
    """Whether it is a layer of `torch.nn` that prints as a call on literals."""
    name = type(module).__name__
    if getattr(nn, name, None) is not type(module) or any(module.children()):
        return False
    try:
        call: Any = ast.parse(repr(module), mode="eval").body
        for argument in (*call.args, *(named.value for named in call.keywords)):
            ast.literal_eval(argument)
    except (SyntaxError, ValueError, AttributeError):
        return False
    return getattr(call.func, "id", None) == name and ast.unparse(call) == repr(module)


class GraphSource:
    """The source of one graph's class.

    `weights` is what the class is built from. `watched` names a node whose value it keeps.
    """

    def __init__(
        self,
        name: str,
        program: Program,
        run: Run | None,
        source: PythonSource,
        watched: str | None = None,
        marked: str | None = None,
        overrides: Mapping[str, Override] | None = None,
    ) -> None:
        self._overrides = overrides or {}
        self.weights: dict[str, Any] = {}
        self._source, self._watched, self._marked = source, watched, marked
        self._run, self._classes = run, list[str]()
        self._write(name, program, "")
        self.text = "\n\n\n".join(self._classes)

    def _write(self, name: str, program: Program, prefix: str) -> None:
        paths = {str(program.nodes[n].target): value for n, value in program.attributes.items()}
        owners = (p.rsplit(".", depth)[0] for p in paths for depth in range(p.count("."), 0, -1))
        setup = [
            _assignment(o, "torch.nn.Module()") for o in dict.fromkeys(owners) if o not in paths
        ]
        setup += [self._setup(name, program, prefix, *item) for item in paths.items()]
        body = [
            line for node in program.nodes.values() for line in self._lines(program, node, prefix)
        ]
        parameters = ", ".join(["self", *map(_variable, program.placeholders)])
        lines = [
            f"class {name}(torch.nn.Module):",
            "    def __init__(self, weights):",
            *(f"        {line}" for line in ["super().__init__()", *"\n".join(setup).splitlines()]),
            "",
            f"    def forward({parameters}):",
            *(f"        {line}" for line in body or ["pass"]),
        ]
        self._classes.append("\n".join(lines))

    def _setup(self, owner: str, program: Program, prefix: str, path: str, value: Any) -> str:
        key = prefix + path
        if path in program.bodies:
            kind = f"{owner}_" + re.sub(r"\W", "_", path)
            self._write(kind, program.bodies[path], f"{key}.")
            return _assignment(path, f"{kind}(weights)")
        if isinstance(value, nn.Module):
            if not _is_built_by_its_repr(value):  # An observer changes as it runs, so it is copied.
                copy, made = map(self._source.expression, (deepcopy, value))
                return _assignment(path, f"{copy}({made})")
            self.weights[key] = dict(value.state_dict())
            built = _assignment(path, f"torch.nn.{value!r}.train({value.training})")
            return f"{built}\n{_reference(path)}.load_state_dict(weights[{key!r}], assign=True)"
        if not isinstance(value, Tensor):
            return _assignment(path, self._source.expression(value))
        self.weights[key] = value
        if isinstance(value, nn.Parameter):
            frozen = "" if value.requires_grad else ", requires_grad=False"
            return _assignment(path, f"torch.nn.Parameter(weights[{key!r}]{frozen})")
        return _assignment(path, f"torch.nn.Buffer(weights[{key!r}])")

    def _lines(self, program: Program, node: Node, prefix: str) -> list[str]:
        name, full_name = _variable(node.name), prefix + node.name
        comment = self._comment(full_name)
        if node.op == "output":
            lines = [f"return {self._literal(node.args[0] if node.args else None)}"]
        elif node.op == "placeholder":
            lines = [f"# {name}: {comment}"] if comment else []
        else:
            line = f"{name} = {self._call(node, self._overrides.get(full_name))}"
            lines = [f"{line}  # {comment}" if comment else line]
        if full_name == self._watched:
            lines.append(f"self.watched = [{name}]")
        return lines

    def _comment(self, full_name: str) -> str:
        step = self._run.find(full_name) if self._run else None
        value = step.value if step and not step.borrowed else None
        words = [show_value(value)] if isinstance(value, Tensor) else []
        if isinstance(value, Tensor) and is_plain(value):
            if not value.is_contiguous():
                words.append(f"strides {value.stride()}")
            if value.storage_offset():
                words.append(f"offset {value.storage_offset()}")
        if full_name == self._marked:
            words.append("<- the fault")
        return ", ".join(words)

    def _literal(self, argument: Any) -> str:
        named = torch.fx.map_arg(argument, lambda node: Verbatim(_variable(node.name)))  # type: ignore[arg-type,return-value]
        return self._source.expression(named)

    def _call(self, node: Node, override: Override | None) -> str:
        if node.op == "get_attr":
            return _reference(str(node.target))
        given = [self._literal(argument) for argument in node.args]
        given += [f"{key}={self._literal(argument)}" for key, argument in node.kwargs.items()]
        if override and override.function:
            function, *leading = map(
                self._source.expression, (override.function, *override.leading)
            )
            return f"{function}({', '.join([*leading, *given])})"
        if node.target is operator.getitem:
            return f"{given[0]}[{given[1]}]"
        if node.op == "call_method":
            return f"{given[0]}.{node.target}({', '.join(given[1:])})"
        if node.op == "call_module":
            return f"{_reference(str(node.target))}({', '.join(given)})"
        return f"{self._source.expression(node.target)}({', '.join(given)})"
