"""From pytest's flags to the parts of the plugin that a process needs."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import get_args

import pytest

from workbench.cli.outputs import require_outputs
from workbench.errors import WorkbenchError
from workbench.paths import as_path, writing_errors
from workbench.pytest_plugin.fuzzer import Fuzzer
from workbench.pytest_plugin.summary import Summary
from workbench.pytest_plugin.watcher import Watcher
from workbench.results.reasons import ReasonKind
from workbench.testing import parse_allowed


def register(config: pytest.Config) -> None:
    try:
        _register(config)
    except WorkbenchError as error:
        raise pytest.UsageError(str(error)) from None


def _register(config: pytest.Config) -> None:
    options, plugins = config.option, config.pluginmanager
    allowed = parse_allowed([kind for kind in options.wb_allow if kind != "all"])
    allowed += get_args(ReasonKind) if "all" in options.wb_allow else ()
    save = _folder(config, options.wb_save)
    fuzzer = None if options.wb_fuzz is None else _fuzzer(config, save)
    plugins.register(Watcher(allowed, save, fuzzer))
    if not hasattr(config, "workerinput"):  # A worker of xdist reports to its controller.
        json = _path(config, options.wb_json)
        require_outputs(argparse.Namespace(json=json), ())
        fuzzed = fuzzer.reports if fuzzer else None
        plugins.register(Summary(json, config.get_verbosity() > 0, fuzzed, options.wb_pass))


def _fuzzer(config: pytest.Config, save: Path | None) -> Fuzzer:
    options = config.option
    if not 0 < options.wb_fuzz < math.inf:
        raise WorkbenchError(f"--wb-fuzz is {options.wb_fuzz}", "give the seconds for each pass")
    claims = Path(getattr(config, "workerinput", {}).get("wb_claims") or _scratch(config))
    corpus = _folder(config, options.wb_corpus) or claims / "corpus"
    fuzzer = Fuzzer(options.wb_fuzz, options.wb_pass, corpus, claims, save)
    config.pluginmanager.register(fuzzer, "workbench-fuzzer")
    return fuzzer


def _scratch(config: pytest.Config) -> str:
    folder = tempfile.TemporaryDirectory(prefix="workbench-")
    config.add_cleanup(folder.cleanup)
    return folder.name


def _path(config: pytest.Config, given: str | None) -> Path | None:
    """A flag's path, made absolute, since a test may change the current folder."""
    return config.invocation_params.dir / as_path(given) if given else None


def _folder(config: pytest.Config, given: str | None) -> Path | None:
    if folder := _path(config, given):
        with writing_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
    return folder
