import functools
import operator

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from tests import models

aten = torch.ops.aten


def debug(function, args, compile_function, passes=(), **options):
    graph = make_fx(function)(*(arg.clone() for arg in args))
    return wb.debug(graph, args, [*passes, wb.backend(compile_function)], device="cpu", **options)


def eager(gm, example_inputs):
    return gm


def miscompiling(target, replacement, when=lambda node: True):
    def miscompile(gm, example_inputs):
        for node in gm.graph.find_nodes(op="call_function", target=target):
            if when(node):
                node.target = replacement
        gm.recompile()
        return gm

    return miscompile


def in_float64(gm, example_inputs):
    gm.double()
    return lambda *inputs: [out.float() for out in gm(*(x.double() for x in inputs))]


def layers(x):
    for _ in range(3):
        x = (x @ x.t()).tanh().sin() + x
    return x


@pytest.fixture
def x():
    return torch.randn(6, 6)


def onnx_runtime(gm, example_inputs, plant=lambda model: None):
    import onnxruntime

    model = torch.onnx.export(gm, tuple(example_inputs), verbose=False).model_proto
    plant(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return lambda *xs: session.run(None, {n: x.numpy() for n, x in zip(names, xs, strict=True)})


def test_onnx_runtime_rounds_differently_and_is_no_alarm():
    lowering = wb.debug(*models.mlp(), [wb.backend(onnx_runtime)], device="cpu")
    assert lowering.findings == []
    assert (lowering[-1].name, lowering[-1].status) == ("onnx_runtime", "close")


def test_a_fault_planted_in_the_onnx_model_is_narrowed_to_its_operator():
    def tanh_gelu(model):
        for node in model.graph.node:
            if node.op_type == "Gelu":
                node.attribute[0].s = b"tanh"

    model = nn.Sequential(nn.ReLU(), nn.GELU(), nn.GELU()).eval()
    faulty = functools.partial(onnx_runtime, plant=tanh_gelu)
    lowering = wb.debug(model, torch.randn(4, 8) * 3, [wb.backend(faulty)], device="cpu")
    (finding,) = lowering.findings
    assert (finding.kind, finding.stage, finding.op) == (
        "values",
        "onnx_runtime",
        "aten.gelu.default",
    )
    assert (finding.node, finding.sites, finding.module) == ("gelu", ("gelu", "gelu_1"), "1")


def test_only_outputs_are_shown_as_compared(x):
    stage = debug(layers, (x,), in_float64)[-1]
    assert stage.status == "close"
    assert "only the results are compared" in stage.notes[0]
    calls = stage.nodes[stage.nodes.op.str.startswith("aten")]
    assert list(calls.index[calls.error.notna()]) == ["add_2"]
    assert torch.allclose(stage.value("add_2"), layers(x), atol=1e-4)
    with pytest.raises(wb.WorkbenchError):
        stage.value("tanh")


def test_every_site_of_a_fault_is_in_one_finding(x):
    (finding,) = debug(layers, (x,), miscompiling(aten.sin.default, aten.cos.default)).findings
    assert (finding.kind, finding.node) == ("values", "sin")
    assert finding.sites == ("sin", "sin_1", "sin_2")


def test_a_site_that_is_compiled_rightly_is_not_listed(x):
    def function(x):
        return x.sum(0).sin().sum() + x.sum(1).cos() + x.exp().sum(1)

    wrong_dim = miscompiling(aten.sum.dim_IntList, aten.amax.default, lambda n: n.args[1] == [1])
    assert debug(function, (x,), wrong_dim).verdict.sites == ("sum_3", "sum_4")


@pytest.mark.parametrize("length", range(5))
def test_a_wrong_fusion_is_narrowed_to_the_nodes_that_it_needs(x, length):
    def function(x):
        for _ in range(length):
            x = x.sin()
        y = x.tanh()
        return y.exp() * x.cos(), x.exp().sin()

    def after_tanh(node):
        return node.args[0].target is aten.tanh.default

    verdict = debug(
        function, (x,), miscompiling(aten.exp.default, aten.exp2.default, after_tanh)
    ).verdict
    assert (verdict.sites, verdict.related) == (("exp",), ("tanh",))


def test_two_faults_are_two_findings(x):
    def both(gm, inputs):
        miscompiling(aten.sin.default, aten.cos.default)(gm, inputs)
        return miscompiling(aten.tanh.default, aten.sigmoid.default)(gm, inputs)

    assert [f.node for f in debug(layers, (x,), both).findings] == ["tanh", "sin"]


def test_a_wrong_value_that_reaches_no_output_is_not_blamed(x):
    def both(gm, inputs):
        miscompiling(aten.exp.default, aten.exp2.default)(gm, inputs)
        return miscompiling(aten.sin.default, aten.cos.default)(gm, inputs)

    lowering = debug(lambda x: (x.exp().sign() * x).sin(), (x,), both)
    assert [finding.node for finding in lowering.findings] == ["sin"]


def test_a_node_with_several_results_is_named_itself(x):
    def smallest(x, k):
        return aten.topk.default(x, k, -1, False)

    lowering = debug(
        lambda x: x.sin().topk(2)[0] + 1, (x,), miscompiling(aten.topk.default, smallest)
    )
    assert lowering.verdict.node == "topk"


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        ("shape", lambda x: x.sin()[:1]),
        ("dtype", lambda x: x.sin().double()),
        ("nonfinite", lambda x: x.sin() / 0),
    ],
)
def test_the_kind_is_what_a_caller_sees(x, kind, wrong):
    verdict = debug(
        lambda x: x.exp().sin() * 2, (x,), miscompiling(aten.sin.default, wrong)
    ).verdict
    assert (verdict.kind, verdict.node) == (kind, "sin")


def test_rounding_that_a_step_magnifies_is_a_warning():
    by_reciprocal = miscompiling(aten.div.Tensor, lambda x, d: x * (1 / d))
    lowering = debug(lambda x: (x / 41).floor(), (torch.arange(400.0) * 41,), by_reciprocal)
    assert [(f.severity, f.node) for f in lowering.findings] == [("warning", "floor")]
    assert lowering[-1].status == "unchecked"


def test_rounding_that_adds_up_over_many_nodes_before_a_step_is_a_warning():
    def function(x):
        for _ in range(20):
            x = x.abs()
        return x.floor()

    one_bit_less = miscompiling(aten.abs.default, lambda x: x.abs().nextafter(torch.zeros(())))
    x = torch.tensor([1 + 16 * 2.0**-23, 1.5])
    assert [(f.severity, f.node) for f in debug(function, (x,), one_bit_less).findings] == [
        ("warning", "floor")
    ]


def test_a_tolerance_replaces_the_judgement(x):
    off = miscompiling(aten.sin.default, lambda x: x.sin() + 1e-3)
    assert debug(torch.sin, (x,), off).verdict.node == "sin"
    assert debug(torch.sin, (x,), off, tolerance=1e-2)[-1].status == "close"


def test_other_random_numbers_leave_the_stage_unchecked_and_hide_no_fault(x):
    def noisy(x):
        return (x + torch.rand_like(x)).sin()

    redraws = miscompiling(aten.rand_like.default, lambda x, **_: 1 - torch.rand_like(x))
    lowering = debug(noisy, (x,), redraws)
    assert (lowering.findings, lowering[-1].status) == ([], "unchecked")

    def also_wrong(gm, inputs):
        return miscompiling(aten.sin.default, aten.cos.default)(redraws(gm, inputs), inputs)

    assert debug(noisy, (x,), also_wrong).verdict.node == "sin"


def test_a_lost_write_to_an_input_is_a_mutation(x):
    def function(x):
        y = x.sin().exp()
        x.mul_(2)
        return y

    assert debug(function, (x,), eager)[-1].status == "exact"
    verdict = debug(function, (x,), miscompiling(aten.mul_.Tensor, aten.mul.Tensor)).verdict
    assert (verdict.kind, verdict.node) == ("mutation", "mul_")


def test_a_buffer_that_the_backend_keeps_to_itself_is_unchecked():
    def with_own_copy(gm, inputs):
        return torch.fx.GraphModule(gm, gm.graph).to(torch.float64).to(torch.float32)

    lowering = wb.trace(nn.BatchNorm1d(4), torch.randn(5, 4), device="cpu")
    assert lowering.apply(wb.backend(eager)).status == "exact"
    stage = lowering.undo().apply(wb.backend(with_own_copy))
    assert (stage.status, stage.findings) == ("unchecked", [])
    assert "`running_mean`" in stage.notes[-1]


def test_an_operator_that_cannot_be_compiled_is_a_result(x):
    def lacks_tanh(gm, inputs):
        if gm.graph.find_nodes(op="call_function", target=aten.tanh.default):
            raise NotImplementedError("no kernel")
        return gm

    verdict = debug(layers, (x,), lacks_tanh).verdict
    assert (verdict.kind, verdict.sites) == ("pass_raised", ("tanh", "tanh_1", "tanh_2"))
    assert "NotImplementedError: no kernel" in verdict.cause


def test_compiled_code_that_raises_is_a_crash(x):
    verdict = debug(layers, (x,), miscompiling(aten.sin.default, operator.index)).verdict
    assert (verdict.kind, verdict.node) == ("crash", "sin")


@pytest.mark.parametrize(
    ("kind", "broken"),
    [
        ("pass_raised", lambda gm, inputs: 1 / 0),
        ("pass_raised", lambda gm, inputs: None),
        ("crash", lambda gm, inputs: lambda: None),
        ("values", lambda gm, inputs: lambda *xs: [out + 1 for out in gm(*xs)]),
        ("shape", lambda gm, inputs: lambda *xs: gm(*xs) * 2),
    ],
)
def test_a_backend_that_fails_on_everything_blames_no_node(x, kind, broken):
    lowering = debug(layers, (x,), broken)
    assert (lowering.verdict.kind, lowering.verdict.node) == (kind, None)
    assert lowering[-1].status == "failed"


def test_an_earlier_fault_is_not_laid_on_the_backend(x):
    def wrong(gm):
        miscompiling(aten.sin.default, aten.cos.default)(gm, [])

    def crashes(gm):
        miscompiling(aten.sin.default, aten.cholesky_solve.default)(gm, [])

    for earlier, status in ((wrong, "inherits"), (crashes, "not run")):
        lowering = debug(layers, (x,), eager, [earlier])
        assert {finding.stage for finding in lowering.findings} == {earlier.__name__}
        assert lowering[-1].status == status


def test_the_backend_gets_the_nodes_and_is_held_to_their_meaning(x):
    with wb.run_as(aten.sin.default, torch.cos):
        lowering = wb.trace(make_fx(layers)(x), x, device="cpu")
    as_meant = miscompiling(aten.sin.default, aten.cos.default)
    assert lowering.apply(wb.backend(as_meant)).status == "exact"
    assert lowering.undo().apply(wb.backend(eager)).findings[0].node == "sin"


def test_a_graph_that_only_the_backend_can_run_is_held_against_the_last_that_ran(x):
    def lower(gm):
        miscompiling(aten.sin.default, aten.sinh.default)(gm, [])

    with wb.run_as(aten.sinh.default, None):
        right = debug(layers, (x,), miscompiling(aten.sinh.default, aten.sin.default), [lower])
        wrong = debug(layers, (x,), eager, [lower])
    assert [stage.status for stage in right][1:] == ["not run", "exact"]
    assert (wrong.verdict.stage, wrong.verdict.node) == ("eager", None)
    assert "`lower` could not be run" in wrong.verdict.cause


def test_the_backend_may_ruin_what_it_is_given():
    def vandal(gm, inputs):
        for tensor in (*gm.parameters(), *inputs):
            tensor.data.zero_()
        return gm

    model, args = models.mlp()
    expected = model(*args)
    lowering = wb.debug(model, args, [wb.backend(vandal)], device="cpu")
    assert lowering.verdict.stage == "vandal"
    assert torch.equal(model(*args), expected)
    assert torch.equal(lowering.undo()[-1].graph_module(*args), expected)


def test_nothing_comes_after_a_backend(x):
    lowering = debug(layers, (x,), eager)
    with pytest.raises(wb.WorkbenchError, match="comes after the backend `eager`"):
        lowering.apply(lambda gm: gm)
    assert lowering.replace("eager", wb.backend(in_float64, "wide"))[-1].name == "wide"


@pytest.mark.parametrize("arguments", [("inductor",), (lambda gm: gm,), (nn.ReLU(),), (eager, 3)])
def test_what_is_no_backend_is_refused(arguments):
    with pytest.raises(wb.WorkbenchError):
        wb.backend(*arguments)


def test_the_stage_can_be_shown(x, tmp_path):
    lowering = debug(layers, (x,), miscompiling(aten.sin.default, aten.cos.default))
    assert "smallest subgraph" in lowering._repr_html_()
    assert "smallest subgraph" in lowering.to_html(tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("dtype", "factor", "outcome"),
    [
        (torch.bfloat16, 1.03, "error"),
        (torch.bfloat16, 1.004, "ok"),
        (torch.float16, 0.996, "error"),
        (torch.float16, 0.9995, "ok"),
    ],
)
def test_a_bias_to_one_side_is_no_rounding(dtype, factor, outcome):
    scaled = wb.backend(lambda gm, _: lambda x: [(gm(x)[0].float() * factor).to(dtype)])
    assert wb.debug(torch.sin, torch.randn(512).to(dtype), [scaled]).outcome == outcome


@pytest.mark.parametrize(
    ("compute", "kind"),
    [
        (lambda x: x.float().square() / 1000, None),
        (lambda x: x.float().square() / 1500, "nonfinite"),
        (lambda x: x.float().square() * torch.nan, "nonfinite"),
        (lambda x: x.float().square() / 1000 * (x > 200), "nonfinite"),
    ],
)
def test_code_may_avoid_an_overflow_of_eagers_only_by_agreeing_with_float64(compute, kind):
    x = torch.linspace(100, 400, 64).half()
    lowering = debug(lambda x: x * x / 1000, (x,), lambda *_: lambda x: [compute(x).half()])
    assert (lowering.verdict and lowering.verdict.kind) == kind
    assert lowering.outcome == ("error" if kind else "ok")
