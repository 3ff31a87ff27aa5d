"""Example models are the same on every call."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Draw from seed 0, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
