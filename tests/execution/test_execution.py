import random

import pytest
import torch
from torch.fx import Graph, GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests import models
from tests.rewrites import aten, div_to_mul, editing, permute_to_t, retarget
from workbench.examples import PIPELINE, tiny_transformer
from workbench.execution import known_results
from workbench.execution.randomness import SEED


class CountsProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is aten.addmm.default
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("reuse", "runs"), [(True, 1), (False, 4)])
def test_equal_values_stop_recomputation_and_the_last_stage_runs_plainly(reuse, runs):
    def by_clamp(node):
        node.target, node.args = aten.clamp_min.default, (node.args[0], 0)

    lowering = wb.trace(*models.mlp(), reuse=reuse)
    with CountsProducts() as products:
        lowering.apply([permute_to_t, editing(aten.relu.default, by_clamp), lambda gm: gm])
    assert products.count == 3 * runs
    assert list(lowering.summary.status[2:]) == ["exact", "exact", "unchanged"]


UNARY = [aten.sin.default, aten.sin_.default, aten.neg_.default, aten.clone.default, aten.t.default]
UNARY += [aten.t_.default, aten.alias.default, aten.rand_like.default, aten.zeros_like.default]
BINARY = [aten.add.Tensor, aten.maximum.default]


def random_graph(rng):
    """Views, writes and draws, with many nodes that compute the same thing."""
    graph = Graph()
    nodes = [graph.placeholder("x"), graph.placeholder("y")]
    for _ in range(14):
        if rng.random() < 0.15:
            row = graph.call_function(aten.select.int, (rng.choice(nodes), 0, 1))
            graph.call_function(aten.mul_.Tensor, (row, 3))
        elif rng.random() < 0.7:
            nodes.append(graph.call_function(rng.choice(UNARY), (rng.choice(nodes[-4:]),)))
        else:
            nodes.append(graph.call_function(rng.choice(BINARY), tuple(rng.choices(nodes, k=2))))
    graph.output(tuple(rng.choices(nodes, k=3)))
    return GraphModule(torch.nn.Module(), graph)


def observe(gm, args):
    args = [arg.clone() for arg in args]
    torch.manual_seed(SEED)
    results = [*gm(*args), *args]
    storages = [tensor.untyped_storage().data_ptr() for tensor in results]
    strides = [tensor.stride() for tensor in results[:3]]
    return results, ([storages.index(storage) for storage in storages], strides)


@pytest.mark.parametrize("seed", range(60))
def test_random_edits_to_graphs_with_writes_are_judged_as_plain_torch_sees_them(seed):
    def edit(gm):
        rng = random.Random(seed)
        rng.choice([n for n in gm.graph.nodes if n.target in UNARY]).target = rng.choice(UNARY)

    gm, args = random_graph(random.Random(seed)), (torch.randn(3, 3), torch.randn(3, 3))
    lowering = wb.debug(gm, args, [edit])
    (old, old_form), (new, new_form) = observe(gm, args), observe(lowering[1].graph_module, args)

    assert lowering[0].status == "exact"
    assert all(map(torch.equal, lowering[1].value("output"), new))
    differs = old_form != new_form or not all(map(torch.equal, old, new))
    assert (lowering.verdict is not None) == differs, lowering
    assert lowering[1].notes == ()
    assert wb.debug(gm, args, [edit], reuse=False).findings == lowering.findings


@pytest.mark.parametrize(("reuse", "products"), [(True, 1), (False, 3)])
def test_the_plain_call_repeats_no_slow_kernel_on_the_same_bytes(reuse, products, monkeypatch):
    monkeypatch.setattr(known_results, "_SLOW_SECONDS", 0)
    program = torch.export.export(torch.nn.Linear(4, 4), (torch.ones(2, 4),)).run_decompositions()
    with CountsProducts() as counter:
        lowering = wb.debug(program, passes=[permute_to_t], decompose=False, reuse=reuse)
    assert (lowering.outcome, counter.count) == ("ok", products)


def test_the_plain_call_still_finds_a_value_that_was_wrongly_reused(monkeypatch):
    monkeypatch.setattr(known_results, "_SLOW_SECONDS", 0)
    monkeypatch.setattr("workbench.graph.program.identity", type)  # All numbers look alike.

    def other_factor(gm):
        div_to_mul(gm)
        gm.graph.find_nodes(op="call_function", target=aten.add.Tensor)[0].update_arg(1, 5.0)

    lowering = wb.debug(lambda x: (x + 1.0).sin() / 2.0, torch.ones(3), [other_factor])
    assert lowering.verdict.stage == "other_factor"


def test_an_operator_with_hidden_state_is_never_served_stale():
    counter = iter(range(100))

    def ticking(x):
        return x + next(counter)

    graph = Graph()
    half = graph.call_function(aten.div.Tensor, (graph.placeholder("x"), 2.0))
    graph.output(graph.call_function(ticking, (half,)))
    lowering = wb.debug(GraphModule({}, graph), torch.ones(3), [div_to_mul])
    assert lowering.verdict is None
    assert list(lowering.summary.status) == ["unchecked", "unchecked"]
    assert "a plain run does not repeat" in str(lowering)


@pytest.mark.slow
def test_a_deep_chain():
    graph = Graph()
    node = graph.placeholder("x")
    for _ in range(1500):
        node = graph.call_function(aten.neg.default, (node,))
    graph.output(node)
    wrong = retarget(aten.neg.default, aten.abs.default, which=slice(1))
    assert wb.debug(GraphModule({}, graph), torch.randn(4), [wrong]).verdict.node == "neg_default"


def test_weights_inputs_and_device_arguments_move():
    def model(x):
        return layer(x.to("cpu", torch.float32) + torch.arange(4, device="cpu") + torch.ones(4))

    layer = torch.nn.Linear(4, 4)
    lowering = wb.trace(model, torch.randn(4).double(), device="meta")
    assert lowering.findings == []
    for stage in lowering:
        assert set(stage.nodes.device.dropna()) == {"meta"}
        assert stage.status == "unchecked"
    assert layer.weight.device.type == "cpu"


def test_stride_faults_need_no_data():
    verdict = wb.debug(*tiny_transformer(2), PIPELINE, device="meta").verdict
    assert (verdict.stage, len(verdict.sites)) == ("remove_clones", 2)
