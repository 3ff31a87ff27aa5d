"""Inductor's code generation by itself."""

import contextlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from workbench.errors import innermost_error, raise_if_ours
from workbench.integrations.inductor import internals

_MARGIN = 4096  # Elements.


def _with_margin(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    storage = torch.empty(max(span, 0) + _MARGIN, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, size, stride)


def padded_buffers(code: Any) -> contextlib.AbstractContextManager[Any]:
    """A CPU kernel that writes a little past its buffer then spoils no memory but its own."""
    names = getattr(getattr(code, "current_callable", None), "__globals__", {})
    return mock.patch.dict(names, {n: _with_margin for n in ("empty_strided_cpu",) if n in names})


def kernels_only(api: SimpleNamespace, config: Mapping[str, Any]) -> Callable[..., Any]:
    """A backend that lowers a graph and generates its code, with no pass before that."""

    def inductor(module: GraphModule, inputs: list[Any]) -> Any:
        for node in module.graph.nodes:  # These belong to the fake mode of a finished compile.
            node.meta = {}
        with (
            api.config.patch({**config, "use_post_grad_passes": False}),
            internals.graph_caches_off(api),
        ):
            try:
                code = api.compile_fx_inner(module, inputs, is_inference=True)
            except Exception as error:
                raise_if_ours(error)
                raise innermost_error(error) from None

        def call(*values: Any) -> Any:
            with padded_buffers(code):
                return code(list(values))

        return call

    return inductor
