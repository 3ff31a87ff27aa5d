"""The schema of every operator in `torch.ops.workbench`. Kernels are in `kernels/`."""

import torch

LIBRARY = torch.library.Library("workbench", "DEF")

_RESIZE = """
    SymInt[]? sizes=None, float[]? scales=None, float[]? roi=None, *,
    str mode="nearest", str coordinate_transformation_mode="half_pixel",
    str nearest_mode="round_prefer_floor", float cubic_coeff_a=-0.75, bool exclude_outside=False,
    float extrapolation_value=0.0, bool antialias=False, int[]? axes=None,
    str keep_aspect_ratio_policy="stretch", bool aten_coordinates=False
"""

for _schema in (
    f"resize(Tensor x, {_RESIZE}) -> Tensor",
    f"resize_backward(Tensor grad, SymInt[] shape, bool channels_last, {_RESIZE}) -> Tensor",
    "to_layout(Tensor(a) nested, Layout layout, Tensor? like=None) -> Tensor(a)",
):
    LIBRARY.define(" ".join(_schema.split()))
