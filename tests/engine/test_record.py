"""`ok` is derived from a record of what was compared, in the same aspects for every way in."""

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.checks.compare import comparison
from workbench.results.record import ASPECTS
from workbench.testing import IncompleteCheckWarning, assert_lowering

aten = torch.ops.aten


def double(x):
    return x.relu() * 2


def retarget(old, new, args=lambda args: args):
    def retargeted(gm):
        for node in gm.graph.find_nodes(op="call_function", target=old):
            node.target, node.args = new, args(node.args)

    return retargeted


as_sum = retarget(aten.mul.Tensor, aten.add.Tensor, lambda args: (args[0], args[0]))


def compiled(change, **options):
    """A backend that runs the graph, and then changes its one result."""

    def backend(gm, _):
        return lambda *values: change(torch.utils._pytree.tree_leaves(gm(*values))[0], *values)

    return wb.backend(backend, **options)


def watching(x):
    torch.compiler.reset()
    with wb.watch() as recording:
        torch.compile(double, backend="eager")(x).sum().backward()
    return recording


WAYS_IN = {
    "pass": lambda x: wb.debug(double, x, [as_sum], gradients=True),
    "backend": lambda x: wb.debug(double, x, [compiled(lambda y, x: y)]),
    "calls": lambda x: wb.debug(double, passes=[as_sum], calls=[(x,), (x + 1,)]),
    "compare": lambda x: wb.compare(double, lambda x: x.relu() + x.relu(), x),
    "watch": watching,
}


@pytest.fixture
def x():
    return torch.randn(3, 4)


@pytest.mark.parametrize("way", WAYS_IN)
def test_with_any_check_disabled_the_outcome_is_never_ok(way, x, monkeypatch):
    def outcome():
        return WAYS_IN[way](x.clone().requires_grad_(way in ("pass", "watch"))).outcome

    assert outcome() == "ok"
    assert tuple(comparison.CHECKS) == ASPECTS
    for aspect in ASPECTS:
        with monkeypatch.context() as patch:
            patch.setitem(comparison.CHECKS, aspect, lambda _: [])
            assert outcome() != "ok", aspect


def test_a_stage_lists_what_was_held_against_what(x):
    lowering = wb.debug(double, x, [as_sum], decompose=False)
    first, last = (stage.compared for stage in lowering)
    assert set(last["aspect"]) == set(ASPECTS)
    assert "eager" in set(first["against"])
    assert set(last[last["aspect"] == "values"]["result"]) == {"equal"}
    assert "equals eager" in str(lowering)


def test_an_exported_program_has_no_eager_model_to_equal(x):
    lowering = wb.debug(torch.export.export(nn.ReLU(), (x,)))
    assert "eager" not in str(lowering)


@pytest.mark.parametrize(
    ("function", "change", "kind", "aspect"),
    [
        (double, lambda y, x: y.t().contiguous().t(), "layout", "strides"),
        (torch.clone, lambda y, x: x, "aliasing", "aliasing"),
    ],
)
def test_compiled_code_is_held_to_strides_and_aliasing(function, change, kind, aspect, x):
    assert wb.debug(function, x, [compiled(change)]).verdict.kind == kind
    waived = wb.debug(function, x, [compiled(change, waive=[aspect])])
    assert waived.outcome == "ok"
    rows = waived[-1].compared
    assert set(rows[rows["aspect"] == aspect]["result"]) == {"waived"}


def test_compiled_code_that_loses_the_grad_fn_is_an_error(x):
    backend = compiled(lambda y, x: y.detach())
    verdict = wb.debug(double, x.requires_grad_(), [backend], gradients=True).verdict
    assert (verdict.kind, "grad_fn" in verdict.cause) == ("gradient", True)


def test_compiled_code_is_checked_on_every_call():
    calls = [(torch.full([2], value),) for value in (1.0, 2.0, 9.0)]
    verdict = wb.debug(double, passes=[compiled(lambda y, x: y.clamp(max=6))], calls=calls).verdict
    assert (verdict.kind, verdict.call) == ("values", 2)


def test_the_sign_of_a_zero_is_a_warning_until_a_result_depends_on_it():
    zeros = torch.zeros(2)
    from_zero = retarget(aten.neg.default, aten.rsub.Scalar, lambda args: (args[0], 0))
    lowering = wb.debug(torch.neg, zeros, [from_zero], decompose=False)
    assert (lowering.outcome, [f.severity for f in lowering.findings]) == ("ok", ["warning"])
    dependent = wb.debug(lambda x: x.neg().reciprocal(), zeros, [from_zero], decompose=False)
    assert dependent.verdict.node == "neg"


def test_a_pass_that_changes_nothing_is_named_at_the_end(x):
    def never_matches(gm):
        pass

    assert "never_matches" in "\n".join(str(wb.debug(double, x, [never_matches])).splitlines()[-2:])


def test_a_gap_fails_the_assertion_until_its_kind_is_allowed():
    meta = torch.empty(3, device="meta")
    with pytest.raises(AssertionError, match=r"allow=\['no_data'\]"):
        assert_lowering(double, meta, [as_sum])
    with pytest.raises(AssertionError, match=r"allow=\['random', 'no_data'\]"):
        assert_lowering(double, meta, [as_sum], allow=["random"])
    with pytest.warns(IncompleteCheckWarning):
        assert assert_lowering(double, meta, [as_sum], allow=["no_data"]).outcome == "incomplete"
    with pytest.raises(wb.WorkbenchError, match="no_data"):
        assert_lowering(double, meta, allow=["nodata"])
