"""Passes that change what is drawn at random."""

import pytest
import torch
from torch.nn import functional as F

import workbench as wb
from tests.checks.subjects import X, check, only_finding
from tests.rewrites import aten, calls, editing, emit, swap


def test_merged_draws():
    def merge_draws(gm):
        swap(*calls(gm, aten.rand_like.default)[::-1])

    finding = only_finding(lambda x: torch.rand_like(x) - torch.rand_like(x), X, merge_draws)
    check(finding, "values", "sub", "removed rand_like_1")


def test_a_removed_draw_shifts_the_next():
    def model(x):
        return (torch.rand_like(x) * 0 + x) + torch.randn_like(x)

    def simplify(gm):
        add = calls(gm, aten.add.Tensor)[0]
        swap(add, add.args[1])
        gm.graph.eliminate_dead_code(lambda node: node.op != "call_function")

    check(only_finding(model, X, simplify), "values", "randn_like", "removed `rand_like`")


@pytest.mark.parametrize(("scale", "kind"), [(2.0, None), (1.0, "values")])
def test_dropout_lowered_to_other_draws(scale, kind):
    def lower(node):
        keep = emit(node, aten.gt.Scalar, emit(node, aten.randn_like.default, node.args[0]), 0)
        swap(
            node,
            emit(node, aten.mul.Tensor, emit(node, aten.mul.Tensor, node.args[0], keep), scale),
        )

    def model(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    lowering = wb.debug(
        model, torch.randn(8, 8), [editing(aten.dropout.default, lower)], decompose=False
    )
    assert [finding.kind for finding in lowering.findings] == [kind] * bool(kind)
    assert lowering[-1].status == ("failed" if kind else "unchecked")
