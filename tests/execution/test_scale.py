"""Models and pipelines too large for memory, and limits."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.fx import Graph, GraphModule
from transformers import LlamaConfig, LlamaModel

import workbench as wb
from workbench import examples
from workbench.graph import limits

pytestmark = pytest.mark.slow

aten = torch.ops.aten


def test_the_stride_bug_is_found_without_weights():
    config = LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_hidden_layers=2,  # Of Llama-70B's 80, which benchmarks/memory.py runs.
        attn_implementation="eager",
        use_cache=False,
    )
    with torch.device("meta"):
        model, tokens = LlamaModel(config).eval(), torch.zeros(1, 128, dtype=torch.long)
    lowering = wb.debug(model, tokens, [examples.remove_clones], device="meta")
    assert (lowering.verdict.kind, lowering.verdict.stage) == ("crash", "remove_clones")
    assert "cannot merge" in lowering.verdict.cause
    assert lowering[0].status == "unchecked"
    assert "values were not compared" in str(lowering)


def test_a_node_that_needs_data_is_unchecked_without_it():
    lowering = wb.debug(lambda x: x[x > 0].sum(), X, [lambda gm: None], device="meta")
    assert not lowering.findings
    assert "cannot run without data" in str(lowering)


def test_a_meta_kernel_that_drops_channels_last_blames_no_pass():
    passes = [wb.passes.to_channels_last, wb.passes.remove_noop_dim_order_clones]
    assert not wb.debug(*examples.tiny_convnet(), passes, device="meta").findings


def rescale(gm):
    """Moves every value after the first node by rounding, so that stages share none."""
    node = gm.graph.find_nodes(op="call_function", target=aten.mul.Tensor)[0]
    node.update_arg(1, node.args[1] * (1 + 2**-23))


def crash(gm):
    node = gm.graph.find_nodes(op="call_function", target=aten.cos.default)[0]
    node.target, node.args = aten.view.default, (node.args[0], [7])


def chain(x):
    return (x * 1.0).sin().cos().tanh()


X = torch.linspace(0.1, 1, 10_000)
RUN = 4 * X.nbytes


def alive(references):
    gc.collect()
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("budget", [0, 5 * RUN, "0.8MB"])
def test_activations_stay_within_the_budget_and_come_back(budget):
    passes = [*[rescale] * 6, crash, rescale]
    whole = wb.debug(chain, X, passes, decompose=False, device="cpu")
    lowering = wb.trace(chain, X, decompose=False, device="cpu", memory_budget=budget)
    held = [weakref.ref(lowering.apply(step)._judged.run.steps["sin"].value) for step in passes]
    assert alive(held) <= (1 if budget == 0 else 4)
    assert lowering.findings == whole.findings
    columns = ["status", "changed", "drift"]
    assert lowering.summary[columns].equals(whole.summary[columns])
    assert lowering[1]._judged.run.is_evicted
    for stage, twin in zip(lowering, whole, strict=True):
        assert stage.nodes.equals(twin.nodes)
        assert torch.equal(stage.value("tanh"), twin.value("tanh"))
    assert lowering.skip("crash").verdict is None


@pytest.mark.parametrize("budget", [-1, "much", True])
def test_what_is_no_budget(budget):
    with pytest.raises(wb.WorkbenchError, match="not a memory budget"):
        wb.trace(chain, X, memory_budget=budget)


def test_running_out_of_memory_blames_no_pass():
    def huge_node(gm):
        with gm.graph.inserting_before(gm.graph.output_node()):
            gm.graph.call_function(aten.zeros.default, ([2**50],))

    def huge_pass(gm):
        torch.zeros(2**50)

    lowering = wb.debug(chain, X, [huge_pass, huge_node, wb.passes.eliminate_dead_code])
    assert not lowering.findings
    assert [stage.status for stage in lowering][2:] == ["not run", "not run", "exact"]
    assert "memory ran out in the pass `huge_pass`" in str(lowering)
    assert "memory ran out in `zeros_default`" in str(lowering)
    with pytest.raises(wb.WorkbenchError, match="memory ran out"):
        wb.trace(lambda x: x + torch.zeros(2**50).sum(), X)


def long_chain(length):
    graph = Graph()
    node = graph.placeholder("x")
    for _ in range(length):
        node = graph.call_function(aten.neg.default, (node,))
    graph.output(graph.call_function(aten.mul.Tensor, (node, 2.0)))
    return GraphModule(nn.Module(), graph)


def test_a_chain_deeper_than_the_recursion_limit():
    def first_to_abs(gm):
        gm.graph.find_nodes(op="call_function", target=aten.neg.default)[
            0
        ].target = aten.abs.default

    lowering = wb.debug(long_chain(1100), torch.randn(4), [first_to_abs], gradients=True)
    assert lowering.verdict.node == "neg_default"
    assert lowering.reduce().op_count == 1
    assert lowering.fixes()


def test_limits_are_refused_at_once(monkeypatch):
    with pytest.raises(wb.WorkbenchError, match="more than 5,000 passes"):
        wb.debug(chain, X, itertools.repeat(rescale))

    def doubles(gm):
        return long_chain(20)

    monkeypatch.setattr(limits, "MOST_NODES", 15)
    with pytest.raises(wb.WorkbenchError, match="has 23 nodes"):
        wb.trace(long_chain(20), X)
    lowering = wb.trace(long_chain(10), X)
    with pytest.raises(wb.WorkbenchError, match="the graph from `doubles`"):
        lowering.apply(doubles)
    assert len(lowering) == 1
