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
