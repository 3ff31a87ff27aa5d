"""An error inside the workbench reaches the caller. It is never a finding, a gap or `ok`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.injection import SCENARIOS, Injected, X, debug
from tests.rewrites import aten, retarget


def test_an_error_in_any_function_reaches_the_caller():
    # In a process of its own, since a fork costs in proportion to the memory in use.
    command = [sys.executable, "-m", "tests.injection", "--third"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > 400


def broken(*args, **kwargs):
    raise Injected


@pytest.mark.parametrize(
    ("scenario", "target"),
    [
        ("a correct pass", "execution.runner.plain_run"),
        ("a correct pass", "execution.runner.Runner.run_plainly"),
        ("a correct pass", "recording.capture.export.model_frame_filter"),
        ("a correct pass", "recording.capture.interface.Interface.begin"),
        ("a correct pass", "checks.explain.operators.quiet"),
        ("a faulty pass", "execution.calls.guarded"),
        ("a faulty pass", "recording.passes.conventions._program_parameter"),
        ("a program's pass", "recording.passes.lift._lift_tensors"),
        ("decompose", "_torch.operators_listed_once"),
        ("probes", "recording.capture.capturer.run_whole"),
        ("gradients", "execution.backward.cotangent"),
        ("a backend", "engine.backends.trial.guarded"),
        ("a model that swallows errors", "recording.capture.training.PhaseTracker.note"),
    ],
)
def test_a_function_that_is_patched_in_counts_as_ours(monkeypatch, scenario, target):
    monkeypatch.setattr(f"workbench.{target}", broken)
    with pytest.raises(Injected):
        SCENARIOS[scenario]()


def test_an_error_that_a_pass_wraps_is_unwrapped(monkeypatch):
    def wraps(gm):
        try:
            wb.errors.short_path("a.py")
        except Exception:
            raise ValueError("the pass failed") from None

    monkeypatch.setattr("workbench.errors.cell_name", broken)
    with pytest.raises(Injected):
        debug(torch.sin, wraps)()


def calls_a_missing_method(gm):
    node = gm.graph.find_nodes(op="call_function", target=aten.sin.default)[0]
    node.op, node.target = "call_method", "no_such_method"


def recurses(gm):
    gm.graph.erase_node(gm.graph.call_function(aten.zeros.default, ([1],)))
    recurses(gm)


@pytest.mark.parametrize(
    "faulty",
    [
        lambda gm: broken(),
        lambda gm: gm.graph.erase_node(),
        lambda gm: gm.graph.erase_node(next(iter(gm.graph.nodes))),
        lambda gm: gm.recompile().no_such_field,
        lambda gm: wb.debug(None, X),
        recurses,
        calls_a_missing_method,
        retarget(aten.sin.default, torch.mm),  # A function in C++, which has no frame.
        wb.backend(lambda gm, examples: broken),
        wb.backend(lambda gm, examples: torch.mm),
        wb.backend(lambda gm, examples: lambda: None),
        wb.backend(divmod),
    ],
)
def test_a_foreign_error_is_a_finding(faulty):
    assert debug(torch.sin, faulty)().outcome == "error"
