"""`wb.watch` on a GPU, where the eager function runs in a new process. Each takes seconds."""

import copy
import sys
import threading

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import workbench as wb
from tests.gpu import programs
from tests.stand_in import graphs
from tests.stand_in.machine import DEVICE_FILE, MACHINE
from workbench import _torch
from workbench.api.isolation.confinement import can_allow_devices
from workbench.api.isolation.sandbox import Sandbox

aten = torch.ops.aten
pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
needs_landlock = pytest.mark.skipif(not can_allow_devices(), reason="the child needs Landlock")


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


@pytest.fixture
def x():
    return torch.randn(4, 8, device="cuda")


def assert_ok(recording):
    """Without Landlock a child may be unable to use the GPU, which must be the only gap."""
    allowed = set() if can_allow_devices() else {"untried"}
    assert recording and recording.verdict is None, str(recording)
    assert {gap.kind for gap in recording.gaps} <= allowed, str(recording)


def assert_same_bits_and_ok(program):
    """`program` gets a seed and runs twice. Gives the recording."""
    torch.manual_seed(1)
    expected = program()
    torch.compiler.reset()
    torch.manual_seed(1)
    with wb.watch() as recording:
        got = program()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert_ok(recording)
    return recording


def train(model, x, **options):
    model = copy.deepcopy(model)
    compiled, optimizer = torch.compile(model, **options), torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        optimizer.zero_grad()
        output = compiled(x)
        output.square().mean().backward()
        optimizer.step()
    gradients = [weight.grad for weight in model.parameters()]
    return model.state_dict(), output, gradients, torch.cuda.get_rng_state()


def test_training_with_coarse_products_is_ok(monkeypatch):
    model, x = programs.Net().cuda(), torch.randn(4, 8, 10, 10, device="cuda")
    monkeypatch.setattr(programs, "CALLS", [])

    def program():
        programs.CALLS.clear()
        with _torch.full_precision():  # The block ends under other flags than its calls had.
            torch.backends.cudnn.allow_tf32 = True
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
            return train(model, x, backend="aot_eager"), list(programs.CALLS)

    recording = assert_same_bits_and_ok(program)
    assert recording.calls == (4, 4)


NOTEBOOK_CELL = """
import torch

class FromACell(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() * SCALE

SCALE = 3
"""


def test_reduce_overhead_is_ok_with_a_model_from_main(x, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    exec(NOTEBOOK_CELL, vars(main))
    model = main.FromACell(8, 8).cuda()
    options = {"backend": graphs.reduce_overhead} if MACHINE.type else {"mode": "reduce-overhead"}

    def program():
        state, output, gradients, _ = train(model, x, **options)
        return state, output.clone(), [each.clone() for each in gradients]

    assert_same_bits_and_ok(program)


def capture_and_replay(compiled, x):
    static, graph = x.clone(), torch.cuda.CUDAGraph()
    compiled(static)
    with torch.cuda.graph(graph):
        result = compiled(static)
    static.add_(1)
    graph.replay()
    return result


@needs_landlock
def test_a_graph_from_before_the_block_is_checked_and_left_alone_in_a_capture(x):
    compiled = torch.compile(programs.wave, backend="aot_eager")
    expected = capture_and_replay(compiled, x)
    with wb.watch() as recording:
        assert torch.equal(capture_and_replay(compiled, x), expected)
    assert_ok(recording)
    assert recording.calls == (1, 2)


def test_a_backends_fault_in_backward_is_found_from_the_device_thread(x):
    def cos_to_sin(module, _):
        for node in module.graph.find_nodes(op="call_function", target=aten.cos.default):
            node.target = aten.sin.default
        module.recompile()
        return module

    def wrong_backward(module, inputs):
        return aot_autograd(fw_compiler=lambda m, _: m, bw_compiler=cos_to_sin)(module, inputs)

    with wb.watch() as recording:
        torch.compile(programs.wave, backend=wrong_backward)(x.requires_grad_()).sum().backward()
    assert (recording.verdict.kind, recording.verdict.stage) == ("gradient", "wrong_backward")


@needs_landlock
def test_a_fault_of_dynamo_is_found_with_the_globals_that_the_call_had(x, monkeypatch):
    with wb.watch() as recording:
        monkeypatch.setitem(programs.SETTINGS, "fills", True)
        torch.compile(programs.mistraced, backend="eager")(x)
        monkeypatch.undo()
    assert (recording.verdict.kind, recording.verdict.stage) == ("shape", "trace")


@needs_landlock
@pytest.mark.parametrize("changed", ["scale", "unread"])
def test_a_wrongly_reused_graph_is_found_by_a_new_process(x, changed):
    settings = {"scale": 2, "unread": 0}

    @torch.compiler.assume_constant_result
    def scale():
        return settings["scale"]

    layer = torch.nn.Linear(8, 8).cuda()
    compiled = torch.compile(lambda x: layer(x) * scale(), backend="eager")
    with wb.watch() as recording:
        for _ in range(4):
            compiled(x)
            settings[changed] += 1
    if changed == "unread":
        assert_ok(recording)
        assert "4 of 4 calls" in recording.notes[0] and "2 against eager" in recording.notes[0]
    else:
        assert (recording.verdict.stage, recording.verdict.op) == ("trace", "mul")
        assert "call 2" in recording.verdict.cause and "earlier call" in recording.verdict.cause


def assert_one_gap(recording, words):
    assert (recording.outcome, len(recording), len(recording.gaps)) == ("incomplete", 1, 1)
    assert recording.gaps[0].kind == "untried"
    assert words in str(recording.gaps[0])


def test_a_model_that_does_not_pickle_has_one_gap_and_its_backend_is_checked(x):
    model = torch.nn.Linear(8, 8).cuda()
    model.lock = threading.Lock()

    def watched(backend):
        with wb.watch() as recording:
            torch.compile(model, backend=backend)(x)
        return recording

    def sloppy(module, _):
        return lambda *values: [value + 1e-2 for value in module(*values)]

    assert_one_gap(watched("aot_eager"), "does not pickle: TypeError: cannot pickle '_thread.lock'")
    assert watched(sloppy).verdict.stage == "sloppy"


@needs_landlock
def test_a_child_that_runs_out_of_memory_is_a_gap_and_no_alarm(x):
    with wb.watch() as recording:
        torch.compile(programs.hungry, backend="eager")(x)
    assert_one_gap(recording, "out of memory")


@pytest.mark.usefixtures("machine")
def test_a_driver_that_the_confinement_stops_is_a_gap(x, tmp_path, monkeypatch):
    (device_file := tmp_path / "gpu").touch()
    monkeypatch.setenv(DEVICE_FILE, str(device_file))
    with wb.watch() as recording:
        torch.compile(programs.wave, backend="eager")(x)
    assert_one_gap(recording, "OS call failed")


@needs_landlock
def test_an_export_is_held_against_the_eager_model():
    model, x = programs.Net().cuda().features, torch.randn(4, 8, 10, 10, device="cuda")
    with wb.watch() as recording:
        torch.export.export(model, (x,))
    assert [lowering.outcome for lowering in recording] == ["ok"]
    assert "equals eager" in str(recording)


@needs_landlock
def test_a_new_process_has_the_programs_setup_and_no_side_effects(tmp_path):
    (path := tmp_path / "log").write_text("old")
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    weight = torch.nn.Parameter(torch.ones(2, device=device))
    weight.grad = torch.full_like(weight, 5)
    torch.compile(programs.wave, backend="eager")(torch.ones(2))
    torch.distributed.init_process_group(
        "gloo", rank=0, world_size=1, store=torch.distributed.HashStore()
    )
    try:
        with (
            torch.cuda.device(device),
            torch.device("cuda"),
            torch._dynamo.config.patch(capture_scalar_outputs=True),
        ):
            sandbox = Sandbox((path, weight), programs.explore)
    finally:
        torch.distributed.destroy_process_group()
    refused, seen, is_dynamic = sandbox.result(60)
    assert refused == ["write", "update", "map", "create", "delete", "socket"] * 3
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    assert seen == ([5, 5], device, 1, True)
    assert is_dynamic
