import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import deform_conv2d

import workbench as wb
from tests.ops.graphs import Function, assert_meta_true, targets, traced
from workbench.passes.lower_deform_conv2d import lower_deform_conv2d

pairs = st.tuples(st.integers(1, 3), st.integers(1, 2))


@st.composite
def convolutions(draw):
    """A function of (x, offset, weight, bias, mask), and those."""
    kernel, stride, dilation = draw(pairs), draw(pairs), draw(pairs)
    padding = draw(st.tuples(st.integers(0, 2), st.integers(0, 2)))
    groups, offset_groups = draw(st.sampled_from([1, 2, 3])), draw(st.sampled_from([1, 2, 3]))
    batch, channels = draw(st.integers(1, 2)), groups * offset_groups * draw(st.integers(1, 2))
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
    image = [r + draw(st.integers(0, 4)) for r in reach]
    output = [(n + 2 * p - r) // s + 1 for n, p, r, s in zip(image, padding, reach, stride)]  # noqa: B905
    taps, filters = offset_groups * kernel[0] * kernel[1], groups * draw(st.integers(1, 2))
    shapes = [
        (batch, channels, *image),
        (batch, 2 * taps, *output),
        (filters, channels // groups, *kernel),
        (filters,),
        (batch, taps, *output),
    ]
    args = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    args[1] *= draw(st.sampled_from([1, 0, 4]))
    if draw(st.booleans()):
        args[1].round_()  # On a pixel, the gradient depends on which neighbour is taken.
    if draw(st.booleans()):
        args = [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in args]
    has_bias, has_mask = draw(st.booleans()), draw(st.booleans())

    def convolve(x, offset, weight, bias, mask):
        bias, mask = bias if has_bias else None, mask if has_mask else None
        return deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask)

    return convolve, args


def check_against_torchvision(convolve, args):
    gm = lower_deform_conv2d(traced(convolve, *args))
    assert all(target.startswith("aten.") for target in targets(gm))
    assert_meta_true(gm, *args)
    args = [tensor.requires_grad_() for tensor in args]
    ours, theirs = gm(*args), convolve(*args)
    torch.testing.assert_close(ours, theirs)
    assert ours.is_contiguous()
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, args, grad, materialize_grads=True) for y in (ours, theirs))
    )


@settings(max_examples=18)
@given(convolutions())
def test_random_convolutions_agree_forwards_and_backwards(drawn):
    check_against_torchvision(*drawn)


def inputs(batch=2, height=6, width=7, kernel=3):
    output = (height - kernel + 1, width - kernel + 1)
    return (
        torch.randn(batch, 4, height, width),
        torch.randn(batch, 2 * kernel**2, *output),
        torch.randn(5, 4, kernel, kernel),
    )


def test_the_graph_is_core_aten_and_does_not_grow_with_the_kernel():
    small, large = (lower_deform_conv2d(traced(deform_conv2d, *inputs(kernel=k))) for k in (2, 5))
    assert targets(small) == targets(large)
    calls = [node.target for node in small.graph.nodes if node.op == "call_function"]
    assert {str(op) for op in calls if torch.Tag.core not in op.tags} <= {"aten.zeros.default"}


def test_offsets_far_outside_and_an_empty_batch():
    x, offset, weight = inputs()
    offset[0, 0, 0], offset[1, 3, 1] = torch.inf, -1e30
    for args in ((x, offset, weight), inputs(batch=0)):
        gm = lower_deform_conv2d(traced(deform_conv2d, *args))
        torch.testing.assert_close(gm(*args), deform_conv2d(*args))


def test_dynamic_shapes():
    image = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    lowering = wb.debug(
        Function(deform_conv2d),
        inputs(),
        [lower_deform_conv2d],
        dynamic_shapes=((image, image, None),),
        decompose=False,
    )
    assert not lowering.findings
    gm, others = lowering[-1].graph_module, inputs(3, 9, 5)
    assert not any("torchvision" in target for target in targets(gm))
    torch.testing.assert_close(gm(*others), deform_conv2d(*others))


def test_other_convolutions_and_dynamic_weights_are_left_alone():
    def model(x, offset, weight):
        return deform_conv2d(
            x, offset, weight, torch.ones(1).expand(weight.shape[0])
        ), torch.conv2d(x, weight)

    shapes = ((None, None, {0: torch.export.Dim.DYNAMIC}),)
    gm = torch.export.export(Function(model), inputs(), dynamic_shapes=shapes).module()
    before = targets(gm)
    assert targets(lower_deform_conv2d(gm)) == before


def test_torchvision_is_optional(monkeypatch):
    for path in Path(wb.__file__).parent.rglob("*.py"):
        assert not re.search(r"^(import|from) torchvision", path.read_text(), re.MULTILINE), path
    monkeypatch.setitem(sys.modules, "torchvision.ops", None)
    with pytest.raises(ImportError, match="pip install torchvision"):
        wb.examples.deformable_block()
