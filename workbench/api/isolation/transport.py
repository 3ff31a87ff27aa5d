"""Pickling what plain pickle cannot: operators, graphs, and passes from a notebook's cells."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.tensors.values import is_plain

_KEPT_META = ("stack_trace", "nn_module_stack")
_MARKS = (int, float, str, set)  # Attributes of a tensor that travel, as `mark_dynamic` sets.


class _Name(str):
    """A node among the arguments of another."""


def _operator(*path: str) -> Any:
    return functools.reduce(getattr, path, torch.ops)


def _storage(data: Any, device: torch.device) -> torch.UntypedStorage:
    return torch.tensor(data, dtype=torch.uint8).to(device).untyped_storage()


def _tensor(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Any,
    strides: Any,
    *flags: bool,
) -> torch.Tensor:
    is_conj, is_neg, requires_grad, is_weight = flags
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(
        storage, offset, shape, strides
    )
    tensor = _torch.with_flags(tensor, is_conj, is_neg)
    return (
        torch.nn.Parameter(tensor, requires_grad)
        if is_weight
        else tensor.requires_grad_(requires_grad)
    )


def _complete(tensor: torch.Tensor, state: tuple[torch.Tensor | None, dict[str, Any]]) -> None:
    grad, marks = state
    vars(tensor).update(marks)
    if grad is not None:
        if grad.dtype != tensor.dtype:
            tensor.grad_dtype = grad.dtype
        tensor.grad = grad


def _program(data: bytes) -> ExportedProgram:
    return torch.export.load(io.BytesIO(data))


def _graph_module(state: dict[str, Any], rows: list[Any], codegen: Any) -> GraphModule:
    graph, nodes = Graph(), dict[str, Node]()

    def linked(item: Any) -> Any:
        return nodes[item] if isinstance(item, _Name) else item

    for name, op, target, arguments, meta in rows:
        args, kwargs = torch.fx.node.map_aggregate(arguments, linked)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].meta.update(meta)
    graph.set_codegen(codegen)
    module = GraphModule(torch.nn.Module(), Graph())
    vars(module).update(state)
    module.graph = graph
    return module


def _graph_module_parts(module: GraphModule) -> tuple[Any, ...]:
    """The arguments of `_graph_module`. Torch's own pickling retraces, which changes the graph."""
    rows = [
        (
            node.name,
            node.op,
            node.target,
            torch.fx.map_arg((node.args, node.kwargs), lambda source: _Name(source.name)),
            {key: node.meta[key] for key in _KEPT_META if key in node.meta},
        )
        for node in module.graph.nodes
    ]
    state = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) or name in ("_parameters", "_buffers", "_modules")
    }
    return state, rows, _torch.codegen_of(module.graph)


class _Pickler(cloudpickle.Pickler):
    """A pickler that knows operators, graphs and shared storage."""

    def reducer_override(self, value: Any) -> Any:
        if (path := _torch.operator_path(value)) is not None:
            return _operator, path
        if isinstance(value, GraphModule):
            return _graph_module, _graph_module_parts(value)
        if isinstance(value, ExportedProgram):
            data = io.BytesIO()
            torch.export.save(value, data)
            return _program, (data.getvalue(),)
        if isinstance(value, torch.Tensor) and is_plain(value) and not value.is_meta:
            # Torch pickles a storage anew with each tensor, which separates views.
            form = value.dtype, value.storage_offset(), value.shape, value.stride()
            flags = value.is_conj(), value.is_neg(), value.requires_grad
            is_weight = isinstance(value, torch.nn.Parameter)
            marks = {k: v for k, v in vars(value).items() if isinstance(v, _MARKS)}
            grad = value.grad if value.is_leaf else None
            arguments = value.untyped_storage(), *form, *flags, is_weight
            return _tensor, arguments, (grad, marks), None, None, _complete
        if isinstance(value, torch.UntypedStorage):
            flat = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
            return _storage, (flat.to("cpu", copy=True).numpy(), value.device)
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            return value.detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def dumps(value: Any, handle_of: Callable[[Any], Any] = lambda _: None) -> bytes:
    """An object for which `handle_of` gives a handle stays behind, and the handle travels."""
    data = io.BytesIO()
    pickler = type("Pickler", (_Pickler,), {"persistent_id": staticmethod(handle_of)})
    pickler(data).dump(value)
    return data.getvalue()


def loads(data: bytes, object_of: Callable[[Any], Any] = lambda _: None) -> Any:
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(object_of)})
    return unpickler(io.BytesIO(data)).load()
