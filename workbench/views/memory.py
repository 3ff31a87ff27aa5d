"""Why a view exists or does not, worked out from a shape and strides alone."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.lineage.changes import Side
from workbench.tensors.strides import Obstacle, resolve_shape, view_obstacles
from workbench.tensors.values import is_plain, leaves
from workbench.views import memory_picture

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten._unsafe_view.default, _aten.view_as.default, "view", "view_as")
_BOUNDARIES_TRIED = 64


@dataclass(frozen=True, repr=False)
class ViewExplanation:
    """The reasons why a shape and strides can or cannot be viewed as another shape.

    Elements are numbered in logical order. An address counts elements from the first one.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    target: tuple[int, ...]

    @cached_property
    def obstacles(self) -> list[Obstacle]:
        return view_obstacles(self.shape, self.strides, self.target)

    @property
    def possible(self) -> bool:
        return not self.obstacles

    @property
    def run_length(self) -> int:
        """How many elements in a row lie evenly spaced in storage."""
        breaks = view_obstacles(self.shape, self.strides, (math.prod(self.shape),))
        return math.prod(self.shape[breaks[-1].inner if breaks else 0 :])

    def address(self, element: int) -> int:
        found = 0
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            element, index = divmod(element, size)
            found += index * stride
        return found

    def _unit(self, dim: int) -> int:
        """How many elements one step along a dim of the new shape passes."""
        return math.prod(self.target[dim + 1 :])

    def _step(self, dim: int, element: int) -> int:
        return self.address(element + self._unit(dim)) - self.address(element)

    @cached_property
    def uneven_step(self) -> tuple[int, int] | None:
        """A dim of the new shape, and an element from which its step is unlike its first."""
        for dim in reversed(range(len(self.target))):
            unit, size = self._unit(dim), self.target[dim]
            for obstacle in reversed(self.obstacles):
                block = math.prod(self.shape[obstacle.inner :])
                for boundary in range(block, math.prod(self.shape), block)[:_BOUNDARIES_TRIED]:
                    for element in (boundary - unit, boundary - 1):
                        has_next = element >= 0 and element // unit % size < size - 1
                        if has_next and self._step(dim, element) != self._step(dim, 0):
                            return dim, element
        return None

    @property
    def headline(self) -> str:
        verb = "can" if self.possible else "cannot"
        return f"Shape {self.shape} with strides {self.strides} {verb} be viewed as {self.target}."

    @property
    def reasons(self) -> list[str]:
        if self.possible:
            return ["Each dim of the new shape moves through storage in equal steps."]
        lines = [f"{str(obstacle).capitalize()}." for obstacle in self.obstacles]
        if self.uneven_step:
            dim, element = self.uneven_step
            lines.append(
                f"A view has one stride for each dim, but new dim {dim} would have to step by "
                f"{self._step(dim, 0)} and also by {self._step(dim, element)}."
            )
        return [*lines, "Copy first: use reshape, or contiguous and then view."]

    def __repr__(self) -> str:
        return "\n".join([self.headline, *self.reasons])

    def _walks(self) -> list[memory_picture.Walk]:
        """The lines of the new shape that hold its first step and its uneven one."""
        long_dims = [dim for dim, size in enumerate(self.target) if size > 1]
        if not long_dims or (self.obstacles and not self.uneven_step):
            return []
        dim, element = self.uneven_step or (long_dims[-1], 0)
        unit, size = self._unit(dim), self.target[dim]
        at = element // unit % size
        walks = []
        for start in dict.fromkeys((0, element - at * unit)):
            kept = range(size) if size <= 8 else sorted({0, 1, at, at + 1})
            steps = [
                self._step(dim, start + a * unit) if b == a + 1 else None for a, b in pairwise(kept)
            ]
            elements = [start + index * unit for index in kept]
            walks.append(memory_picture.Walk(dim, elements, steps, self._step(dim, 0)))
        return walks

    def _intruder(self) -> int | None:
        """A later run's first element that lies between the first two runs, as after a permute."""
        if self.run_length == math.prod(self.shape):
            return None
        firsts = [math.prod(self.shape[d + 1 :]) for d, size in enumerate(self.shape) if size > 1]
        later = [element for element in firsts if element > self.run_length]
        nearest = min(later, key=self.address, default=None)
        is_between = nearest and self.address(nearest) < self.address(self.run_length)
        return nearest if is_between else None

    def _repr_html_(self) -> str:
        count = math.prod(self.shape)
        figure = ""
        if count:
            picture = memory_picture.MemoryPicture(
                count, self.run_length, self.address, self._walks(), self._intruder()
            )
            figure = picture.html()
        return memory_picture.framed(self.possible, self.headline, figure, self.reasons)


def explain_view(tensor: Tensor, shape: Sequence[int] | int) -> ViewExplanation:
    """Say, and in a notebook draw, why `tensor.view(shape)` works or cannot."""
    if not isinstance(tensor, Tensor) or not is_plain(tensor):
        raise WorkbenchError(
            f"explain_view needs an ordinary strided tensor, and this {type(tensor).__name__} "
            "is not one",
            "pass the dense tensor that you would call .view on",
        )
    try:
        sizes = [
            operator.index(size) for size in (shape if isinstance(shape, Sequence) else [shape])
        ]
    except TypeError:
        raise WorkbenchError(
            f"{shape!r:.60} is not a shape", "pass integers, as in (2, -1)"
        ) from None
    target = resolve_shape(sizes, tensor.numel())
    if target is None:
        raise WorkbenchError(
            f"shape {tuple(sizes)} cannot hold the tensor's {tensor.numel()} elements",
            "give sizes whose product is that number; one of them may be -1",
        )
    return ViewExplanation(tuple(tensor.shape), tensor.stride(), target)


def failed_view(side: Side, name: str) -> ViewExplanation | None:
    """The explanation for a node that is a view and raises because of strides."""
    node, node_run = side.program.nodes[name], side.run.steps.get(name) if side.run else None
    if node_run is None or node_run.error is None or node.target not in _VIEWS or not node.args:
        return None
    tensor, *rest = leaves(
        torch.fx.map_arg((node.args, node.kwargs), lambda source: node_run.inputs[source.name])
    )
    try:
        why = explain_view(tensor, rest[0].shape if rest and isinstance(rest[0], Tensor) else rest)
    except WorkbenchError:
        return None
    return None if why.possible else why
