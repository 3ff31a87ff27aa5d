import runpy

import pytest
import torch
from torch import nn
from torch.export import Dim

import workbench as wb
from tests import models
from tests.investigate.subjects import X, abs_to_relu, debug, rewrite
from tests.rewrites import append, aten, bypass, div_to_mul, editing, emit, retarget, swap


def hidden(lowering, kind, *phrases):
    [finding] = lowering.findings
    assert finding is lowering.verdict
    assert finding.kind == kind, finding
    assert all(phrase in finding.probe.description for phrase in phrases), finding
    assert finding.probe.description in finding.cause
    return finding


def test_the_finding_carries_an_input_on_which_the_lowered_graph_is_wrong():
    lowering = debug(torch.abs, X.abs(), abs_to_relu, probe=True)
    probe = hidden(lowering, "values", "negative").probe
    assert not torch.equal(lowering[-1].graph_module(*probe.args), torch.abs(*probe.args))
    probe.args[0].zero_()
    assert lowering[-1].status == "failed"
    assert lowering[-1].value("abs_1").min() > 0
    assert lowering.on(probe)[-1].value("abs_1").max() == 0
    assert lowering.on(probe).verdict.node == "abs_1"


def test_hidden_findings_follow_the_pipeline():
    mend = rewrite(aten.relu.default, aten.abs.default, "mend")
    lowering = debug(lambda x: x.abs() / 3.0, X.abs(), div_to_mul, probe=6)
    assert lowering.findings == []
    assert lowering.apply(abs_to_relu).status == "failed"
    assert lowering.apply(lambda gm: None).status == "inherits"
    lowering.apply(mend)
    assert [(f.severity, f.repaired_by) for f in lowering.findings] == [("warning", "mend")]
    assert lowering.undo().verdict.stage == "abs_to_relu"
    assert lowering.skip("div_to_mul").verdict.stage_index == 1
    assert lowering.disable("abs_to_relu").findings == []
    assert lowering.enable("abs_to_relu").verdict.stage == "abs_to_relu"
    assert lowering.replace("abs_to_relu", div_to_mul).findings == []


def test_a_size_of_one_unless_it_is_ruled_out():
    squeeze = rewrite(aten.squeeze.dim, aten.squeeze.default, arguments=lambda n: n.args[:1])

    def check(dim):
        return debug(
            lambda x: x.squeeze(1), X[:, None], squeeze, dynamic_shapes=({0: dim},), probe=9
        )

    hidden(check(Dim.AUTO), "shape", "dim 0 of `x` is 1, not 3")
    ruled_out = check(Dim("rows", min=2, max=5))
    assert ruled_out.findings == []
    sizes = ruled_out.probes.query("family == 'size'").probe
    assert {len(probe.args[0]) for probe in sizes} == {2, 4, 5}


def test_sizes_that_depend_on_each_other_move_together():
    rows = Dim("rows", min=2, max=6)
    args = X, torch.cat([X, X])
    shapes = {0: rows}, {0: 2 * rows}
    lowering = debug(lambda a, b: torch.cat([a, a]) + b, args, dynamic_shapes=shapes, probe=9)
    sizes = lowering.probes.query("family == 'size'")
    assert set(sizes.outcome) == {"agrees"}
    assert [len(probe.args[1]) for probe in sizes.probe] == [8, 4, 12]


def test_negative_integers_are_tried_where_they_are_no_indices():
    truncate = editing(aten.div.Tensor_mode, lambda n: n.update_kwarg("rounding_mode", "trunc"))

    def model(counts, rows):
        return torch.div(counts, 2, rounding_mode="floor").index_select(0, rows)

    lowering = debug(model, (torch.arange(2, 8), torch.tensor([4, 2, 3])), truncate, probe=True)
    hidden(lowering, "values", "`counts` is negative")
    assert all(0 <= row <= 5 for probe in lowering.probes.probe for row in probe.args[1])


@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: nn.functional.embedding(ids.int().view(2, 2), table),
        lambda table, ids: table.index_select(0, ids),
        lambda table, ids: table.t().gather(1, ids[None]),
        lambda table, ids: table.t()[:, ids] + table[ids, ids].sum(),
    ],
)
def test_placeholder_ids_are_spread_over_their_smallest_table(look_up, fill):
    drop = editing(aten.clamp.default, lambda node: swap(node, node.args[0]))
    args = torch.arange(12.0).view(3, 4), torch.full((4,), fill)
    lowering = debug(lambda table, ids: look_up(table, ids), args, probe=True)
    assert {int(i) for probe in lowering.probes.probe for i in probe.args[1]} >= {0, 1, 2}
    assert set(lowering.probes.outcome) == {"agrees"}

    def model(ids):
        return look_up(torch.eye(3)[2:].t().expand(3, 4), ids).clamp(max=0.5)

    probe = hidden(debug(model, args[1], drop, probe=True), "values").probe
    assert 2 in probe.args[0] % 3  # The only row above the bound; indexing may reach it as -1.


def test_an_index_with_a_use_of_unknown_range_is_not_spread():
    ids = torch.tensor([0, 0])
    for model, args in [
        (lambda i: X[i] + X[i + 2], ids),
        (lambda i, same: X[i] + X[same + 2], (ids, ids)),
    ]:
        assert not any(probe.args[0].any() for probe in debug(model, args, probe=True).probes.probe)


def test_integers_are_tried_at_the_constants_that_they_are_compared_with():
    strict, ids = retarget(aten.ge.Scalar, aten.gt.Scalar), torch.tensor([0, 2, 3])
    hidden(debug(lambda i: i >= 50, ids, strict, probe=True), "values", "compares with (50)")
    table = torch.arange(9.0)
    lowering = debug(lambda i: table[i] * (i >= 7) * (i != 9), ids, strict, probe=True)
    hidden(lowering, "values", "compares with (7)")
    assert "refused" not in set(lowering.probes.outcome)


def test_an_index_that_may_wrap_is_tried_negative():
    def select(node):
        swap(node, emit(node, aten.index_select.default, node.args[0], 0, node.args[1][0]))

    args = X, torch.tensor([0, 2])
    lowering = debug(lambda x, i: x[i], args, editing(aten.index.Tensor, select), probe=4)
    hidden(lowering, "crash", "`i` is negative")


def test_ties_and_thresholds():
    strict = retarget(aten.ge.Scalar, aten.gt.Scalar)
    hidden(debug(lambda x: x >= 0.3, X, strict, probe=True), "values", "compares with (0.3)")

    def half_up(node):
        swap(node, emit(node, aten.floor.default, emit(node, aten.add.Tensor, node.args[0], 0.5)))

    lowering = debug(torch.round, X, editing(aten.round.default, half_up), probe=5)
    hidden(lowering, "values", "ties")


def test_rounding_that_a_contrived_input_magnifies_is_a_remark():
    x = torch.arange(1, 200) * 0.41 + 1e-5
    lowering = debug(lambda x: (x.round() / 41.0).floor(), x, div_to_mul, probe=[x * 100])
    assert lowering.verdict.by_rounding  # The user's own input is not contrived.
    lowering = debug(lambda x: (x.round() / 41.0).floor(), x / 3, div_to_mul, probe=True)
    assert lowering.findings == []
    assert "magnifies" in " ".join(lowering.probes.detail)
    assert "with a remark" in repr(lowering)


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo().min])
def test_masked_outputs_do_not_make_an_error_look_like_rounding(fill):
    def model(x):
        return x.abs().masked_fill(torch.arange(4) > 0, fill)

    hidden(debug(model, X.abs().repeat(4, 1), abs_to_relu, probe=4), "values")


def test_accuracy_that_is_lost_near_zero_alone_is_a_warning():
    def by_exp(node):
        swap(node, emit(node, aten.sub.Tensor, emit(node, aten.exp.default, node.args[0]), 1))

    [finding] = debug(torch.expm1, X, editing(aten.expm1.default, by_exp), probe=True).findings
    assert (finding.severity, finding.probe.description) == (
        "warning",
        "`args_0` is 10,000 times as small",
    )


def test_the_other_branch_of_a_cond():
    def model(x):
        return torch.cond(x.min() < 20, torch.sin, torch.cos, (x,))

    def wrong(gm):
        retarget(aten.cos.default, aten.neg.default)(gm.false_graph_0)

    def right(gm):
        editing(aten.cos.default, lambda n: append(n, aten.mul.Tensor, 1.0))(gm.false_graph_0)

    lowering = debug(model, X, wrong, probe=6)
    assert hidden(lowering, "values", "shifted by 30").node == "false_graph_0.cos"
    assert lowering.replace("wrong", right)["right"].status == "exact"


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x):
        result = x + self.count
        self.count.add_(1)
        return result


def fold_state(gm):
    """Takes a buffer that starts at zero for a constant."""
    editing(aten.add.Tensor, lambda node: node.update_arg(1, 0.0))(gm)


@pytest.mark.usefixtures("quick_save")
def test_a_second_call_shows_state_and_can_be_reduced(tmp_path):
    model = Counter()
    lowering = debug(model, X, fold_state, probe=1)
    hidden(lowering, "values", "second time")
    assert not model.count.any()
    script = runpy.run_path(str(lowering.reduce().save(tmp_path) / "repro.py"))
    assert "differs" in script["symptom"]()
    assert "It runs the pass itself" in (tmp_path / "README.md").read_text()


def test_a_layout_that_the_graph_asked_for_must_stay():
    def model(x):
        return x.clone(memory_format=torch.contiguous_format).sin()

    lowering = debug(model, X, editing(aten.clone.default, bypass), probe=2)
    hidden(lowering, "layout", "transposed", "strides (1, 3), not (4, 1)")

    commute = editing(aten.add.Tensor, lambda n: setattr(n, "args", n.args[::-1]))
    assert debug(lambda x: x + torch.ones(3, 4), X, commute, probe=2).findings == []


def test_inputs_that_the_model_or_the_trace_cannot_take_are_refused_and_counted():
    lowering = debug(lambda x: x.contiguous().view(-1).log(), X.abs(), probe=4)
    refused = dict(lowering.probes.query("outcome == 'refused'")[["family", "detail"]].values)
    assert refused == {
        "values": "the model itself gives NaN or infinity",
        "layout": "the traced graph raises at `view`",
    }
    assert "2 other inputs ran, 2 refused, 9 beyond the budget" in repr(lowering)
    with pytest.raises(wb.WorkbenchError, match="did not run"):
        lowering.on(lowering.probes.probe.iloc[-1])


def test_no_probe_is_no_comfort():
    lowering = debug(lambda x: x.log(), X.abs(), probe=1)
    assert lowering["trace"].status == "unchecked"
    assert "no other input could be tried" in repr(lowering)
    with pytest.raises(wb.WorkbenchError, match="probe=True"):
        debug(torch.abs, X).probes  # noqa: B018


def test_an_interrupt_leaves_stages_unchecked_until_resumed():
    interrupts = [KeyboardInterrupt]

    def fragile_abs(x):
        if x.max() < 0 and interrupts:
            raise interrupts.pop()
        return x.abs()

    with pytest.raises(KeyboardInterrupt):
        debug(torch.abs, X.abs(), retarget(aten.abs.default, fragile_abs), probe=1)
    lowering = wb.unfinished()
    assert [stage.status for stage in lowering] == ["unchecked", "unchecked"]
    assert lowering.to_dict()["probes"] is None
    assert [stage.status for stage in lowering.resume()] == ["exact", "exact"]


def test_a_fault_on_the_example_is_reported_once():
    lowering = debug(torch.abs, X, abs_to_relu, probe=6, gradients=True)
    assert [(f.kind, f.probe) for f in lowering.findings] == [("values", None)]


def test_a_correct_pipeline_on_a_transformer_raises_nothing():
    model, args = models.bert(layers=1)
    passes = [wb.passes.compose_linear, wb.passes.view_to_reshape, wb.passes.remove_clones]
    lowering = wb.debug(model, args, passes, probe=True, gradients=True)
    assert repr(lowering).splitlines()[-1].startswith("ok:"), lowering
    assert "has a first row of nothing but 0" in " ".join(lowering.probes.input)


def test_probes_reach_a_backend(tmp_path):
    lowering = debug(torch.abs, X.abs(), wb.backend(lambda gm, _: torch.relu, "npu"), probe=8)
    assert (lowering.verdict.stage, lowering.verdict.probe.family) == ("npu", "values")
    assert lowering.on(lowering.verdict.probe).verdict.stage == "npu"
    assert wb.load(lowering.save(tmp_path / "npu.wb")).findings == lowering.findings


def test_a_right_backend_takes_no_blame_on_probes():
    compiled = wb.backend(lambda gm, inputs: gm, "as_is")
    assert debug(torch.abs, X.abs(), compiled, probe=True, gradients=True).outcome == "ok"
    lowering = debug(torch.abs, X.abs(), abs_to_relu, compiled, probe=2)
    assert lowering.fixes()[0].passes[-1] is compiled
    assert lowering.reduce().op_count == 1
