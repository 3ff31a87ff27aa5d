import pytest
import torch
from torch.nn import functional as F

from tests.passes.oracle import checked, exported, leaves_alone, ops, rewritten, traced
from workbench.passes import remove_clones, view_to_reshape

R = torch.randn
CONTIGUOUS = {"memory_format": torch.contiguous_format}


def turned(x):
    """A transposed tensor whose strides owe nothing to those of the input."""
    return x.softmax(-1).t()


REMOVABLE = {
    "before an elementwise op": lambda x: x.clone().relu(),
    "of an intermediate that is returned": lambda x: x.sin().clone(),
    "in a chain": lambda x: x.clone().clone().sin().clone().view(-1),
    "that closes gaps": lambda x: x[:, ::2].clone().relu(),
    "before a product": lambda x: turned(x).contiguous() @ x,
    "before elementwise ops and a sum": lambda x: turned(x).contiguous().sin()[1:].sum(0),
    "after the last write": lambda x: x.sin().mul_(2).clone().cos(),
    "that a write only reads": lambda x: x.add_(x.sin().clone()),
}

NEEDED = {
    "by a view": lambda x: turned(x).contiguous().view(-1).sum(),
    "by an unsafe view": lambda x: torch.ops.aten._unsafe_view(turned(x).contiguous(), [24]).sum(),
    "by a view that a fake kernel allows": lambda x: (
        x.softmax(0).view(1, 1, 2, 3, 4).transpose(0, 3).contiguous().view(24).sum()
    ),
    "by a view further on": lambda x: turned(x).contiguous().sin().view(-1).sum(),
    "by as_strided": lambda x: turned(x).contiguous().as_strided((2, 2), (1, 2)).sum(),
    "by as_strided, for the offset": lambda x: x.sin()[1:].clone().as_strided((2,), (1,), 0) + 1,
    "by a view as another dtype": lambda x: turned(x).contiguous().view(torch.float64).sum(),
    "by the output's strides": lambda x: turned(x).contiguous().relu(),
    "whatever a fake kernel says": lambda x: (
        turned(x).contiguous().copysign(x[:, :1].t() + x.t().flip(0))
    ),
    "by the order of random draws": lambda x: torch.rand_like(turned(x).contiguous()).sum(0),
    "to keep an output off an input": lambda x: x.clone()[0],
    "to keep two outputs apart": lambda x: (y := x.sin(), y.clone().t()),
    "as it is written to": lambda x: (y := x.sin()).clone()[0].zero_() + y,
    "as its source is written to": lambda x: (y := x.clone(), x[0].zero_(), y.sin())[2],
    "as a view of its source is written to": lambda x: (y := x.clone(), x.t().zero_(), y + 1)[2],
    "by a write that would overlap": lambda x: x[1:].copy_(x[:-1].clone()),
    "by a conjugate": lambda x: torch.view_as_real((x * 1j).conj().clone()) + 1,
    "by a view of a sliced input": lambda x: x.clone().view(-1) + 1,
    "as kernels differ in layout": lambda x: turned(x).t().flip(0).clone(**CONTIGUOUS).view(-1),
    "by a transposed input": lambda x: x.sin().clone(**CONTIGUOUS).view(-1) + 1,
}


@pytest.mark.parametrize("name", REMOVABLE)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_clone_goes(name, dynamic):
    assert "clone" not in rewritten(remove_clones, REMOVABLE[name], R(4, 6), dynamic=dynamic)


@pytest.mark.parametrize("name", NEEDED)
def test_a_clone_is_needed(name):
    assert "clone" in ops(traced(NEEDED[name], R(4, 6)))
    assert leaves_alone(remove_clones, NEEDED[name], R(4, 6))


def test_a_view_that_only_splits_a_dim_copes():
    found = rewritten(remove_clones, lambda x: turned(x).contiguous().view(2, 3, 4).sum(0), R(4, 6))
    assert "clone" not in found


def test_a_reshape_does_not_need_the_clone_that_a_view_did():
    steps = [view_to_reshape, remove_clones]
    assert "clone" not in rewritten(steps, NEEDED["by a view"], R(4, 6))


def test_a_reshape_must_not_start_to_copy_what_two_outputs_share():
    def both(x):
        y = turned(x).contiguous()
        return y.view(-1), y.view(-1)[1:]

    assert "clone" in rewritten([view_to_reshape, remove_clones], both, R(4, 6))


@pytest.mark.parametrize(
    "passes_through",
    [
        lambda y: F.dropout(y, training=False),
        lambda y: y.type_as(y),
        lambda y: torch.einsum("ij->ji", y),
        lambda y: y.reshape(-1),
    ],
)
def test_aliases_that_no_schema_is_sure_of(passes_through):
    gm = exported(lambda x: passes_through(x.clone()), R(4, 6), decompose=False)
    assert "clone" in ops(checked(remove_clones, gm, (R(4, 6),)))


def test_statistics_that_batch_norm_updates_without_saying():
    def before_and_after(x):
        mean = torch.zeros(6)
        old = mean.clone()
        return F.batch_norm(x, mean, torch.ones(6), training=True) + old

    assert leaves_alone(remove_clones, before_and_after, R(4, 6))


def test_a_function_with_no_schema_may_do_anything():
    gm = traced(lambda x: x.clone().neg() + x, R(3))
    [neg] = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
    neg.target = torch.neg_
    assert "clone" in ops(remove_clones(gm))
