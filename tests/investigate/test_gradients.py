import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests import models
from tests.investigate.subjects import X, debug
from tests.rewrites import append, aten, bypass, div_to_mul, editing, emit, retarget, swap

cut_tanh = editing(aten.tanh.default, lambda n: append(n, aten.detach.default), "cut_tanh")
drop_detach = editing(aten.detach.default, bypass, "drop_detach")


def only_finding(*arguments, **options):
    [finding] = debug(*arguments, gradients=True, **options).findings
    assert (finding.kind, finding.severity) == ("gradient", "error")
    return finding


def test_a_cut_gradient_is_laid_on_the_node_that_cuts_it():
    finding = only_finding(*models.mlp(), cut_tanh)
    assert finding.op == "aten.detach.default"
    assert "the gradient of input `input_1` is now zero; that of 2 more" in finding.cause
    assert "no gradient flows back" in finding.cause


def test_a_removed_stop_of_the_gradient():
    def straight_through(x):
        return (x + (x.round() - x).detach()).sin()

    finding = only_finding(straight_through, X, drop_detach)
    assert (finding.node, finding.removed, finding.help) == ("add", ("detach",), "keep `detach`")


def test_a_stop_that_makes_no_difference_may_go():
    def softmax(x):
        shifted = (x - x.amax(-1, keepdim=True).detach()).exp()
        return shifted / shifted.sum(-1, keepdim=True)

    assert debug(softmax, X, drop_detach, gradients=True).findings == []


def test_a_weight_alone():
    def freeze(node):
        node.update_arg(1, emit(node, aten.detach.default, node.args[1]))

    finding = only_finding(*models.mlp(), editing(aten.linear.default, freeze, which=slice(1, 2)))
    assert "the gradient of `2.weight` is now zero" in finding.cause


def test_every_site_is_found_and_a_correct_one_is_left_out():
    def model(x):
        for scale in (2.0, 3.0):
            x = x + (x * scale).tanh()
        return x + torch.ones(4).tanh()

    finding = only_finding(model, X, cut_tanh)
    assert set(finding.sites) == {"detach_default", "detach_default_1"}


def test_another_subgradient_at_a_tie():
    def as_maximum(node):
        zeros = emit(node, aten.zeros_like.default, node.args[0])
        swap(node, emit(node, aten.maximum.default, node.args[0], zeros))

    rewrite = editing(aten.relu.default, as_maximum)
    assert debug(F.relu, X, rewrite, gradients=True).findings == []
    assert only_finding(F.relu, X.round(), rewrite).op == "aten.maximum.default"


def test_inside_a_branch():
    def model(x):
        return torch.cond(x.sum() < 9, lambda t: t.tanh() + t, torch.cos, (x,))

    finding = only_finding(model, X, lambda gm: cut_tanh(gm.true_graph_0))
    assert finding.node == "true_graph_0.detach_default"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_across_a_kink_is_no_fault(dtype):
    x = torch.arange(1, 200).to(dtype)

    def model(x, y):
        return (x / 41.0 - y).relu()

    assert debug(model, (x, x / 41.0), div_to_mul, gradients=True).verdict is None


def test_findings_follow_the_pipeline_and_can_be_repaired():
    lowering = debug(lambda x: (x / 3.0).tanh() + x, X, cut_tanh, gradients=True)
    assert lowering.apply(div_to_mul).status == "inherits"
    lowering.apply(drop_detach)
    assert [(f.stage, f.repaired_by) for f in lowering.findings] == [("cut_tanh", "drop_detach")]
    assert lowering.undo().verdict.stage == "cut_tanh"
    assert lowering.skip("cut_tanh").findings == []


def test_a_stage_that_cannot_run_backward_says_so_and_the_next_is_compared_across_it():
    in_place = retarget(aten.mul.Tensor, aten.mul_.Tensor, "in_place")

    def back(gm):
        retarget(aten.mul_.Tensor, aten.mul.Tensor)(gm)
        cut_tanh(gm)

    lowering = debug(lambda x: x.tanh() * 2.0, X, in_place, back, gradients=True)
    assert lowering["in_place"].status == "unchecked"
    assert "backward cannot run: at `tanh`" in lowering["in_place"].notes[0]
    assert lowering.verdict.stage == "back"
    assert lowering.to_dict()["gradients"] == ["back"]


def test_weights_that_a_pass_folds_are_named_as_not_compared():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 1, 1)
    ).eval()
    model[1].running_var.uniform_(0.5, 2)
    passes = [wb.passes.fold_batch_norm, lambda gm: None]
    lowering = wb.debug(model, torch.randn(2, 2, 3, 3), passes, gradients=True)
    assert lowering.findings == []
    assert "replaced `0.weight`" in lowering["fold_batch_norm"].notes[0]
    assert lowering[-1].notes == ()
    assert all(weight.grad is None for weight in model.parameters())


def test_state_and_inputs_that_are_written_to():
    lowering = wb.debug(*models.stateful(), [div_to_mul], gradients=True)
    assert lowering.findings == []
    assert "div_to_mul" in lowering.to_dict()["gradients"]


def test_nothing_to_differentiate_is_no_comfort():
    assert "no output has a gradient" in repr(debug(torch.argmax, X, gradients=True))
