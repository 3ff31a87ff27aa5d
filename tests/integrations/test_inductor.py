import copy
import importlib

import pytest
import torch
import torchvision
from torch import nn
from torch._inductor import config, pattern_matcher
from torch._inductor.lowering import lowerings
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

import workbench as wb
from tests import models
from tests.integrations.titles import short_titles

aten = torch.ops.aten
compile_fx = importlib.import_module("torch._inductor.compile_fx")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.randn(4, 8)


def wave(x):
    """Shared by most tests, so that few kernels are compiled."""
    return (x * 2).cos().sin().tanh() + 1


def retarget(old, new):
    def swap(graph):
        for node in graph.nodes:
            if node.target == old:
                node.target = new

    return swap


wrong_tanh = retarget(aten.tanh.default, aten.sigmoid.default)


def assert_clean(lowering):
    assert lowering.findings == []
    assert {stage.status for stage in lowering} <= {"exact", "close", "unchanged"}


def resnet18():
    return torchvision.models.resnet18(num_classes=10).eval(), (torch.randn(1, 3, 32, 32),)


@pytest.mark.parametrize(
    "build", [lambda: models.bert(layers=1), resnet18], ids=["bert", "resnet18"]
)
def test_a_clean_compile_has_no_verdict(build):
    (lowering,) = wb.debug_compile(*build())
    assert_clean(lowering)
    assert (lowering[0].name, lowering[-1].name) == ("trace", "inductor")
    assert lowering[-1].status == "close"
    phases = [stage.name.partition(".")[0] for stage in lowering if "." in stage.name]
    assert list(dict.fromkeys(phases)) == ["pre_grad", "joint", "post_grad"]


def test_a_fault_planted_in_bert_is_traced_to_its_pass_and_node():
    def wrong_gelu(graph):
        (erf,) = graph.find_nodes(op="call_function", target=aten.erf.default)
        with graph.inserting_before(erf):
            tanh = graph.call_function(aten.tanh.default, erf.args)
        erf.replace_all_uses_with(tanh)
        graph.erase_node(erf)

    with config.patch(post_grad_custom_post_pass=wrong_gelu):
        (lowering,) = wb.debug_compile(*models.bert(layers=1))
    (finding,) = lowering.findings
    assert (finding.kind, finding.stage) == ("values", "post_grad_custom_post_pass.wrong_gelu")
    assert (finding.node, finding.op) == ("tanh_default", "aten.tanh.default")
    assert finding.module == "encoder.layer.0.intermediate.intermediate_act_fn"
    assert "activations.py" in finding.source
    diff = lowering[finding.stage].diff
    assert (list(diff.added), list(diff.removed)) == (["tanh_default"], ["erf"])


@pytest.mark.parametrize(
    "hook",
    [
        "pre_grad_custom_pass",
        "joint_custom_pre_pass",
        "joint_custom_post_pass",
        "post_grad_custom_pre_pass",
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_every_custom_hook_is_a_stage(x, hook, training):
    swap = retarget("tanh", "sigmoid") if hook.startswith("pre") else wrong_tanh
    with torch.set_grad_enabled(training):
        (lowering,) = wb.debug_compile(wave, x.requires_grad_(), options={hook: swap})
    assert [(f.stage, f.node) for f in lowering.findings] == [(f"{hook}.swap", "tanh")]
    assert [s.name for s in lowering if "custom" in s.name] == [f"{hook}.swap"]
    assert ("partition" in lowering) == training


def test_a_change_between_hooks_is_a_stage_of_its_own(x, monkeypatch):
    monkeypatch.setattr(compile_fx, "view_to_reshape", lambda gm: wrong_tanh(gm.graph))
    verdict = wb.debug_compile(wave, x).verdict
    assert (verdict.stage, verdict.node) == ("before_post_grad", "tanh")


def test_a_pass_on_the_body_of_a_cond_is_a_stage(x):
    def branches(x):
        return torch.cond(x[0, 0] > -100, torch.tanh, torch.cos, (x,))

    verdict = wb.debug_compile(
        branches, x, options={"post_grad_custom_post_pass": wrong_tanh}
    ).verdict
    assert verdict.stage == "post_grad_custom_post_pass.swap@true_graph_0"
    assert verdict.node == "true_graph_0.tanh"


def test_each_graph_between_breaks_runs_on_its_real_inputs(x):
    def broken(x):
        y = x.t()
        torch._dynamo.graph_break()
        return wave(y.t())

    graphs = wb.debug_compile(broken, x, options={"post_grad_custom_post_pass": wrong_tanh})
    assert [lowering.verdict and lowering.verdict.node for lowering in graphs] == [None, "tanh"]
    assert torch.equal(graphs[1]["trace"].value("output")[0], wave(x))
    assert graphs.verdict is graphs[1].verdict
    assert f"== {graphs.titles[1]} ==\nerror[values]" in str(graphs)


def test_a_warm_cache_hides_no_pass_and_the_users_compile_is_kept(x):
    def function(x):
        return wave(x)

    compiled = torch.compile(function)
    compiled(x)
    with torch._dynamo.config.patch(recompile_limit=1):
        for model in (function, compiled):
            (lowering,) = wb.debug_compile(model, x, options={"fallback_random": False})
            assert "post_grad.reinplace_inplaceable_ops" in lowering
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.allclose(compiled(x), wave(x))


def test_repeated_calls_neither_use_up_recompiles_nor_make_shapes_dynamic():
    def function(x):
        return x.t()

    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=2):
        for rows in (2, 3, 4):
            (lowering,) = wb.debug_compile(function, torch.randn(rows, 8))
            assert list(lowering[0].nodes.op).count("placeholder") == 1
    assert not torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)


def noisy(x):
    return x + torch.rand_like(x)


def test_random_operators_are_checked_with_eagers_numbers(x):
    assert_clean(wb.debug_compile(noisy, x)[0])


def test_draws_of_inductors_own_generator_are_compared(x):
    (lowering,) = wb.debug_compile(noisy, x, options={"fallback_random": False})
    assert (lowering.findings, lowering.outcome) == ([], "ok")


def test_inductor_is_a_backend_for_any_pipeline(x):
    lowering = wb.debug(wave, x, [wb.backend(torch._inductor.compile)], device="cpu")
    assert_clean(lowering)


def test_a_wrong_kernel_is_narrowed_to_its_node(x):
    options = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}
    (finding,) = wb.debug_compile(lambda x: x.t().relu().t(), x, options=options)[0].findings
    assert (finding.kind, finding.stage, finding.node) == ("values", "inductor", "relu")


def test_passes_after_a_lowering_pattern_are_still_checked(x):
    fusions = pattern_matcher.PatternMatcherPass("fusions")
    cos = pattern_matcher.CallFunction(aten.cos.default, pattern_matcher.KeywordArg("x"))

    @pattern_matcher.register_lowering_pattern(
        pattern_matcher.CallFunction(aten.sin.default, cos), pass_dict=fusions
    )
    def sin_cos(match, x):
        return lowerings[aten.sin.default](lowerings[aten.cos.default](x))

    options = {"post_grad_custom_pre_pass": fusions.apply, "post_grad_custom_post_pass": wrong_tanh}
    (lowering,) = wb.debug_compile(wave, x, options=options)
    assert lowering["post_grad_custom_pre_pass.fusions"].status == "unchecked"
    assert [(f.stage, f.node) for f in lowering.findings] == [
        ("post_grad_custom_post_pass.swap", "tanh")
    ]


def test_gradients_add_the_joint_and_backward_graphs(x):
    wrong_derivative = retarget(aten.sub.Tensor, aten.add.Tensor)
    for hook, guilty in (("joint_custom_post_pass", 1), ("post_grad_custom_post_pass", 2)):
        with torch.enable_grad():
            graphs = wb.debug_compile(
                torch.tanh, x.requires_grad_(), options={hook: wrong_derivative}, gradients=True
            )
        assert short_titles(graphs) == ["graph 1", "graph 1, joint", "graph 1, backward"]
        assert [i for i, lowering in enumerate(graphs) if lowering.findings] == [guilty]
        assert (graphs.verdict.stage, graphs.verdict.node) == (f"{hook}.swap", "sub")
        assert x.grad is None


def test_an_output_that_aliases_a_written_input_is_no_alarm(x):
    assert_clean(wb.debug_compile(lambda x: (x.add_(1), x[1:]), x)[0])


def test_inputs_that_autograd_merges_split_the_lowering(x):
    before, after = wb.debug_compile(lambda a, b: a.add_(1) * b, (x[:2], x[1:3]))
    assert_clean(before)
    assert before[-1].name == "aot_autograd"
    assert_clean(after)


def test_the_callers_autocast_is_followed(x):
    with torch.autocast("cpu", torch.bfloat16):
        (lowering,) = wb.debug_compile(lambda x: x @ x.t(), x)
    assert_clean(lowering)
    assert lowering[0].value("output")[0].dtype == torch.bfloat16


def test_frozen_weights_are_no_alarm_and_stay_in_the_model(x):
    model = nn.Linear(8, 8).eval()
    expected = model(x)
    with config.patch(freezing=True, freezing_discard_parameters=True):
        (lowering,) = wb.debug_compile(model, x)
    assert_clean(lowering)
    assert torch.equal(model(x), expected)


def patched_state():
    return (
        dict(vars(GraphTransformObserver)),
        dict(vars(pattern_matcher.LoweringPatternEntry)),
        [
            getattr(compile_fx, f"_recursive_{p}_passes")
            for p in ("pre_grad", "joint_graph", "post_grad")
        ],
        (config.fx_graph_cache, config.fallback_random, config.post_grad_custom_post_pass),
        torch._functorch.config.enable_autograd_cache,
        torch._dynamo.config.recompile_limit,
        torch.get_rng_state().tolist(),
    )


def test_the_model_and_inputs_are_left_as_they_were():
    model, args = models.stateful()
    saved_model, saved_args, state = copy.deepcopy(model), copy.deepcopy(args), patched_state()
    with torch.enable_grad():
        (lowering,) = wb.debug_compile(model, args)
    assert_clean(lowering)
    torch.testing.assert_close(model.state_dict(), saved_model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(args, saved_args, rtol=0, atol=0)
    assert (model.calls, model.seen) == (0, [])
    assert patched_state() == state


def test_a_pass_that_raises_is_a_result_and_an_interrupt_restores_everything(x):
    def raising(error):
        def unfinished(graph):
            for node in graph.nodes:
                if node.target is aten.sin.default:
                    raise error

        return {"post_grad_custom_post_pass": unfinished}

    state = patched_state()
    (lowering,) = wb.debug_compile(wave, x, options=raising(KeyError("val")))
    assert (lowering.verdict.kind, lowering.verdict.node) == ("pass_raised", "sin")
    assert lowering[-1].name == lowering.verdict.stage == "post_grad_custom_post_pass.unfinished"
    with pytest.raises(KeyboardInterrupt):
        wb.debug_compile(wave, x, options=raising(KeyboardInterrupt()))
    assert patched_state() == state


def test_recorded_passes_cannot_be_redone_but_the_last_graph_takes_new_ones(x):
    (lowering,) = wb.debug_compile(wave, x, options={"post_grad_custom_post_pass": wrong_tanh})
    names = lowering.pipeline
    with pytest.raises(wb.WorkbenchError, match="recorded inside a compiler"):
        lowering.skip("post_grad_custom_post_pass.swap")
    assert lowering.pipeline == names
    lowering.undo().apply(retarget(aten.sigmoid.default, aten.tanh.default))
    assert lowering.verdict is None


def test_a_torch_without_the_hooks_is_named(x, monkeypatch):
    monkeypatch.delattr(compile_fx, "_recursive_joint_graph_passes")
    with pytest.raises(
        wb.WorkbenchError, match=r"cannot be watched.*_recursive_joint_graph_passes"
    ):
        wb.debug_compile(wave, x)


def test_hooks_that_are_never_called_are_no_clean_result(x, monkeypatch):
    monkeypatch.setattr(compile_fx, "compile_fx", lambda gm, inputs, **_: gm.forward)
    with pytest.raises(wb.WorkbenchError, match="cannot be watched"):
        wb.debug_compile(wave, x)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (wave, {"options": {"no_such_option": 1}}, "refuses"),
        (wave, {"mode": "fastest"}, "refuses"),
        (wave, {"gradients": True}, "no output of a compiled graph has a gradient"),
        (lambda x: 3, {}, "captured no graph"),
        (lambda x: x @ x, {}, "the model itself rejects"),
        (
            lambda x: (torch._dynamo.graph_break(), x.t()),
            {"fullgraph": True},
            "under torch.compile",
        ),
        ("wave", {}, "no file"),
    ],
)
def test_misuse_is_named(x, model, options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.debug_compile(model, x, **options)
