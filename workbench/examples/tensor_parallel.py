"""A tensor-parallel transformer block, a correct rewrite of its collectives, and faulty ones."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_reduce
from torch.fx import GraphModule, Node

from workbench.examples.seeding import seeded

aten = torch.ops.aten
_WIDTH, _HEADS, _LENGTH = 32, 4, 8


class ParallelBlock(nn.Module):
    """One rank's share of a block: some heads, and some of the hidden features."""

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        self.heads = _HEADS // ranks
        self.attention_norm, self.mlp_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.bias = nn.Parameter(torch.linspace(-1, 1, _WIDTH))
        with seeded(rank):
            self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH // ranks)
            self.project = nn.Linear(_WIDTH // ranks, _WIDTH, bias=False)
            self.up = nn.Linear(_WIDTH, 4 * _WIDTH // ranks)
            self.down = nn.Linear(4 * _WIDTH // ranks, _WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        world: Any = dist.group.WORLD
        q, k, v = (
            self.qkv(self.attention_norm(x)).view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        )
        attended = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        x = x + all_reduce(self.project(attended.transpose(0, 1).flatten(1)), "sum", world)
        hidden = F.gelu(self.up(self.mlp_norm(x)))
        return x + (all_reduce(self.down(hidden), "sum", world) + self.bias)


def parallel_block(rank: int) -> tuple[nn.Module, tuple[Tensor]]:
    """The `build` function for `debug_ranks`, on 1, 2 or 4 ranks."""
    x = torch.randn(_LENGTH, _WIDTH, generator=torch.Generator().manual_seed(0))
    return ParallelBlock(rank, dist.get_world_size()).eval(), (x,)


def _sums(gm: GraphModule) -> Iterator[tuple[Node, Node]]:
    """Each all_reduce, with its wait."""
    target = torch.ops._c10d_functional.all_reduce.default
    for node in gm.graph.find_nodes(op="call_function", target=target):
        yield node, next(iter(node.users))


def _emit(before: Node, target: Any, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta["val"] = target(*torch.fx.map_arg(args, lambda source: source.meta["val"]))
    return node


def split_all_reduce(gm: GraphModule) -> None:
    """Each all_reduce as a reduce-scatter and an all-gather, as sequence parallelism begins."""
    c10d, ranks = torch.ops._c10d_functional, dist.get_world_size()
    for node, wait in _sums(gm):
        partial, operator, group = node.args
        part = _emit(node, c10d.reduce_scatter_tensor.default, partial, operator, ranks, group)
        part = _emit(node, c10d.wait_tensor.default, part)
        wait.args = (_emit(node, c10d.all_gather_into_tensor.default, part, ranks, group),)
        gm.graph.erase_node(node)


def drop_all_reduce(gm: GraphModule) -> None:
    """Faulty: takes the last sum for redundant."""
    *_, (node, wait) = _sums(gm)
    wait.replace_all_uses_with(node.all_input_nodes[0])
    gm.graph.erase_node(wait)
    gm.graph.erase_node(node)


def average_for_sum(gm: GraphModule) -> None:
    """Faulty: uses the operator that suits data parallelism."""
    for node, _ in _sums(gm):
        node.update_arg(1, "avg")


def add_bias_before_sum(gm: GraphModule) -> None:
    """Faulty: every rank then adds the bias."""
    *_, (node, wait) = _sums(gm)
    (add,) = wait.users
    node.update_arg(0, _emit(node, aten.add.Tensor, node.args[0], add.args[1]))
    add.replace_all_uses_with(wait)
    gm.graph.erase_node(add)


def drop_wait(gm: GraphModule) -> None:
    """Faulty: takes a wait for the identity that it is on fake tensors."""
    *_, (node, wait) = _sums(gm)
    wait.replace_all_uses_with(node)
    gm.graph.erase_node(wait)
