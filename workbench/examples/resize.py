"""Resizing: a wrong coordinate mode, and one ratio worked out in two orders."""

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.nn import functional

from workbench.examples.seeding import seeded
from workbench.passes.lower_resize import lower_resize

aten = torch.ops.aten


class ImagePyramid(nn.Module):
    """A model that describes an image by its features at several resolutions."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.sizes = sizes
        self.features = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        features = self.features(image).tanh()
        levels = [functional.interpolate(features, size, mode="bilinear") for size in self.sizes]
        return torch.cat([level.flatten(1) for level in levels], 1)


def image_pyramid(sizes: tuple[int, ...] = (4, 2, 1)) -> tuple[ImagePyramid, tuple[Tensor]]:
    """A small model that resizes an image to each of these sizes, and its input."""
    with seeded():
        return ImagePyramid(sizes).eval(), (torch.randn(1, 3, 9, 9),)


def lower_resize_with_pytorch_half_pixel(gm: GraphModule) -> GraphModule:
    """Faulty: despite its name, this mode disagrees with PyTorch for an output of length 1."""
    lower_resize(gm)
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.workbench.resize.default):
        if "mode" in node.kwargs and "coordinate_transformation_mode" not in node.kwargs:
            node.update_kwarg("coordinate_transformation_mode", "pytorch_half_pixel")
    gm.recompile()
    return gm


class Resampler(nn.Module):
    """A resize of the last dim in plain arithmetic, so that each step is a node."""

    def __init__(self, size: int, mode: str) -> None:
        super().__init__()
        if mode not in ("nearest", "linear"):
            raise ValueError(f'`mode` is {mode!r}; use "nearest" or "linear"')
        self.size, self.mode = size, mode

    def forward(self, signal: Tensor) -> Tensor:
        length = signal.shape[-1]
        index = torch.arange(self.size, dtype=signal.dtype, device=signal.device)
        position = index * length / self.size
        below = position.floor()
        left = signal[..., below.long()]
        if self.mode == "nearest":
            return left
        right = signal[..., (below.long() + 1).clamp(max=length - 1)]
        return left + (right - left) * (position - below)


def resampler(mode: str, length: int = 26, size: int = 22) -> tuple[Resampler, tuple[Tensor]]:
    """With the default lengths, output 11 samples exactly at input 13."""
    with seeded():
        return Resampler(size, mode), (torch.randn(2, length),)


def fold_ratio(gm: GraphModule) -> None:
    """x * a / b  ->  a / b * x. This only rounds differently, unless a `floor` picks a pixel."""
    for node in gm.graph.find_nodes(op="call_function", target=aten.div.Tensor):
        product, b = node.args
        if isinstance(product, Node) and product.target is aten.mul.Tensor:
            x, a = product.args
            is_float = product.meta["val"].is_floating_point()
            if is_float and isinstance(a, (int, float)) and isinstance(b, (int, float)) and b:
                node.target, node.args = aten.mul.Tensor, (x, a / b)
    gm.graph.eliminate_dead_code()
    gm.recompile()
