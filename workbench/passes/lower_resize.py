"""upsample_bilinear2d(x, [8, 8], False, None)  ->  resize(x, [8, 8], mode="linear", axes=[2, 3])"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

import workbench.ops  # noqa: F401  (Registers the operator.)
from workbench.passes.compose_upsampling import compose_upsampling
from workbench.passes.support.editing import finish, rewrite
from workbench.passes.support.meta import equal, tensor_of
from workbench.passes.support.operators import arguments, aten, calls, first_input, graphs

_NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_NEAREST_EXACT = {"nearest_mode": "round_prefer_ceil"}
_ANTIALIAS = {"antialias": True, "exclude_outside": True}

# Without `align_corners`, the coordinate mode is the default, `half_pixel`. Despite its name,
# `pytorch_half_pixel` is wrong for an output of length 1.
_ATTRIBUTES: Mapping[str, Mapping[str, Any]] = {
    "upsample_nearest1d": _NEAREST,
    "upsample_nearest2d": _NEAREST,
    "upsample_nearest3d": _NEAREST,
    "_upsample_nearest_exact1d": _NEAREST_EXACT,
    "_upsample_nearest_exact2d": _NEAREST_EXACT,
    "_upsample_nearest_exact3d": _NEAREST_EXACT,
    "upsample_linear1d": {"mode": "linear"},
    "upsample_bilinear2d": {"mode": "linear"},
    "upsample_trilinear3d": {"mode": "linear"},
    "upsample_bicubic2d": {"mode": "cubic"},
    "_upsample_bilinear2d_aa": {"mode": "linear", **_ANTIALIAS},
    "_upsample_bicubic2d_aa": {"mode": "cubic", "cubic_coeff_a": -0.5, **_ANTIALIAS},
}
_UPSAMPLING = {
    getattr(getattr(aten, name), overload): attributes
    for name, attributes in _ATTRIBUTES.items()
    for overload in ("default", "vec")
}


def lower_resize(gm: GraphModule) -> GraphModule:
    """Replace ATen's upsampling operators with `wb.ops.resize`.

    Those that decomposition took apart are put together first. With dynamic image sizes that
    cannot be done, so decompose with `keep_upsampling()`.
    """
    compose_upsampling(gm)
    for graph in graphs(gm):
        for node in calls(graph, *_UPSAMPLING):
            if call := _resize_call(node):
                rewrite(node, torch.ops.workbench.resize.default, first_input(node), **call)
    return finish(gm)


def keep_upsampling() -> dict[Any, Any]:
    """The core ATen decompositions, less those that take an upsampling operator apart."""
    table = torch.export.default_decompositions()
    return {op: function for op, function in table.items() if op not in _UPSAMPLING}


def _resize_call(node: Node) -> dict[str, Any] | None:
    x, given, attributes = tensor_of(first_input(node)), arguments(node), _UPSAMPLING[node.target]
    if x is None or (result := tensor_of(node)) is None:
        return None
    if "antialias" in attributes and equal(result.shape[3], 1) and not equal(result.shape[2], 1):
        return None  # ATen's CPU kernel has a bug here: it gives every row the first one's weights.
    if "mode" in attributes and not x.is_floating_point():
        return None  # ATen blends bytes in fixed point.
    if given.get("align_corners"):
        if "antialias" in attributes:
            return None  # ATen then mixes two coordinate modes into one that ONNX lacks.
        attributes = {**attributes, "coordinate_transformation_mode": "align_corners"}
    scales = given.get("scale_factors")
    if "scale_factors" not in given:  # This overload has a size, and maybe a scale for each axis.
        scales = [scale for name, scale in given.items() if name.startswith("scales")]
        if given.get("align_corners") or not any(scales):
            scales = None
    if not all(isinstance(scale, (int, float)) and scale > 0 for scale in scales or ()):
        return None
    extents = {"sizes": given["output_size"], "scales": scales}
    return {
        **{name: list(numbers) for name, numbers in extents.items() if numbers},
        "axes": list(range(2, x.dim())),
        **attributes,
        "aten_coordinates": True,
    }
