"""`workbench run` and `%%watch`."""

import json
import os
import re
import signal
import subprocess
import sys
import traceback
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

def endless(module):
    while True:
        pass

def right(module):
    return torch.fx.passes.infra.pass_base.PassResult(module, False)

def lower(name):
    PassManager([globals()[name]])(make_fx(lambda x: x.tanh())(torch.randn(3)))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)


def test_a_module_is_watched_and_keeps_its_own_arguments(capfd):
    Path("test_it.py").write_text(f"{PROGRAM}\ndef test_it():\n    lower('wrong')")
    pytest_run = "-m", "pytest", "-q", "-p", "no:cacheprovider"
    assert main(["run", "--time", "--json", "out.json", *pytest_run]) == 1
    printed = capfd.readouterr().out
    assert "1 passed" in printed
    assert re.search(r"^wrong +\d\.\d{6}", printed, re.MULTILINE)
    assert json.loads(Path("out.json").read_text())["verdict"]["node"] == "tanh"


def reported():
    report = json.loads(Path("out.json").read_text())
    return [(finding["stage"], finding["kind"]) for finding in report["findings"]]


@pytest.mark.parametrize(
    ("name", "words"),
    [("fatal", "kills its process with SIGABRT"), ("endless", "does not finish within 2 s")],
)
def test_a_death_is_reported_at_its_stage_with_what_came_before(name, words, capfd):
    Path("script.py").write_text(f"{PROGRAM}\nlower('wrong')\nlower(sys.argv[2])")
    flags = "--time", "--timeout", "2"
    assert main(["run", "--json", "out.json", *flags, "script.py", "--json", name]) == 1
    assert words in capfd.readouterr().out
    assert reported() == [(name, "pass_raised"), ("wrong", "values")]


def test_a_segfault_outside_a_compiler_keeps_the_recording_and_is_not_ok(capfd):
    """The clean exit of a worker that it has forked is not the program's."""
    forks = "if not os.fork():\n    sys.exit()\nos.wait()"
    dies = "import ctypes\nctypes.string_at(0)"
    Path("script.py").write_text(f"{PROGRAM}\nlower('right')\n{forks}\n{dies}")
    assert main(["run", "--time", "--json", "out.json", "script.py"]) == 2
    printed = capfd.readouterr().out
    assert "failed: the program kills its process with SIGSEGV" in printed
    assert re.search(r"^right +\d\.\d{6}", printed, re.MULTILINE)
    report = json.loads(Path("out.json").read_text())
    assert (report["outcome"], len(report["lowerings"])) == ("incomplete", 1)


@pytest.mark.slow
def test_a_death_in_the_middle_of_torch_compile_keeps_what_came_before():
    compiles = "torch.compile(torch.sin, backend=lambda gm, _: fatal(gm))(torch.ones(2))"
    Path("script.py").write_text(f"{PROGRAM}\nlower('wrong')\n{compiles}")
    assert main(["run", "--json", "out.json", "script.py"]) == 1
    assert ("wrong", "values") in reported()


WAITING = """
import subprocess, time
worker = subprocess.Popen(["sleep", "600"])
lower("wrong")
def waits(module):
    print("ready", flush=True)
    time.sleep(600)
lower("waits")
"""


def signalled(script, number):
    """The exit status. The output ends only when no process of the program is left."""
    Path("script.py").write_text(script)
    command = [sys.executable, "-m", "workbench", "run", "--json", "out.json", "script.py"]
    ignored = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's is.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, ignored)
        assert process.stdout.readline() == "ready\n"
        os.kill(process.pid, number)
        process.communicate(timeout=200)
    return process.returncode


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_program_keeps_its_findings_and_blames_no_pass(number):
    assert signalled(PROGRAM + WAITING, number) == -number
    assert reported() == [("wrong", "values")]


@pytest.mark.slow
def test_a_killed_command_leaves_no_orphan():
    assert signalled(PROGRAM + WAITING, signal.SIGKILL) == -signal.SIGKILL


@pytest.mark.slow
def test_the_programs_own_handler_decides():
    handler = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n"
    wait = "lower('right')\nprint('ready', flush=True)\nimport time\ntime.sleep(600)"
    assert signalled(PROGRAM + handler + wait, signal.SIGTERM) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "no program"), (["absent.py"], "no file"), (["--timeout", "0", "-m", "x"], "timeout")],
)
def test_misuse_exits_with_2(arguments, words, capsys):
    assert main(["run", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_a_cell_is_watched(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    shell = InteractiveShell()
    shell.run_line_magic("load_ext", "workbench")
    shell.run_cell(PROGRAM)
    shell.run_cell_magic("watch", "found tolerance=(1e-3, 1e-3)", "lower('wrong')\nkept = 1")
    assert (shell.user_ns["found"].verdict.stage, shell.user_ns["kept"]) == ("wrong", 1)


def test_a_watched_cell_keeps_its_number_and_lines_and_its_exception(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell()
    shell.run_cell("%load_ext workbench\n" + PROGRAM, store_history=True)
    cell = "%%watch found\n\nlower('wrong')\n1 / 0\nkept = 1"
    error = shell.run_cell(cell, store_history=True).error_in_exec
    frame = traceback.extract_tb(error.__traceback__)[-1]
    assert (type(error), frame.lineno, frame.line) == (ZeroDivisionError, 4, "1 / 0")
    assert shell.compile.format_code_name(frame.filename) == ("Cell", "In[2]")
    assert shell.user_ns["found"].verdict.stage == "wrong"
    assert "kept" not in shell.user_ns
