import pytest
import torch

from tests.passes.oracle import checked, exported, leaves_alone, ops, rewritten, traced
from workbench.passes import functionalize_inplace

R = torch.randn


def writing(write):
    """A function that writes to an intermediate, and reads it through an older view too."""

    def function(x):
        y = x.sin()
        older = y.t()[1:]
        write(y, x)
        return y, older * 2

    return function


WRITES = {
    "whole": lambda y, x: y.relu_().add_(x, alpha=2).pow_(2),
    "a slice": lambda y, x: y[1:, ::2].mul_(3),
    "a row": lambda y, x: y[2].fill_(7),
    "a diagonal": lambda y, x: y.diagonal().zero_(),
    "a transpose": lambda y, x: y.t()[0].neg_(),
    "a permutation": lambda y, x: y[None].permute(2, 0, -2)[1:].neg_(),
    "a flat view": lambda y, x: y.view(-1)[3:9].add_(1),
    "a broadcast copy": lambda y, x: y[1:].copy_(x[0].long()),
    "a wider operand": lambda y, x: y.add_(x.double()),
    "a comparison": lambda y, x: y.lt_(0),
    "a mask": lambda y, x: y.t().masked_fill_(x.t() > 0, 1),
    "indices": lambda y, x: y.index_put_((torch.arange(2),), x[:2], accumulate=True),
}


def writes_in(names):
    return [name for name in names if name.endswith("_")]


@pytest.mark.parametrize("name", WRITES)
def test_a_write_becomes_functional(name):
    assert not writes_in(rewritten(functionalize_inplace, writing(WRITES[name]), R(4, 6)))


@pytest.mark.parametrize("name", ["a slice", "a flat view", "a broadcast copy"])
def test_dynamic_sizes(name):
    gm = traced(writing(WRITES[name]), R(4, 6), dynamic=True)
    assert not writes_in(ops(checked(functionalize_inplace, gm, (R(4, 6),), (R(7, 8),))))


def test_a_plain_write_costs_nothing_extra():
    found = rewritten(functionalize_inplace, lambda x: x.sin().relu_().t_().add_(1), R(4, 6))
    assert found == ["sin", "relu", "t", "add"]


def test_the_result_keeps_the_strides_of_the_target():
    found = rewritten(
        functionalize_inplace, lambda x: x.t().sin().masked_fill_(x.t() > 0, 1), R(4, 6)
    )
    assert not writes_in(found)


def test_gradients_flow_through_a_copy():
    function, x = writing(lambda y, x: y[1:].copy_(x[:-1] ** 2)), R(4, 6).requires_grad_()
    gm = functionalize_inplace(traced(function, x.detach()))
    gradients = [torch.autograd.grad(f(x)[1].sum(), x) for f in (gm, function)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1),
        lambda x: x[0].zero_(),
        lambda x: x.sin().normal_(),
        lambda x: x[0].sin().expand(2, 6).fill_(1),
        writing(lambda y, x: y.as_strided((2,), (5,)).zero_()),
        lambda x: x.t().sin().index_fill_(0, torch.arange(2), 1),
    ],
    ids=["input", "view of input", "random", "overlapping", "as_strided", "wrong fake strides"],
)
def test_a_write_stays(function):
    assert leaves_alone(functionalize_inplace, function, R(4, 6))


def test_a_write_through_what_may_be_a_copy_stays():
    gm = exported(writing(lambda y, x: y.reshape(-1).zero_()), R(4, 6), decompose=False)
    assert "zero_" in ops(checked(functionalize_inplace, gm, (R(4, 6),)))
