"""Comparing layouts, for every value of a dynamic size."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from workbench.passes.support.meta import all_equal, equal, is_static

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def same_strides(a: Tensor, b: Tensor) -> bool:
    return all_equal(a.stride(), b.stride())


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Whether the elements lie alike. The stride of a dim of size 1 is never stepped along."""
    return _steps_as(a, b.stride())


def _steps_as(tensor: Tensor, strides: Sequence[Any]) -> bool:
    triples = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(equal(size, 1) or equal(a, b) for size, a, b in triples)


def _has_order(tensor: Tensor, order: Sequence[int]) -> bool:
    strides: list[Any] = [1] * tensor.dim()
    for outer, inner in reversed(list(itertools.pairwise(order))):
        strides[outer] = strides[inner] * tensor.shape[inner]
    return _steps_as(tensor, strides)


def is_contiguous(tensor: Tensor) -> bool:
    return _has_order(tensor, range(tensor.dim()))


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() in CHANNELS_LAST and _has_order(tensor, [0, *range(2, tensor.dim()), 1])


def is_ambiguous(tensor: Tensor) -> bool:
    """Whether a shape such as (N, C, 1, 1) makes channels-first and channels-last the same memory.

    Convolutions and the like then choose their result's order by the strides of the size-1 dims.
    """
    return tensor.dim() in CHANNELS_LAST and (
        equal(tensor.shape[1], 1) or all(equal(size, 1) for size in tensor.shape[2:])
    )


def can_view(tensor: Tensor, shape: Sequence[Any]) -> bool:
    """Whether the real kernel allows a view. The fake one wrongly merges across size-1 dims."""
    if is_contiguous(tensor):
        return True
    if not is_static(tensor) or not all(isinstance(size, int) for size in shape):
        return False
    try:
        torch.empty_strided(tensor.shape, tensor.stride(), device="meta").view(shape)
    except RuntimeError:
        return False
    return True


def may_overlap(tensor: Tensor) -> bool:
    """Whether two elements may lie at one address, as after `expand` or `unfold`."""
    dims = [
        (n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if not equal(n, 1)
    ]
    if not all(isinstance(number, int) for dim in dims for number in dim):
        return any(statically_known_true(step == 0) for _, step in dims)
    reach = 0
    for size, step in sorted(dims, key=lambda dim: dim[1]):
        if step <= reach:
            return True
        reach += (size - 1) * step
    return False
