"""Reading and working out `meta["val"]`. Nothing here adds a guard on a dynamic size."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._pytree import tree_leaves, tree_map_only


class CannotInfer(Exception):
    """The operator refuses these arguments, or one of them has no metadata."""


def require_meta(gm: GraphModule) -> None:
    nodes = [node for node in gm.graph.nodes if node.op != "output"]
    if nodes and not any("val" in node.meta for node in nodes):
        raise ValueError(
            'no node of this graph has meta["val"], which the pass needs for shapes and strides; '
            "get the graph from torch.export.export(model, args).module() or make_fx"
        )


def is_plain(value: Any) -> bool:
    """Whether sizes, strides and an offset say all there is to say about a tensor's layout."""
    return (
        type(value) in (Tensor, torch.nn.Parameter, FakeTensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def tensor_of(node: Any) -> Tensor | None:
    """The fake result of a node, if it is a plain tensor."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if is_plain(value) else None


def is_number(node: Node) -> bool:
    """Whether a node gives a size or another scalar."""
    kinds = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    return isinstance(node.meta.get("val"), kinds)


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for every input."""
    return statically_known_true(a == b)


def all_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def is_static(value: Tensor) -> bool:
    return all(isinstance(number, int) for number in (*value.shape, *value.stride()))


def _mode_for(values: Any) -> FakeTensorMode:
    """`make_fx` on real tensors gives each node a mode of its own, so one has to be chosen."""
    fakes = [leaf for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor)]
    modes = [fake.fake_mode for fake in sorted(fakes, key=is_static)]
    return modes[0] if modes else FakeTensorMode()


@contextlib.contextmanager
def _faking(mode: FakeTensorMode) -> Iterator[None]:
    no_guards = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, no_guards, enable_python_dispatcher(), torch.no_grad():
        yield


def fake_like(tensor: Tensor, mode: FakeTensorMode) -> Tensor:
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    with _faking(mode):
        extent = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        storage = torch.empty(max(extent, 0), dtype=tensor.dtype, device=tensor.device)
        return storage.as_strided(shape, strides, offset)


def fake_beside(tensor: Tensor, node: Node) -> Tensor:
    """A stand-in for a real tensor that can be used together with a node's value."""
    return fake_like(tensor, _mode_for(node.meta.get("val")))


def infer(target: Any, args: Any, kwargs: Any, values: Mapping[Node, Any] | None = None) -> Any:
    """The fake result of a call. `values` overrides the metadata of some nodes."""

    def value_of(node: Node) -> Any:
        return values[node] if values and node in values else node.meta["val"]

    def in_mode(tensor: Tensor) -> Tensor:
        return tensor if getattr(tensor, "fake_mode", None) is mode else fake_like(tensor, mode)

    try:
        given = torch.fx.map_arg((args, kwargs), value_of)
        mode = _mode_for(given)
        args, kwargs = tree_map_only(Tensor, in_mode, given)
        with _quietly(), _faking(mode):
            return target(*args, **kwargs)
    except Exception as error:  # Fake kernels raise all manner of exceptions.
        raise CannotInfer(f"{target}: {error}") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A refusal is an answer here, and FakeTensorMode would log it with a traceback."""
    logger = torch._subclasses.fake_tensor.log
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def set_value(node: Node, value: Any) -> None:
    node.meta["val"] = value
    if node.meta.pop("tensor_meta", None) is not None and isinstance(value, Tensor):
        with _faking(_mode_for(value)):
            node.meta["tensor_meta"] = _extract_tensor_metadata(value)
