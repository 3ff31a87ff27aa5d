import functools

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate

import workbench as wb
from tests.ops.graphs import Function, assert_meta_true, targets, traced
from workbench.passes.lower_resize import keep_upsampling, lower_resize

aten = torch.ops.aten
RESIZE = "workbench.resize.default"
KINDS = [
    *((rank, mode, False) for rank in (1, 2, 3) for mode in ("nearest", "nearest-exact")),
    *((rank, mode, False) for rank, mode in [(1, "linear"), (2, "bilinear"), (3, "trilinear")]),
    (2, "bicubic", False),
    (2, "bilinear", True),
    (2, "bicubic", True),
]


def every_kind(x):
    views = {1: x.select(2, 0).select(2, 0), 2: x.select(2, 0), 3: x}
    return [
        interpolate(views[rank], scale_factor=1.5, mode=mode, antialias=antialias)
        for rank, mode, antialias in KINDS
    ]


@pytest.mark.parametrize(
    "decompose", [False, True, keep_upsampling()], ids=["export", "core", "kept"]
)
def test_every_kind_is_lowered_with_no_finding(decompose):
    lowering = wb.debug(every_kind, torch.randn(1, 2, 3, 5, 6), [lower_resize], decompose=decompose)
    assert not lowering.findings
    assert lowering[-1].status in ("exact", "close")
    after = targets(lowering[-1].graph_module)
    assert [target for target in after if "select" not in target] == [RESIZE] * len(KINDS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_decomposed_calls_keep_their_options(dtype):
    def model(x):
        y = interpolate(x, (4, 9), mode="bicubic", align_corners=True)
        return interpolate(y, (7, 3), mode="nearest-exact")

    x = torch.randn(2, 3, 5, 6, dtype=dtype).contiguous(memory_format=torch.channels_last)
    lowering = wb.debug(model, x, [lower_resize], dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert not lowering.findings
    gm = lowering[-1].graph_module
    assert targets(gm) == [RESIZE] * 2
    assert "align_corners" in gm.code


def test_decomposed_nodes_that_another_pass_edited_are_left_alone():
    model = Function(functools.partial(interpolate, size=9, mode="linear"))
    gm = torch.export.export(model, (torch.randn(1, 2, 5),)).run_decompositions().module()
    gm.graph.find_nodes(op="call_function", target=aten.sub.Tensor)[0].update_arg(1, 0.499)
    before = targets(gm)
    assert targets(lower_resize(gm)) == before


@st.composite
def calls(draw):
    rank, mode, antialias = draw(st.sampled_from(KINDS))
    longest = {1: 150, 2: 90, 3: 12}[rank]
    lengths = [draw(st.integers(1, longest)) for _ in range(rank)]
    options = {"mode": mode, "antialias": antialias}
    if draw(st.booleans()):
        options["size"] = [draw(st.integers(1, longest)) for _ in range(rank)]
    else:
        scales = st.sampled_from([0.3, 0.7, 1.0, 1.01, 1.1, 1.7, 2.0, 2.02, 2.1, 3.0])
        options["scale_factor"] = [max(draw(scales), 1.01 / length) for length in lengths]
    if not mode.startswith("nearest") and not antialias:
        options["align_corners"] = draw(st.booleans())
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    return [1, draw(st.sampled_from([1, 4])), *lengths], dtype, draw(st.booleans()), options


def check_against_aten(shape, dtype, channels_last, options):
    x = torch.randn(shape, dtype=dtype)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    resize = functools.partial(interpolate, **options)
    assume(not options.get("antialias") or resize(x).shape[-1] > 1)
    gm = lower_resize(traced(resize, x))
    assert targets(gm) == [RESIZE]
    tolerance = 0 if "nearest" in options["mode"] else 400 * torch.finfo(dtype).eps
    torch.testing.assert_close(gm(x), resize(x), rtol=0, atol=tolerance)
    assert_meta_true(gm, x)


@settings(max_examples=100)
@given(calls())
@example(([1, 1, 26], torch.float32, False, {"mode": "nearest", "size": 22}))  # A tie.
@example(([1, 1, 26], torch.float64, False, {"mode": "nearest", "size": 22}))
@example(([1, 1, 2], torch.float32, False, {"mode": "nearest-exact", "size": 41}))
@example(([1, 1, 5, 5], torch.float32, False, {"mode": "bilinear", "scale_factor": 1.1}))
@example(([1, 1, 5, 5], torch.float32, False, {"mode": "nearest", "scale_factor": 2.1}))
@example(([1, 1, 5, 5], torch.float32, False, {"mode": "bicubic", "size": 1}))
def test_random_calls_agree_with_aten(call):
    check_against_aten(*call)


@pytest.mark.parametrize(("rank", "mode", "antialias"), KINDS)
def test_gradients_agree_with_aten(rank, mode, antialias):
    x = torch.randn(2, 2, *[5] * rank, requires_grad=True)
    resize = functools.partial(interpolate, size=[3, 8, 7][:rank], mode=mode, antialias=antialias)
    gm = lower_resize(traced(resize, x.detach()))
    ours, theirs = (torch.autograd.grad(f(x).square().sum(), x) for f in (gm, resize))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("decompose", [False, True])
def test_dynamic_shapes(decompose):
    def model(x, other):
        y = interpolate(x, scale_factor=1.5, mode="bilinear", antialias=True)
        return interpolate(y, other.shape[2:]), interpolate(y, scale_factor=2, mode="bilinear")

    args = torch.randn(2, 3, 6, 8), torch.randn(1, 1, 5, 7)
    auto = torch.export.Dim.DYNAMIC
    shapes = (({0: auto, 2: auto, 3: auto}, {2: auto, 3: auto}),)
    options = {"dynamic_shapes": shapes, "decompose": decompose}
    lowering = wb.debug(Function(model), args, [lower_resize], **options)
    assert not lowering.findings
    gm = lowering[-1].graph_module
    assert targets(gm).count(RESIZE) == 3
    others = torch.randn(3, 3, 11, 5), torch.randn(1, 1, 9, 4)
    torch.testing.assert_close(gm(*others), model(*others))


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (torch.randint(256, (1, 3, 5, 5), dtype=torch.uint8), {"mode": "bilinear"}),
        (torch.randn(1, 3, 5, 5), {"mode": "bilinear", "antialias": True, "align_corners": True}),
        (torch.randn(1, 3, 5, 5), {"mode": "area"}),
        (torch.randn(1, 3, 5, 5), {"mode": "bilinear", "antialias": True, "size": (3, 1)}),
    ],
)
def test_what_resize_cannot_reproduce_is_left_alone(x, options):
    gm = traced(functools.partial(interpolate, **{"size": 3} | options), x)
    before = targets(gm)
    assert targets(lower_resize(gm)) == before


def test_a_scale_that_contradicts_the_size_is_kept():
    def model(x):
        return aten.upsample_bilinear2d.default(x, [7, 4], False, 3.0, 0.5)

    x = torch.randn(1, 2, 5, 5)
    gm = lower_resize(traced(model, x))
    assert targets(gm) == [RESIZE]
    torch.testing.assert_close(gm(x), model(x))
