"""One seed for every run, and the user's generators left as they were."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench import _torch
from workbench.execution.hazards import LOST

SEED = 20_240_229


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """The default generators that work on these devices can draw from."""
    in_use = list(devices)
    if torch.cuda.is_initialized():
        in_use.append(torch.device("cuda"))
    kinds = {d.type: d for d in in_use if _torch.is_accelerator(d) and d.type not in LOST}
    found = (generator for d in kinds.values() for generator in _torch.default_generators(d))
    return [torch.default_generator, *found]


def state_of(sources: list[torch.Generator]) -> int:
    """A digest that changes whenever a number is drawn."""
    return hash(tuple(source.get_state().numpy().tobytes() for source in sources))


@dataclass(frozen=True)
class RandomState:
    """The state of torch's, Python's and NumPy's generators."""

    of_torch: tuple[torch.Tensor, ...]
    of_python: Any
    of_numpy: Any

    @classmethod
    def current(cls, devices: Iterable[torch.device], only_torch: bool = False) -> "RandomState":
        """A graph draws from torch's alone, and another thread may be drawing from the others."""
        states = tuple(source.get_state() for source in generators(devices))
        if only_torch:
            return cls(states, None, None)
        return cls(states, random.getstate(), np.random.get_state())

    def restore(self, devices: Iterable[torch.device]) -> None:
        # A GPU may have been started or lost since.
        for source, state in zip(generators(devices), self.of_torch, strict=False):
            source.set_state(state)
        if self.of_python is not None:
            random.setstate(self.of_python)
            np.random.set_state(self.of_numpy)


@contextlib.contextmanager
def seeded(
    devices: Iterable[torch.device] = (), start: int | RandomState | None = SEED
) -> Iterator[None]:
    """Draw from a seed or from a saved state, and put the generators back afterwards.

    None is for work that draws nothing, and leaves them alone.
    """
    if start is None:
        yield
        return
    devices = list(devices)
    only_torch = isinstance(start, RandomState) and start.of_python is None
    saved = RandomState.current(devices, only_torch)
    try:
        if isinstance(start, RandomState):
            start.restore(devices)
        else:
            for source in generators(devices):
                source.manual_seed(start)
            random.seed(start)
            np.random.seed(start)
        yield
    finally:
        saved.restore(devices)
