"""Inductor's code generation by itself, and all of torch.compile, as backends for subgraphs."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from workbench.errors import deliberate, innermost_error, raise_if_ours
from workbench.graph.modules import copy_module, graph_modules
from workbench.graph.subgraph import DYNAMIC_DIMS
from workbench.integrations.inductor.compiled import Compiled
from workbench.integrations.inductor.fake_inputs import examples_for
from workbench.integrations.inductor.graph_records import GraphCall
from workbench.integrations.inductor.settings import (
    dynamo_restored,
    graph_caches_off,
    without_shape_history,
)
from workbench.recording.intercept import intercepted
from workbench.tensors.values import is_inexact

_MARGIN = 4096  # Elements.


def _with_margin(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    storage = torch.empty(max(span, 0) + _MARGIN, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, size, stride)


def padded_buffers(code: Any) -> contextlib.AbstractContextManager[Any]:
    """Pad the code's CPU buffers, so that a small overrun corrupts no other memory."""
    names = getattr(getattr(code, "current_callable", None), "__globals__", {})
    return mock.patch.dict(names, {n: _with_margin for n in ("empty_strided_cpu",) if n in names})


def kernels_only(api: SimpleNamespace, config: Mapping[str, Any]) -> Callable[..., Any]:
    """A backend that lowers a graph and generates its code, with no pass before that."""

    def inductor(module: GraphModule, inputs: list[Any]) -> Any:
        dims = [node.meta.get(DYNAMIC_DIMS) for node in module.graph.find_nodes(op="placeholder")]
        for _, each in graph_modules(module):
            for node in each.graph.nodes:  # These belong to the fake mode of a finished compile.
                node.meta = {}
        with (
            api.config.patch({**config, "use_post_grad_passes": False}),
            graph_caches_off(api),
            examples_for(api, module, inputs, dims) as examples,
        ):
            try:
                code = api.compile_fx_inner(module, examples, is_inference=True)
            except Exception as error:
                raise_if_ours(error)
                raise innermost_error(error) from None

        def call(*values: Any) -> Any:
            with padded_buffers(code):
                return code(list(values))

        return call

    return inductor


class _ReachedCodegen(Exception):
    """Every pass has run, and none has raised."""


def _without_codegen(api: SimpleNamespace, backend: Any) -> Callable[..., Any]:
    """A backend that stops before code generation, which is slow and needless if a pass raises."""

    def stop(*_: Any) -> None:
        raise deliberate(_ReachedCodegen())

    def passes_only(module: GraphModule, inputs: list[Any]) -> Any:
        eager = copy_module(module, lambda tensor: tensor)
        try:
            with intercepted(api.codegen, stop):
                return backend(module, inputs)
        except Exception as error:
            if isinstance(innermost_error(error), _ReachedCodegen):
                return eager.forward
            raise

    return passes_only


def whole_compiler(api: SimpleNamespace, real: GraphCall) -> Callable[..., Any]:
    """A backend that is Dynamo and all after it, with the settings and grad mode of a call."""
    graph = real.graph
    in_a_pass = graph.recorder is not None and graph.forward.frames[-1].error is not None
    backend = _without_codegen(api, graph.backend) if in_a_pass else graph.backend

    def as_given(value: Any, dims: Any) -> Any:
        if any(real.needs_grad) and is_inexact(value):
            value = value.requires_grad_().clone()  # A leaf may not be written to.
        for dim in dims or ():
            torch._dynamo.maybe_mark_dynamic(value, dim)
        return value

    def call(module: GraphModule, *values: Any) -> Any:
        dims = [node.meta.get(DYNAMIC_DIMS) for node in module.graph.find_nodes(op="placeholder")]
        compiled = Compiled(module.forward, backend, False, () in dims or None)
        with (
            graph.settings.restored(api),
            graph_caches_off(api),
            without_shape_history(api),
            dynamo_restored(api),
            torch.set_grad_enabled(real.grad),
        ):
            return compiled.privately(api)(*map(as_given, values, dims))

    return lambda module, _: functools.partial(call, module)
