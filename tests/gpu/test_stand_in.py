"""The stand-in keeps the rules that the other tests rely on."""

import copy
import os
import pickle
import threading

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.stand_in.graphs import reduce_overhead
from tests.stand_in.machine import OUT_OF_MEMORY
from workbench import _torch
from workbench.api.isolation.process import fork

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("machine")]


def test_views_share_memory_and_copies_do_not():
    base = torch.arange(6.0, device="cuda:1").view(2, 3)
    column = base[:, 1]
    copies = [copy.deepcopy(column), pickle.loads(pickle.dumps(column))]
    base.add_(10)
    assert column.tolist() == [11, 14]
    for each in copies:
        assert (each.device, each.stride(), each.storage_offset()) == (base.device, (3,), 1)
        assert each.tolist() == [1, 4]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device=other)


@pytest.mark.parametrize("select", [torch.cuda.device, torch.accelerator.device_index])
def test_work_goes_to_the_current_device(machine, select):
    with select(1):
        assert torch.accelerator.current_device_index() == torch.cuda.current_device() == 1
        assert torch.ones(1, device="cuda").device.index == torch.ones(1).cuda().device.index == 1
        torch.accelerator.synchronize()
        torch.cuda.synchronize()
        event = torch.Event()
        event.record()
    event.synchronize()
    assert torch.ones(1).cuda().device.index == 0
    assert [device.synchronizations for device in machine.devices] == [0, 3]


def test_each_device_draws_from_its_own_generator():
    torch.manual_seed(3)
    states = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    drawn = torch.rand(4, device="cuda:1").tolist()
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state(0))))
    assert torch.rand(4, device="cuda:0").tolist() == drawn != torch.rand(4).tolist()


def test_memory_is_counted_until_its_last_view_goes():
    before = torch.accelerator.get_memory_info(1)[0]
    view = torch.zeros(1000, device="cuda:1")[:1]
    assert torch.cuda.mem_get_info(1)[0] == before - 4000
    del view
    assert torch.cuda.mem_get_info(1)[0] == before


@pytest.mark.parametrize("form", OUT_OF_MEMORY)
def test_a_full_device_raises_and_goes_on_working(machine, form):
    machine.out_of_memory = form
    machine[0].limit(1000)
    with pytest.raises(OUT_OF_MEMORY[form][0], match=r"out of memory|ALLOC_FAILED"):
        torch.ones(1000, device="cuda")
    assert torch.ones(10, device="cuda").sum() == 10


def test_a_device_side_assert_is_late_and_sticky():
    x, state = torch.ones(4, device="cuda"), torch.cuda.get_rng_state()
    assert x[torch.tensor([9], device="cuda")].shape == (1,)
    for call in (
        torch.accelerator.synchronize,
        x.sin,
        x.cpu,
        torch.cuda.get_rng_state,
        lambda: torch.cuda.set_rng_state(state),
    ):
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            call()


def test_kernels_that_cuda_lacks():
    q = torch.randn(1, 2, 4, 8, device="cuda")
    with pytest.raises(NotImplementedError, match="addmm_cuda"):
        q.long() @ q.long().mT
    with pytest.raises(NotImplementedError):
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, q, q)
    with pytest.raises(RuntimeError, match="no kernel"):
        torch.ops.aten._scaled_dot_product_efficient_attention(*[q.double()] * 3, None, False)


def test_fused_attention_has_the_cpus_numbers_and_its_own_strides():
    q = torch.randn(1, 2, 4, 8)
    fused = scaled_dot_product_attention(*[q.cuda()] * 3)
    torch.testing.assert_close(fused.cpu(), scaled_dot_product_attention(q, q, q))
    assert fused.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("flag", "dtype"),
    [("allow_tf32", torch.float32), ("allow_bf16_reduced_precision_reduction", torch.bfloat16)],
)
def test_products_are_as_coarse_as_the_flags_allow(flag, dtype):
    x = torch.randn(16, 1024, device="cuda", dtype=dtype)

    def error():
        return ((x @ x.T).double() - x.double() @ x.double().T).abs().mean()

    with _torch.full_precision():
        fine = error()
        setattr(torch.backends.cuda.matmul, flag, True)
        assert error() > 1.5 * fine


def test_backward_runs_on_a_thread_for_each_device():
    threads = {threading.get_ident()}
    for device in ("cuda:0", "cuda:1"):
        x = torch.ones(2, device=device, requires_grad=True)
        x.register_hook(lambda _: threads.add(threading.get_ident()))
        x.square().sum().backward()
        assert x.grad.tolist() == [2, 2]
    assert len(threads) == 3


def test_captured_kernels_wait_for_a_replay_and_the_host_cannot_read():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1) * 3
        for read in (x.cpu, x[0].item, x.nonzero, torch.cuda.synchronize):
            with pytest.raises(torch.AcceleratorError, match="capturing"):
                read()
    assert x.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert y.tolist() == [9, 9]


def test_reduce_overhead_takes_away_the_last_steps_result():
    compiled = torch.compile(lambda x: x + 1, backend=reduce_overhead)
    first, second = (compiled(torch.ones(2, device="cuda")) for _ in range(2))
    assert second.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="overwritten"):
        first.sum()


def test_a_fork_cannot_use_the_device():
    x = torch.ones(2, device="cuda")
    statuses = [os.waitpid(fork(work), 0)[1] for work in (x.size, x.sin)]
    assert list(map(os.waitstatus_to_exitcode, statuses)) == [0, 1]
