"""Two programs that share no history."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests import models
from tests.rewrites import aten, div_to_mul, retarget
from workbench.cli import main

sin_to_cos = retarget(aten.sin.default, aten.cos.default, "sin_to_cos")


def exported(model, args, decomposed=False):
    program = torch.export.export(model, args)
    return program.run_decompositions() if decomposed else program


def with_change(model, path, change):
    changed = copy.deepcopy(model)
    with torch.no_grad():
        change(changed.get_submodule(path))
    return changed


def set_to(**values):
    return lambda module: [setattr(module, *item) for item in values.items()]


@pytest.fixture(scope="module")
def bert():
    model, args = models.bert()
    return model, args, [exported(model, args, decomposed) for decomposed in (False, True)]


@pytest.mark.slow
def test_a_program_agrees_with_its_decomposed_self(bert):
    whole, decomposed = bert[2]
    for pair in ((whole, decomposed), (decomposed, whole)):
        assert wb.compare(*pair).to_dict()["outcome"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("encoder.layer.1.intermediate", set_to(intermediate_act_fn=functional.silu)),
        ("encoder.layer.0.output.LayerNorm", set_to(eps=0.01)),
        ("encoder.layer.1.attention.self", set_to(scaling=0.3)),
        ("encoder.layer.1.attention.self.key", lambda module: module.weight[3].neg_()),
    ],
    ids=["activation", "eps", "scale", "weight"],
)
def test_the_changed_module_is_named_whichever_side_is_decomposed(bert, path, change):
    model, args, originals = bert
    if "intermediate" in path:
        model = with_change(model, path, lambda m: delattr(m, "intermediate_act_fn"))
    changed = exported(with_change(model, path, change), args)
    for original in originals:
        for pair in ((original, changed), (changed, original)):
            [finding] = wb.compare(*pair).findings
            assert finding.kind == "values"
            assert finding.module.removesuffix(".intermediate_act_fn") == path


def gelu_net(approximate):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(approximate), nn.Linear(8, 8)).eval()


def test_two_files_on_the_command_line(tmp_path, capsys):
    x, (a, b) = (torch.randn(4, 8),), (str(tmp_path / name) for name in ("a.pt2", "b.pt2"))
    torch.export.save(exported(gelu_net("none"), x), a)
    torch.export.save(exported(gelu_net("tanh"), x, decomposed=True), b)
    assert main(["diff", a, a]) == 0
    assert main(["diff", a, b, "--save", str(tmp_path / "both.wb")]) == 1
    said = capsys.readouterr().out
    assert "`b.pt2` diverges from `a.pt2` at `gelu`" in said
    assert "'tanh'" in said
    assert wb.load(tmp_path / "both.wb").reduce().op_count == 1
    assert main(["diff", a, str(tmp_path / "missing.pt2")]) == 2


@pytest.mark.parametrize(
    ("other", "node"),
    [
        (lambda x: (x.exp() * 1.01).sin().sum(0), "mul"),
        (lambda x: x.exp().cos().sum(0), "cos"),
        (lambda x: x.exp().sin().sum(1), "sum_1"),
        (lambda x: x.sin().sum(0), "sin"),
    ],
    ids=["added", "replaced", "argument", "removed"],
)
def test_functions_have_no_modules_to_go_by(other, node):
    verdict = wb.compare(lambda x: x.exp().sin().sum(0), other, torch.randn(4, 4)).verdict
    assert verdict.node == node


def model(x):
    return (x / 3.0).sin().exp()


def lowered(*passes):
    return wb.debug(model, torch.randn(5), passes, decompose=False)


def test_stages_of_different_lowerings_run_on_the_inputs_of_the_first():
    a, b = lowered(div_to_mul), lowered(sin_to_cos)
    assert wb.compare(a[-1], b[0]).verdict is None
    both = wb.compare(a[-1], b[-1])
    assert both.verdict.node == "sin"
    assert torch.equal(both[1].value("x"), a[0].value("x"))
    assert wb.compare(model, b[-1]).verdict.node == "sin"
    assert wb.compare(a[0], b[-1], torch.full((5,), 3 * torch.pi / 4)).verdict is None


def test_a_stage_that_crashes_is_the_finding():
    broken = lowered(retarget(aten.exp.default, aten.bitwise_not.default))
    assert wb.compare(lowered()[0], broken[-1]).verdict.kind == "crash"


def named(name, function=lambda gm: None):
    return type(name, (), {"__call__": lambda self, gm: function(gm)})()


def test_two_recordings_name_the_first_pass_after_which_they_differ(tmp_path):
    def recording(second, *more):
        passes = [div_to_mul, *more, named("simplify", second), named("finish")]
        return wb.Recording([("graph 0", lowered()), ("graph 1", lowered(*passes))])

    before, after = recording(lambda gm: None), recording(sin_to_cos, named("new_and_idle"))
    for pair in ((before, after), (before.save(tmp_path / "a.wb"), after)):
        both = wb.compare(*pair)
        assert (both.verdict.stage, both.verdict.node) == ("simplify", "sin")
        assert "the graphs of graph 1 first differ after `simplify`" in repr(both)
    assert "the same after every pass" in repr(wb.compare(before, before))
    assert wb.compare(before, wb.Recording([("", before[0])])).to_dict()["outcome"] == "incomplete"


def test_a_harmless_difference_of_two_lowerings_is_named_and_is_no_error():
    both = wb.compare(lowered(), lowered(div_to_mul))
    assert both.verdict is None
    assert "first differ after `div_to_mul`" in repr(both)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: (model, model), "neither program carries example inputs"),
        (lambda: (3, model, torch.ones(2)), "not a model"),
        (lambda: (lowered()[0], lambda x, y: x), "with `b`"),
        (lambda: (lowered()[0], wb.trace(model, torch.ones(2, 2))[0]), "same shapes"),
        (lambda: (wb.Recording(), lowered()), "recorded no graph"),
    ],
)
def test_misuse_is_explained(make, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.compare(*make())


def outcome(a, b, *args):
    return wb.compare(a, b, *args).to_dict()["outcome"]


cos_to_sin = retarget(aten.cos.default, aten.sin.default, "cos_to_sin")
exp_to_neg = retarget(aten.exp.default, aten.neg.default)


def test_the_pass_at_which_behaviour_diverges_is_named():
    def commit(*edits):
        names = "simplify", "approximate", "restore", "lower", "finish"
        return lowered(*map(named, names, edits))

    def idle(gm):
        pass

    old = commit(*[idle] * 5)
    both = wb.compare(old, commit(div_to_mul, sin_to_cos, cos_to_sin, exp_to_neg, sin_to_cos))
    assert (both.verdict.stage, both.verdict.node) == ("lower", "exp")
    assert "`b` diverges from `a` after `lower`, at `exp`" in repr(both)
    assert "first differ after `simplify`" in repr(both)
    assert outcome(old, commit(div_to_mul, sin_to_cos, cos_to_sin, idle, idle)) == "ok"


def test_a_harmless_difference_in_one_graph_does_not_hide_the_next():
    def recording(*passes):
        return wb.Recording((f"graph {i}", lowered(*each)) for i, each in enumerate(passes))

    assert (
        wb.compare(recording([], []), recording([div_to_mul], [sin_to_cos])).verdict.node == "sin"
    )


def test_work_that_a_lowering_lacks_is_a_gap():
    assert (
        outcome(lowered(named("lower")), lowered(named("lower", lambda gm: 1 / 0))) == "incomplete"
    )


class Ratio(nn.Module):
    def __init__(self, is_flipped=False):
        super().__init__()
        self.is_flipped = is_flipped

    def forward(self, top, bottom, more):
        return (bottom / top if self.is_flipped else top / bottom) + more["a"] - 2 * more["b"]


def test_keywords_and_dict_items_pair_by_name(tmp_path):
    top, bottom, a, b = (torch.rand(3) + 1 for _ in range(4))
    first = torch.export.export(
        Ratio(), (), {"top": top, "bottom": bottom, "more": {"a": a, "b": b}}
    )
    shuffled = {"more": {"b": b, "a": a}, "bottom": bottom, "top": top}
    for args, kwargs in [((), shuffled), ((top, bottom, shuffled["more"]), {})]:
        same, flipped = (torch.export.export(Ratio(f), args, kwargs) for f in (False, True))
        assert outcome(first, same) == outcome(wb.trace(same), wb.trace(first)) == "ok"
        both = wb.compare(wb.trace(first), wb.trace(flipped))
        assert both.verdict.node == "div"
    both = wb.load(both.save(tmp_path / "both.wb"))
    assert torch.equal(both[1].graph_module(**shuffled), Ratio(True)(**shuffled))
    assert both.reduce().op_count == 1


def test_other_keywords_are_refused():
    x = torch.ones(2)
    a = wb.trace(lambda *, p: p + 1, (), kwargs={"p": x})
    with pytest.raises(wb.WorkbenchError, match="keywords"):
        wb.compare(a, wb.trace(lambda *, q: q + 1, (), kwargs={"q": x}))


class Running(nn.Module):
    """Two buffers that begin equal."""

    def __init__(self, names=("total", "peak"), rate=1.0, limit=None):
        super().__init__()
        self.names, self.rate, self.limit = names, rate, limit
        for name in sorted(names):
            self.register_buffer(name, torch.zeros(3))

    def forward(self, x):
        total, peak = (getattr(self, name) for name in self.names)
        total.add_(x * self.rate)
        peak.copy_(torch.maximum(peak, x))
        return (total.clamp(max=self.limit) if self.limit else total) - peak


def test_a_renamed_buffer_is_no_fault():
    x = torch.tensor([1.0, -2.0, 3.0])
    assert outcome(Running(), Running(("a_sum", "b_max")), x) == "ok"
    verdict = wb.compare(Running(), Running(("a_sum", "b_max"), rate=2.0), x).verdict
    assert verdict.node == "mul"


def test_every_saved_call_runs_in_its_own_state(tmp_path):
    def drive(model):
        for _ in range(2):
            model(torch.tensor([1.0, -2.0, 3.0]))
        model(torch.tensor([1.0, -2.0, 30.0]))
        getattr(model, model.names[0]).zero_()
        model(torch.ones(3))

    old = wb.debug(Running(), calls=drive)
    assert outcome(old, wb.debug(Running(("a_sum", "b_max")), calls=drive)) == "ok"
    capped = Running(("a_sum", "b_max"), limit=33.0)
    example_only = wb.trace(capped, torch.ones(3))
    saved = old.save(tmp_path / "old.wb")
    for pair in ((saved, example_only), (example_only, old), (old, capped)):
        both = wb.compare(*pair)
        assert both.verdict.call == 2 and "call 3 of 4" in both.verdict.cause
    assert wb.load(both.save(tmp_path / "both.wb")).reduce().finding.node == "clamp"
    assert outcome(old, example_only, torch.ones(3)) == "ok"
    bare = old.save(tmp_path / "bare.wb", weights=False)
    assert outcome(old, bare) == outcome(example_only, bare) == "incomplete"


def test_calls_that_need_several_graphs():
    calls = [(torch.ones(2),), (torch.ones(2, dtype=torch.float64),)]

    def wrong_for_doubles(gm):
        if gm.graph.find_nodes(op="placeholder")[0].meta["val"].dtype == torch.float64:
            sin_to_cos(gm)

    old, new = (wb.debug(model, passes=p, calls=calls) for p in ([], [wrong_for_doubles]))
    assert (wb.compare(old, new).verdict.call, outcome(old, old)) == (1, "ok")
    assert outcome(old, model) == "incomplete"


def test_a_call_that_only_one_program_takes_is_a_gap():
    sizes = wb.debug(model, calls=[(torch.ones(5),), (torch.ones(7),)])
    assert "1 of 2 saved calls did not run" in repr(wb.compare(sizes, lowered()))


@pytest.mark.parametrize("net", [gelu_net("none"), torch.sin], ids=["weights", "none"])
def test_a_file_without_tensors_is_incomplete_on_either_side(net, tmp_path):
    whole = wb.trace(net, torch.randn(4, 8))
    bare = whole.save(tmp_path / "bare.wb", weights=False)
    for other in (whole, net):
        assert outcome(other, bare) == outcome(bare, other) == "incomplete"
    assert "contents changed" not in str(wb.compare(whole, bare)[1].diff)
