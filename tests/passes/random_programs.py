"""Random programs that are thick with views, copies, writes and repeats."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F

FEATURES = 4
LENGTHS = 5, 7  # Of the dim that may be dynamic. No other dim has these sizes.


def _cut(t, dim, bounds):
    return t[(slice(None),) * (dim % t.dim()) + (slice(*bounds),)]


def _assign(t, u, dim):
    _cut(t, dim, (1, None)).copy_(_cut(u, dim, (None, -1)).clone())
    return t


def _choices(r):
    """Steps `(module, t, u) -> tensor`, by family, with their settings drawn from `r`."""
    dim, other, number = r.randrange(4), r.randrange(4), r.choice([1, 1.0, True, 2, 0.0, -0.0])
    bounds = [r.choice([(None, None), (1, None), (0, 2), (None, -1), (0, None, 2)]) for _ in "ab"]
    memory_format = r.choice([torch.contiguous_format, torch.channels_last, torch.preserve_format])
    views = [
        lambda m, t, u: t.transpose(dim, other),
        lambda m, t, u: t.movedim(1, -1),
        lambda m, t, u: _cut(t, dim, bounds[0]),
        lambda m, t, u: _cut(_cut(t, dim, bounds[0]), other, bounds[1]),
        lambda m, t, u: t.select(dim, 0),
        lambda m, t, u: t.unsqueeze(dim),
        lambda m, t, u: t.view(-1, t.shape[-1]),
        lambda m, t, u: t.reshape(t.shape[0], -1),
        lambda m, t, u: t.flatten(0, 1),
        lambda m, t, u: t.chunk(2, dim)[other % 2],
        lambda m, t, u: t.expand(2, *t.shape),
        lambda m, t, u: t.diagonal(),
        lambda m, t, u: t.as_strided((2, 2), (1, 2)),
        lambda m, t, u: F.dropout(t, training=False),
    ]
    copies = [
        lambda m, t, u: t.clone(),
        lambda m, t, u: t.clone(memory_format=memory_format),
        lambda m, t, u: t.transpose(dim, other).contiguous(),
        lambda m, t, u: t.to(torch.float64).to(t.dtype),
    ]
    arithmetic = [
        lambda m, t, u: t.sin(),
        lambda m, t, u: t + number,
        lambda m, t, u: (t > 0).long() * number,
        lambda m, t, u: t * u.cos(),
        lambda m, t, u: t.sum(dim, keepdim=bool(other % 2)),
        lambda m, t, u: t.softmax(dim),
        lambda m, t, u: torch.cat([t, u], dim),
        lambda m, t, u: t.masked_fill(u > 0.2, 1),
        lambda m, t, u: t + torch.rand_like(t),
        lambda m, t, u: t * m.table.exp(),
        lambda m, t, u: t + m.total,
        lambda m, t, u: torch.arange(FEATURES) * 0.5,
        lambda m, t, u: m.linear.weight.t(),
    ]
    layers = [
        lambda m, t, u: t.tanh() @ u.tanh().transpose(-1, -2),
        lambda m, t, u: m.linear(t),
        lambda m, t, u: m.conv(t),
        lambda m, t, u: m.norm(m.conv(t)),
        lambda m, t, u: m.conv(m.conv(t).relu()),
        lambda m, t, u: m.spread(t.mean(1, keepdim=True).clone(memory_format=memory_format)),
        lambda m, t, u: m.conv(t.mean((2, 3), keepdim=True).clone(memory_format=memory_format)),
        lambda m, t, u: F.max_pool2d(t, 3, 1, 1),
        lambda m, t, u: F.layer_norm(t, (FEATURES,), eps=0.1),
    ]
    writes = [
        lambda m, t, u: t.mul_(0.5),
        lambda m, t, u: t.relu_(),
        lambda m, t, u: t.add_(u.clone()),
        lambda m, t, u: t.add_(u.double().cos()),
        lambda m, t, u: t.masked_fill_(u > 0.2, 1),
        lambda m, t, u: _assign(t, u, dim),
        lambda m, t, u: t.select(dim, 0).fill_(2),
        lambda m, t, u: m.total.add_(t.mean()),
    ]
    return {"view": views, "copy": copies, "math": arithmetic, "layer": layers, "write": writes}


class RandomProgram(nn.Module):
    def __init__(self, seed, steps=12):
        super().__init__()
        r = random.Random(seed)
        torch.manual_seed(seed)
        self.linear, self.norm = nn.Linear(FEATURES, FEATURES), nn.BatchNorm2d(3)
        self.conv, self.spread = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(1, 3, 1)
        self.norm.running_mean.normal_()
        self.register_buffer("table", torch.randn(FEATURES))
        self.register_buffer("total", torch.ones(FEATURES))
        self.eval().requires_grad_(False)
        batch = r.choice([1, 2])
        self.inputs = [tuple(torch.randn(batch, 3, n, FEATURES) for _ in "xy") for n in LENGTHS]
        self.steps, self.returned = [], []
        weights = {"view": 3, "copy": 3, "math": 2, "layer": 2, "write": r.choice([0, 1, 3])}
        while len(self.steps) < steps:
            [family] = r.choices(list(weights), list(weights.values()))
            count = len(self.steps) + 2
            operands = max(r.randrange(count), r.randrange(count)), r.randrange(count)
            step = family, r.choice(_choices(r)[family]), *operands
            self.steps.append(r.choice(self.steps) if self.steps and r.random() < 0.15 else step)
            if not self._runs():
                self.steps.pop()
        self.returned = [steps + 1, *r.sample(range(2, steps + 1), r.randint(1, 3))]
        self.summed = r.sample(range(2, steps + 1), 4)

    def _values(self, x, y):
        values = [x, y]
        for family, step, first, second in self.steps:
            target = values[first]
            if family == "write" and self._checking:
                self._refuse_to_write(target)
            values.append(step(self, target, values[second]))
        return values

    _checking = False

    def _refuse_to_write(self, target):
        weight = self.linear.weight.untyped_storage().data_ptr()
        overlaps = 0 in target.stride() or target.stride() == (1, 2)
        if overlaps or target.untyped_storage().data_ptr() == weight:
            raise RuntimeError("not a write that a model would make")

    def _runs(self):
        self._checking = True
        try:
            return all(self._values(*copy.deepcopy(args))[-1].numel() for args in self.inputs)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            return False
        finally:
            self._checking = False
            self.total.fill_(1)

    def forward(self, x, y):
        values = self._values(x, y)
        ramp = [values[i].float().flatten().cumsum(0).mean() for i in self.summed]
        return *(values[i] for i in self.returned), *ramp
