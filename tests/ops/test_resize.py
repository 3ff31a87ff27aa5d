import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from workbench import ops
from workbench.ops.kernels.resize_options import ATTRIBUTES, Options

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]


def test_every_resize_case_of_onnx():
    # Importing the module registers its cases. `collect_testcases` would build every operator's.
    from onnx.backend.test.case import node as registry
    from onnx.backend.test.case.node import resize  # noqa: F401

    cases = [case for case in registry._NodeTestCases if case.name.startswith("test_resize")]
    assert len(cases) >= 39
    for case in cases:
        (node,), ((inputs, (expected,)),) = case.model.graph.node, case.data_sets
        roles = [role for role, name in zip(("x", "roi", "scales", "sizes"), node.input) if name]  # noqa: B905
        arguments = dict(zip(roles, map(torch.tensor, inputs), strict=True))
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        result = ops.resize(**arguments, **attributes).numpy()
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, err_msg=case.name)


def reference(x, sizes=None, scales=None, roi=None, **attributes):
    given = {"x": x.numpy(), "roi": roi, "scales": scales, "sizes": sizes}
    feeds = {name: np.asarray(value) for name, value in given.items() if value is not None}
    names = [name if name in feeds else "" for name in given]
    node = onnx.helper.make_node("Resize", names, ["y"], **attributes)
    return torch.tensor(ReferenceEvaluator(node).run(None, feeds | {"": None})[0].copy())


@st.composite
def calls(draw):
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    axes = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))

    def each(strategy):
        return [draw(strategy) for _ in axes]

    call = {
        "axes": axes,
        "mode": draw(st.sampled_from(["nearest", "linear", "cubic"])),
        "coordinate_transformation_mode": draw(st.sampled_from(TRANSFORMATIONS)),
        "nearest_mode": draw(
            st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
        ),
        "cubic_coeff_a": draw(st.sampled_from([-0.75, -0.5])),
        "exclude_outside": draw(st.integers(0, 1)),
    }
    if call["mode"] != "nearest":
        call["antialias"] = draw(st.integers(0, 1))
    if draw(st.booleans()):
        call["scales"] = each(st.sampled_from([1.0, 1.25, 1.5, 2.0, 2.75]))
        call["scales"][0] = draw(
            st.sampled_from([1.125, 3.0, 0.625 if shape[axes[0]] > 1 else 1.0])
        )
    else:
        call["sizes"] = each(st.integers(1, 9))
        call["keep_aspect_ratio_policy"] = draw(st.sampled_from(["stretch", "not_smaller"]))
    if call["coordinate_transformation_mode"] == "tf_crop_and_resize":
        call["roi"] = each(st.sampled_from([0.0, 0.25, -0.25])) + each(st.sampled_from([0.5, 1.25]))
        call["extrapolation_value"] = 7.0
    if call["mode"] == "nearest":
        call["exclude_outside"] = 0  # The reference gives 0 for a pixel that rounds to outside.
    return shape, call


@settings(max_examples=250)
@given(calls())
def test_random_calls_agree_with_the_onnx_reference(drawn):
    shape, call = drawn
    x = torch.randn(shape, dtype=torch.float64)
    # The reference works out cubic weights in float32.
    torch.testing.assert_close(ops.resize(x, **call), reference(x, **call), rtol=1e-5, atol=1e-5)


@settings(max_examples=60)
@given(calls())
def test_the_gradient_is_the_transpose(drawn):
    shape, call = drawn
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    y = ops.resize(x, **call)
    weights = torch.randn_like(y)
    (grad,) = torch.autograd.grad(y, x, weights)
    linear_part = y - ops.resize(torch.zeros_like(x), **call)
    torch.testing.assert_close((grad * x).sum(), (linear_part * weights).sum())


def test_second_derivatives():
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
    assert torch.autograd.gradgradcheck(
        lambda x: ops.resize(x, [4, 2], roi=[0, 0, 1.5, 1], mode="cubic", **crop), x
    )


def test_the_two_half_pixel_modes_differ_only_at_length_one():
    x = torch.arange(5.0)

    def both(size):
        return [
            ops.resize(x, [size], mode="linear", coordinate_transformation_mode=mode).tolist()
            for mode in ("half_pixel", "pytorch_half_pixel")
        ]

    assert both(1) == [[2.0], [0.0]]
    assert both(2) == [[0.75, 3.25], [0.75, 3.25]]


def test_defaults_are_those_of_onnx_in_the_schema_and_the_kernel():
    theirs = onnx.defs.get_schema("Resize").attributes
    ours = {a.name: a.default_value for a in torch.ops.workbench.resize.default._schema.arguments}
    assert set(ATTRIBUTES) == {*theirs, "aten_coordinates"}
    for name in ATTRIBUTES:
        assert ours[name] == getattr(Options, name)
    for name in theirs.keys() - {"axes"}:
        default = onnx.helper.get_attribute_value(theirs[name].default_value)
        assert ours[name] == (default.decode() if isinstance(default, bytes) else default)


def test_integers_round_and_saturate():
    x = torch.tensor([0, 0, 255, 255, 10], dtype=torch.uint8)
    result = ops.resize(x, [13], mode="cubic")
    exact = ops.resize(x.double(), [13], mode="cubic")
    assert exact.min() < 0 and exact.max() > 255
    assert torch.equal(result, exact.round().clamp(0, 255).byte())


def test_nearest_moves_any_dtype_untouched():
    for x in (torch.tensor([2**62 + 1, -3]), torch.tensor([True, False]), torch.tensor([1j, 2])):
        assert torch.equal(ops.resize(x, scales=[2]), x.repeat_interleave(2))


def test_half_precision_rounds_once():
    x = torch.randn(9, 9).bfloat16()
    expected = ops.resize(x.float(), [4, 13], mode="cubic").bfloat16()
    assert torch.equal(ops.resize(x, [4, 13], mode="cubic"), expected)


def test_the_result_is_new_and_follows_channels_last():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    same = ops.resize(x, x.shape)
    assert torch.equal(same, x) and same.data_ptr() != x.data_ptr()
    assert ops.resize(x, [7, 7], axes=[-2, -1]).is_contiguous(memory_format=torch.channels_last)


def test_empty_tensors():
    assert ops.resize(torch.zeros(0, 4), [8], axes=[1], mode="linear").shape == (0, 8)
    x = torch.ones(3, requires_grad=True)
    ops.resize(x, scales=[0.1]).sum().backward()
    assert not x.grad.any()


def test_an_antialiased_nan_stays_under_the_filter():
    x = torch.zeros(30).index_fill(0, torch.tensor(13), torch.nan)
    assert ops.resize(x, [10], mode="linear", antialias=1).isnan().tolist().count(True) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({}, "give `sizes` or `scales`"),
        ({"sizes": [2, 2], "scales": [1, 1]}, "give only one"),
        ({"sizes": [2]}, "1 entries, and 2 axes need 2.*`axes`"),
        ({"sizes": 2}, "give a list"),
        ({"sizes": [2.5, 2]}, "give integers"),
        ({"sizes": [-1, 2]}, "negative"),
        ({"scales": [0, 1]}, "above 0"),
        ({"scales": [float("nan"), 1]}, "finite"),
        ({"sizes": [2], "axes": [2]}, "use -2 to 1"),
        ({"sizes": [2, 2], "axes": [1, -1]}, "repeats"),
        ({"sizes": [2, 2], "mode": "bilinear"}, "use one of nearest, linear, cubic"),
        ({"sizes": [2, 2], "align_corners": True}, "no attribute `align_corners`"),
        ({"sizes": [2, 2], "antialias": 1}, "linear"),
        ({"sizes": [2, 2], "coordinate_transformation_mode": "tf_crop_and_resize"}, "needs `roi`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        ops.resize(torch.zeros(3, 4), **call)


@pytest.mark.parametrize(
    "call",
    [
        {"scales": [1.5, 2.0], "mode": "cubic", "antialias": True},
        {"sizes": [3, 9], "keep_aspect_ratio_policy": "not_larger"},
    ],
)
def test_opcheck(call):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    torch.library.opcheck(torch.ops.workbench.resize.default, (x,), call | {"axes": [2, 3]})


def test_opcheck_of_the_backward_operator():
    arguments = (torch.randn(2, 7, requires_grad=True), [2, 4], False, [2, 7])
    torch.library.opcheck(
        torch.ops.workbench.resize_backward.default, arguments, {"mode": "linear"}
    )
