"""Noting which line of a pass makes each edit to an FX graph, and which node a retrace is at."""

import contextlib
import linecache
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

from torch.fx import Graph, GraphModule, Interpreter, Node

from workbench.graph.program import call_of
from workbench.lineage.edits import EditKind
from workbench.recording.edits.history import Log, LoggedEdit
from workbench.recording.edits.pass_lines import is_pass_file, pass_frames, pass_stack
from workbench.recording.intercept import FAILURE_LISTENERS, intercepted

_CALL_PARTS = frozenset(["op", "target", "args", "kwargs"])
# Each of these has the node that it is retracing in its local `node`.
_RUN, _COPY = Interpreter.run.__code__, Graph.node_copy.__code__
_MAKERS = __file__, _COPY.co_filename
_LOGS = weakref.WeakKeyDictionary[Graph, Log]()
_Original = Callable[..., Any]


def begin_log(graph: Graph) -> None:
    _LOGS[graph] = Log(is_watched=True)


def take_log(graph: Graph) -> Log:
    """The edits to a graph since its log began. Raises what went wrong in noting them."""
    log = _LOGS.pop(graph, None) or Log()
    if log.failure:
        raise log.failure
    return log


class _OwnErrors:
    """A block of our code inside a pass. Its errors wait for `take_log`.

    Raised on the spot, they would be caught by the pass, or be blamed on it.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, Exception):
            for log in list(_LOGS.values()):
                log.failure = log.failure or error
            for listener in FAILURE_LISTENERS[-1:]:  # A watch may never take a log.
                listener(error)
        return isinstance(error, Exception)


def _note(
    kind: EditKind, nodes: Sequence[Node], bypassed: Sequence[Node] = (), successor: object = None
) -> None:
    caller = sys._getframe(1)  # Our own frame would be a cycle that keeps the pass's locals alive.
    if not (nodes and (stack := pass_stack(caller))):
        return
    log = _LOGS.setdefault(nodes[0].graph, Log())
    gone, histories = tuple(map(log.history, bypassed)), list(map(log.history, nodes))
    if isinstance(successor, Node):
        log.history(successor).replaced += gone
    if kind == "erase":
        histories[0].is_erased = True
    if kind == "create" and (source := _retraced_node(caller, nodes[0])):
        earlier = _LOGS[source.graph]
        log.is_watched, log.earlier[earlier] = True, None
        histories[0].source = earlier.history(source)
        histories[0].source.target = source.target
    log.edits += [LoggedEdit(kind, history, gone, stack) for history in histories]


def _retraced_node(frame: FrameType | None, made: Node) -> Node | None:
    """The node of another watched graph that is being run or copied. The outermost one counts."""

    def is_source(node: object) -> bool:
        if not isinstance(node, Node) or node.graph is made.graph:
            return False
        return node.graph in _LOGS and _LOGS[node.graph].is_watched

    frames = pass_frames(frame)
    for outer in reversed(frames):
        if outer.f_code is _RUN or outer.f_code is _COPY:
            node = outer.f_locals.get("node")
        elif outer.f_code.co_filename.startswith("<eval_with_key>"):
            node = _node_of_line(outer)
        else:
            continue
        if is_source(node):
            return node
    # A pass that builds a graph in a loop of its own holds the node that it is making again.
    maker = next((f for f in frames if f.f_code.co_filename not in _MAKERS), None)
    held = maker.f_locals.values() if maker and is_pass_file(maker.f_code.co_filename) else ()
    alike = [node for node in held if is_source(node) and node.target == made.target]
    return alike[0] if len(set(alike)) == 1 else None


def _node_of_line(frame: FrameType) -> Node | None:
    """Each line of a graph's generated code assigns to the name of its node."""
    module = frame.f_locals.get("self")
    if not (isinstance(module, GraphModule) and (log := _LOGS.get(module.graph))):
        return None
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
    name = line.partition("=")[0].partition(":")[0].strip()
    if name not in log.named:
        log.named.update({node.name: node for node in module.graph.nodes})
    return log.named.get(name)


def _own_part(node: Node) -> Hashable:
    """All of a node's call but which nodes it reads."""
    return node.op, node.target, call_of(node).literals


def _set_attribute(run: _Original, node: Node, name: str, value: Any) -> None:
    if name not in _CALL_PARTS or not hasattr(node, "users"):
        return run(node, name, value)
    inputs, was = node.all_input_nodes, None
    with _OwnErrors():
        was = _own_part(node)
    run(node, name, value)
    with _OwnErrors():
        kind: EditKind = "rewire" if _own_part(node) == was else "change"
        if kind == "change" or node.all_input_nodes != inputs:
            _note(kind, [node], [old for old in inputs if node not in old.users])
    return None


def _insert_argument(run: _Original, node: Node, *args: Any, **kwargs: Any) -> None:
    run(node, *args, **kwargs)
    with _OwnErrors():
        _note("change", [node])


def _replace_input(run: _Original, node: Node, old_input: Node, new_input: Node) -> None:
    run(node, old_input, new_input)
    with _OwnErrors():
        _note("rewire", [node], [old_input], new_input)


def _replace_uses(run: _Original, node: Node, replace_with: Node, *args: Any, **kwargs: Any) -> Any:
    users = run(node, replace_with, *args, **kwargs)
    with _OwnErrors():
        _note("rewire", users, [node], replace_with)
    return users


def _create(run: _Original, graph: Graph, *args: Any, **kwargs: Any) -> Node:
    node = run(graph, *args, **kwargs)
    with _OwnErrors():
        _note("create", [node])
    return node


def _erase(run: _Original, graph: Graph, to_erase: Node) -> None:
    run(graph, to_erase)
    with _OwnErrors():
        _note("erase", [to_erase])


class _Hooks:
    """The interceptions, which stay while any thread wants them."""

    lock, users, installed = threading.Lock(), 0, contextlib.ExitStack()


@contextlib.contextmanager
def edits_logged() -> Iterator[None]:
    """Log the edits to any graph. A module's hooks miss `node.target = ...` and new graphs."""
    wrappers: dict[Any, Any] = {
        Node.__setattr__: _set_attribute,
        Node.insert_arg: _insert_argument,
        Node.replace_input_with: _replace_input,
        Node.replace_all_uses_with: _replace_uses,
        Graph.create_node: _create,
        Graph.erase_node: _erase,
    }
    with _Hooks.lock:
        if not _Hooks.users:
            for function, wrapper in wrappers.items():
                _Hooks.installed.enter_context(intercepted(function, wrapper))
        _Hooks.users += 1
    try:
        yield
    finally:
        with _Hooks.lock:
            _Hooks.users -= 1
            if not _Hooks.users:
                _Hooks.installed.close()
