"""Trying a kernel on the CPU first, where a bad index raises and does not end the GPU's context."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench._torch import pytree
from workbench.errors import NotTried, called_by_foreign_code, raise_if_ours
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_inexact, is_plain, tensors_in

aten = torch.ops.aten

# These assert on real numbers or booleans, as do random operators on their parameters.
_CHECK_VALUES = {aten._assert_async, aten.binary_cross_entropy, aten.masked_scatter_}
_CHECK_VALUES |= {aten.masked_scatter, aten._functional_assert_async}
_TAKE_ANY_INTEGER = {aten._to_copy, aten.copy_, aten._local_scalar_dense, aten.cat, aten.equal}
_TAKE_ANY_INTEGER |= {aten.set_}


def _may_assert(operator: Any, tensors: list[Tensor]) -> bool:
    if (
        operator.overloadpacket in _CHECK_VALUES
        or torch.Tag.nondeterministic_seeded in operator.tags
    ):
        return True
    if operator.is_view or torch.Tag.pointwise in operator.tags:
        return False
    has_integers = any(not is_inexact(t) and t.dtype != torch.bool for t in tensors)
    return has_integers and operator.overloadpacket not in _TAKE_ANY_INTEGER


def _rehearse(operator: Any, args: Any, kwargs: Any) -> None:
    copy = Copier(lambda data: data.to("cpu", copy=True))

    def on_cpu(item: Any) -> Any:
        if isinstance(item, Tensor):
            return copy(item.detach())
        if isinstance(item, torch.Generator):
            return torch.Generator()
        return torch.device("cpu") if isinstance(item, torch.device) else item

    args, kwargs = pytree.tree_map(on_cpu, (args, kwargs))
    with torch.random.fork_rng(devices=[]):
        operator(*args, **kwargs)


class Rehearsal(_torch.TorchDispatchMode):
    """A mode in which each call that could assert on an accelerator runs on the CPU first.

    It sees the calls themselves, so it does not matter how a model computes its indices.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` compiles its branches, which any other mode would prevent.

    @called_by_foreign_code
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, _torch.HigherOrderOperator):
            return func(*(self._watched(a) if callable(a) else a for a in args), **kwargs)
        tensors = tensors_in([args, kwargs])
        on_device = [t for t in tensors if _torch.is_accelerator(t.device)]
        if not on_device or not all(map(is_plain, tensors)):
            return func(*args, **kwargs)
        if _may_assert(func, tensors):
            try:
                _rehearse(func, args, kwargs)
            except NotImplementedError as error:
                raise_if_ours(error)
                if func.namespace != "aten" and not _torch.has_python_kernel(func):
                    raise NotTried(f"cannot be tried safely: {func} has no CPU kernel") from None
        if func.namespace == "aten" or not _torch.has_python_kernel(func):
            return func(*args, **kwargs)
        with self:  # A kernel that is written in Python calls other operators.
            return _torch.call_kernel(func, on_device[0].device, args, kwargs)

    def _watched(self, body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(body, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return body(*args, **kwargs)

        return call
