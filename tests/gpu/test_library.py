import pytest
import torch

import workbench as wb
from workbench import examples, ops, passes

pytestmark = pytest.mark.cuda
DIM_ORDER = [passes.to_channels_last, passes.remove_noop_dim_order_clones]


@pytest.mark.parametrize(
    ("build", "pipeline"),
    [
        (examples.tiny_convnet, [*passes.ATEN_LOWERING, *DIM_ORDER]),
        (lambda: examples.tiny_transformer(2), passes.ATEN_LOWERING),
        (examples.image_pyramid, [passes.lower_resize]),
        (examples.sentence_encoder, [passes.to_jagged]),
        (examples.deformable_block, [passes.lower_deform_conv2d]),
    ],
)
def test_passes_on_a_model_that_is_on_the_gpu(build, pipeline, request):
    if build is examples.deformable_block:
        request.getfixturevalue("torchvision")
    model, args = build()
    lowering = wb.debug(model.cuda(), tuple(arg.cuda() for arg in args), pipeline)
    assert lowering.verdict is None
    assert any(len(stage.diff) for stage in lowering.stages[2:])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(1, 1), (4, 15), (26, 3)])
def test_lowered_resizing_agrees_with_aten(mode, size):
    def model(x):
        return torch.nn.functional.interpolate(x, size, mode=mode)

    x = torch.randn(2, 3, 9, 7, device="cuda")
    assert wb.debug(model, x, [passes.lower_resize], decompose=False).verdict is None


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_cuda_agrees_with_the_cpu(mode):
    x = torch.randn(2, 3, 9, 7)
    on_cuda = ops.resize(x.cuda(), [4, 15], axes=[2, 3], mode=mode)
    torch.testing.assert_close(on_cuda.cpu(), ops.resize(x, [4, 15], axes=[2, 3], mode=mode))


def test_a_nested_layout_changes_without_a_copy():
    source = torch.nested.nested_tensor([torch.randn(n, 4) for n in (2, 5)], device="cuda")
    there = ops.to_layout(source, torch.jagged)
    assert there.offsets().is_cuda
    assert there.values().data_ptr() == source.values().data_ptr()
