"""torchvision.deform_conv2d(x, weight, offset, mask, bias, ...)  ->  index, mul, add, bmm

Each kernel tap reads the image at its usual place plus a learned offset, and blends the four pixels
around that point. A matrix product with the weight then sums the taps. The pass does not import
torchvision.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from workbench.passes.support.editing import finish, insert, replace
from workbench.passes.support.meta import is_static, require_meta, tensor_of
from workbench.passes.support.operators import arguments, aten, graphs, operator_of


def lower_deform_conv2d(gm: GraphModule) -> GraphModule:
    """Replace torchvision's deformable convolution with core ATen operators, with no loop."""
    require_meta(gm)
    for node in deform_conv2d_calls(gm):
        replace(node, DeformConv2dBuilder(node).build())
    return finish(gm)


def deform_conv2d_calls(gm: GraphModule) -> list[Node]:
    """The calls that can be lowered. Batch and image sizes may be dynamic, but not the weight's."""
    found = []
    for node in (node for graph in graphs(gm) for node in graph.nodes):
        if (op := operator_of(node)) and op.name() == "torchvision::deform_conv2d":
            x, weight, *others = (tensor_of(given) for given in list(arguments(node).values())[:5])
            is_known = all(t is not None for t in (x, *others))
            if is_known and weight is not None and is_static(weight):
                found.append(node)
    return found


class DeformConv2dBuilder:
    """Inserts the replacement ahead of one call.

    Values for each tap have the dims (batch, row, column, offset group, kernel row, kernel column).
    """

    ROW_OFFSET, COLUMN_OFFSET = 0, 1  # Each tap has two offset channels: y first, and then x.

    def __init__(self, node: Node) -> None:
        self._node = node
        given = list(arguments(node).values())
        self._x, self._weight, self._offset, self._mask, self._bias = given[:5]
        self._stride, self._padding, self._dilation = given[5:7], given[7:9], given[9:11]
        self._groups, self._offset_groups, self._use_mask = given[11:]
        self._filters, self._group_channels, *self._kernel = self._weight.meta["val"].shape
        self._batch = self._size(self._x, 0)
        self._output = [self._size(self._offset, 2), self._size(self._offset, 3)]

    def build(self) -> Node:
        offsets = self._per_tap(self._offset, 2)
        rows = self._neighbours(self._add(aten.select.int, offsets, -1, self.ROW_OFFSET), 0)
        columns = self._neighbours(self._add(aten.select.int, offsets, -1, self.COLUMN_OFFSET), 1)
        if self._use_mask:
            mask = self._per_tap(self._mask, 1)
            rows = [(row, self._add(aten.mul.Tensor, share, mask)) for row, share in rows]
        return self._contract(self._sample(rows, columns))

    def _add(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return insert(self._node, op, *args, **kwargs)

    def _size(self, tensor: Node, dim: int) -> int | Node:
        size = tensor.meta["val"].shape[dim]
        return size if isinstance(size, int) else self._add(aten.sym_size.int, tensor, dim)

    def _arranged(self, tensor: Node, order: list[int], shape: list[Any] | None = None) -> Node:
        permuted = self._add(aten.permute.default, tensor, order)
        packed = self._add(aten.clone.default, permuted, memory_format=torch.contiguous_format)
        return packed if shape is None else self._add(aten.view.default, packed, shape)

    def _per_tap(self, tensor: Node, channels: int) -> Node:
        shape = [self._batch, *self._output, self._offset_groups, *self._kernel, channels]
        return self._arranged(tensor, [0, 2, 3, 1], shape)

    def _range(self, count: int | Node, dim: int, step: int = 1) -> Node:
        """0, step, 2 * step, ... along one of the six dims."""
        numbers = self._add(aten.arange.start_step, 0, count, device=self._x.meta["val"].device)
        if step != 1:
            numbers = self._add(aten.mul.Tensor, numbers, step)
        return self._add(aten.view.default, numbers, [count, *[1] * (5 - dim)])

    def _neighbours(self, offset: Node, axis: int) -> list[tuple[Node, Node]]:
        """The two pixels around each tap along an axis, and the share of each.

        The image gets one row and one column of zeros at its end, which index -1 reaches too.
        """
        length = self._size(self._x, 2 + axis)
        origin = self._range(self._output[axis], 1 + axis, self._stride[axis])
        tap = self._range(self._kernel[axis], 4 + axis, self._dilation[axis])
        usual = self._add(aten.add.Tensor, origin, tap)
        if self._padding[axis]:
            usual = self._add(aten.sub.Tensor, usual, self._padding[axis])
        position = self._add(aten.add.Tensor, offset, usual)
        position = self._add(aten.clamp.default, position, -2, length)  # Further out is zero, too.
        floor = self._add(aten.floor.default, position)
        fraction = self._add(
            aten.unsqueeze.default, self._add(aten.sub.Tensor, position, floor), -1
        )
        rest = self._add(aten.add.Tensor, self._add(aten.neg.default, fraction), 1)
        low = self._add(aten._to_copy.default, floor, dtype=torch.int64)
        high = self._add(aten.add.Tensor, low, 1)
        return [
            (self._add(aten.clamp.default, pixel, -1, length), share)
            for pixel, share in ((low, rest), (high, fraction))
        ]

    def _sample(self, rows: list[tuple[Node, Node]], columns: list[tuple[Node, Node]]) -> Node:
        """The blended pixel of each tap, with the offset group's channels as a seventh dim."""
        channels = self._group_channels * self._groups // self._offset_groups
        padded = self._add(aten.constant_pad_nd.default, self._x, [0, 1, 0, 1])
        extents = [self._size(padded, 2), self._size(padded, 3)]
        shape = [self._batch, *extents, self._offset_groups, channels]
        image = self._arranged(padded, [0, 2, 3, 1], shape)
        batch, group = self._range(self._batch, 0), self._range(self._offset_groups, 3)
        total = None
        for row, row_share in rows:
            for column, column_share in columns:
                pixels = self._add(aten.index.Tensor, image, [batch, row, column, group])
                share = self._add(aten.mul.Tensor, row_share, column_share)
                part = self._add(aten.mul.Tensor, pixels, share)
                total = part if total is None else self._add(aten.add.Tensor, total, part)
        assert total is not None
        return total

    def _contract(self, samples: Node) -> Node:
        groups, filters = self._groups, self._filters // self._groups
        width = self._group_channels * self._kernel[0] * self._kernel[1]
        patches = self._arranged(samples, [0, 1, 2, 3, 6, 4, 5], [-1, groups, width])
        patches = self._add(aten.permute.default, patches, [1, 0, 2])
        weight = self._arranged(self._weight, [1, 2, 3, 0], [width, groups, filters])
        weight = self._add(aten.permute.default, weight, [1, 0, 2])
        product = self._add(aten.bmm.default, patches, weight)
        product = self._add(
            aten.view.default, product, [groups, self._batch, *self._output, filters]
        )
        result = self._arranged(
            product, [1, 0, 4, 2, 3], [self._batch, self._filters, *self._output]
        )
        bias = self._add(aten.view.default, self._bias, [self._filters, 1, 1])
        return self._add(aten.add.Tensor, result, bias)
