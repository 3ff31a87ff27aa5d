"""`workbench run` and `%%watch`."""

import json
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

from workbench.cli import main

PROGRAM = """
import os, sys, torch
from torch.fx.passes.infra.pass_manager import PassManager
from torch.fx.experimental.proxy_tensor import make_fx

def wrong(module):
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = torch.ops.aten.sigmoid.default
    return torch.fx.passes.infra.pass_base.PassResult(module, True)

def fatal(module):
    os.abort()

def lower(name):
    PassManager([globals()[name]])(make_fx(lambda x: x.tanh())(torch.randn(3)))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)


def test_a_module_is_watched_and_keeps_its_own_arguments(capfd):
    Path("test_it.py").write_text(f"{PROGRAM}\ndef test_it():\n    lower('wrong')")
    assert main(["run", "--json", "out.json", "-m", "pytest", "-q", "-p", "no:cacheprovider"]) == 1
    assert "1 passed" in capfd.readouterr().out
    assert json.loads(Path("out.json").read_text())["verdict"]["node"] == "tanh"


def test_a_death_is_reported_at_its_stage(capfd):
    Path("script.py").write_text(f"{PROGRAM}\nlower(sys.argv[2])")
    assert main(["run", "--json", "out.json", "script.py", "--json", "fatal"]) == 1
    assert "kills its process with SIGABRT" in capfd.readouterr().out
    assert json.loads(Path("out.json").read_text())["verdict"]["stage"] == "fatal"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "no program"), (["absent.py"], "no file"), (["--timeout", "0", "-m", "x"], "timeout")],
)
def test_misuse_exits_with_2(arguments, words, capsys):
    assert main(["run", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_a_cell_is_watched(monkeypatch):
    import sys

    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    shell = InteractiveShell()
    shell.run_line_magic("load_ext", "workbench")
    shell.run_cell(PROGRAM)
    shell.run_cell_magic("watch", "found tolerance=(1e-3, 1e-3)", "lower('wrong')\nkept = 1")
    assert (shell.user_ns["found"].verdict.stage, shell.user_ns["kept"]) == ("wrong", 1)
