"""Watches that no stand-in can run: Inductor's GPU code, Triton, CUDA graphs and NCCL."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import workbench as wb
from tests.gpu import programs
from tests.gpu.test_watch import assert_ok, assert_same_bits_and_ok, capture_and_replay, train

aten = torch.ops.aten
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.usefixtures("real_gpu"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


@pytest.fixture
def x():
    return torch.randn(64, 64, device="cuda")


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).cuda()


def test_a_users_triton_kernel(x):
    """A child cannot start Triton's compiler, so only the comparison with eager may be missing."""
    pytest.importorskip("triton")
    from tests.gpu.triton_kernel import doubled_sine

    with wb.watch() as recording:
        result = torch.compile(doubled_sine, fullgraph=True)(x)
    torch.testing.assert_close(result, x.sin() * 2 + 1)
    assert recording and recording.verdict is None, str(recording)
    assert {gap.kind for gap in recording.gaps} <= {"untried"}, str(recording)


def test_a_fault_is_placed_in_its_pass_under_cuda_graphs(x):
    def sin_to_cos(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.cos.default

    options = {"triton.cudagraphs": True, "post_grad_custom_post_pass": sin_to_cos}
    compiled = torch.compile(programs.wave, options=options)
    with wb.watch() as recording:
        for _ in range(4):
            compiled(x)
    assert recording.verdict.stage.startswith("post_grad_custom_post_pass")


def test_the_last_result_of_reduce_overhead_outlives_the_block(model, x):
    """The graph is from before the block, so that leaving the block compiles it privately."""
    compiled = torch.compile(model, mode="reduce-overhead")
    with torch.no_grad():
        expected = [compiled(x).clone() for _ in range(3)][-1]
        with wb.watch() as recording:
            result = compiled(x)
        assert torch.equal(result, expected)
        assert torch.equal(compiled(x), expected)
    assert_ok(recording)


def test_the_users_capture_of_inductors_code(model, x):
    with torch.no_grad():
        recording = assert_same_bits_and_ok(lambda: capture_and_replay(torch.compile(model), x))
    assert recording.calls == (1, 2)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_max_autotune(model, x, precision):
    """Timing chooses the kernels, so two compiles need not give the same bits."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        with wb.watch() as recording:
            train(model, x, mode="max-autotune")
    finally:
        torch.set_float32_matmul_precision(before)
    assert_ok(recording)


def test_ddp_over_nccl_with_a_group_that_is_gone_when_the_block_ends(model, x):
    def program():
        dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
        try:
            model.zero_grad()
            compiled = torch.compile(nn.parallel.DistributedDataParallel(model, device_ids=[0]))
            for _ in range(2):
                compiled(x).square().mean().backward()
            return [weight.grad.clone() for weight in model.parameters()]
        finally:
            dist.destroy_process_group()

    assert_same_bits_and_ok(program)


def test_a_collective_inside_the_graph_over_nccl(x):
    def summed(x):
        y = x.sin()
        dist.all_reduce(y)
        return y * 2

    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
    try:
        with wb.watch() as recording:
            result = torch.compile(summed, fullgraph=True)(x)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(result, x.sin() * 2)
    assert_ok(recording)
