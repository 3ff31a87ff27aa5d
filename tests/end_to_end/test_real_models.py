import pytest
import torch

import workbench as wb
from benchmarks import bert_workload as workload
from tests import models


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("build", [models.bert, models.gpt2])
def test_the_motivating_bug(build, attention):
    layers = 12 if attention == "eager" else 2
    passes = [workload.remove_clones, workload.fold_views, workload.remove_dead_code]
    model, args = build(layers, attention)
    lowering = wb.debug(model, tuple(batch[:1] for batch in args), passes)

    [finding] = lowering.findings
    assert (finding.kind, finding.stage) == ("crash", "remove_clones")
    assert finding.op == "aten.view.default"
    assert len(finding.sites) == layers
    assert "dims 2 and 3 cannot merge: that needs stride[2] == 8, and it is 72" in finding.cause
    assert "made the tensor contiguous; the pass removed it" in finding.cause
    assert f"modeling_{build.__name__}.py:" in finding.source
    assert ".reshape(" in finding.source_code
    assert list(lowering.summary.status[-3:]) == ["failed", "inherits", "inherits"]


def test_removed_clones_are_one_finding_whatever_reads_them():
    [finding] = wb.debug(*models.bert(2, "sdpa"), [workload.remove_clones]).findings
    assert len(finding.sites) == 8


@pytest.fixture(scope="module")
def program():
    return torch.export.export(*models.bert(layers=3)).run_decompositions()


def test_the_correct_workload_has_no_finding(program):
    lowering = wb.debug(program, passes=workload.CORRECT)
    assert lowering.findings == []
    assert set(lowering.summary.status) <= {"exact", "close", "unchanged"}


@pytest.mark.parametrize("among_correct_edits", [False, True])
@pytest.mark.parametrize(
    ("fault", "op", "layer"),
    [
        (workload.remove_clones, "aten.view.default", 0),
        (workload.approximate_gelu, "aten.gelu.default", 1),
        (workload.transpose_softmax, "aten._softmax.default", 1),
    ],
)
def test_workload_faults(program, fault, op, layer, among_correct_edits):
    def everything(gm):
        for step in (workload.split_addmm, workload.mul_to_div, fault, workload.decompose_gelu):
            step(gm)

    guilty = everything if among_correct_edits else fault
    passes = [guilty, workload.fold_views] if among_correct_edits else workload.with_fault(fault)
    [finding] = wb.debug(program, passes=passes).findings
    assert (finding.stage, finding.op) == (guilty.__name__, op)
    assert finding.module.startswith(f"encoder.layer.{layer}.")
