"""Following a change of strides down the graph, to learn whether anything depends on the old ones.

An operator that is not listed here is taken to depend on them. That covers `as_strided`, random
operators, which fill memory in order, custom operators and `cond`.
"""

import heapq
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from workbench.passes.support.effects import Memory, is_pure, is_random, written_inputs
from workbench.passes.support.meta import CannotInfer, equal, infer, is_number, is_plain, is_static
from workbench.passes.support.operators import (
    arguments,
    aten,
    aten_name,
    first_input,
    has_tag,
    operator_of,
)
from workbench.passes.support.strides import (
    can_view,
    is_ambiguous,
    is_contiguous,
    may_overlap,
    same_layout,
    same_strides,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALWAYS_CONTIGUOUS = _names(
    """
    mm addmm bmm baddbmm matmul linear embedding softmax _softmax log_softmax _log_softmax
    layer_norm native_layer_norm sum mean amax amin argmax argmin cumsum
    """
)
# Their result is channels-last or contiguous, after what their input looks like.
FORMAT_KEEPING = _names(
    """
    batch_norm _native_batch_norm_legit_no_training max_pool2d max_pool2d_with_indices avg_pool2d
    _adaptive_avg_pool2d
    """
)
CONVOLUTIONS = _names("convolution conv2d conv3d conv_transpose2d conv_transpose3d")
# They make a view of any tensor.
VIEWS = _names(
    """
    alias detach permute transpose t slice select narrow squeeze unsqueeze expand expand_as diagonal
    unfold movedim split split_with_sizes chunk unbind
    """
)
# They make a view or raise.
STRICT_VIEWS = _names("view _unsafe_view view_as")
# They make a view or a copy.
_VIEWS_OR_COPIES = _names("reshape reshape_as flatten contiguous to")
_ELEMENTWISE = _names("_to_copy hardswish hardsigmoid where")
# Their fake kernels give other strides than the real ones, unless all inputs are contiguous.
_MISREPORTED = _names(
    """
    copysign float_power floor_divide index_fill xlogy special_xlog1py logit_backward
    native_dropout_backward
    """
)
_IDENTITIES = _names("dropout positive")
_SHAPE_READERS = _names("sym_size sym_numel")
_OFFSET_READERS = _names(
    "sym_storage_offset view_as_complex slice_scatter select_scatter diagonal_scatter copy"
)


def misreports_strides(node: Node) -> bool:
    return aten_name(node).removesuffix("_") in _MISREPORTED or node.target is aten.pow.Scalar


def is_elementwise(node: Node) -> bool:
    listed = has_tag(node, torch.Tag.pointwise) or aten_name(node) in _ELEMENTWISE
    return listed and bool(aten_name(node)) and not is_random(node) and not misreports_strides(node)


def _is_view(node: Node) -> bool:
    names = VIEWS | STRICT_VIEWS | _VIEWS_OR_COPIES | _IDENTITIES
    return node.target is operator.getitem or (aten_name(node) in names and not is_random(node))


def follows_strides(node: Node) -> bool:
    """Whether a node's strides follow from those of its inputs, alike on every device."""
    return _is_view(node) or is_elementwise(node)


def sets_layout(node: Node) -> bool:
    """Whether a node's strides are the same whatever those of its inputs."""
    given = arguments(node)
    if aten_name(node) in ("clone", "_to_copy"):
        return given["memory_format"] not in (None, torch.preserve_format)
    op = operator_of(node)
    if op and op.namespace == "dim_order_ops":
        return given.get("dim_order") is not None
    return aten_name(node) in ALWAYS_CONTIGUOUS and is_pure(node)


class _Depends(Exception):
    """The signal that some node depends on the old strides."""


@dataclass
class Relayout:
    """A dry run. `follow` changes nothing, and `values` holds the metadata that would be new."""

    memory: Memory
    # The caller of a graph cannot tell the strides of size-1 dims. The code after a `cond` can.
    exact_outputs: bool = True
    values: dict[Node, Any] = field(default_factory=dict)
    _changed: set[Node] = field(default_factory=set)
    _unknown: set[Node] = field(default_factory=set)

    def follow(
        self,
        starts: Mapping[Node, Tensor],
        *,
        after: Node | None = None,
        doubtful: bool = False,
        unknown: bool = False,
    ) -> bool:
        """Whether these nodes' readers, or those `after` a node, could be given other values.

        `doubtful` distrusts the new strides of size-1 dims, which fake kernels often get wrong.
        `unknown` distrusts all new strides.
        """
        for node, value in starts.items():
            self._note(node, value, doubtful, unknown)
        seen = {u for node in starts for u in node.users if after is None or u > after}
        pending = sorted(seen)
        try:
            while pending:
                node = heapq.heappop(pending)
                if self._visit(node):
                    for user in node.users.keys() - seen:
                        seen.add(user)
                        heapq.heappush(pending, user)
        except (_Depends, CannotInfer):
            return False
        return True

    def moves_elements(self) -> bool:
        """Whether any stride changes, other than that of a size-1 dim."""
        return not all(same_layout(*pair) for node in self.values for pair in self._pairs(node))

    def _pairs(self, node: Node) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(tree_leaves(node.meta["val"]), tree_leaves(self.values[node]), strict=False)
        return [
            (old, new)
            for old, new in pairs
            if isinstance(old, Tensor) and isinstance(new, Tensor) and old.dim() == new.dim()
        ]

    def _note(self, node: Node, value: Any, doubtful: bool, unknown: bool) -> None:
        self.values[node] = value
        if unknown:
            self._unknown.add(node)
        if unknown or any(
            not same_strides(old, new) or (doubtful and is_ambiguous(new))
            for old, new in self._pairs(node)
        ):
            self._changed.add(node)

    def _visit(self, node: Node) -> bool:
        """Raise if the node depends on the old strides. Tell whether its own value is new."""
        touched = [source for source in node.all_input_nodes if source in self.values]
        changed = [source for source in touched if source in self._changed]
        name = aten_name(node)
        if node.op == "output":
            self._check_outputs(changed)
            return False
        if self._reads_addresses(node, touched):
            raise _Depends
        if self._ignores_strides(node, changed):
            return False
        if "val" not in node.meta:
            raise _Depends
        unknown = not self._unknown.isdisjoint(changed)
        if written_inputs(node):
            return self._visit_write(node, changed)
        if name in _IDENTITIES and not is_random(node):
            return self._pass_on(node, first_input(node))
        is_view = _is_view(node)
        if not changed and not is_view:
            return False
        if changed and name in STRICT_VIEWS | _VIEWS_OR_COPIES:
            unknown = self._check_reshape(node, unknown)
        is_spatial = name in FORMAT_KEEPING | CONVOLUTIONS or name == "cat"
        if not (is_spatial or follows_strides(node)):
            raise _Depends
        if not is_view and len(node.all_input_nodes) > 1:  # Real kernels break ties their own way.
            given = tree_leaves(
                [self.values.get(n, n.meta.get("val")) for n in node.all_input_nodes]
            )
            unknown = unknown or any(is_plain(tensor) and may_overlap(tensor) for tensor in given)
        value = infer(node.target, node.args, node.kwargs, self.values)
        self._note(node, value, bool(changed), unknown)
        if is_spatial:
            self._check_spatial(node, changed, unknown)
        return is_view or node in self._changed

    def _check_outputs(self, changed: list[Node]) -> None:
        for node in changed:
            for old, new in self._pairs(node):
                if node in self._unknown or not same_layout(old, new):
                    raise _Depends
                if self.exact_outputs and is_ambiguous(new):
                    raise _Depends

    def _reads_addresses(self, node: Node, touched: list[Node]) -> bool:
        if aten_name(node).startswith(("as_strided", "_reshape_alias")):
            return True
        reads_offset = aten_name(node) in _OFFSET_READERS or node.target is aten.view.dtype
        if not reads_offset and (aten_name(node) or node.target is operator.getitem):
            return False
        pairs = [pair for source in touched for pair in self._pairs(source)]
        moved = not all(equal(old.storage_offset(), new.storage_offset()) for old, new in pairs)
        return moved and not sets_layout(node)

    def _ignores_strides(self, node: Node, changed: list[Node]) -> bool:
        name = aten_name(node)
        if name == "_assert_tensor_metadata":
            return not changed or arguments(node)["stride"] is None
        if name == "copy_":
            return first_input(node) not in self.values
        return name in _SHAPE_READERS or sets_layout(node) or not (changed or "val" in node.meta)

    def _visit_write(self, node: Node, changed: list[Node]) -> bool:
        if changed and not (is_elementwise(node) or aten_name(node) == "copy_"):
            raise _Depends
        if aten_name(node).endswith("_") and not has_tag(node, torch.Tag.inplace_view):
            return self._pass_on(node, first_input(node))
        if changed:
            raise _Depends
        return False

    def _pass_on(self, node: Node, source: Node) -> bool:
        """The node returns the very tensor that it is given."""
        if source in self.values:
            self._note(node, self.values[source], source in self._changed, source in self._unknown)
        return source in self.values

    def _check_reshape(self, node: Node, unknown: bool) -> bool:
        """Raise if a reshape depends on the old strides. Tell whether its own are unknown."""
        source = self.values.get(first_input(node))
        if source is None or node.target is aten.view.dtype:
            raise _Depends
        # With dynamic sizes, whether dims can merge may be true of the example alone.
        unknown = unknown or not (is_static(source) or is_contiguous(source))
        if aten_name(node) in STRICT_VIEWS:
            if unknown or not can_view(source, node.meta["val"].shape):
                raise _Depends
            return False
        # It may turn from a view into a copy, or back.
        memory = self.memory
        shared = memory.is_outside(node) or memory.outputs_sharing(node) > 1
        if memory.is_written(node, after=node) or (memory.is_returned(node) and shared):
            raise _Depends
        return unknown

    def _check_spatial(self, node: Node, changed: list[Node], unknown: bool) -> None:
        """Kernels differ in the format that they choose, so the choice must stay as it is."""
        doubted = any(is_ambiguous(self.values[source]) for source in changed)
        old, new = self._pairs(node)[0]
        if unknown or not same_layout(old, new) or (doubted and not is_ambiguous(new)):
            raise _Depends


def strides_are_certain(node: Node) -> bool:
    """Whether a node's strides are the same for every input and on every device.

    They are not after an input, nor after an operator whose kernels each choose a layout.
    """
    seen, pending = {node}, [node]
    while pending:
        node = pending.pop()
        if node.op == "get_attr" or sets_layout(node):
            continue
        sources = [n for n in node.all_input_nodes if not is_number(n)]
        if node.op == "placeholder" or (sources and not follows_strides(node)):
            return False
        pending += set(sources) - seen
        seen.update(sources)
    return True
