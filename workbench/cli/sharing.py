"""`workbench open` and `workbench diff`."""

import argparse
import importlib
import tempfile
import webbrowser
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.api.comparing import compare
from workbench.api.loading import load
from workbench.cli import check
from workbench.cli.loading import import_module, load_model
from workbench.cli.outputs import require_outputs
from workbench.paths import as_path


def _add_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module or .py file, and let a .wb file run the operators it registers",
    )


def _import(parsed: argparse.Namespace) -> list[ModuleType]:
    importlib.import_module("workbench.ops")
    return [import_module(name) for name in parsed.modules]


def add_open_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "No code in the file is run. The page needs no kernel or network."
    add = parser.add_argument
    add("file", metavar="FILE", help="a .wb file, from lowering.save or --save")
    add(
        "--html",
        type=as_path,
        metavar="FILE",
        help="where the page goes (default: a temporary file)",
    )
    add("--no-browser", action="store_true", help="only write the page")
    _add_import(parser)


def run_open(parsed: argparse.Namespace) -> int:
    require_outputs(parsed, [parsed.file, *parsed.modules])
    result = load(parsed.file, imports=_import(parsed))
    print(result, flush=True)
    # The browser reads the page after this process has ended, so the folder stays.
    target = parsed.html or Path(tempfile.mkdtemp(prefix="workbench-"), "workbench.html")
    page = result.to_html(target).resolve()
    print(f"wrote {page}", flush=True)
    if not parsed.no_browser and not webbrowser.open(page.as_uri()):
        print("no browser was found: open that file in one")
    return 0


def add_diff_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Exits with 0 when they agree, 1 when they diverge and 2 on misuse."
    parser.epilog = "Loading a .pt2 file or a module runs its code: name only those that you trust."
    add = parser.add_argument
    add("a", metavar="A", help="a .pt2 file, a .wb file, or module:factory as for `check`")
    add("b", metavar="B", help="likewise; it is run on the inputs of A")
    add("--device", help="where both run (default: CUDA when present)")
    add("--tolerance", type=float, help="a bound in place of the default judgement of rounding")
    _add_import(parser)
    check.add_report_arguments(parser)


def run_diff(parsed: argparse.Namespace) -> int:
    require_outputs(parsed, [parsed.a, parsed.b, *parsed.modules])
    imports = _import(parsed)
    (a, args, options), (b, other_args, other_options) = _source(parsed.a), _source(parsed.b)
    if args is None and not options.get("kwargs"):
        args, options = other_args, other_options
    given = {"device": parsed.device, "tolerance": parsed.tolerance, "imports": imports}
    lowering = compare(a, b, args, kwargs=options.get("kwargs"), **given)
    print(lowering[-1].diff, end="\n\n")
    return check.report(lowering, parsed)


def _source(reference: str) -> tuple[Any, Any, dict[str, Any]]:
    return (reference, None, {}) if reference.lower().endswith(".wb") else load_model(reference)
