"""Training steps, joint programs, and gradients on probes."""

import copy
import operator

import pytest
import torch
from torch import nn
from torch.export.experimental import _export_forward_backward

import workbench as wb
from tests.rewrites import aten, editing, retarget
from workbench.graph.training import forward_nodes, phase_of

X = torch.linspace(-1, 1, 12).view(3, 4)


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.layer(x).sin()
        return hidden.square().mean()


def training(optimizer=torch.optim.Adam, **options):
    model = Loss()
    optimizer = optimizer(model.parameters(), lr=0.1, **options)

    def step(x):
        optimizer.zero_grad()
        loss = model(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


wrong_derivative = retarget(aten.cos.default, aten.cosh.default, "wrong_derivative")


def outcome(lowering):
    return lowering.to_dict()["outcome"]


@pytest.mark.parametrize(
    "options",
    [{}, {"foreach": True}, {"fused": True}, {"optimizer": torch.optim.SGD, "momentum": 0.9}],
    ids=["adam", "foreach", "fused", "sgd"],
)
def test_a_whole_step(options):
    model, optimizer, step = training(**options)
    step(X)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    grad, numbers = model.layer.weight.grad, model.layer.weight.grad.clone()

    lowering = wb.trace(step, X)
    assert outcome(lowering) == "ok", lowering
    trained = lowering[-1].graph_module
    with torch.no_grad():
        trained(X)
    verdict = lowering.apply(wrong_derivative).findings[0]
    assert (verdict.op, verdict.source_code) == (
        "aten.cosh.default",
        "hidden = self.layer(x).sin()",
    )

    after = model.state_dict(), optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert model.layer.weight.grad is grad
    assert torch.equal(grad, numbers)
    step(X)
    torch.testing.assert_close(trained.model.layer.weight, model.layer.weight)


def test_phases_and_forward_nodes_outlast_decomposition():
    program = wb.trace(training()[2], X)["decompose"]._judged.program
    phases = [phase_of(program, name) for name in ("sin", "cos", "sqrt", "x")]
    assert phases == ["forward", "backward", "update", ""]
    assert (forward_nodes(program)["cos"], forward_nodes(program)["mm"]) == ("sin", "addmm")


def test_gradients_are_the_result_of_a_step_without_an_optimizer():
    model = Loss()
    lowering = wb.debug(lambda x: model(x).backward(), X, wrong_derivative, decompose=False)
    assert "model.layer.weight.grad" in lowering.verdict.cause
    assert model.layer.weight.grad is None


def test_steps_in_sequence():
    def forget_momentum(gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.mul_.Tensor):
            node.update_arg(1, 0.0)

    _, optimizer, step = training(torch.optim.SGD, momentum=0.9)
    lowering = wb.trace(step, calls=[X, -X, X * 2], decompose=False)
    assert outcome(lowering) == "ok"
    assert lowering.apply(forget_momentum).findings[0].call == 1
    assert not optimizer.state


def test_a_joint_program():
    program = _export_forward_backward(torch.export.export(Loss(), (X,)))
    lowering = wb.trace(program)
    assert outcome(lowering) == "ok"
    assert [tuple(t.shape) for t in lowering[0].graph_module(X)] == [(), (2, 4), (2,)]

    def on_the_program(ep):
        wrong_derivative(ep.graph_module)

    for wrong in (wrong_derivative, on_the_program):
        assert lowering.apply(wrong).findings[0].node == "cos"
        traced = lowering[1]._judged.program
        assert (phase_of(traced, "cos"), forward_nodes(traced)["cos"]) == ("backward", "sin")
        lowering.undo()


def test_a_gradient_that_is_wrong_on_ties_alone():
    def first_of_ties(node):
        with node.graph.inserting_before(node):
            both = node.graph.call_function(aten.max.dim, (node.args[0], 1))
        node.target, node.args = operator.getitem, (both, 0)

    options = {"gradients": True, "decompose": False}
    passes = editing(aten.amax.default, first_of_ties, "first_of_ties")
    assert wb.debug(lambda x: x.amax(1), X, passes, **options).verdict is None
    lowering = wb.debug(lambda x: x.amax(1), X, passes, probe=8, **options)
    assert (lowering.verdict.stage, lowering.verdict.kind) == ("first_of_ties", "gradient")
    (x,) = lowering.verdict.probe.args
    assert (x == x.amax(1, keepdim=True)).sum() > len(x)
