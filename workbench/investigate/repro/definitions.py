"""Finding the source of a function or class, also of one that a notebook's cell defines."""

import ast
import inspect
import linecache
import textwrap
from types import FunctionType
from typing import Any


def functions_in(definition: Any) -> list[FunctionType]:
    """A function itself, or the methods that are written in a class's body."""
    members = [definition, *vars(definition).values()]
    inner = (getattr(m, "__func__", None) or getattr(m, "fget", None) or m for m in members)
    found = [inspect.unwrap(member) for member in inner if type(member) is FunctionType]
    # Those that a decorator such as `dataclass` has generated have no source.
    return [f for f in found if f is definition or linecache.getlines(f.__code__.co_filename)]


def text_of(definition: Any) -> str | None:
    try:
        if definition.__name__ == "<lambda>":
            return _lambda(definition)
        if isinstance(definition, type) and (text := _class(definition)):
            return text
        text = textwrap.dedent(inspect.getsource(definition)).rstrip()
        ast.parse(text)
    except (OSError, TypeError, SyntaxError):
        return None
    return text


def _lambda(function: FunctionType) -> str | None:
    code, lines = function.__code__, inspect.findsource(function)[0]
    names = list(code.co_varnames[: code.co_argcount])
    alike = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
        if [argument.arg for argument in node.args.args] == names
    ]
    columns = {column for _, _, column, _ in code.co_positions()}
    own = [node for node in alike if node.body.col_offset in columns] or alike
    return ast.unparse(own[0]) if own else None


def _class(kind: type) -> str | None:
    """`inspect` looks in the file of a class's module, which `__main__` of a notebook lacks."""
    methods = [function.__code__ for function in functions_in(kind)]
    is_of_a_cell = kind.__module__ == "__main__" and not methods
    files = reversed(linecache.cache) if is_of_a_cell else [c.co_filename for c in methods[:1]]
    for file in list(files):
        lines = linecache.getlines(file)
        if (is_of_a_cell and not _is_cell(file)) or f"class {kind.__name__}" not in "".join(lines):
            continue
        try:
            nodes = list(ast.walk(ast.parse("".join(lines))))
        except SyntaxError:  # A cell with IPython's own syntax.
            continue
        for node in reversed(nodes):
            if isinstance(node, ast.ClassDef) and node.name == kind.__name__:
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if not methods or first <= methods[0].co_firstlineno <= (node.end_lineno or 0):
                    return textwrap.dedent("".join(lines[first - 1 : node.end_lineno])).rstrip()
    return None


def _is_cell(file: str) -> bool:
    """IPython puts a cell in the cache with no time of change, as it is no file."""
    entry = linecache.cache[file]
    return len(entry) > 1 and entry[1] is None


def without_decorators(text: str) -> str:
    tree: Any = ast.parse(text).body[0]
    is_decorated = getattr(tree, "decorator_list", None)
    return "\n".join(text.splitlines()[tree.lineno - 1 :]) if is_decorated else text


def global_names(text: str) -> list[str]:
    """Names that the code reads and never assigns."""
    nodes = list(ast.walk(ast.parse(text)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return list(dict.fromkeys(node.id for node in names if node.id not in local))
