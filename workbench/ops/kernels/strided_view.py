"""A strided nested view of a flat buffer, with the right gradient.

Torch's own derivative hands back the gradient's buffer as it is. That is wrong unless the gradient
happens to lie in memory just like the view, which it does not after a transpose, or with gaps. A
hook may read a nested gradient but not replace it, so one takes it and `_Buffer` delivers it.
"""

from typing import Any

import torch
from torch import Tensor


def strided_view(buffer: Tensor, sizes: Tensor, strides: Tensor, offsets: Tensor) -> Tensor:
    tables = (sizes, strides, offsets)
    if not (buffer.requires_grad and torch.is_grad_enabled()):
        return torch._nested_view_from_buffer(buffer, *tables)
    taken: list[Tensor | None] = []

    def take(grads: tuple[Tensor | None, ...]) -> tuple[None]:
        taken[:] = grads
        return (None,)

    view: Any = torch._nested_view_from_buffer(_Buffer.apply(buffer, tables, taken), *tables)
    view.grad_fn.register_prehook(take)
    return view


class _Buffer(torch.autograd.Function):
    """The buffer behind strided views, whose backward gathers their gradients."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, tables: tuple[Tensor, ...], taken: list[Any]) -> Tensor:
        ctx.tables, ctx.taken = tables, taken
        return buffer.view_as(buffer)

    @staticmethod
    def backward(ctx: Any, zeros: Tensor) -> tuple[Tensor, None, None]:
        grad = ctx.taken.pop() if ctx.taken else None
        if grad is None:
            return zeros, None, None
        every = torch.arange(len(zeros), device=zeros.device)
        components = zip(*(table.tolist() for table in ctx.tables), strict=True)
        places = torch.cat([every.as_strided(*component).flatten() for component in components])
        numbers = torch.cat([piece.flatten() for piece in grad.unbind()])
        return zeros.index_add(0, places, numbers), None, None
