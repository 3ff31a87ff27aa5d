import pytest
import torch

import workbench as wb
from tests.gpu import subjects
from tests.gpu.subjects import moved
from tests.rewrites import aten, div_to_mul, retarget
from workbench import examples

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", [subjects.bert, subjects.llama, subjects.resnet])
def test_the_library_lowers_without_a_verdict(build, dtype, home):
    lowering = wb.debug(*moved(build(), home, dtype), wb.passes.ATEN_LOWERING)
    assert lowering.device.type == "cuda"
    assert lowering.verdict is None, lowering
    assert "not run" not in set(lowering.summary.status)
    assert lowering[-1].value("output")[0].is_cuda


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_tells_rounding_from_wrong(dtype):
    wrong = retarget(aten._softmax.default, aten._log_softmax.default, "wrong")
    job = moved(examples.tiny_transformer(1), "cuda", dtype)
    lowering = wb.debug(*job, [examples.split_addmm, div_to_mul, wrong])
    assert [(found.kind, found.stage) for found in lowering.findings] == [("values", "wrong")]
    assert lowering["split_addmm"].value("output")[0].dtype == dtype


def test_an_overflow_of_float16_is_found():
    x = torch.full((4,), 300.0, dtype=torch.float16)

    def stay_in_half(gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten._to_copy.default):
            node.update_kwarg("dtype", torch.float16)
        for node in gm.graph.find_nodes(
            op="call_function", target=aten._assert_tensor_metadata.default
        ):
            gm.graph.erase_node(node)

    verdict = wb.debug(lambda x: x.float().square().sqrt().half(), x, [stay_in_half]).verdict
    assert (verdict.kind, verdict.stage) == ("nonfinite", "stay_in_half")
