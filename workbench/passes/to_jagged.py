"""linear(x, w), x strided  ->  to_layout(linear(to_layout(x, jagged), w), strided)

The graph still takes and returns strided nested tensors. Inside, each operator runs on jagged ones
if it can. Conversions copy nothing, so the rest stay as they are, between two conversions.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.ops import to_layout
from workbench.passes.support.editing import finish, insert_known
from workbench.passes.support.meta import require_meta
from workbench.passes.support.operators import arguments, aten_name, has_tag

# Besides the pointwise ones, these mean the same in both layouts, where both have them.
_SAME_MEANING = frozenset(
    """
    linear embedding native_layer_norm _softmax native_dropout sum clone detach _to_copy
    view transpose unsqueeze squeeze chunk split_with_sizes cat
    """.split()  # noqa: SIM905
)


def to_jagged(gm: GraphModule) -> GraphModule:
    """Run a graph's strided nested operators in the jagged layout."""
    require_meta(gm)
    rewriter = _Rewriter()
    for node in list(gm.graph.nodes):
        rewriter.visit(node)
    return finish(gm)


def _is_strided_nested(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_nested and value.layout == torch.strided


def _value(node: Node) -> Any:
    return node.meta.get("val")


class _Rewriter:
    """The rewrite of one graph's strided nested tensors to jagged ones."""

    def __init__(self) -> None:
        self._was_strided: dict[Node, Any] = {}  # Nodes now jagged, and their old values.
        self._conversions: dict[tuple[Node, Any], Node] = {}

    def visit(self, node: Node) -> None:
        operands = [
            source
            for source in node.all_input_nodes
            if source in self._was_strided or _is_strided_nested(_value(source))
        ]
        if not operands:
            return
        if node.target is operator.getitem:
            self._settle(node, _value(operands[0])[node.args[1]])
            return
        operands.sort(key=lambda source: source not in self._was_strided)
        value = self._jagged_value(node, operands) if _may_run_jagged(node) else None
        like = None
        for source in operands:
            if value is None:
                node.replace_input_with(source, self._strided(source, node))
            else:
                jagged = self._jagged(source, node, like)
                node.replace_input_with(source, jagged)
                like = like or jagged
        if value is not None and like is not None:
            self._settle(node, _viewed_like(_value(node), value, _value(like)))

    def _settle(self, node: Node, value: Any) -> None:
        if any(map(_is_strided_nested, tree_leaves(_value(node)))):
            self._was_strided[node] = _value(node)
        node.meta["val"] = value

    def _strided(self, source: Node, user: Node) -> Node:
        if source not in self._was_strided:
            return source
        return self._convert(source, user, self._was_strided[source], torch.strided)

    def _jagged(self, source: Node, user: Node, like: Node | None) -> Node:
        """Operands of one operator must share their offsets, so later ones take the first's."""
        offsets = None if like is None else _value(like).offsets()
        own = source if source in self._was_strided else self._conversions.get((source, None))
        if own is not None and (offsets is None or _value(own).offsets() is offsets):
            return own
        value = to_layout(_value(source), torch.jagged, like and _value(like))  # type: ignore[arg-type]
        return self._convert(source, user, value, torch.jagged, like)

    def _convert(
        self,
        source: Node,
        user: Node,
        value: Tensor,
        layout: torch.layout,
        like: Node | None = None,
    ) -> Node:
        key = (source, layout if layout == torch.strided else like and id(_value(like).offsets()))
        if key not in self._conversions:
            op, options = torch.ops.workbench.to_layout.default, {"like": like} if like else {}
            self._conversions[key] = insert_known(user, value, op, source, layout, **options)
        return self._conversions[key]

    def _jagged_value(self, node: Node, operands: list[Node]) -> Any:
        """Try the operator on jagged stand-ins. None unless its result lies in memory as before."""
        try:
            first = to_layout(_value(operands[0]), torch.jagged)
            offsets = first.offsets().to("meta")  # type: ignore[attr-defined]

            def stand_in(source: Node) -> Any:
                if source in operands:
                    return _on_meta(to_layout(_value(source), torch.jagged, first), offsets)
                return tree_map_only(Tensor, _dense_on_meta, source.meta["val"])

            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), stand_in)
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            pairs = _used_results(node, result)
            return result if all(_lies_alike(*pair, first, offsets) for pair in pairs) else None
        except Exception:  # No conversion, or no jagged kernel. Those raise all manner of errors.
            return None


def _may_run_jagged(node: Node) -> bool:
    if aten_name(node) == "native_dropout" and arguments(node)["train"] is not False:
        return False  # It would draw other numbers.
    if aten_name(node) == "_to_copy" and arguments(node)["device"] is not None:
        return False
    is_pointwise = bool(aten_name(node)) and has_tag(node, torch.Tag.pointwise)
    return is_pointwise or aten_name(node) in _SAME_MEANING


def _dense_on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_meta(jagged: Any, offsets: Tensor) -> Tensor:
    return type(jagged)(_dense_on_meta(jagged.values()), offsets, _ragged_idx=jagged._ragged_idx)


def _used_results(node: Node, result: Any) -> list[tuple[Any, Any]]:
    old = _value(node)
    if isinstance(old, Tensor):
        return [(old, result)]
    used = [user.args[1] for user in node.users if user.users]
    return [(old[index], result[index]) for index in used]


def _lies_alike(old: Tensor, new: Any, first: Tensor, offsets: Tensor) -> bool:
    if not (_is_strided_nested(old) and new.is_nested and new.offsets() is offsets):
        return False
    expected: Any = _view_like(old, new, first)
    a, b = expected.values(), new.values()
    # Strided nested kernels look at the strides of size-1 dims too, so those must survive.
    strides = [list(b.stride())] * old.size(0)
    return (
        (a.shape, a.dtype, expected._ragged_idx) == (b.shape, b.dtype, new._ragged_idx)
        and a.stride() == b.stride()
        and old._nested_tensor_strides().tolist() == strides
    )


def _view_like(old: Tensor, new: Any, lender: Any) -> Tensor:
    """A strided value as jagged, with the offsets of `lender` and the ragged dim of `new`."""
    pattern = type(new)(
        torch.empty(new.values().shape, dtype=torch.bool, device=old.device),
        lender.offsets(),
        _ragged_idx=new._ragged_idx,
    )
    return to_layout(old, torch.jagged, pattern)


def _viewed_like(old: Any, new: Any, lender: Tensor) -> Any:
    """The metadata for a result that was tried on the meta device."""
    if isinstance(old, (list, tuple)):
        return type(old)(_viewed_like(a, b, lender) for a, b in zip(old, new, strict=True))
    if _is_strided_nested(old):
        return _view_like(old, new, lender)
    return old.new_empty(new.shape)  # Layer norm's statistics have another shape when jagged.
