"""A watch on each of two gloo ranks."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch.distributed import _functional_collectives as collectives

import workbench as wb
from tests.ranks import training
from tests.ranks.group import on_ranks
from workbench.execution import peers

pytestmark = pytest.mark.slow
aten = torch.ops.aten


def watched(work):
    with wb.watch(progress=False) as recording:
        result = work()
    return result, recording


def test_data_parallel_training_gives_the_unwatched_bits_and_ends_ok():
    builds = training.one_bucket, training.two_buckets, training.sharded_blocks

    def check(build):
        result, recording = watched(lambda: training.train(build, "aot_eager"))
        is_same = result == training.train(build, "aot_eager")
        return is_same, recording.outcome, recording.calls[0] >= 3, recording[-1][-1].name

    names = "aot_eager", "ddp_optimizer+aot_eager", "aot_eager"
    expected = [(True, "ok", True, name) for name in names]
    assert on_ranks(lambda _: list(map(check, builds)), timeout=120, start="spawn") == [
        expected,
        expected,
    ]


def wrong_on_rank_1(graph):
    for node in graph.find_nodes(op="call_function", target=aten.tanh_backward.default):
        node.target = aten.sigmoid_backward.default if dist.get_rank() else node.target


def test_a_wrong_backward_on_one_rank_is_found_there():
    def compiler(module, _):
        wrong_on_rank_1(module.graph)
        module.recompile()
        return module

    def kind(build):
        backend = aot_autograd(fw_compiler=compiler)
        verdict = watched(lambda: training.train(build, backend, 1))[1].verdict
        return verdict and verdict.kind

    builds = training.two_buckets, training.sharded_whole
    kinds = on_ranks(lambda _: list(map(kind, builds)), timeout=120, start="spawn")
    assert kinds == [[None] * 2, ["gradient"] * 2]


def test_collectives_are_judged_together_or_not_at_all(monkeypatch):
    def summed():
        torch.compiler.reset()
        function = torch.compile(
            lambda x: collectives.all_reduce(x.sin(), "sum", dist.group.WORLD) + 1,
            backend="aot_eager",
        )
        return function(torch.ones(3) + dist.get_rank())

    def work(rank):
        together = watched(summed)[1].outcome
        monkeypatch.setattr(peers, "_MEETING_SECONDS", 0.5)
        alone = [gap.kind for gap in watched(summed)[1].gaps] if rank else summed().tolist()
        dist.barrier()
        return together, alone

    first, second = on_ranks(work)
    assert (first[0], second) == ("ok", ("ok", ["ranks"]))
