"""Where a NaN or an infinity first appears, and what must stay in float32."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.passes.oracle import exported
from workbench.passes import to_dtype

R, HALF, aten = torch.randn, torch.float16, torch.ops.aten
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def loud(scale):
    """Layer `1` gives numbers of about a third of `scale` squared."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Norm(), nn.Linear(8, 2))
    for layer in model[:2]:
        layer.weight.data *= scale
    return model, R(4, 8)


def origins(function, *args, **options):
    lowering = wb.trace(function, args, **options)
    assert lowering.outcome == "ok"
    return [(f.kind, f.severity, f.node) for f in lowering.findings]


def test_a_model_whose_own_result_is_nan_gets_a_warning_with_the_inputs():
    model, x = loud(1000)
    lowering = wb.debug(model.half(), x.half(), [wb.passes.compose_linear])
    [finding] = lowering.findings
    assert (finding.severity, finding.module, finding.stage) == ("warning", "1", "trace")
    largest = model[0](x.half()).abs().max().item()
    assert f"`linear`, at most {largest:.4g}" in finding.cause and "as in eager" in finding.cause
    assert [stage.status for stage in lowering] == ["exact"] * 3
    with pytest.raises(wb.WorkbenchError, match="the model itself"):
        lowering.reduce(finding)


@pytest.mark.parametrize(
    ("function", "origin"),
    [
        (lambda x: x.masked_fill(CAUSAL, -torch.inf) * 2, None),
        (lambda x: x + torch.full((4, 4), -torch.inf, dtype=HALF).triu(1), None),
        (lambda x: (x.masked_fill(CAUSAL, -torch.inf) + (x * 9e4).abs()).softmax(-1), "mul"),
        (lambda x: x.masked_fill(CAUSAL | True, -torch.inf).softmax(-1), "softmax"),
        (lambda x: ((CAUSAL * -6e4).half() * 2 + x.exp().exp().pow(99)).softmax(-1), "pow_1"),
        (lambda x: (x * 9e4).sigmoid() + (x * 0).log() * 0, "log"),
        (
            lambda x: x.abs() * 0 + 6e4 + (CAUSAL * 0 + 6e4).half().masked_fill(CAUSAL, -torch.inf),
            "add_2",
        ),
    ],
)
def test_masks_and_absorbed_overflows_are_no_origin(function, origin):
    found = origins(function, R(4, 4).half(), decompose=False)
    assert found == [("nonfinite", "warning", origin)] * bool(origin)


def test_an_origin_in_an_input_a_write_or_a_branch():
    def writes(x):
        y = x.clone()
        y[0].div_(0)
        return y + 1

    def branches(x):
        return torch.cond(x.sum() > 0, lambda x: (-x).sqrt() + 1, torch.cos, (x,)) * 2

    assert origins(lambda x: x + 1, torch.tensor([1, torch.nan]))[0][2] in ("x", "args_0")
    assert origins(writes, torch.ones(2, 2), decompose=False)[0][2] == "div_"
    assert origins(branches, torch.ones(2), decompose=False)[0][2] == "true_graph_0.sqrt"


def test_an_overflow_on_a_later_call_is_told_once():
    calls = [(torch.full((2,), size, dtype=HALF),) for size in (1, 20, 30)]
    lowering = wb.debug(lambda x: x.exp() + 1, calls=calls)
    assert [(f.severity, f.node, f.call) for f in lowering.findings] == [("warning", "exp", 1)]
    assert (lowering.outcome, set(lowering.calls.outcome)) == ("ok", {"agrees"})


def test_a_pass_is_blamed_at_its_edit_and_told_where_that_overflows():
    def scales(gm):
        [node] = gm.graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        node.update_arg(1, 200)

    verdict = wb.debug(lambda x: (x * 2).exp() + 1, torch.ones(3), [scales]).verdict
    assert (verdict.kind, verdict.node) == ("nonfinite", "mul")
    assert "first appears at `exp`" in verdict.cause and "`mul`, at most 200" in verdict.cause


def test_a_half_copy_is_compared_by_its_numbers():
    model, x = loud(1000)
    verdict = wb.compare(model, copy.deepcopy(model).half(), (x,)).verdict
    assert (verdict.kind, verdict.module) == ("nonfinite", "1")
    assert wb.compare(model.half(), model, (x,)).findings[0].module == "1"

    model, x = loud(1)
    half = copy.deepcopy(model).half()
    fine = wb.compare(model, half, (x,))
    noise = (half(x.half()).double() - model(x)).norm() / model(x).norm()
    assert fine[-1].snr == pytest.approx(-20 * noise.log10().item(), abs=0.01)
    assert (fine.outcome, [f.kind for f in fine.findings]) == ("ok", ["dtype"])
    assert wb.compare(half, model, (x,)).outcome == "ok"
    half[3].bias.data += 0.1
    assert wb.compare(model, half, (x,)).verdict.module == "3"


def test_a_mask_at_the_limit_of_each_dtype_is_no_noise():
    def attends(x):
        return (x - 40 + torch.where(CAUSAL, torch.finfo(x.dtype).min, 0.0)).softmax(-1)

    worst = wb.debug(attends, R(4, 4), [wb.lossy(to_dtype(HALF), 20)])[-1].worst_nodes
    assert worst.own_snr.min() > 30


def test_the_set_to_keep_holds_in_plain_torch_and_none_of_it_can_go():
    model, x = loud(40)
    lowering = wb.debug(model, x, [to_dtype(HALF)])
    assert lowering.verdict.module == "2"
    nodes, modules, skip = lowering.fixes()
    assert (modules.keep, modules.flops_share, skip.scope) == (["2"], 0, "skip")

    def snr(keep):
        result = to_dtype(HALF, keep)(exported(model, x))(x)
        return -20 * ((result - model(x)).norm() / model(x).norm()).log10().item()

    assert snr(nodes.keep) == pytest.approx(nodes.snr, abs=0.01) and nodes.snr >= 40
    assert not any(snr(set(nodes.keep) - {name}) >= 40 for name in nodes.keep)
    assert lowering.use(nodes).outcome == "ok"


def test_the_set_to_keep_comes_with_its_share_of_the_flops():
    model, x = loud(1000)
    fix = wb.debug(model, x, [to_dtype(HALF)]).fixes()[1]
    assert (fix.keep, fix.flops_share) == (["1", "2"], pytest.approx(64 / (64 + 64 + 16)))


def test_any_lossy_pass_can_be_kept_from_a_node():
    def coarse(gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.update_arg(1, float(round(node.args[1])))

    function = lambda x: (x * 3.001).sin() + x * 1.4 + (x * 2.001).cos()  # noqa: E731
    assert wb.debug(function, R(9), [wb.lossy(coarse, 40)]).fixes()[0].keep == ["mul_1"]


def test_memory_that_is_yet_to_be_written_has_no_range():
    lowering = wb.trace(lambda x: torch.empty(2).copy_(x), torch.ones(2), decompose=False)
    assert lowering[0].nodes.max_abs.isna()["empty"] and not lowering[0].nodes.nonfinite.any()


def test_the_range_of_each_node_is_a_column_and_an_overlay():
    x = torch.tensor([-300, 2, torch.nan], dtype=HALF)
    lowering = wb.trace(lambda x: (x.nan_to_num().square(), x > 0), x, decompose=False)
    nodes = lowering[0].nodes
    assert nodes.max_abs.iloc[:3].tolist() == [300, 300, 4] and nodes.max_abs.isna()["gt"]
    assert nodes.nonfinite.tolist() == [1, 0, 1, 0, 0]
    shown = lowering._controller().ask("measure", {"stage": 0, "kind": "range"})
    assert (shown["nan_to_num"], shown["square"]) == (300, 1e308)
