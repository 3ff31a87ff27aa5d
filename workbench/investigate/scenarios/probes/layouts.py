"""The same numbers, laid out differently in memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from workbench.investigate.scenarios.probes.values import Variant
from workbench.tensors.values import facts_of, is_plain

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_variants(value: Tensor) -> Iterator[Variant]:
    if not is_plain(value) or not value.dim() or not value.numel():
        return
    # Not every dtype has the kernels that move elements about, and its bits do as well.
    is_lazy = value.is_conj() or value.is_neg()
    bits = value if is_lazy else value.view(_BITS.get(value.itemsize, value.dtype))
    for words, moved_bits in _layouts(bits):
        variant = moved_bits.view(value.dtype)
        moved = variant.storage_offset() != value.storage_offset()
        if moved or facts_of(variant).layout != facts_of(value).layout:
            yield words, variant


def _layouts(value: Tensor) -> Iterator[Variant]:
    yield "is contiguous", value.clone(memory_format=torch.contiguous_format)
    if value.dim() > 1:
        yield "is transposed in memory", value.mT.contiguous().mT
    if value.dim() in _CHANNELS_LAST:
        yield "is channels_last", value.clone(memory_format=_CHANNELS_LAST[value.dim()])
    # The gaps hold the tensor's own numbers in another order: a misread shows, and stays valid.
    filler = value.flatten().flip(0).view(value.shape)
    yield "is every other element of a larger tensor", torch.stack([filler, value], -1)[..., 1]
    yield "is the second half of a larger tensor", torch.stack([filler, value])[1]
    if value.dim() > 2:
        swapped = value.transpose(0, 1).contiguous().transpose(0, 1)
        yield "has its first two dims swapped in memory", swapped


def show_layout(new: Tensor, old: Tensor) -> str:
    if new.stride() == old.stride():
        return f"storage offset {new.storage_offset()}, not {old.storage_offset()}"
    return f"strides {new.stride()}, not {old.stride()}"
