"""`checks=`: the stage that brought in a node which the last graph may not have."""

import pytest
import torch
from torch._export.verifier import Verifier
from torch.fx.passes.operator_support import OperatorSupport

import workbench as wb
from tests.integrations.test_plugins import X, bounded_relu, lower_relu, lowered, retarget

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")
NPU = wb.supported_operators({aten.sin, aten.add.Tensor, aten.relu.default})


def model(x):
    y = x.relu().sin()
    return y.relu() + x.cos()


def back_to_relu(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.clamp_min.default):
        node.target, node.args = aten.relu.default, node.args[:1]


def idle(gm):
    pass


def blamed(result):
    return [(f.stage, len(f.sites)) for f in result.findings if f.kind == "check"]


def test_each_node_is_blamed_on_the_stage_that_brought_it_in(tmp_path):
    lowering = wb.debug(model, X, [lower_relu, idle], checks=[NPU])
    assert blamed(lowering) == [("trace", 1), ("lower_relu", 2)]
    finding = lowering.findings[-1]
    assert "2 × aten.clamp_min.default, at test_checks.py:17, test_checks.py:18" in finding.cause
    assert [stage.status for stage in lowering][-2:] == ["failed", "unchanged"]
    assert wb.load(lowering.save(tmp_path / "a.wb")).findings == lowering.findings
    assert lowering.reduce(finding).op_count == 1
    assert lowering.fixes(finding)
    lowering.apply(back_to_relu)
    assert blamed(lowering) == [("trace", 1)]
    assert blamed(lowering.undo()) == [("trace", 1), ("lower_relu", 2)]


def test_a_node_that_a_pass_lowers_is_no_finding():
    check = wb.supported_operators([aten.clamp_min])
    assert wb.debug(torch.relu, X, [lower_relu], checks=[check]).outcome == "ok"


def test_a_wrong_result_outranks_a_check():
    assert wb.debug(model, X * 4, [bounded_relu], checks=[NPU]).verdict.kind == "values"


def test_a_watch_checks_the_graph_that_was_compiled():
    class Support(OperatorSupport):
        def is_node_supported(self, _, node):
            return node.target is not aten.clamp_min.default

    with wb.watch(checks=[wb.supported_operators(Support())]) as recording:
        lowered(model, X, [lower_relu])(X)
    assert blamed(recording) == [("lower_relu", 2)]


def test_a_verifier_is_asked_until_it_has_named_every_node():
    def to_python(gm):
        retarget(gm, aten.relu.default, torch.relu)

    lowering = wb.debug(model, X, [to_python, idle], checks=[wb.verified_by(Verifier())])
    assert blamed(lowering) == [("to_python", 2)]


@pytest.mark.parametrize("check", [lambda gm: 1 / 0, lambda gm: ["no"]])
def test_a_check_that_gives_no_answer_is_a_gap(check):
    lowering = wb.debug(torch.relu, X, [lower_relu], checks=[check])
    assert [gap.kind for gap in lowering.gaps] == ["checks"]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: wb.watch(checks=["aten.add"]),
        lambda: wb.supported_operators(["aten.add"]),
        lambda: wb.verified_by(Verifier),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(wb.WorkbenchError):
        misuse()


def test_the_fuzzer_counts_only_what_a_pass_brings_in():
    result = wb.fuzz(lower_relu, (model, (X,)), checks=[NPU], trials=8, isolate=False)
    assert [(f.stage, f.kind) for f in result.findings] == [("lower_relu", "check")]


def test_a_repro_runs_the_check(tmp_path):
    repro = wb.debug(torch.relu, X, [lower_relu], checks=[NPU]).reduce()
    report = (repro.save(tmp_path / "repro") / "README.md").read_text()
    assert "reproduced: `clamp_min" in report
    assert repro.about_test.endswith("needs aten-workbench.")
