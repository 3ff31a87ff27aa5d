"""CPU time of our operators and lowerings, as a ratio to the kernel that each stands in for."""

import functools
import time
from collections.abc import Callable

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import interpolate
from torchvision.ops import deform_conv2d

from workbench.passes.lower_deform_conv2d import lower_deform_conv2d
from workbench.passes.lower_resize import lower_resize


def seconds(function: Callable[..., object], args: tuple[torch.Tensor, ...]) -> float:
    times = []
    for _ in range(7):
        start = time.process_time()
        function(*args)
        times.append(time.process_time() - start)
    return min(times)


def compare(
    name: str,
    function: Callable[..., torch.Tensor],
    lower: Callable[..., object],
    *args: torch.Tensor,
) -> None:
    gm = make_fx(lambda *inputs: function(*inputs))(*args)
    lower(gm)
    ours, theirs = seconds(gm, args), seconds(function, args)
    apart = (gm(*args) - function(*args)).abs().max()
    print(f"{name:<38}{ours * 1e3:7.1f} ms {ours / theirs:6.2f} × peer   max error {apart:.1e}")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    image = torch.randn(1, 32, 128, 128)
    for mode, size, antialias in [
        ("nearest", 256, False),
        ("bilinear", 256, False),
        ("bicubic", 256, False),
        ("bicubic", 48, True),
    ]:
        resize = functools.partial(interpolate, size=size, mode=mode, antialias=antialias)
        compare(f"{mode} to {size}{', antialias' * antialias}", resize, lower_resize, image)
    tensors = torch.randn(2, 64, 56, 56), torch.randn(2, 18, 56, 56), torch.randn(64, 64, 3, 3) / 24
    convolve = functools.partial(deform_conv2d, padding=1)
    compare("deform_conv2d", convolve, lower_deform_conv2d, *tensors)


if __name__ == "__main__":
    main()
