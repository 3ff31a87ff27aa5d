"""The parts of a nested tensor, read so that even one with wrong offsets can be shown."""

import torch
from torch import Tensor

from workbench import _torch

_MOST_SHOWN = 8


class Ragged(tuple[int, ...]):
    """A number for each component, such as its size along a dim."""

    def __repr__(self) -> str:
        more = ", …" if len(self) > _MOST_SHOWN else ""
        return f"[{', '.join(map(str, self[:_MOST_SHOWN]))}{more}]"


def is_jagged(tensor: Tensor) -> bool:
    return tensor.is_nested and tensor.layout == torch.jagged


def components(tensor: Tensor) -> list[Tensor]:
    """Like `unbind`, which raises where offsets leave the buffer."""
    if not is_jagged(tensor):
        return list(tensor.detach().unbind())
    values, offsets, lengths, dim = _torch.jagged_parts(tensor)
    if offsets.is_meta:  # As in the dummy that torch builds jagged tensors from.
        return []
    starts = offsets.tolist()
    ends = starts[1:] if lengths is None else (offsets[:-1] + lengths).tolist()
    spans = (slice(start, end) for start, end in zip(starts, ends, strict=False))
    return [values.detach()[(slice(None),) * (dim - 1) + (span,)] for span in spans]


def dense_parts(tensor: Tensor) -> list[Tensor]:
    return components(tensor) if tensor.is_nested else [tensor]


def ragged_shape(tensor: Tensor) -> tuple[int | Ragged, ...]:
    """The same for both layouts."""
    shapes = [part.shape for part in components(tensor)]
    dims = zip(*shapes, strict=True)
    return len(shapes), *(dim[0] if len(set(dim)) == 1 else Ragged(dim) for dim in dims)


def offsets_of(tensor: Tensor) -> Ragged:
    """Where the components start: in rows if jagged, and in elements if strided."""
    if is_jagged(tensor):
        return Ragged(() if tensor.is_meta else _torch.jagged_parts(tensor)[1].tolist())
    return Ragged(int(part.storage_offset()) for part in components(tensor))
