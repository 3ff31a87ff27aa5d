"""Passes whose change is easy to take for none, and must not get `ok`."""

import dataclasses
import operator
from types import SimpleNamespace

import pytest
import torch
from torch.fx import symbolic_trace

import workbench as wb
from tests.rewrites import aten
from workbench.execution import known_results
from workbench.execution.backward import cotangent
from workbench.graph.effects import poison
from workbench.tensors import values

X = torch.linspace(-2, 2, 9).view(3, 3)


def node_of(gm, target):
    return gm.graph.find_nodes(op="call_function", target=target)[0]


def test_a_list_index_is_not_a_tuple_index():
    def to_tuple(gm):
        node = node_of(gm, operator.getitem)
        node.update_arg(1, tuple(node.args[1]))

    lowering = wb.debug(symbolic_trace(lambda x: x[[0, 1]]), X, [to_tuple])
    assert (lowering.verdict.stage, lowering.verdict.kind) == ("to_tuple", "shape")


def test_a_weight_that_is_conjugated_in_place():
    def conjugate(gm):
        gm.weight.data = gm.weight.data.conj()

    model = symbolic_trace(torch.nn.Linear(3, 3, dtype=torch.cfloat))
    assert wb.debug(model, X.cfloat(), [conjugate]).verdict.stage == "conjugate"


def test_a_frozen_weight_leaves_its_gradient_unchecked():
    def freeze(gm):
        gm.weight.requires_grad_(False)

    lowering = wb.debug(symbolic_trace(torch.nn.Linear(3, 3)), X, [freeze], gradients=True)
    assert lowering.outcome == "incomplete"


def test_a_transformer_of_the_generated_code():
    def shift(gm):
        gm.graph.on_generate_code(lambda _: lambda body: ["x = x + 1\n", *body])

    assert wb.debug(symbolic_trace(lambda x: x.sin()), X, [shift]).verdict.stage == "shift"


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


@pytest.mark.parametrize("wrap", [Output, lambda y: y.numpy()], ids=["dataclass", "array"])
def test_the_numbers_in_a_returned_object(wrap):
    def to_cos(gm):
        node_of(gm, torch.sin).target = torch.cos

    def to_product(gm):
        node = node_of(gm, operator.truediv)
        node.target, node.args = operator.mul, (node.args[0], 1 / 3)

    model = symbolic_trace(lambda x: wrap(torch.sin(x) / 3))
    verdict = wb.debug(model, X, [to_product, to_cos]).verdict
    assert (verdict.stage, verdict.node) == ("to_cos", "sin")
    assert "has the old numbers" not in verdict.cause


def test_the_plain_call_takes_no_value_that_was_computed_from_other_tensors(monkeypatch):
    def without_storage(value):
        found = values.identity(value)
        return found[1:] if isinstance(value, torch.Tensor) else found

    monkeypatch.setattr(known_results, "_SLOW_SECONDS", 0)
    monkeypatch.setattr("workbench.execution.live_values.identity", without_storage)

    def to_cos(gm):
        node_of(gm, aten.sin.default).target = aten.cos.default

    model = symbolic_trace(lambda x: aten.exp.default(aten.sin.default(x)))
    assert wb.debug(model, X, [to_cos]).verdict.stage == "to_cos"


def test_a_complex_output_sends_a_gradient_through_both_parts():
    weights = cotangent(0, X.cfloat())
    assert weights.real.all()
    assert weights.imag.all()


def test_uninitialised_memory_of_a_packed_dtype():
    blank = torch.empty(2, dtype=torch.float4_e2m1fn_x2)
    poison(blank)
    assert blank.view(torch.uint8).tolist() == [255, 255]


class Config:
    def __init__(self, owner):
        self.owner, self.sizes = owner, [SimpleNamespace(k=2.0, outer=self)]


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config = Config(self)

    def forward(self, x):
        return x * self.config.sizes[0].k


def test_a_pass_that_edits_a_layers_config_edits_a_copy():
    def idle(gm):
        gm.recompile()

    def retune(gm):
        gm.layer.config.sizes[0].k = 3.0

    layer, graph = Scaled(), torch.fx.Graph()
    graph.output(graph.call_module("layer", (graph.placeholder("x"),)))
    lowering = wb.debug(torch.fx.GraphModule({"layer": layer}, graph), X, [idle, retune])
    assert (lowering["idle"].status, lowering.verdict.stage) == ("unchanged", "retune")
    assert layer.config.sizes[0].k == 2.0


def test_the_weights_of_a_gradient_are_no_input_from_a_usual_seed():
    for seed in (0, 1, 42):
        torch.manual_seed(seed)
        assert not torch.equal(cotangent(seed, X), torch.randn(3, 3))
