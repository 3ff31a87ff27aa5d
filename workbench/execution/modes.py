"""The modes that a call of the user's starts under, for another thread or process to take on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from workbench import _torch
from workbench.execution.randomness import RandomState
from workbench.execution.scenario import Autocast, autocast_set, current_autocast


@dataclass(frozen=True)
class Modes:
    """All but the function and its arguments that decides what a call gives."""

    grad: bool
    inference: bool
    autocast: Autocast
    dtype: torch.dtype
    precision: _torch.Precision
    random: RandomState
    of_functions: list[Any]  # One of these modes holds the default device.

    @classmethod
    def current(cls) -> "Modes":
        own = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), current_autocast()
        shared = torch.get_default_dtype(), _torch.current_precision(), RandomState.current([])
        return cls(*own, *shared, _torch.function_modes())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Only for a child process: the generators and the default type stay as they are set."""
        torch.set_default_dtype(self.dtype)
        self.random.restore([])
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            autocast_set(self.autocast),
            _torch.precision_set(self.precision),
            _torch.function_modes_set(self.of_functions),
        ):
            yield
