"""A stage as rows, a diff as folded edits, and a pass as source code."""

import ast
import functools
import inspect
import linecache
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from workbench.errors import short_path
from workbench.graph.program import op_name
from workbench.investigate.fixes.patched import PatchedPass
from workbench.lineage.changes import show_call
from workbench.recording.edits.pass_lines import own_functions
from workbench.recording.finished import SavedCode
from workbench.views.diff import Diff, Rewrite
from workbench.views.model.facts import clip, facts
from workbench.views.model.flat_graph import GONE, FlatGraph, Vertex

_COLUMNS = [
    *("name", "op", "type", "strides", "order", "noncontiguous", "module", "source", "line"),
    *("change", "raises", "code", "origins"),
]
_NO_FACTS = {"type": "", "strides": "", "dimOrder": "", "noncontiguous": False}
_MOST_SITES, _LONGEST_LINE = 200, 400


def table(graph: FlatGraph, earlier_ops: Mapping[str, Collection[str]]) -> dict[str, Any]:
    rows = [_row(vertex, earlier_ops.get(name, ())) for name, vertex in graph.vertices.items()]
    return {"columns": _COLUMNS, "rows": rows}


def _row(vertex: Vertex, earlier_ops: Collection[str]) -> list[Any]:
    node_run, change, op = vertex.node_run, vertex.change, op_name(vertex.node)
    known = facts(vertex.value) or _NO_FACTS
    place = vertex.place
    return [
        vertex.name,
        op,
        *(known[fact] for fact in _NO_FACTS),
        place.module,
        short_path(place.source or ""),
        place.code,
        change.change if change else "",
        bool(node_run and node_run.error),
        clip(show_call(vertex.node, lambda name: vertex.prefix + name), _LONGEST_LINE),
        " ".join(sorted(set(earlier_ops) - {op})),
    ]


def edits(diff: Diff) -> dict[str, Any]:
    return {
        "counts": diff.counts,
        "edits": [
            {
                "text": clip(group[0].describe(), _LONGEST_LINE),
                "count": len(group),
                "direct": any(part.is_edit for part in group[0].parts),
                "sites": [_site(rewrite) for rewrite in group[:_MOST_SITES]],
            }
            for group in diff.folded
        ],
    }


def _site(rewrite: Rewrite) -> dict[str, Any]:
    steps = rewrite.steps()
    return _step(rewrite) | ({"steps": list(map(_step, steps))} if len(steps) > 1 else {})


def _step(rewrite: Rewrite) -> dict[str, Any]:
    nodes = [
        (GONE if part.change == "removed" else "") + rewrite.prefix + part.node
        for part in rewrite.parts
    ]
    made = sorted(dict(filter(None, map(rewrite.changes.made_at, rewrite.parts))).items())
    lines = dict.fromkeys(line for _, line in made)
    return {
        "name": rewrite.site,
        "nodes": nodes,
        "code": rewrite.code(),
        "order": made[0][0] if made else None,
        "lines": [marked_line(line.source, line.code) for line in lines],
    }


def marked_line(source: str, code: str) -> dict[str, Any]:
    """A line of a pass, for the front end to find in the source or else to show by itself."""
    file, _, number = short_path(source).rpartition(":")
    return {"file": file, "number": int(number), "code": code}


def pass_source(function: Any) -> dict[str, Any]:
    """The source as pairs of a token's kind and its text, so that it is never read as HTML."""
    code, listing = code_of(function), dict[str, Any]()
    if code.path is None:
        listing["missing"] = "Python does not have the source of this pass."
    else:
        file = short_path(code.path)
        listing |= {"place": f"{file}, line {code.line}", "file": file, "start": code.line}
        listing["tokens"] = tokens_of(code.text)
    if code.patch is not None:
        listing["patch"] = {"description": code.patch, "code": code.patch_code.splitlines()}
    return listing


def code_of(function: Any) -> SavedCode:
    if isinstance(function, SavedCode):
        return function
    if isinstance(function, PatchedPass):
        inner = code_of(function.source.function)
        return replace(inner, patch=function.description, patch_code=function.code)
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.ismethod(function) and not own_functions(function.__func__):
        function = function.__self__
    is_plain = inspect.isroutine(function) or inspect.isclass(function)
    subject = inspect.unwrap(function) if is_plain else type(function)
    found = None if function is None else _class_in_cell(subject) or _source_lines(subject)
    if found is None:
        return SavedCode()
    file, start, lines = found
    return SavedCode(file, start, "".join(lines))


def _source_lines(subject: Any) -> tuple[str, int, list[str]] | None:
    try:
        lines, start = inspect.getsourcelines(subject)
        return inspect.getfile(subject), start, lines
    except (OSError, TypeError):
        return None


def _class_in_cell(kind: Any) -> tuple[str, int, list[str]] | None:
    """`inspect` looks for a class in its module's file. A notebook has none, so ask a method."""
    if not inspect.isclass(kind) or kind.__module__ != "__main__":
        return None
    members = (getattr(member, "__func__", member) for member in vars(kind).values())
    for code in (inspect.unwrap(m).__code__ for m in members if inspect.isfunction(m)):
        lines = linecache.getlines(code.co_filename)
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.ClassDef) and node.name == kind.__name__:
                start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                if start <= code.co_firstlineno <= (node.end_lineno or start):
                    return code.co_filename, start, lines[start - 1 : node.end_lineno]
    return None


def tokens_of(code: str, language: str = "python") -> list[tuple[str, str]]:
    try:
        from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]
        from pygments.token import Token  # type: ignore[import-untyped]

        lexer = get_lexer_by_name(language)
    except (ImportError, ValueError):  # The second is for a language that it does not know.
        return [("", code.rstrip("\n") + "\n")]
    kinds = {
        Token.Comment: "comment",
        Token.Keyword: "keyword",
        Token.Literal.String: "string",
        Token.Literal.Number: "number",
        Token.Name.Function: "call",
        Token.Name.Class: "call",
    }
    return [
        (next((kind for family, kind in kinds.items() if token in family), ""), words)
        for token, words in lexer.get_tokens(code)
    ]
