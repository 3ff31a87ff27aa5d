"""What each rank does in the tests of `debug` under torch.distributed."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce

import workbench as wb
from tests.rewrites import aten, calls, div_to_mul, editing, retarget
from workbench.examples import tensor_parallel as examples

c10d = torch.ops._c10d_functional
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def only_on(rank, pass_):
    def on_one_rank(gm):
        if dist.get_rank() == rank:
            pass_(gm)

    return on_one_rank


def block(rank, *passes, **options):
    return wb.debug(*examples.parallel_block(rank), passes, **{"decompose": False} | options)


def two_sums(x):
    world = dist.group.WORLD
    first, second = x.sin(), x[0].abs()
    return all_reduce(first, "sum", world) + all_reduce(second, "sum", world)


def sums(rank, *passes, **options):
    return wb.debug(two_sums, torch.rand(3, 4) + rank, passes, decompose=False, **options)


wrong_sin = retarget(aten.sin.default, aten.cos.default)

for name in ("drop_all_reduce", "average_for_sum", "add_bias_before_sum", "drop_wait"):
    CASES[name] = lambda rank, name=name: block(rank, div_to_mul, getattr(examples, name))


@case
def correct(rank):
    return block(rank, div_to_mul, examples.split_all_reduce, decompose=True)


@case
def correct_with_nothing_kept(rank):
    """One rank evicts and computes again what the other reuses."""
    options = {"memory_budget": 0, "reuse": False} if rank else {}
    lowering = block(rank, only_on(0, div_to_mul), examples.split_all_reduce, **options)
    if rank:
        assert lowering[0].value("all_reduce").shape == (8, 32)
    return lowering


@case
def wrong_on_one_rank(rank):
    return sums(rank, only_on(1, wrong_sin), div_to_mul)


@case
def other_order(rank):
    def swap(gm):
        first, second = calls(gm, c10d.all_reduce.default)
        first.prepend(second)

    return sums(rank, only_on(1, swap))


@case
def other_size(rank):
    narrow = editing(aten.select.int, lambda node: node.update_arg(1, 1))
    return sums(rank, only_on(1, narrow))


@case
def one_collective_fewer(rank):
    return sums(rank, only_on(0, examples.drop_all_reduce))


@case
def raises_on_one_rank(rank):
    def split_or_raise(gm):
        assert rank == 0
        div_to_mul(gm)

    return block(rank, split_or_raise)


@case
def on_a_probe(rank):
    return sums(rank, only_on(1, retarget(aten.abs.default, aten.relu.default)), probe=2)


@case
def on_a_call(rank):
    wrong = only_on(1, retarget(aten.abs.default, aten.relu.default))
    return sums(rank, wrong, calls=[torch.ones(3, 4), -torch.ones(3, 4)])


@case
def dtensor(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    return wb.debug(model, torch.randn(4, 4), [examples.split_all_reduce, wrong_tanh])


wrong_tanh = retarget(aten.tanh.default, aten.sin.default, "wrong_tanh")
