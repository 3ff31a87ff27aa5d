"""ExecuTorch's own passes, unmodified."""

import functools

import pytest
import torch
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.backends.transforms.replace_scalar_with_tensor import ReplaceScalarWithTensorArgPass
from executorch.backends.xnnpack._passes import (
    FuseActivationPass,
    FuseBatchNormPass,
    XNNPACKPassManager,
)
from executorch.exir import to_edge
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import (
    ExportedProgramPassBase,
    ExportedProgramPassResult,
    ExportPass,
    PassResult,
)
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch import nn
from torchvision.models import MobileNetV2

import workbench as wb
from tests.ops.graphs import Function

aten, edge = torch.ops.aten, ops.edge.aten
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def edge_program(model, *args):
    model = model if isinstance(model, nn.Module) else Function(model)
    return to_edge(torch.export.export(model.eval(), args)).exported_program()


def with_real_statistics(model, shape):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, *shape))
    return model.eval()


def test_all_of_xnnpack_steps_on_mobilenet_v2():
    model = with_real_statistics(MobileNetV2(10, width_mult=0.25), (3, 64, 64))
    program = edge_program(model, torch.randn(1, 3, 64, 64))
    weights, manager = list(program.state_dict), XNNPACKPassManager(program)
    lowering = wb.debug(program, passes=manager, device="cpu")
    assert not lowering.findings
    assert [stage.name for stage in lowering][1:] == [p.__name__ for p in manager.passes]
    assert {stage.status for stage in lowering} <= {"exact", "close", "unchanged"}
    assert len(lowering["FuseActivationPass"].diff.removed) == 35
    assert list(program.state_dict) == weights


def test_a_second_fused_activation_overwrites_the_first():
    program = edge_program(
        nn.Sequential(nn.Linear(8, 8), nn.ReLU6(), nn.ReLU()), torch.randn(4, 8) * 30
    )
    (finding,) = wb.debug(program, passes=XNNPACKPassManager(program)).findings
    assert (finding.kind, finding.stage) == ("values", "FuseActivationPass")
    assert finding.op == str(edge.linear.default)
    assert "6 became" in finding.cause
    assert "edge.aten.hardtanh.default(aten_linear_default, 0.0, 6.0)" in finding.cause


def test_a_fused_activation_keeps_integers_whole():
    x = torch.arange(-3, 3)
    program = edge_program(lambda x: (x + x).relu(), x)
    lowering = wb.debug(program, (x,), [FuseActivationPass])
    assert (lowering.findings, lowering[-1].diff.removed) == ([], ["aten_relu_default"])


def test_addmm_to_linear_drops_alpha_and_beta():
    program = edge_program(
        lambda b, a, w: torch.addmm(b, a, w.t(), alpha=2, beta=0.5),
        *(torch.randn(shape) for shape in [(4,), (3, 5), (4, 5)]),
    )
    (finding,) = wb.debug(program, passes=[AddmmToLinearTransform]).findings
    assert (finding.stage, finding.op) == ("AddmmToLinearTransform", str(edge.linear.default))
    assert "alpha=2" in finding.cause
    assert "beta=0.5" in finding.cause


@pytest.mark.parametrize(
    ("first", "op"), [([], aten.mul.Tensor), ([to_edge], edge.mul.Tensor)], ids=["aten", "edge"]
)
def test_a_scalar_takes_the_dtype_of_an_integer_tensor(first, op):
    passes = [*first, ReplaceScalarWithTensorArgPass()]
    (finding,) = wb.debug(lambda x: aten.mul.Scalar(x, 0.5), torch.arange(5), passes).findings
    assert (finding.kind, finding.stage) == ("dtype", "ReplaceScalarWithTensorArgPass")
    assert finding.op == str(op)


@pytest.fixture(scope="module")
def conv_bn():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    return edge_program(with_real_statistics(model, (3, 8, 8)), torch.randn(1, 3, 8, 8))


class FuseInProgram(ExportedProgramPassBase):
    def call(self, exported_program):
        fused = XNNPACKPassManager(exported_program, [FuseBatchNormPass]).transform()
        return ExportedProgramPassResult(fused, True)


CONVENTIONS = {
    "class built from the program": lambda ep: FuseBatchNormPass,
    "partial class": lambda ep: functools.partial(FuseBatchNormPass),
    "instance": lambda ep: FuseBatchNormPass(ep),
    "closure": lambda ep: lambda gm: FuseBatchNormPass(ep)(gm),
    "program pass": lambda ep: FuseInProgram(),
    "function": lambda _: lambda ep: FuseInProgram()(ep).exported_program,
    "manager": lambda ep: ExportedProgramPassManager([FuseBatchNormPass(ep)]),
}


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_pass_that_changes_signature_and_weights(conv_bn, convention):
    inputs = list(conv_bn.graph_signature.inputs_to_parameters)
    passes = [ExportPass, CONVENTIONS[convention](conv_bn), ExportPass]
    lowering = wb.debug(conv_bn, passes=passes)
    assert not lowering.findings
    assert [stage.status for stage in lowering] == ["unchanged"] * 2 + ["close", "unchanged"]
    assert not lowering[-1].nodes.op.str.contains("batch_norm").any()
    assert list(conv_bn.graph_signature.inputs_to_parameters) == inputs
    assert not any("fused" in name for name in conv_bn.state_dict)


def test_a_function_on_an_edge_program_gets_weights_as_placeholders(conv_bn):
    seen = []

    def look(gm):
        seen.append([node.op for node in gm.graph.nodes])
        return PassResult(gm, False)

    wb.debug(conv_bn, passes=[look])
    assert seen[0] == [node.op for node in conv_bn.graph.nodes]


def test_an_input_that_the_signature_lacks_is_malformed(conv_bn):
    def add_input(gm):
        with gm.graph.inserting_before():
            gm.graph.placeholder("extra")

    verdict = wb.debug(conv_bn, passes=[add_input]).verdict
    assert (verdict.kind, verdict.stage) == ("malformed", "add_input")


def test_lineage_is_exact_through_to_edge_and_retracing():
    class DoubleFirst(ExportPass):
        done = False

        def call_operator(self, op, args, kwargs, meta):
            result = super().call_operator(op, args, kwargs, meta)
            if op == edge.relu.default and not self.done:
                self.done = True
                return super().call_operator(op, (result,), kwargs, meta)
            return result

    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(4, 4), nn.ReLU())))
    lowering = wb.debug(model, torch.randn(2, 4), [to_edge, DoubleFirst])
    assert not lowering.findings
    assert (lowering["to_edge"].diff.added, lowering["to_edge"].diff.removed) == ([], [])
    diff, nodes = lowering["DoubleFirst"].diff, lowering["DoubleFirst"].nodes
    assert (len(diff.added), diff.removed) == (1, [])
    assert list(nodes[nodes.op == "edge.aten.relu.default"].module) == ["1", "1", "3", "5", "7"]


def test_a_mutated_buffer_and_a_dynamic_size_survive_retracing():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total.add_(x.sum(0))
            x.mul_(2)
            return x + self.total

    dynamic = {"x": {0: torch.export.Dim("rows", max=64)}}
    manager = to_edge(torch.export.export(Running(), (torch.ones(3, 4),), dynamic_shapes=dynamic))
    lowering = wb.debug(manager, torch.randn(5, 4), [ReplaceScalarWithTensorArgPass, ExportPass])
    assert not lowering.findings
    assert lowering.outcome == "ok"
