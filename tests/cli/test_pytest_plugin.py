"""`pytest --wb-watch` and `--wb-fuzz`, on a small suite of a compiler's tests."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import workbench as wb
from workbench.fuzzing.cases.case import Case, OpCall, Ref
from workbench.fuzzing.cases.inputs import Input
from workbench.fuzzing.corpus import Corpus
from workbench.pytest_plugin.summary import Summary

ROOT = Path(wb.__file__).parents[1]
ALPHA = {"self": Ref(0), "other": Ref(0), "alpha": 3}
COMPILER = """
import torch
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager

aten = torch.ops.aten


class SubToAdd(PassBase):
    def __init__(self, sign):
        self.sign = sign

    def call(self, gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.sub.Tensor):
            node.target, node.kwargs = aten.add.Tensor, {"alpha": self.sign}
        return PassResult(gm, True)


def refuses_cos(gm):
    if gm.graph.find_nodes(op="call_function", target=aten.cos.default):
        raise NotImplementedError("cos")
    return PassResult(gm, False)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def lower(function, sign=-1):
    program = torch.export.export(Model(function), (torch.randn(3), torch.randn(3)))
    return PassManager([SubToAdd(sign), refuses_cos])(program.module()).graph_module
"""
SUITE = """
import gc, unittest
import pytest, torch
import workbench as wb
from compiler import Model, SubToAdd, lower

def minus(x, y): return x - y
def without_inputs(): SubToAdd(-1)(torch.fx.symbolic_trace(minus))
def doubled(x): return x * 2 + 1

@torch.compile(backend="eager")
def compiled_on_import(x): return x + 1 if torch.compiler.is_compiling() else x + 2
exported_on_import = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))

def test_compiled_on_import(): compiled_on_import(torch.ones(2))
def test_exported_on_import(): SubToAdd(-1)(exported_on_import.graph_module)

def test_right(): lower(minus)
def test_wrong(): lower(minus, 1)
def test_no_compiler(): pass
def test_skips(): lower(minus, 1); pytest.skip()
def test_fails_by_itself(): lower(minus, 1); assert False, "its own words"
def test_raises(): lower(lambda x, y: x.cos() - y)
def test_only_exports(): torch.export.export(torch.nn.ReLU(), (torch.randn(2),))
def test_gap(): without_inputs()

@pytest.mark.wb_watch(allow=["no_data"])
def test_allowed_gap(): without_inputs()
@pytest.mark.wb_watch(error="SubToAdd")
def test_expected(): lower(minus, 1)
@pytest.mark.wb_watch(error="refuses_cos")
def test_expected_elsewhere(): lower(minus, 1)
@pytest.mark.wb_watch(error=True)
def test_expected_in_vain(): lower(minus)
@pytest.mark.wb_watch(skip=True)
def test_unwatched(): lower(minus, 1)
@pytest.mark.wb_watch(tolerance=100.0)
def test_option(): lower(minus, 1)
@pytest.mark.wb_watch(alow=["random"])
def test_misspelt(): pass
@pytest.mark.xfail
def test_xfail(): lower(minus, 1)

def test_caught():
    with pytest.raises(Exception, match="refuses_cos"):
        lower(lambda x, y: x.cos() - y)

def test_wrong_and_then_caught():
    with pytest.raises(Exception, match="refuses_cos"):
        lower(lambda x, y: x.cos() - y, 1)

def test_broken_by_hand_to_see_it_refused():
    gm = torch.export.export(Model(minus), (torch.randn(3), torch.randn(3))).module()
    next(node for node in gm.graph.nodes if node.name == "sub").update_arg(1, 5.0)
    with pytest.raises(ZeroDivisionError):
        SubToAdd(-1)(gm), 1 / 0

def test_caught_from_export():
    with pytest.raises(Exception, match="data-dependent"):
        torch.export.export(Model(lambda x, y: x if y.sum() > 0 else y), (torch.ones(1),) * 2)

def test_caught_from_a_backend():
    with pytest.raises(Exception, match="ZeroDivisionError"):
        torch.compile(minus, backend=lambda gm, _: 1 / 0)(torch.randn(2), torch.randn(2))

@pytest.mark.parametrize("turn", [1, 2])
def test_compiles(turn): torch.compile(doubled, backend="aot_eager")(torch.randn(2))

@pytest.fixture
def lowered(): return lower(minus, 1)
def test_fixture(lowered): pass

def test_is_freed():
    assert not [each for each in gc.get_objects() if type(each) is wb.Lowering]

@pytest.fixture
def own_watch():
    with wb.watch(): yield
def test_own_watch(own_watch): lower(minus, 1)

class Unit(unittest.TestCase):
    def test_wrong(self): lower(minus, 1)
    def test_raises(self): lower(lambda x, y: x.cos() - y)
"""


def run_pytest(folder, *flags):
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    own = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    command = [sys.executable, "-m", "pytest", "-p", "pytest_workbench", "-rA", *flags]
    return subprocess.run(
        command, cwd=folder, env=os.environ | own, capture_output=True, text=True, timeout=300
    )


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "compiler.py").write_text(COMPILER)
    (folder / "test_it.py").write_text(SUITE)
    done = run_pytest(folder, "--wb-watch", "--wb-save=failures", "--wb-json=report.json")
    assert done.returncode == 1, done.stdout + done.stderr
    return folder, done.stdout, json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize(
    ("test", "status", "outcome"),
    [
        ("test_right", "PASSED", "ok"),
        ("test_wrong", "FAILED", "error"),
        ("test_no_compiler", "PASSED", "idle"),
        ("test_fails_by_itself", "FAILED", "error"),
        ("test_raises", "FAILED", "error"),
        ("test_only_exports", "PASSED", "incomplete"),
        ("test_gap", "FAILED", "incomplete"),
        ("test_allowed_gap", "PASSED", "incomplete"),
        ("test_expected", "PASSED", "expected"),
        ("test_expected_elsewhere", "FAILED", "error"),
        ("test_expected_in_vain", "FAILED", "ok"),
        ("test_unwatched", "PASSED", None),
        ("test_option", "PASSED", "ok"),
        ("test_misspelt", "ERROR", None),
        ("test_xfail", "XFAIL", "error"),
        ("test_caught", "PASSED", "expected"),
        ("test_wrong_and_then_caught", "FAILED", "error"),
        ("test_broken_by_hand_to_see_it_refused", "PASSED", "expected"),
        ("test_caught_from_export", "PASSED", "expected"),
        ("test_caught_from_a_backend", "PASSED", "expected"),
        ("test_compiles[1]", "PASSED", "ok"),
        ("test_compiles[2]", "PASSED", "ok"),
        ("test_compiled_on_import", "FAILED", "incomplete"),
        ("test_exported_on_import", "PASSED", "ok"),
        ("test_fixture", "FAILED", "error"),
        ("test_own_watch", "PASSED", None),
        ("test_is_freed", "PASSED", "idle"),
        ("Unit::test_wrong", "FAILED", "error"),
        ("Unit::test_raises", "FAILED", "error"),
    ],
)
def test_each_test_has_its_own_verdict(watched, test, status, outcome):
    _, output, report = watched
    assert [status, f"test_it.py::{test}"] in [line.split()[:2] for line in output.splitlines()]
    assert report["tests"].get(f"test_it.py::{test}", {}).get("outcome") == outcome


def test_the_summary_names_the_passes_and_the_remedies(watched):
    _, output, report = watched
    assert "never changed a graph: refuses_cos" in output
    assert report["passes"]["SubToAdd"]["changed"] > report["passes"]["refuses_cos"]["changed"] == 0
    assert "@pytest.mark.wb_watch(allow=['no_data'])" in output
    assert "its own words" in output
    assert "test_it.py::test_skips" not in report["tests"]


def test_a_failure_is_saved_and_a_success_is_not(watched):
    failures = watched[0] / "failures"
    [path] = failures.glob("test_it.py_test_wrong-*.wb")
    assert wb.load(path).verdict.stage == "SubToAdd"
    assert not list(failures.glob("*test_right*"))


@pytest.mark.parametrize(
    ("failed_in", "status", "to_fuzz", "outcome"),
    [
        (None, pytest.ExitCode.OK, [], "ok"),
        ("setup", pytest.ExitCode.TESTS_FAILED, [], "incomplete"),
        ("???", pytest.ExitCode.TESTS_FAILED, [], "incomplete"),  # A worker of xdist died.
        (None, pytest.ExitCode.INTERRUPTED, [], "incomplete"),
        (None, pytest.ExitCode.OK, ["Misspelt"], "incomplete"),
    ],
)
def test_a_run_that_left_work_undone_is_not_ok(tmp_path, failed_in, status, to_fuzz, outcome):
    summary = Summary(tmp_path / "report.json", False, [], to_fuzz)
    report = partial(pytest.TestReport, location=("", 0, ""), keywords={}, longrepr=None)
    verdict = {"outcome": "ok", "passed": True}
    summary.pytest_runtest_logreport(report("a", outcome="passed", when="call", wb_verdict=verdict))
    if failed_in:
        summary.pytest_runtest_logreport(report("b", outcome="failed", when=failed_in))
    summary.pytest_sessionfinish(SimpleNamespace(exitstatus=status, shouldfail=False))
    assert json.loads((tmp_path / "report.json").read_text())["outcome"] == outcome


def test_without_its_flags_the_plugin_imports_no_torch(tmp_path):
    test = "@pytest.mark.wb_watch(error=True)\ndef test(): assert 'torch' not in sys.modules"
    (tmp_path / "test_it.py").write_text(f"import sys, pytest\n{test}")
    done = run_pytest(tmp_path)
    assert (done.returncode, "workbench =" in done.stdout) == (0, False)
    assert "without --wb-watch" in run_pytest(tmp_path, "--wb-save=failures").stderr


FUZZED = """
import torch
from compiler import Model, SubToAdd, aten
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager


def notes_alpha(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if (alpha := node.kwargs.get("alpha", 1)) != 1:
            node.meta["alpha"] = alpha
    return PassResult(gm, False)


class ReliesOnIt(PassBase):
    def call(self, gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.add.Tensor):
            if "alpha" not in node.meta and len(node.all_input_nodes) == 2:
                node.target, node.kwargs = aten.sub.Tensor, {"alpha": -1}
        return PassResult(gm, True)


def lower(function, passes):
    program = torch.export.export(Model(function), (torch.randn(3), torch.randn(3)))
    PassManager(passes)(program.module())


def test_sub(): lower(lambda x, y: (x - y).sin(), [SubToAdd(-1)])
def test_add(): lower(lambda x, y: x + y, [notes_alpha, ReliesOnIt()])
"""


def test_workers_fuzz_each_pass_as_it_was_called_and_keep_the_failure(tmp_path):
    """`SubToAdd` forgets `alpha`. `ReliesOnIt` is right, but only after the pass before it."""
    (tmp_path / "compiler.py").write_text(COMPILER)
    (tmp_path / "test_it.py").write_text(FUZZED)
    flags = "--wb-corpus=corpus", "--wb-save=failures", "--wb-json=report.json"
    failure = Case({0: Input((3,)), 1: OpCall("aten.sub.Tensor", ALPHA)})
    Corpus(tmp_path / "corpus" / "SubToAdd").add("failures", [failure])
    relied_on = failure.put(
        {2: Input((3,)), 1: OpCall("aten.add.Tensor", ALPHA).but(other=Ref(2))}, 1
    )
    Corpus(tmp_path / "corpus" / "ReliesOnIt").add("failures", [relied_on])
    done = run_pytest(tmp_path, "-p", "xdist.plugin", "-n1", "--wb-fuzz=0.5", *flags)
    assert (done.returncode, "2 passed" in done.stdout) == (1, True), done.stdout + done.stderr
    fuzzed = {e["name"]: e for e in json.loads((tmp_path / "report.json").read_text())["fuzzed"]}
    assert (fuzzed["ReliesOnIt"]["counterexamples"], fuzzed["ReliesOnIt"]["gap"]) == ({}, "")
    [text] = fuzzed["SubToAdd"]["counterexamples"].values()
    assert "alpha=-1" in text  # The argument that the test built the pass with.
    assert "fuzzed passes: 2, counterexamples: 1" in done.stdout
    [saved] = (tmp_path / "failures").iterdir()
    assert wb.load(saved).verdict.stage == "SubToAdd"
    assert Corpus(tmp_path / "corpus" / "SubToAdd").read("cases")[0]
