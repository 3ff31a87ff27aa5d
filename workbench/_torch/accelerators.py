"""Accelerators. Not every backend implements all of `torch.accelerator`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


@functools.cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


@functools.cache
def _way_to_wait(device: torch.device) -> Callable[[], object]:
    ways = (
        lambda: torch.accelerator.synchronize(device),
        lambda: torch.get_device_module(device).synchronize(device.index),
    )
    for way in ways:
        with contextlib.suppress(RuntimeError, AttributeError, TypeError):
            way()
            return way
    return lambda: torch.ones((), device=device).item()


def synchronize(device: torch.device) -> None:
    """Wait for a device's kernels, and raise what they left behind."""
    _way_to_wait(device)()


def free_device_bytes(device: torch.device) -> int | None:
    """None for a backend that does not tell."""
    with contextlib.suppress(RuntimeError, AttributeError):
        return torch.accelerator.get_memory_info(device)[0]
    with contextlib.suppress(RuntimeError, AttributeError):
        return torch.get_device_module(device).mem_get_info(device)[0]
    return None


class _ModuleGenerator:
    """The default generator of a backend that offers it only through its module's functions."""

    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        self.get_state = functools.partial(module.get_rng_state, device)
        self.set_state = lambda state: module.set_rng_state(state, device)
        self.manual_seed = getattr(module, "manual_seed", None) or module.manual_seed_all


def default_generators(device: torch.device) -> list[Any]:
    """Those of an accelerator's type. `torch.accelerator` can read them, and cannot seed them."""
    module = torch.get_device_module(device)
    if hasattr(module, "default_generators"):
        module.init()
        return list(module.default_generators)
    return [_ModuleGenerator(device)] if hasattr(module, "get_rng_state") else []


@contextlib.contextmanager
def accelerator_hidden(kind: str) -> Iterator[None]:
    """Tracing saves the random state of any available GPU, which raises once that is unusable."""
    with mock.patch.object(torch.get_device_module(kind), "is_available", lambda: False):
        yield
