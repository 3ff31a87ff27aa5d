"""torchao's pt2e flow, and lossy passes in general."""

import math

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import workbench as wb

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


def network():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, 10)).eval()


def quantizer(per_channel=True):
    return XNNPACKQuantizer().set_global(get_symmetric_quantization_config(per_channel))


def batches(count=4):
    return [(torch.randn(2, 3, 8, 8),) for _ in range(count)]


def test_the_stages_give_what_torchao_alone_gives():
    model, calibration = network(), batches()
    example = (torch.randn(2, 3, 8, 8) * 1.2,)  # Wider than the batches: a stray look would show.
    passes = wb.quantization_passes(quantizer(), iter(calibration), min_snr=15)
    lowering = wb.debug(model, example, passes, decompose=False, device="cpu", probe=3)
    assert lowering.verdict is None
    assert [stage.status for stage in lowering][2:] == ["exact", "lossy"]

    prepared = prepare_pt2e(torch.export.export(model, example).module(), quantizer())
    for batch in calibration:
        prepared(*batch)
    expected = convert_pt2e(prepared)(*example)
    assert torch.equal(lowering["convert"].graph_module(*example), expected)
    signal, noise = model(*example).norm(), (expected - model(*example)).norm()
    assert lowering["convert"].snr == pytest.approx(20 * math.log10(signal / noise), abs=0.01)
    assert "`convert` is lossy: the outputs keep" in str(lowering)


def test_the_node_with_an_outlier_is_ranked_first():
    model, calibration = network(), batches()
    with torch.no_grad():
        model[3].weight[0, 0, 0, 0] = 300
        model[5].weight[:, :16] = 0
    passes = wb.quantization_passes(quantizer(per_channel=False), calibration)
    lowering = wb.debug(model, calibration[0], passes, decompose=False, device="cpu")
    verdict, worst = lowering.verdict, lowering["convert"].worst_nodes
    assert (verdict.kind, verdict.stage, verdict.node) == ("values", "convert", worst.index[0])
    assert "dB of signal over noise, not 20" in verdict.cause
    assert worst.output_snr.dropna().is_monotonic_increasing
    assert verdict.module == "3"
    assert worst.index[0] in lowering["convert"]._repr_html_()

    fix = lowering.fixes()[0]
    assert fix.keep == ["conv2d_1", "flatten", "linear"]  # The outlier is in all their inputs.
    assert fix.flops_share == pytest.approx((4608 + 640) / (7776 + 4608 + 640))
    choosy = quantizer(per_channel=False).set_filter_function(lambda n: n.name not in fix.keep)
    prepared = prepare_pt2e(torch.export.export(model, calibration[0]).module(), choosy)
    for batch in calibration:
        prepared(*batch)
    expected = convert_pt2e(prepared)(*calibration[0])
    assert torch.equal(lowering.use(fix)["convert"].graph_module(*calibration[0]), expected)


@pytest.mark.parametrize("arguments", [("int8", batches), (None, list), (None, lambda: 3)])
def test_bad_arguments(arguments):
    with pytest.raises(wb.WorkbenchError):
        wb.quantization_passes(arguments[0] or quantizer(), arguments[1]())


def round_weights(gm):
    for weight in gm.parameters():
        weight.data = weight.data.bfloat16().float()


def tanh_gelu(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.gelu.default):
        node.kwargs = {"approximate": "tanh"}


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), torch.randn(6, 8)


def test_only_the_declared_pass_may_lose_and_only_up_to_its_bound():
    lowering = wb.debug(*mlp(), [wb.lossy(round_weights, 40), tanh_gelu], decompose=False)
    assert [stage.status for stage in lowering] == ["exact", "lossy", "failed"]
    (fix, *_) = lowering.fixes()
    assert wb.debug(*mlp(), fix.passes, decompose=False).verdict is None
    assert lowering.replace(1, wb.lossy(round_weights, 80)).verdict.stage == "round_weights"


def test_a_lossy_pass_may_not_change_a_dtype_or_bring_nan():
    def poison(gm):
        gm.get_parameter("2.bias").data[0] = torch.nan

    assert wb.debug(*mlp(), [wb.lossy(poison, -50)]).verdict.kind == "nonfinite"

    def widen(gm):
        output = gm.graph.output_node()
        with gm.graph.inserting_before(output):
            cast = gm.graph.call_function(aten.to.dtype, (output.args[0][0], torch.float64))
        output.args = ((cast,),)

    assert wb.debug(*mlp(), [wb.lossy(widen)]).verdict.kind == "dtype"


def test_indices_that_a_lossy_pass_moves_are_not_passed_as_checked():
    def scramble(gm):
        gm.get_parameter("model.2.weight").data.normal_()

    model, x = mlp()
    lowering = wb.debug(lambda x: model(x).argmax(-1), x, [wb.lossy(scramble)])
    assert (lowering.verdict, lowering[-1].status) == (None, "unchecked")


def test_a_backend_can_be_lossy():
    def half(gm, _):
        gm.bfloat16()
        return lambda x: [y.float() for y in gm(x.bfloat16())]

    assert wb.debug(*mlp(), [wb.lossy(wb.backend(half), 25)])[-1].status == "lossy"
    assert wb.debug(*mlp(), [wb.lossy(wb.backend(half), 90)]).verdict.stage == "half"
