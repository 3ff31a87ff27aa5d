"""Each faulty variant gets the right pass, node and cause. Its correct twin gets no finding."""

import pytest
import torch

import workbench as wb
from workbench.examples import custom_ops, nested, resize
from workbench.passes.lower_deform_conv2d import lower_deform_conv2d
from workbench.passes.lower_resize import lower_resize
from workbench.passes.to_jagged import to_jagged

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.mark.parametrize(
    ("build", "faulty", "correct", "kind", "node", "cause"),
    [
        (
            resize.image_pyramid,
            resize.lower_resize_with_pytorch_half_pixel,
            lower_resize,
            "values",
            "resize_2",
            "pytorch_half_pixel",
        ),
        (
            nested.sentence_encoder,
            nested.to_jagged_with_even_offsets,
            to_jagged,
            "values",
            "as_jagged",
            "[2, 7, 3]",
        ),
        pytest.param(
            custom_ops.deformable_block,
            custom_ops.lower_deform_conv2d_swapping_offsets,
            lower_deform_conv2d,
            "values",
            "add_11",  # The last node of the replacement, and the only one with a counterpart.
            "torchvision.deform_conv2d",
        ),
        (
            custom_ops.gated_block,
            custom_ops.fuse_swish_without_kernel,
            custom_ops.fuse_swish,
            "crash",
            "swish_for_xpu",
            "missing kernel",
        ),
        (
            custom_ops.gated_block,
            custom_ops.fuse_swish_with_wrong_fake,
            custom_ops.fuse_swish,
            "stale_meta",
            "swish_wrong_fake",
            "fake kernel",
        ),
        (
            custom_ops.gated_block,
            custom_ops.fuse_swish_with_hidden_write,
            custom_ops.fuse_swish,
            "values",
            "add",
            "undeclared mutation",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_faulty_variant_and_its_twin(build, faulty, correct, kind, node, cause):
    lowering = wb.debug(*build(), [faulty])
    (finding,) = lowering.findings
    assert finding == lowering.verdict
    assert (finding.stage, finding.kind, finding.sites) == (faulty.__name__, kind, (node,))
    assert cause in finding.cause
    lowering.replace(faulty.__name__, correct)
    assert not lowering.findings
    assert lowering[-1].status in ("exact", "close")


@pytest.mark.parametrize(
    ("build", "hiding", "faulty"),
    [
        (resize.image_pyramid, (4, 2), resize.lower_resize_with_pytorch_half_pixel),
        (nested.sentence_encoder, (4, 4, 4), nested.to_jagged_with_even_offsets),
        (custom_ops.deformable_block, False, custom_ops.lower_deform_conv2d_swapping_offsets),
    ],
    ids=["no length 1", "equal lengths", "zero offsets"],
)
def test_the_inputs_that_hide_each_fault(build, hiding, faulty):
    lowering = wb.debug(*build(hiding), [faulty], decompose=False)
    assert not lowering.findings
    assert lowering[-1].status in ("exact", "close")


def test_folding_a_ratio_is_rounding_for_linear_and_another_pixel_for_nearest():
    linear = wb.debug(*resize.resampler("linear"), [resize.fold_ratio])
    assert not linear.findings and linear[-1].status == "close"
    verdict = wb.debug(*resize.resampler("nearest"), [resize.fold_ratio]).verdict
    assert (verdict.stage, verdict.kind, verdict.node) == ("fold_ratio", "values", "floor")
    assert "13 became 12" in verdict.cause


@pytest.mark.parametrize(
    ("name", "check", "message"),
    [
        ("swish_for_xpu", "test_schema", "CPU"),
        ("swish_wrong_fake", "test_faketensor", "float16"),
        ("swish_overwriting", "test_schema", "not defined as mutable"),
    ],
)
def test_opcheck_agrees_on_each_defect(name, check, message):
    with pytest.raises(Exception, match=message):
        op = getattr(torch.ops.workbench_examples, name).default
        torch.library.opcheck(op, (torch.randn(3),), test_utils=check)


def test_the_correct_operator_passes_opcheck_and_gradcheck():
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    torch.library.opcheck(torch.ops.workbench_examples.swish.default, (x,))
    assert torch.autograd.gradcheck(torch.ops.workbench_examples.swish, x)
