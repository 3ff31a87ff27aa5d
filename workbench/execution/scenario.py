"""Everything but the graph that decides what a run gives."""

import contextlib
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from workbench import _torch
from workbench.execution.conditions import working_conditions
from workbench.execution.hazards import using
from workbench.execution.randomness import SEED, RandomState, seeded
from workbench.graph.inputs import Inputs
from workbench.graph.program import Program

Autocast = tuple[tuple[str, torch.dtype], ...]  # For each type of device on which it is on.


def _autocast_kinds() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = dict.fromkeys(["cpu", "cuda", accelerator.type if accelerator else "cpu"])
    return [kind for kind in kinds if torch.amp.is_autocast_available(kind)]


def current_autocast() -> Autocast:
    kinds = filter(torch.is_autocast_enabled, _autocast_kinds())
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)


@contextlib.contextmanager
def autocast_set(autocast: Autocast) -> Iterator[None]:
    """Also undoes what a graph leaves switched on."""
    wanted = dict(autocast)
    with contextlib.ExitStack() as stack:
        for kind in _autocast_kinds():
            dtype = torch.get_autocast_dtype(kind)
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            stack.callback(torch.set_autocast_dtype, kind, dtype)
            torch.set_autocast_enabled(kind, kind in wanted)
            torch.set_autocast_dtype(kind, wanted.get(kind, dtype))
        if wanted:
            stack.callback(torch.clear_autocast_cache)
        yield


@dataclass(frozen=True)
class StatefulInputs(Inputs):
    """The inputs of a call that finds some attributes changed since the graph was traced."""

    state: Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Scenario:
    """The calls that a graph gets, and the device and modes in which it gets them."""

    calls: tuple[Inputs, ...]  # State is carried from each to the next. The last is judged.
    home: torch.device  # The model's own device.
    device: torch.device
    grad: bool = field(default_factory=torch.is_grad_enabled)  # For passes. Runs need none.
    autocast: Autocast = field(default_factory=current_autocast)
    random_start: int | RandomState | None = SEED
    precision: _torch.Precision | None = None  # That of a watched call. By default, full.
    gradients: bool = False  # Whether each graph also runs backward.
    # Of a graph whose outputs are gradients: whose each one is.
    gradients_of: tuple[str, ...] = ()
    device_is_asked_for: bool = False
    is_example: bool = True  # The graph's metadata describes these inputs.
    rehearses: bool = False  # The user did not ask for this run, so it must not assert on a GPU.
    # What each graph's collectives gave, for the runs that one rank makes by itself.
    received: MutableMapping[Program, list[Any]] = field(
        default_factory=WeakKeyDictionary, compare=False, repr=False
    )

    @property
    def inputs(self) -> Inputs:
        return self.calls[-1]

    @property
    def is_away(self) -> bool:
        """Whether real values are computed on another device than the model's."""
        return self.device != self.home and self.device.type != "meta"

    @property
    def product_epsilon(self) -> float:
        """That of convolutions and matrix products, where a flag lets them round like TF32."""
        is_coarse = self.precision and _torch.has_coarse_products(self.precision, self.device)
        return 2.0**-10 if is_coarse else 0.0

    @contextlib.contextmanager
    def entered(self, grad: bool = False) -> Iterator[None]:
        autocast = dict(self.autocast)
        if self.home.type in autocast and _torch.is_accelerator(self.device):
            autocast.setdefault(self.device.type, autocast[self.home.type])
        with (
            working_conditions(),
            using([self.device], self.rehearses),
            _torch.precision_set(self.precision),
            seeded([self.device], self.random_start),
            autocast_set(tuple(autocast.items())),
            torch.set_grad_enabled(grad),
            _torch.transforms_unwound(),
        ):
            yield
