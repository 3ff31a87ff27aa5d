"""Naming the edit that causes a symptom, and not a node that merely shows it."""

import copy
import operator
import runpy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention

import workbench as wb
from tests import planting
from tests.checks.subjects import X, check, only_finding
from tests.rewrites import append, aten, calls, done, editing, emit, retarget, swap
from workbench import examples


def to_nhwc(gm, undo=True):
    graph, first = gm.graph, gm.graph.find_nodes(op="placeholder")[0]
    with graph.inserting_after(first):
        moved = graph.call_function(aten.permute.default, (first, [0, 2, 3, 1]))
    first.replace_all_uses_with(moved, lambda user: user is not moved)
    output = graph.output_node()
    with graph.inserting_before(output):
        for last in output.all_input_nodes if undo else ():
            back = graph.call_function(aten.permute.default, (last, [0, 3, 1, 2]))
            output.replace_input_with(last, back)
    for node in graph.nodes:
        if node.op == "call_function":
            node.meta.pop("val", None)


def verdict_of(model, x, *edits):
    def together(gm):
        for edit in edits:
            edit(gm)

    return wb.debug(model, x, [together], decompose=False).verdict


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (3, 3, 3, 3)])
def test_a_fault_inside_a_change_of_layout(shape):
    def chain(x):
        return ((x * 2).relu().sqrt() - 0.5).sigmoid()

    x, wrong = torch.randn(shape), editing(aten.sub.Tensor, lambda n: n.update_arg(1, 0.6))
    assert verdict_of(chain, x, to_nhwc) is None
    assert verdict_of(chain, x, to_nhwc, wrong).node == "sub"
    assert verdict_of(lambda x: (x * 2).softmax(1).exp(), x, to_nhwc).node == "softmax"


def test_a_change_of_layout_that_is_never_undone():
    x = torch.randn(3, 3, 3, 3)
    verdict = verdict_of(lambda x: (x * 2).softmax(1), x, lambda gm: to_nhwc(gm, undo=False))
    assert "permute" in verdict.op


@pytest.mark.parametrize(("dim", "index", "op"), [(0, 1, "var_mean"), (1, 0, "getitem")])
def test_a_fused_operator_or_its_getitem(dim, index, op):
    def fuse(node):
        both = emit(node, aten.var_mean.correction, node.args[0], [dim])
        swap(node, emit(node, operator.getitem, both, index))

    model, x = (lambda x: x.mean([1]).exp()), torch.randn(4, 4)
    check(only_finding(model, x, editing(aten.mean.dim, fuse)), "values", op)


def take(node, whole, way, index):
    if way == "select":
        return emit(node, aten.select.int, whole, 0, index)
    if way == "slice":
        return emit(node, aten.slice.Tensor, whole, 0, 4 * index, 4 * index + 4)
    return emit(node, operator.getitem, emit(node, aten.split.Tensor, whole, 4), index)


@pytest.mark.parametrize("way", ["select", "slice", "split"])
@pytest.mark.parametrize("fault", ["alpha", "part"])
def test_a_batched_operator_or_the_cut_of_its_result(way, fault):
    def batch(gm):
        subs = gm.graph.find_nodes(op="call_function", target=aten.sub.Tensor)
        first = subs[0]
        shape = [2, 4, 3] if way == "select" else [8, 3]
        cats = (emit(first, aten.cat.default, [n.args[i] for n in subs]) for i in (0, 1))
        sides = [emit(first, aten.view.default, each, shape) for each in cats]
        whole = emit(first, aten.sub.Tensor, *sides)
        whole.kwargs = {} if fault == "alpha" else {"alpha": 5}
        for index, node in enumerate(subs):
            swap(node, take(node, whole, way, index if fault == "alpha" else 1 - index))

    def model(a, b, c, d):
        return torch.sub(a, b, alpha=5).sin(), torch.sub(c, d, alpha=5).cos()

    verdict = wb.debug(model, tuple(torch.randn(4, 4, 3).clone().unbind()), [batch]).verdict
    cut = "getitem" if way == "split" else way
    assert ("sub" if fault == "alpha" else cut) in verdict.op
    assert ("had alpha=5" in verdict.cause) == (fault == "alpha")


def test_wrong_values_do_not_repair_wrong_strides():
    def transposed(node):
        append(append(append(node, aten.t.default), aten.contiguous.default), aten.t.default)

    passes = [editing(aten.exp.default, transposed), retarget(aten.sin.default, aten.cos.default)]
    findings = wb.debug(lambda x: x.sin().exp(), X, passes).findings
    assert [(f.kind, f.severity) for f in findings] == [("layout", "error"), ("values", "error")]


def test_a_fault_inside_vmap():
    def model(x):
        return torch.vmap(lambda row: (row * 3).sin().sum())(x).exp()

    wrong = editing(aten.mul.Tensor, lambda n: n.update_arg(1, 4))
    check(only_finding(model, X, wrong, decompose=False), "values", "mul")
    crash = editing(aten.sin.default, lambda n: setattr(n, "target", aten.mm.default))
    assert wb.debug(model, X, [crash], decompose=False).verdict.kind == "crash"
    assert torch._C._functorch.peek_interpreter_stack() is None


def test_an_offset_that_an_untouched_node_reads():
    def model(x):
        return (x * 2)[1:].clone().as_strided((2,), (1,), 0)

    drop = editing(aten.clone.default, lambda n: setattr(n, "target", aten.alias.default))
    check(only_finding(model, X, drop, decompose=False), "values", "alias", "offset")


def test_a_write_to_a_list_of_tensors():
    def model(x):
        parts = [x.sin(), x.cos()]
        torch._foreach_mul_(parts, 2.0)
        return torch.cat(parts).exp()

    wrong = editing(aten._foreach_mul_.Scalar, lambda n: n.update_arg(1, 3.0))
    finding = only_finding(make_fx(model)(X), X, wrong)
    check(finding, "values", "_foreach_mul_", "was 2.0")


def test_inside_a_score_mod():
    def attend(q):
        return flex_attention(
            q, q, q, score_mod=lambda s, b, h, i, j: (s / 4).tanh() + (i - j) * 0.1
        )

    def wrong(gm):
        for body in gm.children():
            for node in calls(body, aten.div.Tensor):
                node.update_arg(1, 2)
            body.recompile()

    with torch.no_grad():
        lowering = wb.debug(attend, torch.randn(1, 2, 16, 16), [wrong], decompose=False)
    check(lowering.verdict, "values", "div", "was 4 and is now 2")
    assert lowering[0].status == "exact" and len(lowering.findings) == 1


@pytest.mark.parametrize("which", range(3))
def test_an_edit_and_then_make_fx(which):
    torch.manual_seed(0)
    model = nn.Sequential(*[layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.GELU())])
    x = torch.randn(2, 4, 8)

    def approximate(gm):
        calls(gm, aten.gelu.default)[which].update_kwarg("approximate", "tanh")
        return make_fx(done(gm))(x)

    lowering = wb.debug(model, (x,), [approximate], decompose=False)
    edited = [node.name for node in lowering[-1].graph_module.graph.nodes if node.kwargs]
    assert [(f.node, f.module) for f in lowering.findings] == [(*edited, str(2 * which + 1))]


def test_a_long_rewrite_shows_the_line_with_the_new_number():
    def expand(node):
        value = emit(node, aten.mul.Tensor, node.args[0], 1.0625)
        for _ in range(10):
            value = emit(node, aten.neg.default, value)
        swap(node, emit(node, aten.sin.default, value))

    finding = only_finding(torch.sin, X, editing(aten.sin.default, expand))
    assert "1.0625" in finding.cause and "more" in finding.cause and not finding.help


def attention(scores, mask):
    weights = (scores * 0.5 + mask).softmax(-1)
    return (weights @ scores).tanh()


def square_and_divide(gm):
    """Correct, and it replaces both the softmax and its reader."""
    for node in calls(gm, aten.softmax.int):
        exp = emit(node, aten.exp.default, node.args[0])
        swap(node, emit(node, aten.div.Tensor, exp, emit(node, aten.sum.dim_IntList, exp, [-1], 1)))
    for node in calls(gm, aten.matmul.default):
        swap(node, emit(node, aten.einsum.default, "ij,jk->ik", list(node.args)))


@pytest.mark.parametrize("way", planting.INSIDE)
@pytest.mark.parametrize("copies_first", [False, True])
def test_a_dropped_mask_among_correct_edits_and_a_retrace(way, copies_first):
    torch.manual_seed(0)
    args = torch.randn(6, 6), torch.full((6, 6), -1e9).triu(1)

    def lower(gm):
        gm = copy.deepcopy(gm) if copies_first else gm
        for node in calls(gm, aten.add.Tensor):
            node.replace_all_uses_with(node.args[0])
        square_and_divide(gm)
        return planting.INSIDE[way](done(gm), args)

    lowering = wb.debug(attention, args, [lower], decompose=False)
    [finding] = [each for each in lowering.findings if each.severity == "error"]
    assert finding.op == "aten.div.Tensor" and len(finding.sites) == 1
    assert finding.pass_code == "node.replace_all_uses_with(node.args[0])"


def test_a_retrace_and_then_the_edits():
    def lower(gm):
        gm = make_fx(gm)(X)
        for op, new in [(aten.sin.default, aten.cos.default), (aten.neg.default, aten.negative)]:
            for node in calls(gm, op):
                swap(node, emit(node, getattr(new, "default", new), *node.args))
        return done(gm)

    verdict = wb.debug(lambda x: (-x.sin()).exp(), X, [lower], decompose=False).verdict
    assert verdict.op == "aten.cos.default" and verdict.pass_code.startswith("swap(")


SOURCE = """def lower(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.{}.default
"""


def test_the_guilty_line_is_in_the_file_that_ran(tmp_path):
    for name, op in [("one.py", "cos"), ("two.py", "cos"), ("two.py", "sigmoid")]:
        (path := tmp_path / name).write_text(SOURCE.format(op))
        lower = runpy.run_path(str(path), {"aten": aten})["lower"]
        verdict = wb.debug(torch.sin, X, [lower]).verdict
        assert (verdict.pass_source, verdict.pass_code) == (
            f"{path}:3",
            f"node.target = aten.{op}.default",
        )


def test_the_guilty_line_is_not_that_of_a_node_which_the_pass_replaced_again():
    def lower(gm):
        (sin,) = calls(gm, aten.sin.default)
        copied = append(sin, aten.clone.default)
        swap(copied, emit(copied, aten.abs.default, sin))

    verdict = wb.debug(lambda x: (-x).sin().exp(), X, [lower], decompose=False).verdict
    assert "aten.abs" in verdict.pass_code
    nested = wb.debug(*examples.sentence_encoder(), [examples.to_jagged_with_even_offsets])
    assert "as_jagged" in nested.verdict.pass_code


def test_the_guilty_line_is_not_a_later_one_that_only_rewires():
    def lower(gm):
        (mul,) = calls(gm, aten.mul.Tensor)
        mul.update_arg(1, 4)
        mul.args = (emit(mul, aten.clone.default, mul.args[0]), mul.args[1])

    assert wb.debug(lambda x: x * 3, X, [lower]).verdict.pass_code == "mul.update_arg(1, 4)"


def test_a_pass_is_not_blamed_for_the_work_that_a_crash_kept_from_it():
    def measure(gm):
        gm.meta["peak"] = gm(X).abs().max().item()

    def clip(gm):
        append(calls(gm, aten.sin.default)[0], aten.clamp_max.default, gm.meta["peak"])

    def coarsen(gm):
        step = gm.meta.get("peak", 1000) / 100
        node = append(calls(gm, aten.sin.default)[0], aten.div.Tensor, step)
        append(append(node, aten.round.default), aten.mul.Tensor, step)

    def blamed(*passes):
        lowering = wb.debug(lambda x: x.sin().exp(), X, passes, decompose=False)
        return [f.stage for f in lowering.findings if f.severity == "error"], lowering[-1].status

    crash = retarget(aten.exp.default, aten.bitwise_not.default, "crash")
    assert blamed(measure, clip, wb.lossy(coarsen, 20)) == ([], "lossy")
    assert blamed(crash, measure, clip) == (["crash"], "not run")
    assert blamed(crash, measure, wb.lossy(coarsen, 20)) == (["crash"], "inherits")
    assert blamed(lambda gm: 1 / 0, wb.lossy(coarsen, 20))[1] == "unchecked"
    assert blamed(wb.lossy(coarsen, 20)) == (["coarsen"], "failed")


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_value_that_differs_on_purpose_shows_no_error(is_faulty):
    def reassociate(gm):
        inner, outer = calls(gm, aten.mm.default)
        (x, a), b = inner.args, outer.args[1]
        inner.args, outer.args = (b, a) if is_faulty else (a, b), (x, inner)

    torch.manual_seed(0)
    args = tuple(torch.randn(16, 16) for _ in range(3))
    errors = wb.debug(lambda x, a, b: (x @ a) @ b, args, [reassociate])[-1].nodes["error"]
    if is_faulty:
        assert errors["mm_1"] > 0.1
    else:
        assert errors.isna()["mm"] and 0 < errors["mm_1"] < 1e-5


def test_a_rebuild_that_rewrites_two_neighbours_as_it_goes():
    lowered = {aten.sin.default: aten.cos.default, aten.neg.default: aten.negative.default}

    def rebuild(gm):
        graph, made = torch.fx.Graph(), {}
        for node in gm.graph.nodes:
            if node.target in lowered:
                made[node] = graph.call_function(lowered[node.target], (made[node.args[0]],))
            else:
                made[node] = graph.node_copy(node, made.get)
        return graph

    verdict = wb.debug(lambda x: (-x.exp()).sin().tanh(), X, [rebuild], decompose=False).verdict
    assert verdict.op == "aten.cos.default" and "negative" not in verdict.cause.split("rewrote")[0]
    assert "- neg" not in verdict.cause


@pytest.mark.parametrize(("factor", "op"), [(1.0, "abs"), (1.5, "mul")])
def test_an_inserted_node_or_the_rewrite_of_its_reader(factor, op):
    def lower(gm):
        append(calls(gm, aten.sin.default)[0], aten.mul.Tensor, factor)
        (neg,) = calls(gm, aten.neg.default)
        swap(neg, emit(neg, aten.abs.default if op == "abs" else aten.negative.default, *neg.args))

    verdict = wb.debug(lambda x: (-x.sin()).exp(), X, [lower], decompose=False).verdict
    assert op in verdict.op and len(verdict.sites) == 1
    assert verdict.pass_code.startswith("swap" if op == "abs" else "append")
