"""Noting which line of a pass makes each edit to an FX graph."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from workbench.graph.edits import EditKind
from workbench.recording.intercept import intercepted
from workbench.recording.pass_lines import Stack, pass_stack

_CALL_PARTS = frozenset(["op", "target", "args", "kwargs"])
_Original = Callable[..., Any]


class LoggedEdit(NamedTuple):
    """An edit as it was seen. A strong reference to a node would keep its graph in the log."""

    kind: EditKind
    node: weakref.ref[Node]
    bypassed: tuple[weakref.ref[Node], ...]
    stack: Stack


_LOGS = weakref.WeakKeyDictionary[Graph, list[LoggedEdit]]()


def take_log(graph: Graph) -> list[LoggedEdit]:
    """The edits to a graph since this was last asked."""
    return _LOGS.pop(graph, [])


def _note(kind: EditKind, nodes: list[Node], bypassed: list[Node] | None = None) -> None:
    caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    if nodes and (stack := pass_stack(caller)):
        gone = tuple(map(weakref.ref, bypassed or ()))
        log = _LOGS.setdefault(nodes[0].graph, [])
        log += [LoggedEdit(kind, weakref.ref(node), gone, stack) for node in nodes]


def _set_attribute(run: _Original, node: Node, name: str, value: Any) -> None:
    if name not in _CALL_PARTS or not hasattr(node, "users"):
        return run(node, name, value)
    inputs = node.all_input_nodes
    run(node, name, value)
    return _note("change", [node], [old for old in inputs if node not in old.users])


def _insert_argument(run: _Original, node: Node, *args: Any, **kwargs: Any) -> None:
    run(node, *args, **kwargs)
    _note("change", [node])


def _replace_input(run: _Original, node: Node, old_input: Node, new_input: Node) -> None:
    run(node, old_input, new_input)
    _note("rewire", [node], [old_input])


def _replace_uses(run: _Original, node: Node, *args: Any, **kwargs: Any) -> list[Node]:
    users = run(node, *args, **kwargs)
    _note("rewire", users, [node])
    return users


def _create(run: _Original, graph: Graph, *args: Any, **kwargs: Any) -> Node:
    node = run(graph, *args, **kwargs)
    _note("create", [node])
    return node


def _erase(run: _Original, graph: Graph, to_erase: Node) -> None:
    run(graph, to_erase)
    _note("erase", [to_erase])


class _Hooks:
    """The interceptions, which stay while any thread wants them."""

    lock, users, installed = threading.Lock(), 0, contextlib.ExitStack()


@contextlib.contextmanager
def edits_logged() -> Iterator[None]:
    """A module's own hooks would miss `node.target = ...`, and every graph that a pass makes."""
    wrappers: dict[Any, Any] = {
        Node.__setattr__: _set_attribute,
        Node.insert_arg: _insert_argument,
        Node.replace_input_with: _replace_input,
        Node.replace_all_uses_with: _replace_uses,
        Graph.create_node: _create,
        Graph.erase_node: _erase,
    }
    with _Hooks.lock:
        for function, wrapper in () if _Hooks.users else wrappers.items():
            _Hooks.installed.enter_context(intercepted(function, wrapper))
        _Hooks.users += 1
    try:
        yield
    finally:
        with _Hooks.lock:
            _Hooks.users -= 1
            if not _Hooks.users:
                _Hooks.installed.close()
