"""The rule for when a view exists.

Leave out dims of size 1. Neighbouring dims form one run of evenly spaced elements when
`stride[i] == stride[i + 1] * size[i + 1]`. A view may split and merge dims within a run, so it
exists exactly when every boundary between runs is also a boundary between dims of the new shape.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul


@dataclass(frozen=True)
class Obstacle:
    """Two dims that the new shape would merge, and that are not one run."""

    outer: int
    inner: int
    needed: int
    actual: int

    def __str__(self) -> str:
        return (
            f"dims {self.outer} and {self.inner} cannot merge: "
            f"that needs stride[{self.outer}] == {self.needed}, and it is {self.actual}"
        )


def resolve_shape(requested: Sequence[int], elements: int) -> tuple[int, ...] | None:
    """The shape with its -1 filled in, or None if it cannot hold that many elements."""
    known = math.prod(size for size in requested if size != -1)
    free = list(requested).count(-1)
    if free > 1 or any(size < -1 for size in requested):
        return None
    if not free:
        return tuple(requested) if known == elements else None
    if not known or elements % known:
        return None
    return tuple(elements // known if size == -1 else size for size in requested)


def view_obstacles(
    shape: Sequence[int], strides: Sequence[int], target: Sequence[int]
) -> list[Obstacle]:
    """Empty if the view exists. `target` has as many elements as `shape`, and no -1."""
    if 0 in shape:
        return []
    boundaries = set(accumulate(target, mul))
    ahead = list(accumulate(shape, mul))
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    return [
        Obstacle(outer, inner, strides[inner] * shape[inner], strides[outer])
        for outer, inner in pairwise(dims)
        if strides[outer] != strides[inner] * shape[inner] and ahead[outer] not in boundaries
    ]
