"""The flags of the workbench's pytest plugin.

pytest imports this module in every run, so it lies outside the package, which imports torch.
"""

from __future__ import annotations

import importlib

import pytest

_MARKER = (
    "wb_watch(allow=(), error=None, skip=False, **options): under --wb-watch, the kinds of gap to "
    "accept, the stage that is expected to be wrong, no watch at all, and options of wb.watch"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("workbench", "checking PyTorch compilers (aten-workbench)").addoption
    add("--wb-watch", action="store_true", help="check every compiler that each test runs")
    add(
        "--wb-allow",
        action="append",
        default=[],
        metavar="KIND",
        help="a kind of gap that fails no test, or `all`; may be repeated",
    )
    add("--wb-save", metavar="DIR", help="save each failure there, as a .wb file")
    add("--wb-json", metavar="FILE", help="write every verdict, and the passes that ran")
    add(
        "--wb-fuzz",
        type=float,
        metavar="SECONDS",
        help="watch, and then fuzz each pass that changed a graph for so long",
    )
    add(
        "--wb-pass",
        action="append",
        default=[],
        metavar="NAME",
        help="fuzz only this pass; may be repeated",
    )
    add("--wb-corpus", metavar="DIR", help="keep the fuzzer's graphs there, and start from them")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    options = config.option
    if options.wb_fuzz is None and (options.wb_pass or options.wb_corpus):
        raise pytest.UsageError("--wb-pass and --wb-corpus do nothing without --wb-fuzz: add it")
    if options.wb_watch or options.wb_fuzz is not None:
        importlib.import_module("workbench.pytest_plugin.session").register(config)
    elif options.wb_allow or options.wb_save or options.wb_json:
        raise pytest.UsageError("the other --wb- flags do nothing without --wb-watch: add it")
