"""Each kind of finding, beyond the known cases: its node, its cause, and what must not raise it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests import models
from tests.rewrites import (
    append,
    aten,
    bypass,
    calls,
    div_to_mul,
    done,
    editing,
    emit,
    remove_clones,
    retarget,
    swap,
)


def only_finding(model, args, *passes, **options):
    lowering = wb.debug(model, args, passes, **options)
    assert len(lowering.findings) == 1, lowering
    assert wb.debug(model, args, passes, reuse=False, **options).findings == lowering.findings
    return lowering.findings[0]


def check(finding, kind, op, *phrases):
    assert (finding.kind, finding.severity) == (kind, "error"), finding
    assert op in finding.op, finding
    for phrase in phrases:
        assert phrase in finding.cause, finding


def chain(x):
    return (x.sin().tanh() + x.cos()).exp()


X = torch.linspace(-2, 2, 12).view(3, 4)


class TestPassRaised:
    def test_names_the_line_and_the_node_of_the_failing_loop(self):
        def fragile(gm):
            for earlier in calls(gm, aten.sin.default):
                assert earlier.users
            for node in calls(gm, aten.cos.default):
                node.args[3]

        check(only_finding(chain, X, fragile), "pass_raised", "cos", "IndexError", "node.args[3]")

    def test_half_made_edits_do_not_reach_later_passes(self):
        def quits(gm):
            calls(gm, aten.cos.default)[0].target = aten.sin.default
            raise SystemExit(3)

        lowering = wb.debug(chain, X, [quits, retarget(aten.cos.default, aten.cos.default)])
        assert [(f.kind, f.node) for f in lowering.findings] == [("pass_raised", None)]

    def test_a_pass_that_trips_over_an_earlier_crash_is_not_blamed(self):
        def runs_it(gm):
            gm(X)

        lowering = wb.debug(merge, X, [remove_clones, runs_it])
        assert [f.stage for f in lowering.findings] == ["remove_clones"]
        assert lowering["runs_it"].status == "not run"


class TestMalformed:
    def test_use_before_definition_and_its_repair(self):
        def sort(gm):
            calls(gm, aten.tanh.default)[0].prepend(calls(gm, aten.sin.default)[0])

        late = editing(aten.sin.default, lambda n: n.next.append(n))
        check(only_finding(chain, X, late), "malformed", "tanh", "defined after it")
        repaired = only_finding(chain, X, late, lambda gm: gm, sort)
        assert (repaired.severity, repaired.repaired_by) == ("warning", "sort")

        wrong = retarget(aten.cos.default, aten.neg.default, "wrong")
        verdict = wb.debug(chain, X, [late, wrong, sort]).verdict
        assert (verdict.stage, verdict.op) == ("wrong", "aten.neg.default")

    def test_a_cycle(self):
        loop = editing(aten.sin.default, lambda n: n.update_arg(0, n.next))
        check(only_finding(chain, X, loop), "malformed", "sin", "`sin` ← `tanh` ← `sin`")

    def test_a_missing_attribute(self):
        finding = only_finding(*models.mlp(), lambda gm: delattr(gm, "2"))
        check(finding, "malformed", "2.weight", "does not have")
        assert len(finding.sites) == 2

    def test_an_erased_input(self):
        def stale_reference(gm):
            [sin], [cos] = calls(gm, aten.sin.default), calls(gm, aten.cos.default)
            bypass(sin)
            cos.args = (sin,)

        check(only_finding(chain, X, stale_reference), "malformed", "cos", "erased")

    def test_no_output(self):
        finding = only_finding(chain, X, lambda gm: gm.graph.erase_node(gm.graph.output_node()))
        assert (finding.kind, finding.cause) == ("malformed", "the graph has no output node")


def merge(x):
    return x.sin().t().contiguous().view(2, 6).view(12).tanh()


class TestCrash:
    def test_reshape_made_a_view(self):
        view = retarget(aten.reshape.default, aten.view.default)
        finding = only_finding(lambda x: x.t().reshape(-1), X, view, decompose=False)
        check(finding, "crash", "view", "dims 0 and 1 cannot merge", "aten.reshape.default")

    def test_a_wrong_size(self):
        resize = editing(aten.view.default, lambda n: n.update_arg(1, [5, -1]), which=slice(1))
        check(only_finding(merge, X, resize), "crash", "view", "12 elements", "was [2, 6]")

    def test_a_dtype_from_upstream(self):
        widen = editing(aten.tanh.default, lambda n: append(n, aten.to.dtype, torch.float64))
        check(only_finding(*models.mlp(), widen), "crash", "addmm", "float64", "aten.to.dtype")

    def test_weights_cast_without_their_inputs(self):
        finding = only_finding(*models.mlp(), lambda gm: gm.half())
        check(finding, "crash", "addmm", "float32 (16,) became float16 (16,)")

    def test_arguments_that_do_not_fit(self):
        extra = editing(aten.cos.default, lambda n: n.update_kwarg("alpha", 2))
        check(only_finding(chain, X, extra), "crash", "cos", "do not fit the schema")

    def test_a_bad_index(self):
        shift = editing(aten.add.Tensor, lambda n: n.update_arg(1, 50))
        finding = only_finding(lambda x, i: x[i + 1], (X, torch.tensor([0, 1])), shift)
        check(finding, "crash", "index", "first change at `add`", "was 1 and is now 50")

    def test_a_dropped_placeholder(self):
        def drop(gm):
            gm.graph.erase_node(gm.graph.find_nodes(op="placeholder")[1])

        finding = only_finding(lambda x, unused: x.sin(), (X, X + 1), drop)
        assert (finding.kind, finding.stage) == ("crash", "drop")

    def test_code_that_fx_cannot_write(self):
        class Odd(float):
            def __repr__(self):
                return "Odd()"

        odd = editing(aten.div.Tensor, lambda n: n.update_arg(1, Odd(2)), "odd")
        finding = only_finding(
            lambda x: x.sin() / 2.0, X, odd, retarget(aten.sin.default, torch.sin)
        )
        assert (finding.kind, finding.stage) == ("crash", "odd")

    def test_inside_a_branch(self):
        def model(x):
            return torch.cond(x.sum() < 9, merge, lambda t: t.flatten() * 2, (x,))

        finding = only_finding(model, X, lambda gm: remove_clones(gm.true_graph_0) and None)
        check(finding, "crash", "view", "cannot merge", "`clone`")
        assert finding.node == "true_graph_0.view"

    def test_a_later_pass_repairs_it(self):
        mend = retarget(aten.view.default, aten.reshape.default, "mend")
        finding = only_finding(merge, X, remove_clones, lambda gm: gm, mend)
        assert (finding.severity, finding.stage) == ("warning", "remove_clones")
        assert "`mend` repairs this" in finding.cause

    def test_a_fault_behind_a_crash_is_found_too(self):
        wrong = retarget(aten.tanh.default, aten.cos.default, "wrong")
        lowering = wb.debug(merge, X, [remove_clones, wrong])
        assert [(f.stage, f.kind) for f in lowering.findings] == [
            ("remove_clones", "crash"),
            ("wrong", "values"),
        ]

    def test_what_a_crash_hid_shows_once_it_is_repaired(self):
        def model(x):
            return merge(x), x.clone()

        mend = retarget(aten.view.default, aten.reshape.default, "mend")
        verdict = wb.debug(model, X, [remove_clones, mend]).verdict
        assert (verdict.stage, verdict.kind) == ("remove_clones", "aliasing")


class TestOutputs:
    def test_a_dropped_output(self):
        def drop(gm):
            output = gm.graph.output_node()
            output.args = (output.args[0][:1],)

        check(
            only_finding(lambda x: (x.sin(), x.cos()), X, drop),
            "shape",
            "output",
            "returns 1 value",
        )

    def test_swapped_outputs(self):
        def reverse(gm):
            output = gm.graph.output_node()
            output.args = (output.args[0][::-1],)

        check(
            only_finding(lambda x: (x.sin(), x.cos()), X, reverse), "values", "output", "was `sin`"
        )

    def test_a_lost_keepdim(self):
        squeeze = editing(aten.mean.dim, lambda n: n.update_arg(2, False))
        finding = only_finding(lambda x: x.mean(1, keepdim=True).exp(), X, squeeze)
        check(finding, "shape", "mean", "`keepdim` of `mean` was True and is now False")

    def test_a_shape_that_depends_on_values(self):
        flip = retarget(aten.gt.Scalar, aten.lt.Scalar)
        lowering = wb.debug(lambda x: (x > 1).nonzero(), X, [flip])
        check(lowering.verdict, "shape", "aten.lt")

    def test_the_same_fault_at_many_sites_is_one_finding(self):
        wrong = editing(aten._softmax.default, lambda n: n.update_arg(1, -2))
        finding = only_finding(*models.bert(layers=3), wrong)
        assert finding.sites == ("_softmax", "_softmax_1", "_softmax_2")

    def test_two_faults_in_one_pass_are_two_findings(self):
        def both(gm):
            retarget(aten.tanh.default, aten.sin.default)(gm)
            retarget(aten.relu.default, aten.abs.default)(gm)

        assert [f.node for f in wb.debug(*models.mlp(), [both]).findings] == ["tanh", "relu"]

    def test_repairing_one_of_two_faults(self):
        passes = [
            retarget(aten.tanh.default, aten.sin.default, "first"),
            retarget(aten.relu.default, aten.abs.default, "second"),
            retarget(aten.sin.default, aten.tanh.default, "mend"),
        ]
        findings = wb.debug(*models.mlp(), passes).findings
        assert [(f.stage, f.repaired_by) for f in findings] == [("first", "mend"), ("second", None)]

    def test_a_repair_at_another_node(self):
        double = editing(aten.sin.default, lambda n: append(n, aten.mul.Tensor, 3.0), "triple")
        halve = editing(aten.relu.default, lambda n: append(n, aten.div.Tensor, 3.0), "third")
        finding = only_finding(lambda x: x.sin().relu().exp(), X, double, halve)
        assert (finding.stage, finding.repaired_by) == ("triple", "third")

    def test_a_harmless_difference_ahead_of_the_fault_is_not_blamed(self):
        def both(gm):
            append(calls(gm, aten.sin.default)[0], aten.add.Tensor, 5.0)  # Softmax ignores a shift.
            retarget(aten.tanh.default, aten.cos.default)(gm)

        check(only_finding(lambda x: x.sin().softmax(-1).tanh(), X, both), "values", "cos")

    def test_a_node_that_takes_on_another_value_while_others_need_its_own(self):
        def model(x):
            y = x * 2.0
            return y * 3.0 + y.sin()

        def fold(gm):
            first, second = calls(gm, aten.mul.Tensor)
            first.update_arg(1, 6.0)
            bypass(second)

        check(only_finding(model, X, fold), "values", "mul", "was 2.0 and is now 6.0")

    def test_a_wrongly_folded_constant(self):
        def fold(gm):
            node = calls(gm, aten.permute.default)[1]
            gm.register_buffer("folded", gm.get_parameter("2.weight").detach().clone())
            with gm.graph.inserting_before(node):
                constant = gm.graph.get_attr("folded")
            constant.meta["val"] = node.meta["val"].contiguous()
            swap(node, constant)

        check(only_finding(*models.mlp(), fold), "values", "addmm", "`folded`, which differs")

    def test_the_sign_of_a_zero(self):
        def negate(node):
            node.target, node.args = aten.neg.default, node.args[1:]

        def model(x):
            return torch.zeros_like(x).sub(x).reciprocal()

        finding = only_finding(model, torch.zeros(2), editing(aten.sub.Tensor, negate))
        check(finding, "nonfinite", "reciprocal", "aten.neg.default")

    def test_integers_too_large_for_a_float(self):
        off = editing(aten.add.Tensor, lambda n: n.update_arg(1, 2))
        check(only_finding(lambda x: (x + 1).neg(), torch.tensor([2**60]), off), "values", "add")

    def test_uninitialised_memory(self):
        def empty(node):
            node.target, node.args, node.kwargs = aten.empty_like.default, node.args[:1], {}

        finding = only_finding(
            lambda x: x + torch.zeros_like(x), X, editing(aten.full_like.default, empty)
        )
        check(finding, "nonfinite", "empty_like")

    def test_minus_infinity_may_be_intended(self):
        def model(x):
            return (x / 3.0).masked_fill(x < 0, -torch.inf)

        assert wb.debug(model, X, [div_to_mul]).findings == []

    def test_a_loop_body(self):
        def model(x):
            def step(i, total):
                return i + 1, total.tanh() + 1

            return torch.while_loop(lambda i, _: i < 3, step, (torch.tensor(0), x))[1]

        def wrong(gm):
            retarget(aten.tanh.default, aten.sin.default)(gm.while_loop_body_graph_0)

        assert only_finding(model, X, wrong).node == "while_loop_body_graph_0.tanh"

    def test_an_edit_in_a_branch_not_taken_is_unchecked(self):
        def wrong(gm):
            retarget(aten.cos.default, aten.neg.default)(gm.false_graph_0)

        lowering = wb.debug(
            lambda x: torch.cond(x.sum() < 9, torch.sin, torch.cos, (x,)), X, [wrong]
        )
        assert (lowering.verdict, lowering["wrong"].status) == (None, "unchecked")
        assert "`false_graph_0`, which these inputs do not run" in str(lowering)


class TestRounding:
    def test_a_lost_guard(self):
        def model(x):
            return x / (x.square().sum(-1, keepdim=True) + 1e-12).sqrt()

        x = X * torch.tensor([[1.0], [0], [1]])
        zero = editing(aten.add.Tensor, lambda n: n.update_arg(1, 0.0))
        check(only_finding(model, x, zero), "nonfinite", "add", "was 1e-12")
        check(only_finding(model, x + 1e-7, zero), "values", "add", "was 1e-12")

    def test_a_fault_beside_mask_values(self):
        def model(x):
            return (x * 2.0 + torch.full((4, 4), -1e9).triu(1)[:3]).softmax(-1)

        wrong = editing(aten.add.Tensor, lambda n: n.update_arg(0, n.args[0].args[0]))
        check(only_finding(model, X, wrong), "values", "add")

    def test_one_wrong_element_in_a_million(self):
        x = torch.randn(1000, 1000)
        x[5, 7] = 20.01
        clamp = editing(
            aten.relu.default, lambda n: swap(n, emit(n, aten.clamp.default, n.args[0], 0, 20))
        )
        check(only_finding(torch.relu, x, clamp), "values", "clamp", "1 of 1000000", "[5, 7]")

    def test_precision_thrown_away(self):
        def through_half(node):
            append(append(node, aten.to.dtype, torch.float16), aten.to.dtype, torch.float32)

        check(only_finding(chain, X, editing(aten.sin.default, through_half)), "values", "aten.to")

    def test_intended_rounding_removed(self):
        def drop_casts(gm):
            for node in calls(gm, aten._assert_tensor_metadata.default):
                gm.graph.erase_node(node)
            editing(aten._to_copy.default, bypass)(gm)

        check(only_finding(lambda x: x.sin().half().float().exp(), X, drop_casts), "values", "exp")

    def test_catastrophic_cancellation(self):
        def by_moments(node):
            x = node.args[0]
            squares = emit(node, aten.mean.dim, emit(node, aten.square.default, x), [1])
            mean = emit(node, aten.square.default, emit(node, aten.mean.dim, x, [1]))
            swap(node, emit(node, aten.sub.Tensor, squares, mean))

        def model(x):
            return x.var(1, correction=0)

        rewrite, x = editing(aten.var.correction, by_moments), torch.randn(8, 64)
        assert wb.debug(model, x, [rewrite]).findings == []
        check(only_finding(model, x + 1000, rewrite), "values", "sub")

    def test_a_sum_that_cancels_may_be_reordered(self):
        flip = editing(
            aten.sum.dim_IntList,
            lambda n: n.update_arg(0, emit(n, aten.flip.default, n.args[0], [0])),
        )
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            x = torch.randn(5000, dtype=torch.float64)
            assert wb.debug(torch.sum, (x - x.mean()).to(dtype), [flip]).verdict is None

    def test_an_operator_that_means_something_else_in_float64_excuses_nothing(self):
        def model(x):
            return x.view(torch.int32).bitwise_and(-(2**16)).view(torch.float32) * 2.0

        def rewrite(node):
            source = node.graph.find_nodes(op="placeholder")[0]
            swap(node, emit(node, aten.mul.Tensor, source, 2.0))

        lowering = wb.debug(model, X, [editing(aten.mul.Tensor, rewrite), done])
        check(lowering.verdict, "values", "mul")

    def test_ties_round_the_other_way(self):
        def half_up(node):
            swap(
                node, emit(node, aten.floor.default, emit(node, aten.add.Tensor, node.args[0], 0.5))
            )

        finding = only_finding(
            torch.round, torch.arange(8) / 2, editing(aten.round.default, half_up)
        )
        check(finding, "values", "floor")

    def test_rounding_that_a_step_magnifies(self):
        x = torch.arange(1, 200) * 41.0
        check(
            only_finding(lambda x: (x / 41.0).floor(), x, div_to_mul),
            "values",
            "floor",
            "`div` only rounds",
        )

    def test_a_chance_flip_in_half_precision_is_a_warning(self):
        x = torch.randn(64, 64).bfloat16()
        scale = editing(
            aten.div.Tensor, lambda n: (n.update_arg(1, 9.0), append(n, aten.mul.Tensor, 3.0))
        )
        lowering = wb.debug(lambda x: (x / 3.0).argsort(stable=True), x, [scale])
        assert [finding.severity for finding in lowering.findings] == ["warning"]
        assert lowering[-1].status == "unchecked"

    def test_tolerance_overrides_both_ways(self):
        approximate = editing(aten.gelu.default, lambda n: n.update_kwarg("approximate", "tanh"))
        check(only_finding(F.gelu, X, approximate), "values", "gelu")
        assert wb.debug(F.gelu, X, [approximate], tolerance=1e-2).findings == []
        check(only_finding(F.gelu, X, approximate, tolerance=(0, 1e-5)), "values", "gelu")
        strict = only_finding(lambda x: (x / 3.0).exp(), torch.randn(99), div_to_mul, tolerance=0)
        check(strict, "values", "mul", "`tolerance`")


class TestRandomness:
    def test_merged_draws(self):
        def merge_draws(gm):
            swap(*calls(gm, aten.rand_like.default)[::-1])

        finding = only_finding(lambda x: torch.rand_like(x) - torch.rand_like(x), X, merge_draws)
        check(finding, "values", "sub", "removed rand_like_1")

    def test_a_removed_draw_shifts_the_next(self):
        def model(x):
            return (torch.rand_like(x) * 0 + x) + torch.randn_like(x)

        def simplify(gm):
            add = calls(gm, aten.add.Tensor)[0]
            swap(add, add.args[1])
            gm.graph.eliminate_dead_code(lambda node: node.op != "call_function")

        check(only_finding(model, X, simplify), "values", "randn_like", "removed `rand_like`")

    @pytest.mark.parametrize(("scale", "kind"), [(2.0, None), (1.0, "values")])
    def test_dropout_lowered_to_other_draws(self, scale, kind):
        def lower(node):
            keep = emit(node, aten.gt.Scalar, emit(node, aten.randn_like.default, node.args[0]), 0)
            swap(
                node,
                emit(node, aten.mul.Tensor, emit(node, aten.mul.Tensor, node.args[0], keep), scale),
            )

        def model(x):
            return F.dropout(x, 0.5) + torch.rand_like(x)

        lowering = wb.debug(
            model, torch.randn(8, 8), [editing(aten.dropout.default, lower)], decompose=False
        )
        assert [finding.kind for finding in lowering.findings] == [kind] * bool(kind)
        assert lowering[-1].status == ("failed" if kind else "unchecked")


class TestAliasingAndMutation:
    def test_two_outputs_merged(self):
        def merge_outputs(gm):
            swap(*calls(gm, aten.sin.default)[::-1])

        finding = only_finding(lambda x: (x.sin(), x.sin()), X, merge_outputs)
        check(finding, "aliasing", "output", "output[1] shares storage with output[0]")

    def test_a_view_made_a_copy(self):
        copy = retarget(aten.view.default, aten.view_copy.default)
        check(
            only_finding(lambda x: x.view(-1)[2:], X, copy),
            "aliasing",
            "view_copy",
            "no longer shares",
        )

    def test_a_weight_handed_out(self):
        class Model(nn.Linear):
            def forward(self, x):
                return x + 1, self.weight.clone().t()

        finding = only_finding(Model(4, 4), X, remove_clones)
        check(finding, "aliasing", "permute", "shares storage with `weight`", "removed clone")

    def test_an_overwritten_value_that_is_still_needed(self):
        def model(x):
            y = x.sin()
            return y.relu() * 2 + y

        finding = only_finding(model, X, retarget(aten.relu.default, aten.relu_.default))
        check(finding, "values", "add", "`relu` now overwrites `sin`")

    def test_safe_reinplacing(self):
        lowering = wb.debug(*models.mlp(), [retarget(aten.relu.default, aten.relu_.default)])
        assert lowering.findings == []
        assert lowering[-1].value("addmm_1").min() < 0

    def test_a_removed_clone_exposes_an_input(self):
        finding = only_finding(lambda x: x.clone().mul_(2).sum(), X, remove_clones, decompose=False)
        check(finding, "mutation", "mul_", "writes to input `x`", "removed clone")

    def test_an_in_place_op_made_functional(self):
        def model(x):
            x.add_(1)
            return x * 2

        pure = retarget(aten.add_.Tensor, aten.add.Tensor)
        check(
            only_finding(model, X, pure, decompose=False),
            "mutation",
            "aten.add.",
            "no longer updated",
        )

    def test_a_buffer_gets_wrong_numbers(self):
        def momentum(node):
            node.update_arg(6, 0.9)

        finding = only_finding(
            *models.stateful(), editing(aten._native_batch_norm_legit_functional.default, momentum)
        )
        check(finding, "mutation", "batch_norm", "`norm.running_mean`", "was 0.1 and is now 0.9")

    def test_a_write_back_moved_ahead_of_a_read(self):
        def model(x, state):
            old = state * 1.5
            state.copy_(x.sin())
            return old

        def hoist(gm):
            [mul], [write] = calls(gm, aten.mul.Tensor), calls(gm, aten.copy_.default)
            write.append(mul)

        check(only_finding(model, (X, X + 1), hoist), "values", "mul", "overwrites `state`")

    def test_a_custom_operator_that_hides_its_write(self):
        def sneaky(x):
            return x.mul_(2).clone()

        def use_it(node):
            node.target, node.args = sneaky, node.args[:1]

        x = X.clone()
        check(
            only_finding(lambda x: x * 2, x, editing(aten.mul.Tensor, use_it)), "mutation", "sneaky"
        )
        assert torch.equal(x, X)

    def test_a_folded_constant_that_is_written_to(self):
        def fold(gm):
            [zeros] = calls(gm, aten.zeros.default)
            gm.register_buffer("folded", torch.zeros(3, 4))
            with gm.graph.inserting_before(zeros):
                constant = gm.graph.get_attr("folded")
            constant.meta = zeros.meta
            swap(zeros, constant)

        finding = only_finding(lambda x: torch.zeros(3, 4).add_(x) * 2, X, fold, decompose=False)
        check(finding, "mutation", "add_", "on a second call")

    def test_strides_of_size_one_dims_do_not_count(self):
        lowering = wb.debug(
            lambda x: x.t().clone(memory_format=torch.contiguous_format).sin(),
            X[:1],
            [remove_clones],
        )
        assert lowering.findings == []


class TestMetadata:
    def test_missing_and_stride_metadata_are_warnings(self):
        bare = only_finding(chain, X, editing(aten.sin.default, lambda n: n.meta.clear()))
        strides = only_finding(lambda x: x.t().contiguous().sin().sum(), X, remove_clones)
        assert [(f.kind, f.severity) for f in (bare, strides)] == [("stale_meta", "warning")] * 2
        assert "says strides (3, 1); the real tensor has (1, 4)" in strides.cause

    def test_an_edit_to_metadata_alone(self):
        lie = editing(aten.sin.default, lambda n: n.meta.update(val=n.meta["val"].long()), "lie")
        check(only_finding(chain, X, lie, div_to_mul), "stale_meta", "sin", "says dtype int64")

        refresh = editing(
            aten.sin.default, lambda n: n.meta.update(val=n.args[0].meta["val"]), "refresh"
        )
        assert only_finding(chain, X, lie, refresh).repaired_by == "refresh"

        lowering = wb.debug(chain, X, [lie, retarget(aten.cos.default, aten.neg.default, "wrong")])
        assert [f.stage for f in lowering.findings] == ["lie", "wrong"]
        assert lowering.verdict.stage == "wrong"

    def test_symbolic_sizes(self):
        lie = editing(aten.sin.default, lambda n: n.meta.update(val=n.meta["val"].repeat(2, 1)))
        finding = only_finding(chain, X, lie, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        check(finding, "stale_meta", "sin", "2*s")


def test_rounding_inside_one_operator_is_no_fault_of_its_decomposition():
    def shrink(x):
        return torch.nn.functional.interpolate(x, (333, 217), mode="bicubic")

    assert not wb.debug(shrink, torch.randn(1, 1, 500, 375)).findings
