"""One seed for every run, and the user's generators left as they were."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

SEED = 20_240_229


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """The default generators that work on these devices can draw from."""
    if any(device.type == "cuda" for device in devices):
        torch.cuda.init()
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


def state_of(sources: list[torch.Generator]) -> int:
    """A digest that changes whenever a number is drawn."""
    return hash(tuple(tuple(source.get_state().view(torch.int64).tolist()) for source in sources))


@contextlib.contextmanager
def seeded(devices: Iterable[torch.device] = (), seed: int = SEED) -> Iterator[None]:
    sources = generators(devices)
    states = [source.get_state() for source in sources]
    python_state = random.getstate()
    numpy: Any = sys.modules.get("numpy")
    numpy_state = numpy.random.get_state() if numpy else None
    try:
        for source in sources:
            source.manual_seed(seed)
        random.seed(seed)
        if numpy:
            numpy.random.seed(seed)
        yield
    finally:
        for source, state in zip(sources, states, strict=True):
            source.set_state(state)
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
