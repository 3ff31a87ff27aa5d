"""Files that earlier releases saved open whole, and give what their lowerings gave.

`save_files.py` made them. Users hold such files too, so never edit them to pass a test.
"""

import json
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.compatibility import save_files

SAVED = Path(__file__).with_name("saved_files")
pytestmark = pytest.mark.filterwarnings("ignore")


def opened(name):
    return wb.load(SAVED / "version_1" / f"{name}.wb")


def assert_gives(loaded, expected):
    lowerings = loaded if isinstance(loaded, wb.Recording) else [loaded]
    for lowering, known in zip(lowerings, expected, strict=True):
        found = save_files.observed(lowering, with_values=lowering.device.type != "meta")
        for stage, old in zip(found["stages"], known["stages"], strict=True):
            assert stage["values"] == pytest.approx(old["values"], abs=1e-5), stage["name"]
            assert stage | {"values": old["values"]} == old
        for finding, now, old in zip(
            lowering.findings, found["findings"], known["findings"], strict=True
        ):
            if finding.detail == "missing":  # It prints as one line, and still has its cause.
                assert finding.cause.splitlines()[0] in old["text"]
                now["text"] = old["text"]
        assert found | {"stages": known["stages"]} == known


@pytest.mark.parametrize(
    "expected", sorted(SAVED.glob("*/*.json")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_it_gives_its_findings_statuses_diffs_and_values(expected):
    if expected.stem == "executorch":
        pytest.importorskip("executorch.exir")
    assert_gives(wb.load(expected.with_suffix(".wb")), json.loads(expected.read_text()))


@pytest.mark.parametrize("name", ["gradients", "two_graphs", "training_step", "ranks"])
def test_it_can_be_saved_in_the_present_version(name, tmp_path):
    expected = json.loads((SAVED / "version_1" / f"{name}.json").read_text())
    assert_gives(wb.load(opened(name).save(tmp_path / "again.wb")), expected)


@pytest.mark.parametrize("name", ["probes", "gradients", "two_graphs", "no_weights"])
def test_a_new_pass_inherits_the_saved_fault(name):
    lowering = opened(name)
    findings = lowering.findings
    assert lowering.apply(save_files.nothing).status == "inherits"
    assert lowering.findings == findings


def test_a_new_pass_repairs_the_fault_of_a_later_call():
    def back(gm):
        for node in save_files.calls(gm, torch.ops.aten.relu.default):
            node.target = torch.ops.aten.abs.default

    lowering = opened("two_graphs")
    assert lowering.verdict.call == 2
    lowering.apply(back)
    assert lowering.verdict is None


def test_ranks_report_each_finding_once():
    assert [finding.ranks for finding in opened("ranks").findings] == [(0, 1)]


def test_branches_and_a_hidden_fault():
    lowering = opened("branches")
    found = [(f.kind, f.stage, f.node, f.is_hidden) for f in lowering.findings]
    assert found == [
        ("values", "bake_length", "mean", True),
        ("values", "sin_to_cos", "sin", False),
    ]
    assert torch.equal(lowering[0].value("x"), save_files.X)
    assert torch.equal(lowering[-1].value("sin"), (save_files.X * 2).cos())
    assert lowering.reduce().op_count == 2
    assert lowering.verdict.source_code
