import pytest
import torch

import workbench as wb
from workbench import examples, passes


@pytest.fixture(scope="module")
def transformer():
    return torch.export.export(*examples.tiny_transformer(layers=2)).run_decompositions()


def only_finding(program, before, faulty, correct):
    lowering = wb.debug(program, passes=[*before, faulty])
    [finding] = lowering.findings
    assert finding is lowering.verdict and finding.stage == faulty.__name__
    assert lowering.replace(faulty.__name__, correct).findings == []
    assert lowering[-1].status in ("exact", "close", "unchanged")
    return finding


def test_removing_every_clone(transformer):
    finding = only_finding(
        transformer, [passes.compose_bmm], examples.remove_clones, passes.remove_clones
    )
    assert (finding.kind, finding.sites) == ("crash", ("view_9", "view_25"))
    assert "`clone` made the tensor contiguous; the pass removed it" in finding.cause


def test_compose_bmm_without_a_branch_for_rank_4(transformer):
    finding = only_finding(transformer, [], examples.compose_bmm, passes.compose_bmm)
    assert (finding.kind, finding.node) == ("pass_raised", "bmm")
    assert "UnboundLocalError" in finding.cause and "bmm_bug.py" in finding.cause


def test_the_faulty_compose_bmm_is_right_at_rank_3():
    args = torch.randn(2, 3, 4), torch.randn(2, 4, 5)
    lowering = wb.debug(lambda a, b: a @ b, args, [examples.compose_bmm])
    assert (lowering.findings, lowering[-1].status) == ([], "exact")


def test_dropping_a_clone_that_changes_the_order():
    program = torch.export.export(*examples.tiny_convnet()).run_decompositions()
    lowering = wb.debug(program, passes=[examples.remove_dim_order_clones])
    finding = lowering.verdict
    assert (finding.stage, finding.kind, finding.node) == (
        "remove_dim_order_clones",
        "layout",
        "tanh",
    )
    assert "channels_last" in finding.cause and "the pass removed it" in finding.cause
    assert lowering.replace(finding.stage, passes.remove_noop_dim_order_clones).findings == []


def test_dropping_the_clone_that_shields():
    program, _ = examples.shielded_program()
    faulty, correct = examples.remove_same_order_clones, passes.remove_noop_dim_order_clones
    finding = only_finding(program, [], faulty, correct)
    assert (finding.kind, finding.node, finding.removed) == ("values", "mul", ("clone",))
    assert "`clone` took the write of `centre_`" in finding.cause
