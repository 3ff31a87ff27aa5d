import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from benchmarks import bert_workload as workload
from tests import models
from tests.rewrites import append, aten, calls, editing, remove_clones, retracing
from workbench.examples import tiny_transformer
from workbench.graph.program import Program
from workbench.lineage.alignment import same_up_to_names


@pytest.fixture(scope="module")
def traced():
    model, args = tiny_transformer(layers=3)
    return wb.trace(model, args)[-1].graph_module, args


def shuffle_names(gm):
    nodes = [node for node in gm.graph.nodes if node.op == "call_function"]
    for node, name in zip(nodes, [node.name for node in reversed(nodes)], strict=True):
        node.name = name
    gm.recompile()
    return gm


def rebuilders(args):
    return {
        "in place": lambda gm: gm,
        "renamed": shuffle_names,
        "transformer": retracing,
        "make_fx": lambda gm: make_fx(torch.no_grad()(gm))(*args),
        "symbolic_trace": torch.fx.symbolic_trace,
        "export": lambda gm: torch.export.export(gm, args),
    }


HOW = ["in place", "renamed", "transformer", "make_fx", "symbolic_trace", "export"]


@pytest.mark.parametrize("how", HOW)
def test_rebuilding_alone_changes_nothing(traced, how):
    lowering = wb.debug(*traced, [rebuilders(traced[1])[how]])
    assert lowering.verdict is None
    # Tracing gives every result of a tuple a getitem, used or not.
    assert all(line.startswith("+ getitem") for line in lowering[1].diff.code.splitlines())
    assert set(lowering[1].nodes.module) == set(lowering[0].nodes.module)


@pytest.mark.parametrize("how", HOW)
def test_a_fault_is_followed_through_rebuilding(traced, how):
    def lower(gm):
        calls(gm, aten._softmax.default)[1].update_arg(1, -2)
        append(calls(gm, aten.gelu.default)[0], aten.clone.default)
        workload.split_addmm(gm)
        return rebuilders(traced[1])[how](gm)

    lowering = wb.debug(*traced, [lower])
    verdict, diff = lowering.verdict, lowering[1].diff
    assert (verdict.op, verdict.module) == ("aten._softmax.default", "layers.1.attention")
    assert lowering[1].nodes.origin[verdict.node] == "_softmax_1"
    assert "was -1 and is now -2" in verdict.cause
    assert diff.nodes.query("op != 'getitem'").change.count() <= 12 * 3 + 3


@pytest.mark.parametrize("how", ["renamed", "transformer"])
def test_a_crash_is_inherited_through_rebuilding(traced, how):
    def lower(gm):
        return rebuilders(traced[1])[how](remove_clones(gm))

    [finding] = [f for f in wb.debug(*traced, [lower, shuffle_names]).findings if f.kind == "crash"]
    assert (finding.stage, finding.severity, len(finding.sites)) == ("lower", "error", 3)
    assert finding.removed == ("clone",)


def test_repeats_fold_and_new_nodes_inherit_their_place(traced):
    stage = wb.trace(*traced).apply(workload.split_addmm)
    assert stage.diff.edits["count"].tolist() == [12]
    assert "same edit ×12" in repr(stage.diff)
    assert stage.diff.nodes.change.value_counts().to_dict() == {"added": 24, "removed": 12}
    row = stage.nodes.loc["mm_default"]
    assert (row.change, row.origin, row.module) == ("added", "addmm", "layers.0.attention.qkv")
    assert row.source.startswith("transformer.py:")


def test_a_diff_shows_arguments_shapes_dtypes_and_strides():
    def edit(node):
        node.args, node.kwargs = (node.args[0], [0]), {"dtype": torch.float64}

    def model(x):
        return x.sum(1).exp(), x.t().contiguous().sin()

    lowering = wb.debug(
        model, torch.randn(3, 4), [editing(aten.sum.dim_IntList, edit), remove_clones]
    )
    table = lowering.diff("decompose", -1).nodes.set_index("node")
    assert table.what.to_dict() == {
        "sum_1": "dim, dtype, shape, dtype",
        "exp": "shape, dtype",
        "clone": "",
        "sin": "self, strides",
    }
    assert (table.before["exp"], table.after["exp"]) == ("(3,); float32", "(4,); float64")


def test_a_diff_across_stages_runs_both_ways():
    lowering = wb.trace(*models.mlp())
    lowering.apply([workload.split_addmm, workload.permute_to_t])
    forward, back = lowering.diff("decompose", -1), lowering.diff(-1, "decompose")
    assert (len(forward.added), len(forward.removed), len(forward.changed)) == (6, 3, 3)
    assert (sorted(back.added), sorted(back.removed)) == (
        sorted(forward.removed),
        sorted(forward.added),
    )
    assert len(lowering.diff(1, 1)) == 0
    assert lowering["decompose"].nodes.origin["addmm_1"] == "linear_1"


def test_graphs_differ_in_a_layers_settings_and_in_how_a_node_runs():
    def program(eps):
        return Program(torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.LayerNorm(2, eps))))

    assert same_up_to_names(program(1e-5), program(1e-5))
    assert not same_up_to_names(program(1e-5), program(1.0))

    module = make_fx(lambda x: x.relu())(torch.ones(2))
    plain = Program(module)
    assert not plain.overrides and plain.calls
    with wb.run_as(aten.relu.default, torch.abs):
        assert not same_up_to_names(plain, Program(module))
