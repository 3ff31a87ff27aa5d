"""Modules and their graphs as JSON.

FX writes a graph's names into Python source, so each name is checked when it is read.
"""

import builtins
import contextlib
import json
import keyword
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.errors import WorkbenchError
from workbench.files import targets
from workbench.files.privacy import without_paths
from workbench.files.values import NotData, SavedObject, ValueReader, ValueWriter
from workbench.graph import codegen
from workbench.graph.dialects import is_stand_in
from workbench.graph.layers import class_name, is_library_class, is_library_layer, layer_fields
from workbench.graph.limits import MOST_NODES, require_few_nodes
from workbench.graph.overrides import override_of
from workbench.graph.program import Program, op_name
from workbench.graph.unavailable import NO_CODE, Unavailable, UnavailableModule
from workbench.tensors.values import leaves

_RESERVED = {"self", "torch", "pytree", "fx_pytree"}  # What generated code relies on.
_OF_MODULES = frozenset(dir(nn.Module()))
_OF_GRAPHS = frozenset([*dir(GraphModule(nn.Module(), Graph())), "_in_spec", "_out_spec"])
_MOST_PARTS = 4 * MOST_NODES  # Modules and nodes below one module, counted once for each path.
# All that a file without weights keeps of `node.meta`. A pass may put anything there.
_META_OF_SOURCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "original_aten")
_META_OF_FORM = ("val", "example_value")
_FORMS = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, type(None))


def _is_variable(name: str) -> bool:
    is_plain = name.isidentifier() and _normal(name) == name
    return is_plain and not keyword.iskeyword(name) and name not in _RESERVED


def _normal(name: str) -> str:
    """A name as Python reads it, which takes some other characters for ASCII letters."""
    return unicodedata.normalize("NFKC", name)


def _is_quotable(text: str) -> bool:
    return text.isprintable() and not re.search(r"""["'\\]""", text)


def _is_attribute(owner: Any, name: str) -> bool:
    """Whether a name can only mean what a file has given its owner."""
    name = _normal(name)
    if not isinstance(owner, nn.Module):
        return _is_quotable(name) and (name in targets.ATTRIBUTES or not hasattr(owner, name))
    taken = _OF_GRAPHS if isinstance(owner, GraphModule) else _OF_MODULES
    is_method = callable(getattr(type(owner), name, None)) or name.startswith("__")
    return _is_quotable(name) and "." not in name and not (is_method or name in taken)


def _is_path(root: nn.Module, path: str) -> bool:
    owner: Any = root
    for name in path.split("."):
        if not _is_attribute(owner, name):
            return False
        owner = getattr(owner, name, None)
    return True


def _bad_names(module: GraphModule) -> list[str]:
    """The names of a graph that would be more than a name in generated code."""
    graph = module.graph
    specs, variables, bad = _torch.call_specs(graph), [], []
    variables += [name.lstrip("*") for name in _torch.argument_names(graph) or () if name != "self"]
    for node in graph.nodes:
        variables.append(node.name)
        if node.op == "placeholder":
            variables.append(str(node.target).lstrip("*"))
        bad += [key for key in node.kwargs if not key.isidentifier()]
        if node.op in ("get_attr", "call_module") and not _is_path(module, str(node.target)):
            bad.append(str(node.target))
    for part in _torch.child_specs(specs[0])[1:2] if specs and specs[0].type is tuple else ():
        if part.type is dict:  # The keyword arguments.
            bad += [key for key in part.context if not _is_quotable(str(key))]
    return bad + [name for name in variables if not _is_variable(name)]


class GraphWriter:
    """The table of modules of a file that is being written."""

    def __init__(self, values: ValueWriter) -> None:
        self.modules: list[dict[str, Any]] = []
        self.shared: list[Any] = []  # Metadata, most of which is the same from stage to stage.
        self._values = values
        self._known: dict[int, tuple[nn.Module, int]] = {}
        self._shared_rows: dict[str, int] = {}

    def write_program(self, program: Program) -> int:
        overrides = {id(body.module): body.overrides for _, body in program.walk()}
        return self.write(program.module, overrides)

    def write(self, module: nn.Module, overrides: Any = None, read: Iterable[str] = ()) -> int:
        """`overrides` gives those of a graph by its module. `read` has paths that a graph reads."""
        if id(module) not in self._known:
            self.modules.append(self._module(module, overrides, set(read)))
            self._known[id(module)] = module, len(self.modules) - 1
        return self._known[id(module)][1]

    def _share(self, data: Any) -> int:
        key = data if isinstance(data, str) else "\0" + json.dumps(data)
        if key not in self._shared_rows:
            self._shared_rows[key] = len(self.shared)
            self.shared.append(without_paths(data))
        return self._shared_rows[key]

    def _module(self, module: nn.Module, overrides: Any, read: set[str]) -> dict[str, Any]:
        row: dict[str, Any] = {"training": module.training}
        if isinstance(module, GraphModule):
            read |= {n.target for n in module.graph.nodes if n.op == "get_attr"}
            row |= self._graph(module, overrides.get(id(module), {}) if overrides else {})
        elif type(module) is not nn.Module:
            row["class"] = class_name(type(module))
        held = vars(module).items()
        fields = {k: v for k, v in held if isinstance(v, Tensor) or k in read}
        row["fields"] = {name: self._values.data(item) for name, item in fields.items()}
        if is_library_layer(module):
            try:
                row["fields"] = {k: self._values.write(v) for k, v in layer_fields(module).items()}
                row["is_whole"] = True
            except NotData:
                pass
        tensors, children = _torch.own_tensors(module), _torch.own_modules(module)
        for sort, named in tensors.items():
            row[sort] = {name: self._values.write(item) for name, item in named.items()}
        row["children"] = {
            name: self.write(child, overrides, _below(name, read))
            for name, child in children.items()
            if child is not None
        }
        return {key: item for key, item in row.items() if item}

    def _graph(self, module: GraphModule, overrides: Any) -> dict[str, Any]:
        if bad := _bad_names(module):
            raise WorkbenchError(
                f"a graph has the name {bad[0]!r:.60}, which is not safe in generated code",
                "rename it, or share lowering.to_html(path)",
            )
        specs, names = _torch.call_specs(module.graph), _torch.argument_names(module.graph)
        return {
            "nodes": [self._node(node, overrides.get(node.name)) for node in module.graph.nodes],
            "signature": specs and self._values.write([names, *specs]),
            "meta": self._meta(module.meta, None),
            "is_graph": True,
        }

    def _node(self, node: Node, override: Any) -> dict[str, Any]:
        row: dict[str, Any] = {"name": node.name, "op": node.op, "target": node.target}
        if node.op == "call_function":
            is_getattr = node.target is getattr
            row["target"] = "python:getattr" if is_getattr else targets.name_of(node.target)
            if row["target"] is None or not row["target"].startswith("ops:"):
                row["shown"] = op_name(node)
            if is_stand_in(node.target):
                row["computes"] = self.write(node.target.replaced_nodes)  # type: ignore[union-attr]
        if override:
            has_values = override.meta_key and not self._values.with_data
            row["override"] = override.meta_key if has_values else override.text
        if node.op in ("placeholder", "output") and not self._values.with_data:
            row["args"] = self._values.data(list(node.args))  # Defaults, and constant results.
        else:
            row["args"] = self._values.write(list(node.args), self._values.named)
        if node.kwargs:
            row["kwargs"] = {
                k: self._values.write(v, self._values.named) for k, v in node.kwargs.items()
            }
        return row | {"meta": self._meta(node.meta, override and override.meta_key)}

    def _meta(self, meta: dict[Any, Any], needed: str | None) -> dict[str, int]:
        """Entries that are not data are left out, unless one decides how the node runs."""
        values, found = self._values, {}
        for key, item in meta.items():
            if not isinstance(key, str) or key == "tensor_meta":
                continue
            if not values.with_data and key not in (needed, *_META_OF_SOURCE):
                is_form = all(isinstance(leaf, _FORMS) for leaf in leaves(item))
                if not (key in _META_OF_FORM and is_form):
                    continue
            # Dynamo's stack of modules has classes in it.
            write = values.described if key in (needed, "nn_module_stack") else values.write
            with contextlib.suppress(NotData):
                found[key] = self._share(write(item))
        return found


def _below(name: str, paths: set[str]) -> list[str]:
    return [path[len(name) + 1 :] for path in paths if path.startswith(f"{name}.")]


class GraphReader:
    """The modules of a file, made when they are first asked for."""

    def __init__(
        self, data: dict[str, Any], values: ValueReader, with_paths: Callable[[str], str]
    ) -> None:
        """`with_paths` gives a stack trace the paths that its files have here."""
        self._rows, self._shared_rows, self._values = data["modules"], data["shared"], values
        self._modules: dict[int, nn.Module] = {}
        self._shared: dict[int, Any] = {}
        self._targets: dict[Any, Any] = {}
        self._with_paths = with_paths
        _require_few_parts(self._rows)

    def shared(self, number: int, node: Callable[[str], Any] = str) -> Any:
        if number in self._shared:
            return self._shared[number]
        mentioned: dict[str, Any] = {}  # Nodes, which are those of one graph alone.
        data = self._shared_rows[number]
        value = self._values.read(data, lambda name: mentioned.setdefault(name, node(name)))
        value = self._with_paths(value) if isinstance(value, str) else value
        return value if mentioned else self._shared.setdefault(number, value)

    def read(self, number: int) -> Any:
        if number not in self._modules:
            row = self._rows[number]
            module = self._empty(row)
            module.training = bool(row.get("training"))
            for sort in ("fields", "parameters", "buffers", "volatile", "children"):
                for name, data in row.get(sort, {}).items():
                    if not _is_attribute(module, name):
                        raise ValueError(f"{name!r:.60} cannot be the name of an attribute")
                    item = self.read(data) if sort == "children" else self._values.read(data)
                    _torch.attach(module, sort, name, item)
            if isinstance(module, GraphModule):
                _torch.adopt_graph(module, self._graph(row))
                if bad := _bad_names(module):
                    raise ValueError(f"{bad[0]!r:.60} cannot be a name in a graph")
                module.meta.update({k: self.shared(v) for k, v in row.get("meta", {}).items()})
                codegen.defer(module)
            self._modules[number] = module
        return self._modules[number]

    def _empty(self, row: dict[str, Any]) -> nn.Module:
        if row.get("is_graph"):
            return GraphModule(nn.Module(), Graph())
        if "class" not in row:
            return nn.Module()
        home, _, name = row["class"].rpartition(".")
        kind = getattr(sys.modules.get(home), "__dict__", {}).get(name)
        if not (row.get("is_whole") and is_library_class(kind)):
            return UnavailableModule(row["class"])
        module = kind.__new__(kind)
        nn.Module.__init__(module)
        return module

    def _graph(self, row: dict[str, Any]) -> Graph:
        graph, nodes, rows = Graph(), dict[str, Node](), row.get("nodes", [])
        require_few_nodes(len(rows), "a saved graph")
        made = []
        for each in rows:
            op, target = self._target(each)
            made.append(graph.create_node(op, target, name=each["name"]))
            made[-1].name = each["name"]
            nodes.setdefault(each["name"], made[-1])

        def node_named(name: str) -> Node:
            """A malformed graph may read a node that it does not have."""
            if name not in nodes and (not _is_variable(name) or name in vars(builtins)):
                raise ValueError(f"{name!r:.60} cannot be the name of a node")
            return nodes.get(name) or Node(Graph(), name, "placeholder", name, (), {})

        for node, each in zip(made, rows, strict=True):
            self._complete(node, each, node_named)
            nodes[node.name] = node
        if "signature" in row:
            _torch.set_call_specs(graph, *self._values.read(row["signature"]))
        return graph

    def _complete(self, node: Node, row: dict[str, Any], node_named: Callable[[str], Node]) -> None:
        args = tuple(self._values.read(row["args"], node_named))
        kwargs = {k: self._values.read(v, node_named) for k, v in row.get("kwargs", {}).items()}
        objects: list[SavedObject] = []
        node.args, node.kwargs = _with_objects_quoted((args, kwargs), objects)
        node.meta.update({k: self.shared(v, node_named) for k, v in row["meta"].items()})
        if node.op != "call_function" or isinstance(node.target, Unavailable):
            return
        if objects:
            node.target = self._unavailable(op_name(node), f"takes {objects[0]}, which is not data")
        elif missing := [a for a in leaves([args, kwargs]) if isinstance(a, Unavailable)]:
            why = f"takes `{missing[0]}`, which {missing[0].why}"
            node.target = self._unavailable(op_name(node), why, row["target"])
        elif "override" in row and override_of(node) is None:
            why = f"has an override that is not in force here: {row['override']}"
            node.target = self._unavailable(op_name(node), why, row["target"])

    def _target(self, row: dict[str, Any]) -> tuple[str, Any]:
        op, name = row["op"], row["target"]
        if op == "call_method" and not targets.is_safe_method(name):
            return "call_function", self._unavailable(name, "is a method that a file may not call")
        if op != "call_function":
            return op, name
        if "computes" in row:
            key = "computes", row["computes"]
            if key not in self._targets:
                self._targets[key] = _computing(row["shown"], self.read(row["computes"]))
            return op, self._targets[key]
        if (
            name == "python:getattr"
            and len(row["args"]) == 2
            and row["args"][1] in targets.ATTRIBUTES
        ):
            return op, getattr
        if name is None:
            return op, self._unavailable(row["shown"], NO_CODE)
        if name not in self._targets:
            self._targets[name] = targets.look_up(name, self._values.trust, row.get("shown"))
        return op, self._targets[name]

    def _unavailable(self, shown: str, why: str, name: str | None = None) -> Unavailable:
        """One object for all stages, or every stage would seem to change the node."""
        return self._targets.setdefault((shown, why), Unavailable(shown, why, name))


def _require_few_parts(rows: list[dict[str, Any]]) -> None:
    """Refuse modules that share children so often that no walk would get through them."""
    parts: list[int] = []
    for row in rows:  # A module's children come before it.
        below = sum(parts[child] for child in row.get("children", {}).values())
        parts.append(1 + len(row.get("nodes", ())) + below)
        if parts[-1] > _MOST_PARTS:
            raise ValueError(f"a module has more than {_MOST_PARTS:,} parts")


def _with_objects_quoted(value: Any, found: list[SavedObject]) -> Any:
    """Turn saved objects into strings, or FX would put their `repr` in generated code."""
    if isinstance(value, SavedObject):
        found.append(value)
        return repr(value)
    if isinstance(value, slice):
        return slice(*_with_objects_quoted([value.start, value.stop, value.step], found))
    if isinstance(value, dict):
        return dict(_with_objects_quoted(list(value.items()), found))
    if isinstance(value, (list, tuple, set, frozenset)):
        return type(value)([_with_objects_quoted(item, found) for item in value])
    return value


def _computing(shown: str, graph: GraphModule) -> Callable[..., Any]:
    """One of Inductor's lowering functions, as the nodes that it replaced."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return graph(*leaves([list(args), [kwargs[key] for key in sorted(kwargs)]]))

    call.__name__ = re.sub(r"\W", "_", shown)
    vars(call).update(replaced_nodes=graph)
    return call
