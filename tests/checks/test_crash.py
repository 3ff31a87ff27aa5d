"""A graph that no longer runs."""

import torch

import workbench as wb
from tests import models
from tests.checks.subjects import X, chain, check, merge, only_finding
from tests.rewrites import append, aten, editing, remove_clones, retarget


def test_reshape_made_a_view():
    view = retarget(aten.reshape.default, aten.view.default)
    finding = only_finding(lambda x: x.t().reshape(-1), X, view, decompose=False)
    check(finding, "crash", "view", "dims 0 and 1 cannot merge", "aten.reshape.default")


def test_a_wrong_size():
    resize = editing(aten.view.default, lambda n: n.update_arg(1, [5, -1]), which=slice(1))
    check(only_finding(merge, X, resize), "crash", "view", "12 elements", "was [2, 6]")


def test_a_dtype_from_upstream():
    widen = editing(aten.tanh.default, lambda n: append(n, aten.to.dtype, torch.float64))
    check(only_finding(*models.mlp(), widen), "crash", "addmm", "float64", "aten.to.dtype")


def test_weights_cast_without_their_inputs():
    finding = only_finding(*models.mlp(), lambda gm: gm.half())
    check(finding, "crash", "addmm", "float32 (16,) became float16 (16,)")


def test_arguments_that_do_not_fit():
    extra = editing(aten.cos.default, lambda n: n.update_kwarg("alpha", 2))
    check(only_finding(chain, X, extra), "crash", "cos", "do not fit the schema")


def test_a_bad_index():
    shift = editing(aten.add.Tensor, lambda n: n.update_arg(1, 50))
    finding = only_finding(lambda x, i: x[i + 1], (X, torch.tensor([0, 1])), shift)
    check(finding, "crash", "index", "first change at `add`", "was 1 and is now 50")


def test_a_dropped_placeholder():
    def drop(gm):
        gm.graph.erase_node(gm.graph.find_nodes(op="placeholder")[1])

    finding = only_finding(lambda x, unused: x.sin(), (X, X + 1), drop)
    assert (finding.kind, finding.stage) == ("crash", "drop")


def test_code_that_fx_cannot_write():
    class Odd(float):
        def __repr__(self):
            return "Odd()"

    odd = editing(aten.div.Tensor, lambda n: n.update_arg(1, Odd(2)), "odd")
    finding = only_finding(lambda x: x.sin() / 2.0, X, odd, retarget(aten.sin.default, torch.sin))
    assert (finding.kind, finding.stage) == ("crash", "odd")


def test_inside_a_branch():
    def model(x):
        return torch.cond(x.sum() < 9, merge, lambda t: t.flatten() * 2, (x,))

    finding = only_finding(model, X, lambda gm: remove_clones(gm.true_graph_0) and None)
    check(finding, "crash", "view", "cannot merge", "`clone`")
    assert finding.node == "true_graph_0.view"


def test_a_later_pass_repairs_it():
    mend = retarget(aten.view.default, aten.reshape.default, "mend")
    finding = only_finding(merge, X, remove_clones, lambda gm: gm, mend)
    assert (finding.severity, finding.stage) == ("warning", "remove_clones")
    assert "`mend` repairs this" in finding.cause


def test_a_fault_behind_a_crash_is_found_too():
    wrong = retarget(aten.tanh.default, aten.cos.default, "wrong")
    lowering = wb.debug(merge, X, [remove_clones, wrong])
    assert [(f.stage, f.kind) for f in lowering.findings] == [
        ("remove_clones", "crash"),
        ("wrong", "values"),
    ]


def test_what_a_crash_hid_shows_once_it_is_repaired():
    def model(x):
        return merge(x), x.clone()

    mend = retarget(aten.view.default, aten.reshape.default, "mend")
    verdict = wb.debug(model, X, [remove_clones, mend]).verdict
    assert (verdict.stage, verdict.kind) == ("remove_clones", "aliasing")
