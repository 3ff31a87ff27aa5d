"""Reading from a compiler's traceback which node it was working on."""

import ast
import functools
import inspect
import linecache
import traceback
from collections.abc import Set
from dataclasses import replace
from itertools import product
from types import FrameType

from torch.fx import Node

from workbench import _torch
from workbench.errors import Raised, Suspect, error_chain
from workbench.graph.places import is_library_pass_file, is_user_file
from workbench.graph.program import Program, op_name
from workbench.recording.step import PassError

_HOLDING = ("origin_node", "node", "anchors", "origins", "nodes")  # In a match, or in lowered IR.


def compiler_error(error: BaseException) -> Raised:
    """An exception, with the nodes and operators that its frames were working on."""
    held = [value for each in reversed(error_chain(error)) for value in _held(each)]
    nodes = dict.fromkeys(value for value in held if isinstance(value, Node))
    inputs = functools.cache(lambda g: tuple(n.name for n in g.find_nodes(op="placeholder")))
    suspects = [Suspect(_operator(n.target) or op_name(n), n.name, inputs(n.graph)) for n in nodes]
    suspects += map(Suspect, dict.fromkeys(filter(None, map(_operator, held))))
    return replace(Raised.of(error), suspects=tuple(suspects))


def suspects_in(raised: Raised, program: Program) -> list[str]:
    """The full names of the nodes that an error points to, the likeliest first."""
    ranked: list[tuple[int, str]] = []
    for suspect, (prefix, body) in product(raised.suspects, program.walk()):
        node = body.nodes.get(suspect.name)
        alike = (n for n in body.nodes.values() if _operator(n.target) == suspect.op)
        if node and suspect.graph_inputs == tuple(body.placeholders):
            ranked.append((0, prefix + node.name))
        elif node and not set(suspect.graph_inputs).isdisjoint(body.placeholders):
            ranked.append((1, prefix + node.name))
        elif not suspect.name:
            ranked += [(2, prefix + each.name) for each in alike]
    return list(dict.fromkeys(name for _, name in sorted(ranked, key=lambda each: each[0])))


def pass_error(error: BaseException, given: Program, hint: str = "") -> PassError:
    raised = compiler_error(error)
    return PassError(raised, next(iter(suspects_in(raised, given)), None), hint=hint)


def nodes_in_traceback(error: BaseException, any_local: bool = False) -> list[Node]:
    """The nodes that frames hold, likeliest first. `any_local` reads libraries' locals too."""
    return [value for value in _held(error, any_local) if isinstance(value, Node)]


def _held(error: BaseException, any_local: bool = False) -> list[object]:
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    frames.sort(key=lambda item: not (any_local or is_user_file(item[0].f_code.co_filename)))
    return [value for frame, line in frames for value in _held_by(frame, line, any_local)]


def _held_by(frame: FrameType, line: int, any_local: bool) -> list[object]:
    """A frame's nodes: first those that its loops are at, then its arguments. Then operators."""
    code, values = frame.f_code, frame.f_locals
    nodes = {name: found for name, value in values.items() if (found := _nodes_of(value))}
    arguments = code.co_varnames[: code.co_argcount]
    # Other locals in torch's own frames are mostly left over from earlier work.
    is_own = any_local or is_user_file(code.co_filename)
    others = (*code.co_varnames, *code.co_cellvars) if is_own else arguments
    names = [*(loop_variables(code.co_filename, line) if nodes else ()), *others]
    # Any operator that a pass calls itself goes through the frames of the dispatcher.
    operators = arguments if is_library_pass_file(code.co_filename) else ()
    return [
        *(node for name in names for node in nodes.get(name, ())),
        *(values[name] for name in operators if _operator(values.get(name))),
    ]


def _nodes_of(value: object, depth: int = 2) -> list[Node]:
    """A node, or those of a match, a partition or a lowered value of torch's, the last first."""
    if issubclass(type(value), Node):
        return [value]  # type: ignore[list-item]
    if not (depth and str(type(value).__module__).startswith("torch.")):
        return []
    for name in _HOLDING:
        held = inspect.getattr_static(value, "__dict__", None) and vars(value).get(name)
        items = list(held) if isinstance(held, (list, dict, Set)) else None
        found = _nodes_of(held, depth - 1) if items is None else items[::-1]
        if found and isinstance(found[0], Node):
            return found
    return []


def _operator(target: object) -> str:
    """An operator's name, which a dialect's wrapper shares. Empty for anything else."""
    operator = "OpOverload" in type(target).__name__ and _torch.operator_of(target)
    return str(operator) if operator else ""


@functools.lru_cache(32)
def syntax_tree(source: str) -> ast.AST:
    """The parsed source. It is empty for what is not Python, such as a cell with magics."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def loop_variables(path: str, line: int) -> list[str]:
    """The variables of the loops and comprehensions around a line, the outermost first."""
    loops = _loops("".join(linecache.getlines(path)))
    return [name for lines, name in loops if line in lines]


@functools.lru_cache(32)
def _loops(source: str) -> list[tuple[range, str]]:
    found = []
    for node in ast.walk(syntax_tree(source)):
        for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
            lines = range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]
            found += [(lines, n.id) for n in ast.walk(loop.target) if isinstance(n, ast.Name)]
    return found
