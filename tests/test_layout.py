"""What import-linter's layers leave open: cycles between folders, and imports inside functions."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import workbench

ROOT = Path(workbench.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))


def imported(tree):
    """The files of the package that the imports below a syntax node name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "workbench":
            base = ROOT.parent.joinpath(*node.module.split("."))
            for each in node.names:
                candidates = (base / each.name, base)
                files = (f for c in candidates for f in (c / "__init__.py", c.with_suffix(".py")))
                yield next(file for file in files if file.exists())


def test_no_folders_form_a_cycle():
    needs = defaultdict(set)
    for file in FILES:
        folders = {each.parent for each in imported(ast.parse(file.read_text()))}
        needs[file.parent] |= folders - {file.parent, ROOT}
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index(ROOT / "engine") < order.index(ROOT / "watching")


def test_only_an_optional_dependency_makes_a_function_import_our_own_modules():
    late = {
        each.relative_to(ROOT).as_posix()
        for file in FILES
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.FunctionDef)
        for each in imported(node)
    }
    assert late == {"views/pages/widget.py"}  # It needs anywidget.
