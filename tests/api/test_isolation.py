"""Real deaths and real hangs, in a child process."""

import gc
import os
import resource
import select
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests import fatal_ops
from tests.fatal_ops import lower_relu
from workbench import examples

aten = torch.ops.aten
pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs fork")]


@pytest.fixture(autouse=True)
def _no_core_files():
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


def layers(x):
    small = x.relu()
    return (small * 2e3).relu().sin(), (x * 3e3).relu(), (x * 4e3).relu()


@pytest.fixture(scope="module")
def program():
    module = type("Layers", (torch.nn.Module,), {"forward": staticmethod(layers)})()
    return torch.export.export(module, (torch.arange(-2.0, 4),))


def sin_to_cos(gm):
    gm.graph.find_nodes(op="call_function", target=aten.sin.default)[0].target = aten.cos.default


def idle(gm):
    pass


def debug(program, *passes, isolate=True, **options):
    return wb.debug(program, passes=passes, isolate=isolate, device="cpu", **options)


@pytest.mark.parametrize(
    ("op", "signal"), [(fatal_ops.aborts, "SIGABRT"), (fatal_ops.segfaults, "SIGSEGV")]
)
def test_a_death_is_a_finding_at_its_pass_and_nodes(program, op, signal):
    lowering = debug(program, idle, lower_relu(op), idle, sin_to_cos)
    death, later = lowering.findings
    assert (death.kind, death.stage, death.op) == ("crash", "lower", str(op))
    assert death.sites == ("relu_1", "relu_2", "relu_3")
    assert f"kills its process with {signal}, at fatal_ops.py" in death.cause
    assert (later.stage, later.node) == ("sin_to_cos", "sin")
    assert [stage.status for stage in lowering][2:] == ["failed", "inherits", "failed"]
    assert lowering.skip("lower").verdict.stage == "sin_to_cos"


def test_a_hang_is_a_finding_and_sites_left_untried_are_owned_up_to(program):
    lowering = debug(program, lower_relu(fatal_ops.hangs), timeout=1.5)
    assert lowering.verdict.sites == ("relu_1", "relu_2")
    assert "hangs: it had not returned after 1.5 s, at fatal_ops.py" in lowering.verdict.cause
    assert "`relu_3` went untried" in str(lowering)


def test_a_pass_that_dies_or_spins_and_its_replacement_of_the_same_name(program):
    def flaky(gm):
        os.abort()

    def spins(gm):
        while True:
            pass

    lowering = debug(program, flaky, spins, timeout=1.5)
    assert [(f.kind, f.stage) for f in lowering.findings] == [
        ("pass_raised", "flaky"),
        ("pass_raised", "spins"),
    ]
    assert "os.abort()" in lowering.verdict.cause

    def flaky(gm):
        assert os.getpid() != parent

    parent = os.getpid()
    assert not lowering.skip("spins").replace("flaky", flaky).findings


def test_a_model_that_dies_by_itself_is_laid_on_trace():
    verdict = wb.trace(lambda x: fatal_ops.aborts(x * 1e4), torch.ones(2), isolate=True).verdict
    assert (verdict.stage, verdict.node) == ("trace", "aborts")


def test_being_killed_for_memory_blames_no_pass(program):
    lowering = debug(program, lower_relu(fatal_ops.is_killed))
    assert (lowering.findings, lowering[-1].status) == ([], "not run")
    assert "out of memory" in str(lowering)


def test_an_isolated_lowering_does_what_any_other_does(tmp_path):
    model, args = examples.tiny_transformer(2)
    local = wb.debug(model, args, examples.PIPELINE, device="cpu")
    remote = wb.debug(model, args, iter(examples.PIPELINE), device="cpu", isolate=True)
    assert isinstance(remote, wb.Lowering)
    assert (str(remote), remote.findings) == (str(local), local.findings)
    stage = remote["split_addmm"]
    assert stage is remote.stages[2]
    assert stage.nodes.equals(local[2].nodes)
    assert str(remote.diff(stage, -1)) == str(local.diff(2, -1))
    assert torch.equal(stage.value("view"), local[2].value("view"))
    assert torch.equal(stage.graph_module(*args), local[2].graph_module(*args))
    assert remote.reduce().op_count == local.reduce().op_count
    with pytest.raises(wb.WorkbenchError, match="did you mean"):
        remote["split_adm"]

    widget, fix = remote.widget, remote.fixes()[0]
    remote._supervisor.close()  # Every handle outlasts its child.
    assert remote.use(fix).verdict is None
    assert widget.overview["outcome"] == "ok"
    widget.selection = {"stage": "split_addmm", "node": "view"}
    assert remote.selection == ("split_addmm", "view")
    assert remote.to_html(tmp_path / "report.html").exists()
    widget.close()


def test_the_child_ends_with_its_lowering(program):
    lowering = debug(program)
    pid = lowering._supervisor._process._pid
    del lowering
    gc.collect()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_spawned_child_gets_local_passes_and_registered_operators():
    """In a process of its own, where no other test has registered operators."""
    script = """
import torch, workbench as wb
from tests import fatal_ops
def from_a_cell(gm):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
        node.target = torch.ops.fatal_ops.aborts.default
x = torch.ones(2, requires_grad=True) * 1e4
x.sum().backward()  # From now on a fork cannot run backward.
print(wb.debug(torch.nn.ReLU(), x, [from_a_cell], isolate=True, gradients=True, decompose=False))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert "`from_a_cell` breaks `relu`" in done.stdout, done.stderr
    assert "SIGABRT" in done.stdout
    assert "backward cannot run" not in done.stdout


@pytest.mark.parametrize(
    "options", [{"timeout": 5}, {"isolate": True, "timeout": -1}, {"isolate": "yes"}]
)
def test_bad_options(program, options):
    with pytest.raises(wb.WorkbenchError):
        wb.trace(program, **options)


def test_a_saved_death_does_not_kill_the_process_that_loads_it(program, tmp_path):
    lowering = debug(program, lower_relu(fatal_ops.segfaults), idle)
    loaded = wb.load(lowering.save(tmp_path / "bug.wb"))
    assert loaded.findings == lowering.findings
    with pytest.raises(wb.WorkbenchError, match="is not run again"):
        loaded[-1].value("relu_1")


@pytest.mark.parametrize("ending", ["hangs", "dies", "returns"])
def test_the_tools_that_a_pass_started_end_with_its_process(program, ending):
    watching, held = os.pipe()

    def call_tool(gm):
        tool = subprocess.Popen(["sleep", "60"], pass_fds=[held])
        {"hangs": tool.wait, "dies": os.abort, "returns": tool.poll}[ending]()

    lowering = debug(program, call_tool, timeout=1)
    assert (lowering.verdict is None) == (ending == "returns")
    os.close(held)
    del lowering
    gc.collect()
    # The pipe ends when its last holder does.
    assert select.select([watching], [], [], 10)[0]
    os.close(watching)
