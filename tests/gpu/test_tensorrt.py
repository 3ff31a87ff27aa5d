import pytest
import torch

import workbench as wb
from tests.integrations import tensorrt


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.bias.cos()  # The cosine becomes a constant.


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not tensorrt.HOME.is_dir(), reason="needs the torch-tensorrt wheel")
def test_weights_that_are_offloaded_to_the_cpu_are_no_fault():
    model, x = Scaled(4, 4).cuda(), torch.randn(2, 4).cuda()
    with tensorrt.lowering_package(), torch.no_grad():
        compile_ = tensorrt.compiler(lambda gm: gm.cuda())
        with wb.watch() as recording:
            compile_(model, (x,), offload_module_to_cpu=True)
    assert (recording.findings, recording[-1].outcome) == ([], "ok")
    assert recording[-1][-1].name == "tensorrt"
