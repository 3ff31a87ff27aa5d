"""add_(y, 1)  ->  add(y, 1)      mul_(select(y, 0, 2), 3)  ->  select_scatter(y, mul(...), 0, 2)"""

import functools
import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from workbench.passes.support.editing import erase_unused, finish, insert, replace, set_values
from workbench.passes.support.effects import Memory, aliased_inputs, is_random, written_inputs
from workbench.passes.support.meta import CannotInfer, all_equal, require_meta, tensor_of
from workbench.passes.support.operators import (
    arguments,
    aten,
    aten_name,
    first_input,
    graphs,
    has_tag,
)
from workbench.passes.support.relayout import STRICT_VIEWS, VIEWS, Relayout, misreports_strides
from workbench.passes.support.strides import is_contiguous, may_overlap, same_strides

_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
_STORAGE_CHANGING = frozenset(["resize_", "resize_as_", "set_", "as_strided_"])


def functionalize_inplace(gm: GraphModule) -> GraphModule:
    """Replace writes to intermediate tensors, and to views of them, with functional operators.

    Writes to inputs and attributes stay, since the caller sees them. So do random ones, and those
    to memory that a `reshape` or the like may or may not share.
    """
    require_meta(gm)
    for graph in graphs(gm):
        memory = Memory(graph)
        for node in [node for node in graph.nodes if _has_functional_form(node)]:
            target = tensor_of(first_input(node))
            if target is None or may_overlap(target) or memory.is_outside(node):
                continue
            operands = [t for t in map(tensor_of, node.all_input_nodes) if t is not None]
            if misreports_strides(node) and not all(map(is_contiguous, operands)):
                continue
            previous = node.prev
            try:
                if _functionalize(node, memory):
                    continue
            except CannotInfer:
                pass
            while node.prev is not previous:
                graph.erase_node(node.prev)
    return finish(gm)


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    """The operator with the same arguments and no trailing underscore."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments]

    name = op.overloadpacket.__name__
    plain = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if plain == name or not hasattr(aten, plain):
        return None
    overloads = [getattr(getattr(aten, plain), key) for key in getattr(aten, plain).overloads()]
    return next((form for form in overloads if signature(form) == signature(op)), None)


def _has_functional_form(node: Node) -> bool:
    return (
        isinstance(node.target, OpOverload)
        and aten_name(node) not in ("", *_STORAGE_CHANGING)
        and tensor_of(node) is not None
        and not is_random(node)
        and _functional_form(node.target) is not None
        and written_inputs(node) == [first_input(node)]
    )


def _functionalize(write: Node, memory: Memory) -> bool:
    target = first_input(write)
    earlier = [alias for alias in memory.aliases(target) if alias < write]
    live = [alias for alias in earlier if any(user > write for user in alias.users)]
    result = _compute(write)
    if result is None:
        return False

    if set(live) <= {target}:
        if has_tag(write, torch.Tag.inplace_view):
            if live:
                return False
            replace(write, result)
            return True
        relayout = Relayout(memory)
        if relayout.follow(dict.fromkeys([write, target], result.meta["val"]), after=write):
            set_values(relayout.values, but=[write, target])
            _redirect(write, {target: result, write: result})
            return True

    base = earlier[0]
    if tensor_of(base) is None or aliased_inputs(base) or not all(map(_is_view, earlier[1:])):
        return False
    if any(has_tag(node, torch.Tag.inplace_view) for node in (*earlier, write)):
        return False
    whole = _write_back(write, result, base)
    if whole is None:
        return False
    renewed = {base: whole}
    read_later = [*live, write] if write.users else live
    _redirect(write, {alias: _renew(alias, renewed, write) for alias in read_later})
    erase_unused(whole)
    return True


def _compute(write: Node) -> Node | None:
    """The value that a write leaves in its target."""
    target, wanted = first_input(write), write.meta["val"]
    if write.target is aten.copy_.default:  # aten.copy has no derivative.
        source = arguments(write)["src"]
        value = tensor_of(source)
        if value is None or value.device != wanted.device:
            return None
        if not all_equal(value.shape, wanted.shape):
            source = insert(write, aten.expand_as.default, source, target)
        result = insert(write, aten.clone.default, source)
    else:
        result = insert(write, _functional_form(write.target), *write.args, **write.kwargs)  # type: ignore[arg-type]
    if result.meta["val"].dtype != wanted.dtype:  # A write keeps the dtype of its target.
        result = insert(write, aten._to_copy.default, result, dtype=wanted.dtype)
    return result if all_equal(result.meta["val"].shape, wanted.shape) else None


def _is_view(node: Node) -> bool:
    """Whether a node is sure to share the memory of its first input."""
    if node.target is operator.getitem:
        return isinstance(first_input(node).meta.get("val"), (tuple, list))
    if aten_name(node) in VIEWS | STRICT_VIEWS:
        return node.target is not aten.view.dtype
    return aten_name(node).endswith("_") and written_inputs(node) == [first_input(node)]


def _write_back(write: Node, value: Node, base: Node) -> Node | None:
    """A copy of `base`, with its strides, that holds `value` in the place of the write's target."""
    view = first_input(write)
    while view is not base:
        parent = first_input(view)
        rest: list[Any] = list(arguments(view).values())[1:]
        if view.target in _SCATTERS:
            value = insert(write, _SCATTERS[view.target], parent, value, *rest)
        elif view.target in (aten.t.default, aten.transpose.int):
            value = insert(write, view.target, value, *rest)
        elif view.target is aten.permute.default:
            order = [dim % len(rest[0]) for dim in rest[0]]
            value = insert(
                write, aten.permute.default, value, [order.index(d) for d in sorted(order)]
            )
        elif aten_name(view) in STRICT_VIEWS | {"squeeze", "unsqueeze"}:
            value = insert(write, aten.reshape_as.default, value, parent)
        elif aten_name(view) != "alias" and not written_inputs(view):
            return None
        view = parent
    was = base.meta["val"]
    is_scatter = value.target in _SCATTERS.values() and first_input(value) is base
    if not is_scatter:
        if not was.dim():
            return None
        value = insert(write, aten.slice_scatter.default, base, value)
    return value if same_strides(value.meta["val"], was) else None


def _renew(alias: Node, renewed: dict[Node, Node], before: Node) -> Node:
    """Take the same view of the new base."""
    if alias not in renewed:
        source = first_input(alias)
        parent = _renew(source, renewed, before)
        if written_inputs(alias):
            renewed[alias] = parent
        else:
            with alias.graph.inserting_before(before):
                renewed[alias] = alias.graph.node_copy(
                    alias, lambda n: parent if n is source else n
                )
    return renewed[alias]


def _redirect(write: Node, replacements: dict[Node, Node]) -> None:
    """Have everything after a write read the new values, and erase it."""
    for old, new in replacements.items():
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user > write)
    sources = write.all_input_nodes
    write.graph.erase_node(write)
    erase_unused(*sources, *replacements, *replacements.values())
