"""Data-parallel training, as one rank runs it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Blocks(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.second = Block(width), Block(width)

    def forward(self, x):
        return self.second(self.first(x))


def one_bucket(backend):
    return torch.compile(DistributedDataParallel(Blocks()), backend=backend), 8


def two_buckets(backend):
    model = DistributedDataParallel(Blocks(512), bucket_cap_mb=1)
    return torch.compile(model, backend=backend), 512


def _sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def sharded_blocks(backend):
    model = Blocks()
    for block in model.children():
        block.compile(backend=backend)
    return _sharded(model), 8


def sharded_whole(backend):
    return torch.compile(_sharded(Blocks()), backend=backend), 8


def train(build, backend, steps=3):
    """The losses, and this rank's weights afterwards."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, width = build(backend)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        loss = model(torch.randn(4, width)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    weights = (
        each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()
    )
    return losses, [each.detach().numpy().tobytes() for each in weights]
