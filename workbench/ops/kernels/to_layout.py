"""The kernels of `to_layout`.

A strided nested tensor is a flat buffer with a size, strides and an offset for each component. A
jagged one is a dense tensor of values, cut along one dim at `offsets`. Either can describe the
other's memory, so a conversion only works out the new description.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nested._internal.nested_tensor import (
    nested_view_from_values_offsets_lengths as jagged_view,
)

from workbench.ops.kernels.library import LIBRARY
from workbench.ops.kernels.strided_view import strided_view

_COPY_FIRST = "call .contiguous() on it first, which copies"


def _refuse(problem: str) -> NoReturn:
    raise ValueError(f"to_layout: {problem}")


def to_layout(nested: Tensor, layout: torch.layout, like: Tensor | None = None) -> Tensor:
    if not nested.is_nested or layout not in (torch.strided, torch.jagged):
        _refuse("give a nested tensor, and torch.strided or torch.jagged")
    if like is not None and not (layout == torch.jagged and isinstance(like, NestedTensor)):
        _refuse("`like` lends its offsets to a jagged result; give a jagged tensor, or none")
    with _autograd_restored():
        if isinstance(nested, NestedTensor):
            if layout == torch.jagged and like is None:
                return _same_jagged(nested)
            nested = _as_strided(nested)
        return _as_jagged(nested, like) if layout == torch.jagged else torch.ops.aten.alias(nested)


@contextlib.contextmanager
def _autograd_restored() -> Iterator[None]:
    """Let autograd follow the views that the kernel is made of.

    An `autograd.Function` cannot take or return a strided nested tensor, and a composite kernel
    would show in a graph as its parts. So the operator falls through autograd, reaches tracers
    whole, and switches autograd back on here, below them.
    """
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        if not torch.is_inference_mode_enabled():
            for key in (
                keys.AutogradFunctionality,
                keys.AutogradNestedTensor,
                keys.ADInplaceOrView,
            ):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def _same_jagged(jagged: NestedTensor) -> Tensor:
    description = (jagged._offsets, jagged._lengths, jagged._ragged_idx)
    extremes = (jagged._maybe_min_seqlen, jagged._maybe_max_seqlen)
    return jagged_view(jagged.values(), *description, *extremes)


def _spans(jagged: NestedTensor) -> tuple[list[int], list[int]]:
    """Where each component starts along the ragged dim, and its length."""
    if jagged._offsets.is_meta or is_fake(jagged._offsets):
        _refuse("fake and meta offsets hold no numbers; convert real tensors, outside of tracing")
    lengths = jagged._offsets.diff() if jagged._lengths is None else jagged._lengths
    return jagged._offsets[:-1].tolist(), lengths.tolist()


def _table(rows: list[Any]) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def _as_strided(jagged: NestedTensor) -> Tensor:
    values, dim = jagged.values(), jagged._ragged_idx - 1
    starts, lengths = _spans(jagged)
    if not starts:
        _refuse("a strided nested tensor with no component has no shape; keep this one jagged")
    for start, length in zip(starts, lengths, strict=True):
        if not 0 <= start <= start + length <= values.shape[dim]:
            _refuse(
                f"a component covers rows {start} to {start + length} of {values.shape[dim]}; "
                "check the offsets and lengths"
            )
    sizes = [[*values.shape[:dim], length, *values.shape[dim + 1 :]] for length in lengths]
    # Torch ignores the buffer's own storage offset, so offsets count from the storage's start.
    offsets = [values.storage_offset() + start * values.stride(dim) for start in starts]
    buffer = values.as_strided((values.untyped_storage().nbytes() // values.itemsize,), (1,), 0)
    tables = _table(sizes), _table([values.stride()] * len(sizes)), _table(offsets)
    return strided_view(buffer, *tables)


def _as_jagged(nested: Tensor, like: Any) -> Tensor:
    if nested.dim() < 2:
        _refuse("a jagged tensor needs components with at least one dim; add one with unsqueeze")
    sizes = nested._nested_tensor_size().tolist()
    strides = nested._nested_tensor_strides().tolist()
    starts = nested._nested_tensor_storage_offsets().tolist()
    dim = _ragged_dim(sizes, strides, like)
    lengths = [size[dim] for size in sizes]
    shape = [*sizes[0][:dim], sum(lengths), *sizes[0][dim + 1 :]]
    stride, start = _packing(sizes, strides, starts, dim)
    values = nested.values().as_strided(shape, stride, start)
    if like is None:
        offsets = _table([0, *itertools.accumulate(lengths)]).to(nested.device)
    else:
        offsets = like._offsets
        if like._lengths is not None or offsets.tolist() != [0, *itertools.accumulate(lengths)]:
            _refuse(
                f"the lengths are {lengths}, and those of `like` are {_spans(like)[1]}; "
                "give one with the same lengths and no gaps"
            )
    # Without the longest length, `to_padded_tensor` would pad to the sum of all lengths.
    return jagged_view(values, offsets, None, dim + 1, min(lengths), max(lengths))


def _ragged_dim(sizes: list[list[int]], strides: list[list[int]], like: Any) -> int:
    """Counted within a component."""
    ragged = [dim for dim, column in enumerate(zip(*sizes, strict=True)) if len(set(column)) > 1]
    if len(ragged) > 1:
        _refuse(
            f"dims {' and '.join(str(dim + 1) for dim in ragged)} are ragged, and a jagged tensor "
            "has one ragged dim; keep this one strided, or pad it"
        )
    if ragged:
        return ragged[0]
    size, stride = sizes[0], strides[0]
    if like is not None and like.dim() == len(size) + 1:
        return like._ragged_idx - 1
    # All components are alike. They can be joined along the dim that is outermost in memory.
    return max(range(len(size)), key=lambda dim: size[dim] * stride[dim])


def _packing(
    sizes: list[list[int]], strides: list[list[int]], starts: list[int], dim: int
) -> tuple[list[int], int]:
    """The strides and offset of one dense tensor that holds the components end to end."""
    filled = [index for index, size in enumerate(sizes) if 0 not in size]
    if not filled:
        return strides[0], 0
    longest = max(filled, key=lambda index: sizes[index][dim])
    stride = list(strides[longest])
    if sizes[longest][dim] == 1 and len(filled) > 1:  # The stride of a size-1 dim means nothing.
        stride[dim] = max(starts[filled[1]] - starts[filled[0]], 0)
    expected = starts[filled[0]]
    for index in filled:
        if any(
            n > 1 and a != b for n, a, b in zip(sizes[index], strides[index], stride, strict=True)
        ):
            _refuse(
                f"component {index} has strides {tuple(strides[index])} and component {longest} "
                f"has {tuple(stride)}, but jagged components share theirs; {_reorder(dim)}"
            )
        if starts[index] != expected:
            _refuse(
                f"component {index} starts at element {starts[index]}, not at {expected} where the "
                f"one before ends, and a jagged tensor has no gaps or overlaps; {_reorder(dim)}"
            )
        expected += sizes[index][dim] * stride[dim]
    return stride, starts[filled[0]]


def _reorder(dim: int) -> str:
    if dim == 0:
        return _COPY_FIRST
    return f"convert .transpose(1, {dim + 1}).contiguous(), which copies, and transpose that back"


def _from_jagged(_: type, op: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    return to_layout(*args, **kwargs)


for _key in ("NestedTensorCPU", "NestedTensorCUDA", "CompositeExplicitAutograd"):
    LIBRARY.impl("to_layout", to_layout, _key)
LIBRARY.impl("to_layout", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_torch_dispatch(
    "workbench::to_layout", NestedTensor, _from_jagged, lib=LIBRARY
)
