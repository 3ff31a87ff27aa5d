"""`wb.watch` around exports: FX passes and ExecuTorch."""

import json

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from torch import nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import workbench as wb
from tests import models
from tests.ops.graphs import Function

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


class WrongTanh(PassBase):
    def call(self, module):
        for node in module.graph.nodes:
            if node.target in (aten.tanh.default, torch.tanh):
                node.target = aten.sigmoid.default
        module.recompile()
        return PassResult(module, True)


def idle(module):
    return PassResult(module, False)


def test_nested_managers_are_split_and_run_on_the_exports_inputs():
    model, args = models.mlp()
    with wb.watch() as recording:
        module = torch.export.export(model, args).module()
        PassManager([idle, PassManager([WrongTanh(), idle])])(module)
    (lowering,) = recording
    assert [stage.name for stage in lowering] == ["trace", "module", "idle", "WrongTanh", "idle#2"]
    assert (recording.verdict.stage, recording.verdict.node) == ("WrongTanh", "tanh")
    assert torch.equal(lowering[0].value("output")[0], model(*args))


def test_a_program_from_before_the_block_is_found_from_its_graph():
    program = torch.export.export(*models.mlp())
    with wb.watch() as recording:
        WrongTanh()(program.graph_module)
    assert recording.verdict.node == "tanh"


def test_a_graph_without_inputs_takes_those_of_its_first_call():
    def lowered(calls):
        with wb.watch() as recording:
            module = torch.fx.symbolic_trace(lambda x: torch.tanh(x))
            WrongTanh()(module)
            if calls:
                module(torch.randn(3))
        return recording

    assert lowered(calls=True).verdict.node == "tanh"
    assert "inputs are unknown" in str(lowered(calls=False))


def test_a_pass_that_raises_is_a_finding_and_its_exception_is_the_users():
    def unfinished(module):
        raise KeyError("val")

    with pytest.raises(Exception, match="unfinished"), wb.watch() as recording:
        PassManager([idle, unfinished])(torch.export.export(*models.mlp()).module())
    assert (recording.verdict.kind, recording.verdict.stage) == ("pass_raised", "unfinished")


def test_one_program_lowered_twice_gives_two_lowerings(tmp_path):
    with wb.watch() as recording:
        program = torch.export.export(*models.mlp())
        WrongTanh()(program.module())
        program.run_decompositions()
    assert [bool(lowering.verdict) for lowering in recording] == [True, False]
    content = json.loads(json.dumps(recording.to_dict(), allow_nan=False))
    assert [part["outcome"] for part in content["lowerings"]] == ["error", "ok"]
    assert content["verdict"]["stage"] == "WrongTanh"
    assert recording.to_html(tmp_path / "all.html").read_text().count("<iframe") == 2


def xnnpack(model, *args):
    program = torch.export.export(model, args)
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


def test_a_partition_runs_on_the_values_of_its_parent_and_the_bytes_stay():
    clipped = nn.Sequential(nn.Linear(8, 8), nn.ReLU6(), nn.ReLU())
    model, x = nn.Sequential(Function(lambda x: x.cumsum(1)), clipped), torch.rand(4, 8) * 9
    with wb.watch() as recording:
        watched = xnnpack(model, x).buffer
    assert watched == xnnpack(model, x).buffer
    assert recording.titles == ["executorch 1", "XnnpackBackend partition 1"]
    assert recording.verdict.stage == "FuseActivationPass"
    assert torch.equal(recording[1][0].value("aten_cumsum_default"), x.cumsum(1))
    assert recording[0].fallbacks.reason.to_dict() == {
        "aten_cumsum_default": "`XnnpackPartitioner` has no config for its operator"
    }


def test_fallbacks_are_those_that_executorch_counts_with_the_partitioners_own_reasons():
    model = Function(lambda x, n: ((x @ x).relu(), n + n, x.double() @ x.double()))
    with wb.watch() as recording:
        program = torch.export.export(model, (torch.randn(2, 4, 4), torch.arange(4)))
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    counted, left = (
        get_delegation_info(edge.exported_program().graph_module),
        recording[0].fallbacks,
    )
    getitems = counted.delegation_by_operator["getitem"].non_delegated
    assert len(left) == counted.num_non_delegated_nodes - getitems
    assert (left.op.iloc[0], left.reason.iloc[0]) == ("edge.aten.bmm.default", "invalid dtype")
    assert recording[0].to_dict()["partitioning"]["delegated_share"] == 0.5


def test_the_runtime_is_the_last_stage_and_is_narrowed_to_a_node(monkeypatch):
    from executorch.backends.xnnpack.operators import op_sigmoid
    from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNAbs

    monkeypatch.setattr(op_sigmoid, "XNNSigmoid", XNNAbs)
    with wb.watch() as recording:
        xnnpack(Function(lambda x: x.cumsum(0).sigmoid()), torch.randn(4, 8))
    assert (recording.verdict.stage, recording.verdict.node) == ("runtime", "aten_sigmoid_default")


def test_state_and_writes_survive_to_the_runtime():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return x + self.total.add_(x.sum(0))

    with wb.watch() as recording:
        to_edge(torch.export.export(Running(), (torch.randn(3, 4),))).to_executorch()
    assert recording.findings == []
    assert recording[0][-1].name == "runtime"


def test_arms_integer_passes_are_judged_at_their_two_ends():
    pytest.importorskip("tosa_reference_model")
    from executorch.backends.arm._passes import ArmPassManager
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), torch.randn(4, 8)
    spec, config = TosaCompileSpec("TOSA-1.0+INT"), EdgeCompileConfig(_check_ir_validity=False)
    quantizer = TOSAQuantizer(spec).set_global(get_symmetric_quantization_config())
    with wb.watch() as recording:
        prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
        prepared(x)
        program = torch.export.export(convert_pt2e(prepared), (x,))
        to_edge_transform_and_lower(program, None, [TOSAPartitioner(spec)], None, config)
    assert (recording.findings, recording.outcome) == ([], "incomplete")
    assert "unseen" not in {gap.kind for gap in recording.gaps}
    assert recording[-1]["FoldAndAnnotateQParamsPass"].status == "not run"
    assert recording[-1]["tosa_reference_model"].status in ("exact", "lossy")

    manager = ArmPassManager(TosaCompileSpec("TOSA-1.0+FP"))
    lowering = wb.debug(to_edge(torch.export.export(model, (x,))), passes=manager)
    assert (lowering.findings, manager.passes) == ([], [])
    assert "DecomposeAddmmPass" in lowering


def test_a_partitions_infinity_that_the_model_masks_is_no_warning():
    model = Function(lambda x: torch.where(x > 0, x.log(), 0.0))
    with wb.watch() as recording:
        program = torch.export.export(model, (torch.arange(4.0),))
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    assert recording[1][0].value("output")[0].isinf().any()
    assert (recording.outcome, recording.findings) == ("ok", [])
