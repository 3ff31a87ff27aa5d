import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import workbench as wb
from tests.rewrites import aten, editing
from workbench import examples

X = torch.ones(256)  # 1 KiB.


def mm_to_broadcast(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.mm.default):
        with gm.graph.inserting_before(node):
            rows = gm.graph.call_function(aten.unsqueeze.default, (node.args[0], 2))
            products = gm.graph.call_function(aten.mul.Tensor, (rows, node.args[1]))
        node.target, node.args = aten.sum.dim_IntList, (products, [1])


def counted(module, args):
    with FlopCounterMode(display=False) as counter:
        module(*args)
    return counter.get_total_flops()


def without_gradients(x, w):
    with torch.no_grad():
        y = x @ w
    return y @ w


def traced_modules():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    return torch.fx.symbolic_trace(model), (torch.ones(3, 4),)


@pytest.mark.parametrize(
    "build",
    [
        lambda: examples.tiny_transformer(1),
        examples.tiny_convnet,
        traced_modules,
        lambda: (without_gradients, (torch.ones(3, 4), torch.ones(4, 4))),
    ],
)
def test_flops_equal_those_of_torchs_counter(build):
    model, args = build()
    lowering = wb.trace(model, args)
    assert lowering.summary.flops.tolist() == [counted(model, args)] * len(lowering)
    assert counted(model, args) > 0


@pytest.mark.parametrize(
    ("function", "kibibytes"),
    [
        (lambda x: x.view(16, 16).t(), 1),
        (lambda x: x.sin().cos().tanh().exp(), 3),
        (lambda x: x.sin().add_(1).view(16, 16).mul_(2), 2),
        (lambda x: (x.sin(), x.cos(), x.tanh()), 4),
        (lambda x: x.repeat(4)[:256].sin(), 6),  # The slice keeps all of its base alive.
    ],
)
def test_peak_bytes_follow_storages_to_their_last_use(function, kibibytes):
    assert wb.trace(function, X, decompose=False).summary.peak_bytes[0] == 1024 * kibibytes


@pytest.mark.parametrize("budget", [None, 0])
def test_a_correct_pass_that_blows_up_an_intermediate_is_noted(budget):
    args = torch.ones(32, 32), torch.ones(32, 32)
    lowering = wb.debug(torch.mm, args, [mm_to_broadcast], memory_budget=budget)
    assert lowering.summary.peak_bytes.tolist() == [3 * 4096, 3 * 4096, 35 * 4096]
    note = "peak memory grows 12 times, from 12 KiB to 140 KiB"
    assert lowering[-1].notes == (note,)
    assert lowering.summary.notes[2] == note
    assert note in repr(lowering) and note in lowering._repr_html_()
    data = lowering.to_dict()
    assert (data["outcome"], data["stages"][2]["notes"]) == ("ok", [note])
    operators = lowering[-1].diff.operators
    assert operators.loc["aten.mm.default"].tolist() == [1, 0, -1]
    assert operators.change.sum() == 2


@pytest.mark.parametrize(("copies", "noted"), [(1, False), (2, True)])
def test_flops_are_noted_only_past_double(copies, noted):
    def repeat(gm):
        [node] = gm.graph.find_nodes(op="call_function", target=aten.mm.default)
        with gm.graph.inserting_before(node):
            for _ in range(copies):
                gm.graph.node_copy(node)

    lowering = wb.debug(torch.mm, (torch.ones(4, 4), torch.ones(4, 4)), [repeat])
    assert ("FLOPs grow 3.0 times, from 128 FLOP to 384 FLOP" in lowering[-1].notes) == noted
    assert bool(lowering[-1].notes) == noted


def test_a_graph_that_crashes_has_no_cost():
    square = editing(aten.mm.default, lambda node: node.update_arg(1, node.args[0]))
    lowering = wb.debug(torch.mm, (torch.ones(2, 3), torch.ones(3, 4)), [square])
    missing = lowering.summary[["flops", "peak_bytes"]].isna().all(axis=1)
    assert missing.tolist() == [False, False, True]
    assert lowering[-1]._cost.node_flops == {"mm": None}


def test_an_operators_own_formula_is_used_and_may_fail():
    @torch.library.custom_op("cost_test::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    scaled.register_fake(torch.empty_like)
    register_flop_formula(torch.ops.cost_test.scaled)(lambda shape, out_shape: shape[0] * shape[1])
    flops = [wb.trace(scaled, x, decompose=False).summary.flops[0] for x in (X.view(16, 16), X)]
    assert flops[0] == 256 and math.isnan(flops[1])


def test_times_are_of_the_stages_own_run_and_wait_until_they_are_asked_for():
    calls = []

    @torch.library.custom_op("cost_test::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    noted.register_fake(torch.empty_like)
    scale = editing(aten.mul.Tensor, lambda node: node.update_arg(1, 2.0))
    lowering = wb.debug(lambda x: noted(x) * 2, X, [scale], decompose=False)
    calls.clear()
    lowering.summary, repr(lowering)
    assert calls == []
    for stage in lowering:
        assert stage._cost.node_seconds["noted"] > 0
        assert calls  # The checked run of the second stage did not call it.
        calls.clear()


def test_times_are_told_only_once_asked_for_and_add_up(tmp_path):
    def longer(gm):
        [node] = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
        with gm.graph.inserting_before(node):
            node.args = (gm.graph.call_function(torch.ops.aten.clone.default, node.args),)

    lowering = wb.debug(lambda x: x.sin().cos(), torch.ones(4), [longer], decompose=False)
    assert "nodes take" not in repr(lowering) and lowering.summary.seconds.isna().all()
    stages, nodes, edits = lowering.times(), lowering[1].times(), lowering[1].diff.times()
    assert set(nodes.index) == {"clone_default", "sin", "cos"}
    assert stages.seconds["longer"] == pytest.approx(nodes.seconds.sum())
    assert edits[["before", "after"]].sum().tolist() == pytest.approx(stages.seconds.tolist())
    assert edits.change.sum() == pytest.approx(stages.change["longer"])
    assert "aten.cos.default, unchanged" in list(edits.edit) and "nodes take" in repr(lowering)
    assert wb.load(lowering.save(tmp_path / "timed.wb")).times().equals(stages)
    assert lowering.to_dict()["stages"][1]["seconds"] == stages.seconds["longer"]
