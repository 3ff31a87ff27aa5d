import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.passes.oracle import checked, exported, leaves_alone, ops, rewritten, traced
from workbench.passes import (
    compose_bmm,
    compose_chunk,
    compose_linear,
    merge_slices,
    use_single_outputs,
    view_to_reshape,
)

aten = torch.ops.aten
R = torch.randn


class TestBmm:
    @pytest.mark.parametrize(
        ("left", "right", "op"),
        [
            ((2, 3, 4), (2, 4, 5), "bmm"),
            ((2, 6, 3, 4), (2, 6, 4, 5), "matmul"),
            ((2, 1, 3, 4), (6, 4, 5), "matmul"),
            ((2, 1, 2, 3, 4), (1, 3, 1, 4, 5), "matmul"),
        ],
    )
    def test_one_product_is_left(self, left, right, op):
        assert rewritten(compose_bmm, torch.matmul, R(left), R(right)) == [op]

    def test_copies_of_transposed_operands_go_too(self):
        def attend(x):
            heads = x.transpose(1, 2)
            return heads @ heads.mT

        assert rewritten(compose_bmm, attend, R(2, 3, 4, 5)) == ["transpose", "transpose", "matmul"]

    def test_dynamic_sizes(self):
        gm = traced(lambda a, b: a @ b, R(2, 3, 4, 5), R(2, 3, 5, 6), dynamic=True)
        checked(compose_bmm, gm, (R(4, 2, 7, 3), R(4, 2, 3, 9)))
        assert [node.op for node in gm.graph.nodes].count("call_function") == 1

    def test_an_expand_stays_when_only_it_gives_the_batch(self):
        def both_expanded(a, b):
            return a.expand(2, 6, 3, 4) @ b.expand(2, 6, 4, 5)

        assert rewritten(compose_bmm, both_expanded, R(3, 4), R(4, 5)) == ["expand", "matmul"]

    @pytest.mark.parametrize(
        "function",
        [
            lambda a, b: torch.bmm(a.flatten(0, 1), b.flatten(0, 1)),
            lambda a, b: torch.bmm(a[0], b[0]).view(3, 4, 4),
            lambda a, b: torch.bmm(a.view(6, 4, 4), b.view(6, 4, 4)).view(3, 2, 4, 4),
            lambda a, b: torch.bmm(a.view(6, 2, 8), b.view(6, 8, 2)).view(2, 3, 2, 2),
            lambda a, b: ((y := torch.bmm(a.view(6, 4, 4), b.view(6, 4, 4))).view(2, 3, 4, 4), y),
        ],
        ids=["no view after", "no view before", "other batch", "other matrices", "two readers"],
    )
    def test_look_alikes_stay(self, function):
        assert leaves_alone(compose_bmm, function, R(2, 3, 4, 4), R(2, 3, 4, 4))

    def test_a_copy_that_a_write_needs_stays(self):
        def snapshot(a, b):
            old = a.clone()
            a.zero_()
            return torch.bmm(old.view(6, 4, 4), b.view(6, 4, 4)).view(2, 3, 4, 4)

        assert "clone" in rewritten(compose_bmm, snapshot, R(2, 3, 4, 4), R(2, 3, 4, 4))


class TestLinear:
    @pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4), (2, 3, 5, 4)])
    @pytest.mark.parametrize("bias", [[], [R(3)]])
    def test_one_linear_is_left(self, shape, bias):
        assert rewritten(compose_linear, F.linear, R(shape), R(3, 4), *bias) == ["linear"]

    def test_an_input_that_is_not_contiguous(self):
        def transposed(x, w, b):
            return F.linear(x.transpose(0, 1), w, b)

        steps = [compose_bmm, compose_linear]
        assert rewritten(steps, transposed, R(2, 5, 4), R(3, 4), R(3)) == ["transpose", "linear"]

    def test_a_weight_stored_the_other_way_round(self):
        w, b = R(4, 3), R(3)
        found = rewritten(
            compose_linear, lambda x: torch.addmm(b, x.view(-1, 4), w).view(2, 5, 3), R(2, 5, 4)
        )
        assert found == ["t", "linear"]

    def test_reshapes_that_regroup_stay(self):
        found = rewritten(
            compose_linear, lambda x, w: (x.view(-1, 4) @ w.t()).view(5, 2, 3), R(2, 5, 4), R(3, 4)
        )
        assert found == ["view", "linear", "view"]

    @pytest.mark.parametrize(
        "add",
        [
            lambda y, b: y + b.double(),
            lambda y, b: y.add(b, alpha=2),
            lambda y, b: y + b[:, None],
            lambda y, b: y + b[:1],
        ],
    )
    def test_a_sum_that_is_no_bias_stays(self, add):
        found = rewritten(compose_linear, lambda x, b: add(x @ x.t(), b), R(4, 4), R(4))
        assert (found[0], found[-1]) == ("linear", "add")

    @pytest.mark.parametrize(
        "function",
        [
            lambda x, w: torch.addmm(w[0], x, w.t(), beta=0.9),
            lambda x, w: torch.addmm(w[0], x, w.t(), alpha=2),
            lambda x, w: torch.addmm(w, x, w.t()),
            lambda x, w: x @ w,
            lambda x, w: x @ w.permute(0, 1),
            lambda x, w: x @ w.transpose(1, -1),
            lambda x, w: (y := x @ w.t(), x.zero_(), y + w[0])[2],
        ],
    )
    def test_other_products_stay(self, function):
        assert leaves_alone(compose_linear, function, R(4, 4), R(4, 4))


class TestChunk:
    @pytest.mark.parametrize("sizes", [[5, 5], [4, 4, 2], 4])
    def test_even_splits(self, sizes):
        assert rewritten(compose_chunk, lambda x: x.split(sizes, -1), R(2, 10)) == ["chunk"]

    @pytest.mark.parametrize("sizes", [[3, 7], [7, 3], [5, 5, 0], [4, 3, 3], [10], 6])
    def test_other_splits_stay(self, sizes):
        assert leaves_alone(compose_chunk, lambda x: x.split(sizes, -1), R(2, 10))

    def test_a_dynamic_dim_loses_its_arithmetic(self):
        shapes = ({0: torch.export.Dim.AUTO},)
        gm = exported(lambda x: x.chunk(2), R(8, 2), dynamic_shapes=shapes)
        checked(compose_chunk, gm, (R(8, 2),), (R(11, 2),))
        assert ops(gm) == ["chunk"] and "//" not in gm.code

    def test_a_last_part_that_may_be_empty_stays(self):
        def thirds(x):
            length = (x.shape[0] + 2) // 3
            return x.split([length, length, x.shape[0] - 2 * length])

        gm = compose_chunk(traced(thirds, R(9), dynamic=True))
        assert [len(part) for part in gm(R(4))] == [2, 2, 0]

    def test_a_split_that_is_even_for_the_example_alone_stays(self):
        def halves(x):
            return x.split([4, x.shape[0] - 4])

        assert rewritten(compose_chunk, halves, R(8)) == ["chunk"]
        assert leaves_alone(compose_chunk, halves, R(8), dynamic=True)


class TestSlices:
    CUTS = tuple(slice(*s) for s in [(2, None), (None, -3), (-6, 99), (1, 8, 2), (None, None, 3)])

    @pytest.mark.parametrize("first", CUTS)
    def test_two_slices_become_one(self, first):
        found = rewritten(merge_slices, lambda x: [x[first][cut] for cut in self.CUTS], R(16))
        assert found == ["slice"] * len(self.CUTS)

    def test_across_another_dim(self):
        found = rewritten(merge_slices, lambda x: x[2:][:, 1:][:3][:, :2], R(8, 8))
        assert found == ["slice", "slice"]

    def test_a_slice_of_everything_goes(self):
        assert rewritten(merge_slices, lambda x: aten.slice(x, 0, 0, 8).sin(), R(8)) == ["sin"]

    def test_dynamic_sizes_merge_only_from_the_front(self):
        gm = traced(lambda x: (x[1:][1:4], x[1:][:-1], x[:20]), R(12), dynamic=True)
        assert ops(checked(merge_slices, gm, (R(12),), (R(9),))) == ["slice"] * 4

    def test_a_write_goes_through_the_merged_slice(self):
        assert rewritten(merge_slices, lambda x: x[2:][:3].zero_(), R(8)) == ["slice", "zero_"]

    def test_a_slice_that_is_reshaped_in_place_stays(self):
        def turned(x):
            y = x.sin()
            return aten.slice(y, 0, 0, 8).t_(), y

        assert leaves_alone(merge_slices, turned, R(2, 3))


class TestSingleOutputs:
    @pytest.mark.parametrize(
        ("model", "op"),
        [
            (nn.MaxPool2d(2, ceil_mode=True), "max_pool2d"),
            (nn.MaxPool3d(2, 1, 1), "max_pool3d"),
            (nn.LayerNorm(5, eps=0.1), "layer_norm"),
            (nn.LayerNorm((5, 5), elementwise_affine=False), "layer_norm"),
            (nn.BatchNorm2d(3, eps=0.1).eval(), "batch_norm"),
        ],
    )
    def test_one_call_is_left(self, model, op):
        gm = checked(use_single_outputs, exported(model, R(2, 3, 5, 5)), (R(2, 3, 5, 5),))
        assert ops(gm) == [op] and "getitem" not in gm.code

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: F.max_pool2d(x, 2, return_indices=True),
            lambda x: aten.native_layer_norm(x, [4], None, None, 1e-5)[:2],
            lambda x: F.batch_norm(x, torch.zeros(3), torch.ones(3), training=True),
        ],
    )
    def test_other_results_and_training_stay(self, function):
        assert leaves_alone(use_single_outputs, function, R(2, 3, 4, 4))


class TestViewToReshape:
    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x.view(3, -1),
            lambda x: aten._unsafe_view(x.sin(), [6]),
            lambda x: aten._reshape_alias(x.clone(memory_format=torch.contiguous_format), [6], [1]),
        ],
    )
    def test_each_kind_of_view(self, function):
        assert rewritten(view_to_reshape, function, R(2, 3))[-1] == "reshape"

    def test_a_write_still_reaches_the_input(self):
        assert rewritten(view_to_reshape, lambda x: x.view(-1).add_(1), R(2, 3))[0] == "reshape"

    def test_a_view_as_another_dtype_stays(self):
        assert leaves_alone(view_to_reshape, lambda x: x.view(torch.int32), R(2, 3))

    def test_an_alias_of_an_input_stays_since_the_next_may_have_other_strides(self):
        assert leaves_alone(view_to_reshape, lambda x: aten._reshape_alias(x, [6], [1]), R(2, 3))

    def test_an_alias_with_strides_of_its_own_stays(self):
        gm = traced(lambda x: x.as_strided([3, 2], [1, 3]), R(2, 3))
        [node] = gm.graph.find_nodes(op="call_function", target=aten.as_strided.default)
        node.target = aten._reshape_alias.default
        assert ops(view_to_reshape(gm)) == ["_reshape_alias"]
