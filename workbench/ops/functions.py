"""The operators as Python functions, which take arguments more loosely than a schema can."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.ops.kernels.resize_options import ATTRIBUTES, Options


def resize(
    x: Tensor,
    sizes: Sequence[int] | Tensor | None = None,
    scales: Sequence[float] | Tensor | None = None,
    roi: Sequence[float] | Tensor | None = None,
    **attributes: object,
) -> Tensor:
    """ONNX Resize, with its attribute names and defaults. Give either `sizes` or `scales`.

    >>> resize(image, sizes=[32, 32], axes=[2, 3], mode="linear", antialias=1)

    One attribute is not ONNX's: `aten_coordinates=True` rounds the sampling positions as
    `torch.nn.functional.interpolate` does, so that both pick the same pixel at a tie.
    """
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
        raise ValueError("resize: `x` must be a dense tensor; convert or pad it first")
    if unknown := sorted(attributes.keys() - ATTRIBUTES):
        raise ValueError(f"resize: no attribute `{unknown[0]}`; use {', '.join(ATTRIBUTES)}")
    # ONNX files hold strings as bytes.
    options = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
    if "axes" in options:
        options["axes"] = _numbers("axes", options["axes"], whole=True)
    return torch.ops.workbench.resize.default(
        x,
        _numbers("sizes", sizes, whole=True),
        _numbers("scales", scales),
        _numbers("roi", roi),
        **options,
    )


def _with_attributes(signature: inspect.Signature) -> inspect.Signature:
    attributes = (inspect.signature(Options).parameters[name] for name in ATTRIBUTES)
    return signature.replace(parameters=[*list(signature.parameters.values())[:-1], *attributes])


vars(resize)["__signature__"] = _with_attributes(inspect.signature(resize))


def _numbers(name: str, given: Any, whole: bool = False) -> list[Any] | None:
    """ONNX passes these as tensors, and an empty one stands for none."""
    if given is None:
        return None
    numbers = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(numbers, (list, tuple, range)):
        raise ValueError(f"resize: `{name}` is {given!r}; give a list, with an entry for each axis")
    if whole and any(isinstance(number, float) for number in numbers):
        raise ValueError(f"resize: `{name}` is {numbers}; give integers")
    return list(numbers) or None


def to_layout(nested: Tensor, layout: torch.layout, like: Tensor | None = None) -> Tensor:
    """View a nested tensor as `torch.strided` or `torch.jagged`. No element is copied.

    Torch combines two jagged tensors only if they hold the very same offsets tensor. Pass a jagged
    tensor with the same lengths as `like`, and the result takes its offsets.
    """
    if not isinstance(nested, Tensor) or not nested.is_nested:
        raise ValueError("to_layout: this is no nested tensor; make one with torch.nested")
    if layout not in (torch.strided, torch.jagged):
        raise ValueError(f"to_layout: `layout` is {layout!r}; use torch.strided or torch.jagged")
    return torch.ops.workbench.to_layout.default(nested, layout, like)
