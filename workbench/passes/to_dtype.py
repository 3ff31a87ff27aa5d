"""linear(x, w)  ->  linear(x.half(), w_float16).float()"""

import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from workbench.passes.support.editing import (
    dropping_unread_attributes,
    erase_unused,
    finish,
    insert_attribute,
    insert_known,
)
from workbench.passes.support.effects import Memory, aliased_inputs, is_random, written_inputs
from workbench.passes.support.meta import fake_beside, infer, is_plain, require_meta, set_value
from workbench.passes.support.operators import (
    aten,
    aten_name,
    attribute,
    bodies,
    is_metadata_check,
    operator_of,
)

FULL = torch.float32

_MIN_SNR = {torch.float16: 40.0, torch.bfloat16: 20.0}  # Noise of about ten epsilons.
# Arguments that become elements of the result, such as the fill of a mask.
_ELEMENTS = frozenset(
    ["value", "fill_value", "s", "min", "max", "min_val", "max_val", "nan", "posinf", "neginf"]
)
_Dtypes = list[torch.dtype | None]  # Of each leaf of a result.


def to_dtype(dtype: torch.dtype, keep: Iterable[str] = ()) -> "ToDtype":
    """A pass that computes in float16 or bfloat16 what a graph computes in float32.

    Inputs and outputs keep their types. The pass is lossy: the outputs must keep 40 dB in float16
    and 20 dB in bfloat16, unless `wb.lossy` gives another bound.

    Args:
        dtype: `torch.float16` or `torch.bfloat16`.
        keep: What stays in float32: names of nodes, and paths of modules such as "layers.0.norm".
    """
    if not isinstance(dtype, torch.dtype) or dtype not in _MIN_SNR:
        raise ValueError(f"dtype is {dtype!r:.60}; give torch.float16 or torch.bfloat16")
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    for wrong in (name for name in names if not isinstance(name, str)):
        raise ValueError(f"keep holds a {type(wrong).__name__}; give names of nodes or modules")
    return ToDtype(dtype, names)


@dataclass(frozen=True)
class ToDtype:
    """The pass that `to_dtype` makes."""

    dtype: torch.dtype
    keep: tuple[str, ...] = ()
    __name__: ClassVar[str] = "to_dtype"

    @property
    def min_snr(self) -> float:
        return _MIN_SNR[self.dtype]

    def __repr__(self) -> str:
        keep = f", keep={list(self.keep)}" if self.keep else ""
        return f"to_dtype({self.dtype}{keep})"

    def keeping(self, names: Iterable[str]) -> "ToDtype":
        """The same pass, with these nodes or modules in float32 too."""
        return replace(self, keep=tuple(dict.fromkeys([*self.keep, *names])))

    def __call__(self, gm: GraphModule) -> GraphModule:
        self.rewrite(gm, {}, with_meta=True)
        return finish(gm)

    def rewrite(self, gm: GraphModule, memo: dict[Hashable, Any], with_meta: bool) -> None:
        """Edit the graph. A search for `keep` leaves out metadata, and shares one `memo`."""
        require_meta(gm)
        modules, keep = dict(_with_bodies(gm, "")), set(self.keep)
        names = {n: _names(prefix, n) for m, prefix in modules.items() for n in m.graph.nodes}
        if unknown := sorted(keep.difference(*names.values())):
            raise ValueError(
                f"the graph has no node or module {unknown[0]!r} to keep; "
                "give names from the index or the column `module` of stage.nodes"
            )
        kept = {node for node, own in names.items() if not keep.isdisjoint(own)}
        for module, prefix in modules.items():
            with dropping_unread_attributes(module):
                _Rewrite(module, prefix, self.dtype, memo, with_meta).run(kept)


def _with_bodies(gm: GraphModule, prefix: str) -> Iterator[tuple[GraphModule, str]]:
    yield gm, prefix
    called = {body for node in gm.graph.nodes for body in bodies(node)}
    for name, child in gm.named_children():
        if isinstance(child, GraphModule) and child in called:
            yield from _with_bodies(child, f"{prefix}{name}.")


def _names(prefix: str, node: Node) -> set[str]:
    """Those under which `keep` may list a node: its own, and those of the modules around it."""
    paths = [path.split(".") for path, *_ in (node.meta.get("nn_module_stack") or {}).values()]
    around = {".".join(parts[: end + 1]) for parts in paths for end in range(len(parts))}
    return {prefix + node.name} | around - {""}


def _dtypes(value: Any) -> _Dtypes:
    return [leaf.dtype if isinstance(leaf, Tensor) else None for leaf in tree_leaves(value)]


class _Rewrite:
    """The rewrite of one graph, node by node.

    A view computes nothing. Where a reader needs it in another dtype, its base is cast and the
    view is made again, which keeps strides and aliases and lets a weight be cast ahead of time.
    Memory that is written to stays in float32.
    """

    def __init__(
        self,
        gm: GraphModule,
        prefix: str,
        dtype: torch.dtype,
        memo: dict[Hashable, Any],
        with_meta: bool,
    ) -> None:
        self._graph, self._dtype, self._memo, self._with_meta = gm.graph, dtype, memo, with_meta
        self._prefix = prefix  # Each body names its attributes for itself.
        self._now = {node: _dtypes(node.meta.get("val")) for node in gm.graph.nodes}
        self._full = {node for node, dtypes in self._now.items() if FULL in dtypes}
        memory = Memory(gm.graph)
        self._written = set(filter(memory.is_written, self._full))
        self._views = {node for node in self._full - self._written if self._is_view(node)}
        self._casts: dict[tuple[Hashable, torch.dtype], Node] = {}

    def _is_view(self, node: Node) -> bool:
        if not (node.args and isinstance(base := node.args[0], Node) and base in self._full):
            return False
        if node.target is operator.getitem:
            return self._is_view(base)
        op, others = operator_of(node), tree_leaves((node.args[1:], node.kwargs))
        return (
            op is not None
            and op.is_view
            and aten_name(node) not in ("", "as_strided", "to")
            and not any(isinstance(each, torch.dtype) for each in others)
            and self._full.isdisjoint(node.all_input_nodes[1:])
        )

    def run(self, kept: set[Node]) -> None:
        nodes = list(self._graph.nodes)
        read = [n for n in nodes if n.users and (n in self._views or n.op == "get_attr")]
        for node in nodes:
            if node in self._views or node.target is operator.getitem:
                self._follow(node)
            elif is_metadata_check(node):
                self._assert_as_it_is(node)
            elif aten_name(node).startswith("sym_"):
                continue
            elif node in kept or not self._lower(node):
                self._read_in(FULL, node)
            if node in self._written and self._now[node] == [self._dtype]:
                wide = self._in(FULL, node, node.next)
                node.replace_all_uses_with(wide, partial(operator.is_not, wide))
                self._full.add(wide)
                self._written.add(wide)
        erase_unused(*read)

    def _follow(self, node: Node) -> None:
        base, *rest = node.args
        if node not in self._full or not isinstance(base, Node):
            return
        now = self._now[base]
        if node.target is operator.getitem and len(self._now[node]) == 1:
            self._set(node, [now[rest[0]]])  # type: ignore[index]
        elif node in self._views:
            self._set(node, now[:1] * len(self._now[node]))

    def _assert_as_it_is(self, node: Node) -> None:
        tensor: Any = node.args[0]
        if tensor in self._full:
            node.args, node.kwargs = _retyped(node, self._now[tensor][0])

    def _lower(self, node: Node) -> bool:
        """Give a node its form in the narrow dtype. Returns whether it has one."""
        op, involved = operator_of(node), [node, *node.all_input_nodes]
        values = tree_leaves([each.meta.get("val") for each in involved if each.op != "output"])
        tensors = [value for value in values if isinstance(value, Tensor)]
        if (
            op is None
            or op.namespace != "aten"
            or self._full.isdisjoint(involved)
            or any(each in self._now and "val" not in each.meta for each in involved)
            or not all(map(is_plain, tensors))
            or any(t.dtype.itemsize >= 8 and t.dtype != torch.int64 for t in tensors)
            or (op.is_view and aten_name(node) != "to")
            or is_random(node)
            or written_inputs(node)
            or (node in self._written and aliased_inputs(node))
        ):
            return False
        args, kwargs = _retyped(node, self._dtype)
        if (dtypes := self._tried(node, args, kwargs)) is None:
            return False
        node.args, node.kwargs = args, kwargs
        self._read_in(self._dtype, node)
        self._set(node, dtypes)
        return True

    def _tried(self, node: Node, args: Any, kwargs: Any) -> _Dtypes | None:
        """The dtypes that a real call gives. Fake tensors do not know which kernels exist."""

        def form(source: Node) -> object:
            value = source.meta["val"]
            if not isinstance(value, Tensor):
                return type(value)
            return self._dtype if source in self._full else value.dtype, value.dim(), value.device

        def example(source: Node) -> Any:
            value = source.meta["val"]
            if not isinstance(value, Tensor):
                return _example_size(value)
            dtype = self._dtype if source in self._full else value.dtype
            shape = [_example_size(size) for size in value.shape]
            return torch.full(shape, dtype.is_floating_point, dtype=dtype, device=value.device)

        def kind(literal: Any) -> object:
            return literal if isinstance(literal, bool | str | torch.dtype) else type(literal)

        given = tree_leaves((args, kwargs))
        forms = (form(each) if isinstance(each, Node) else kind(each) for each in given)
        key = node.target, self._dtype, tuple(self._now[node]), *forms
        if key not in self._memo:
            args, kwargs = torch.fx.map_arg((args, kwargs), example)
            try:
                self._memo[key] = _dtypes(node.target(*args, **kwargs))  # type: ignore[operator]
            except (RuntimeError, IndexError, ValueError, TypeError):
                self._memo[key] = None
        return self._memo[key]

    def _set(self, node: Node, dtypes: _Dtypes) -> None:
        if self._with_meta and dtypes != self._now.get(node):
            set_value(node, infer(node.target, node.args, node.kwargs))
        self._now[node] = dtypes

    def _read_in(self, dtype: torch.dtype, reader: Node) -> None:
        for source in reader.all_input_nodes:
            if source in self._full and (cast := self._in(dtype, source, reader)) is not source:
                reader.replace_input_with(source, cast)

    def _in(self, dtype: torch.dtype, node: Node, reader: Node) -> Node:
        """A node with this one's value in a dtype, ready before `reader`."""
        if set(self._now[node]) == {dtype} or (
            len(self._now[node]) > 1 and node not in self._views
        ):
            return node
        if node in self._written:  # It may have changed since the last cast.
            return self._added(reader, node, dtype, aten._to_copy.default, node, dtype=dtype)
        key = id(attribute(node)) if node.op == "get_attr" else node
        if (key, dtype) not in self._casts:
            self._casts[key, dtype] = self._cast(dtype, node, reader)
        return self._casts[key, dtype]

    def _cast(self, dtype: torch.dtype, node: Node, reader: Node) -> Node:
        if node in self._views:
            base = self._in(dtype, node.args[0], reader)  # type: ignore[arg-type]
            return self._added(
                reader, node, dtype, node.target, base, *node.args[1:], **node.kwargs
            )
        if node.op != "get_attr":
            return self._added(reader, node, dtype, aten._to_copy.default, node, dtype=dtype)
        weight = attribute(node)
        if (key := (f"{self._prefix}{node.target}", dtype)) not in self._memo:
            narrow = weight.detach().to(dtype)
            is_trained = isinstance(weight, nn.Parameter)
            self._memo[key] = nn.Parameter(narrow, weight.requires_grad) if is_trained else narrow
        name = f"{str(node.target).replace('.', '_')}_{str(dtype).removeprefix('torch.')}"
        value = fake_beside(self._memo[key], node) if self._with_meta else node.meta["val"]
        stored = insert_attribute(reader, name, self._memo[key], value)
        self._now[stored] = [dtype]
        return stored

    def _added(
        self, reader: Node, like: Node, to: torch.dtype, target: Any, /, *args: Any, **kwargs: Any
    ) -> Node:
        """A call that gives the value of `like` in another dtype."""
        # A cast down is the reader's doing, and so is its overflow.
        place = like if reader.op == "output" else reader
        node = insert_known(place, like.meta["val"], target, *args, **kwargs)
        reader.prepend(node)
        self._set(node, [to] * len(self._now[like]))
        return node


def _example_size(value: Any) -> Any:
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return 2 if value.node.hint is None else value.node.hint


def _retyped(node: Node, dtype: Any) -> tuple[Any, dict[str, Any]]:
    """A node's arguments with `dtype` for float32, and fills within its range."""
    op, limit = operator_of(node), torch.finfo(dtype).max
    assert op is not None

    def retyped(name: str, value: Any) -> Any:
        is_element = name in _ELEMENTS or aten_name(node) == "where"
        if is_element and type(value) in (int, float) and limit < abs(value) < torch.inf:
            return limit if value > 0 else -limit
        return dtype if value is FULL else value

    names = (argument.name for argument in op._schema.arguments)
    args = tuple(retyped(name, value) for name, value in zip(names, node.args, strict=False))
    return args, {name: retyped(name, value) for name, value in node.kwargs.items()}
