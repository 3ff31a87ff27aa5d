"""Faults in torch's own decompositions."""

import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.rewrites import aten, retarget

Q = torch.linspace(-1, 1, 96).view(2, 2, 3, 8)


def viewed(q):
    return F.scaled_dot_product_attention(q, q, q).view(2, -1).tanh()


def returned(q):
    return F.scaled_dot_product_attention(q, q, q).tanh()


@pytest.mark.parametrize("model", [viewed, returned])
def test_an_operator_that_torch_breaks_is_kept_whole(model):
    lowering = wb.debug(model, Q, retarget(aten.tanh.default, aten.sin.default, "wrong"))
    warning, error = lowering.findings
    assert (warning.stage, warning.severity) == ("decompose", "warning")
    assert warning.op == "aten.scaled_dot_product_attention.default"
    assert "torch's" in warning.cause
    assert (error.stage, lowering.verdict) == ("wrong", error)


def test_a_users_own_table_gets_the_blame():
    table = torch.export.default_decompositions()
    table[aten.silu.default] = lambda x: (x.mT.contiguous() * x.mT.contiguous().sigmoid()).mT
    verdict = wb.trace(F.silu, Q, decompose=table).verdict
    assert (verdict.stage, verdict.kind) == ("decompose", "layout")
