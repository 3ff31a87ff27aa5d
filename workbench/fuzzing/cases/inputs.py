"""The tensors that a fuzzed graph is given: their sizes, layouts and numbers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

Role = Literal["input", "parameter", "buffer"]


def _with(x: Tensor, *specials: float) -> Tensor:
    """With these numbers at every other place."""
    places = x.view(-1)[::2]
    places.copy_(x.new_tensor(specials)[torch.arange(len(places)) % len(specials)])
    return x


def _masked(x: Tensor) -> Tensor:
    x.view(-1)[: x.shape[-1] if x.dim() else 1] = -torch.inf
    return x


# Each takes normal numbers in float64.
_Fill = Callable[[Tensor], Tensor]
ORDINARY: dict[str, _Fill] = {
    "normal": lambda x: x * 1.5,
    "positive": lambda x: x.abs() + 0.5,
    "index": lambda x: (x > 0).double(),
    "ones": torch.ones_like,
    "zeros": torch.zeros_like,
    "negative": lambda x: -x.abs() - 0.1,
    "ties": lambda x: x.round(),
}
EXTREME: dict[str, _Fill] = {
    "large": lambda x: x * 100,
    "huge": lambda x: x * 1e4,
    "shifted": lambda x: x + 1000,
    "tiny": lambda x: x * 1e-4,
    "special": lambda x: _with(x, torch.inf, -0.0, -torch.inf, torch.nan),
    "masked": _masked,
}


def _reordered(x: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def _inside(x: Tensor, step: int, offset: int) -> Tensor:
    """In a larger storage, whose other elements show if they are read."""
    storage = x.new_ones(offset + max(x.numel(), 1) * step)
    return storage.as_strided(x.shape, [s * step for s in x.stride()], offset).copy_(x)


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "transposed": lambda x: _reordered(x, list(reversed(range(x.dim())))),
    "channels_last": lambda x: _reordered(x, [0, *range(2, x.dim()), 1]) if x.dim() > 2 else x,
    "stepped": lambda x: _inside(x, 2, 0),
    "offset": lambda x: _inside(x, 1, 3),
    "expanded": lambda x: x[:1].clone().expand(x.shape) if x.dim() and len(x) else x,
}


@dataclass(frozen=True)
class Input:
    """A tensor that a graph is given, or holds as a weight."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    role: Role = "input"
    fill: str = "normal"
    layout: str = "contiguous"
    seed: int = 0
    numbers: tuple[float, ...] | None = field(default=None, repr=False)  # Those of a seed model.

    def fresh(self) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        x = torch.randn(self.shape, generator=generator, dtype=torch.float64)
        if self.numbers is not None and len(self.numbers) == x.numel() and self.fill == "normal":
            x = x.new_tensor(self.numbers).view(self.shape)
        else:
            x = (ORDINARY | EXTREME)[self.fill](x)
            if not (self.dtype.is_floating_point or self.dtype.is_complex):
                x = _whole(x * (2 if self.fill == "normal" else 1), self.dtype)
        return LAYOUTS[self.layout](x.to(self.dtype))

    def shared(self) -> Tensor:
        """A cached tensor, which the caller must not write to."""
        return _made(self)


_made = functools.lru_cache(512)(Input.fresh)


def _whole(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return x > 0
    bounds = torch.iinfo(dtype)
    x = x if bounds.min else x.abs()
    return x.nan_to_num(0).round().clamp(max(bounds.min, -(2**31) + 1), min(bounds.max, 2**31 - 1))
