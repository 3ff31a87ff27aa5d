"""A failure of one pass, reduced. Run it with Python: it exits with 1 while the failure shows."""

# error[values]: pass 1 `lower_resize_with_pytorch_half_pixel` breaks `resize` (workbench.resize.default)
#   output[0] differs by up to 0.377, in 3 of 3 elements: 0.22031 became -0.156437 at [0, 2, 0, 0]
#   the pass rewrote
#     - upsample_bilinear2d_2 = aten.upsample_bilinear2d.vec(tanh, [1, 1], False, None)
#     + resize = workbench.resize.default(tanh, sizes=[1, 1], axes=[2, 3], mode='linear', aten_coordinates=True, coordinate_transformation_mode='pytorch_half_pixel')
#   at resize.py:24
#     levels = [functional.interpolate(features, size, mode="bilinear") for size in self.sizes]
#   help: make the replacement compute what aten.upsample_bilinear2d.vec does, or skip this case

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

aten = torch.ops.aten


import workbench
import workbench.ops.schemas
import workbench.ops.kernels.resize


# Before `lower_resize_with_pytorch_half_pixel`
class Before(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()

    def forward(self, tanh):
        # tanh: float32 (1, 3, 2, 2)
        upsample_bilinear2d_2 = aten.upsample_bilinear2d.vec(tanh, [1, 1], False, None)  # float32 (1, 3, 1, 1)
        return (upsample_bilinear2d_2,)


# After `lower_resize_with_pytorch_half_pixel`
class After(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()

    def forward(self, tanh):
        # tanh: float32 (1, 3, 2, 2)
        resize = torch.ops.workbench.resize.default(tanh, sizes=[1, 1], axes=[2, 3], mode='linear', aten_coordinates=True, coordinate_transformation_mode='pytorch_half_pixel')  # float32 (1, 3, 1, 1), <- the fault
        return (resize,)


def load_tensors() -> dict[str, Any]:
    """A fresh copy each time, with the strides, offsets and sharing that they had."""
    return torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)


def run_graph(graph: Any, calls: int = 1) -> SimpleNamespace:
    module = graph(load_tensors()[graph.__name__])
    for _ in range(calls):
        args = load_tensors()["args"]
        torch.manual_seed(20_240_229)
        with torch.no_grad():
            outputs = module(*args)
    return SimpleNamespace(module=module, args=args, outputs=outputs)


def paired_outputs(before: Any, after: Any, calls: int) -> list[tuple[str, Any, Any]]:
    olds, news = run_graph(before, calls).outputs, run_graph(after, calls).outputs
    pairs = enumerate(zip(olds, news, strict=True))
    return [(f"output {i}", torch.as_tensor(old), torch.as_tensor(new)) for i, (old, new) in pairs]


def gap_between(old: Any, new: Any, tolerance: float) -> str | None:
    if old.is_nested:
        old, new = (torch.cat([part.flatten() for part in x.unbind()]) for x in (old, new))
    if old.shape != new.shape:
        return f"has shape {tuple(new.shape)}; it had {tuple(old.shape)}"
    if old.is_floating_point() or old.is_complex():
        wrong = ~torch.isclose(new.to(old.dtype), old, rtol=0, atol=tolerance, equal_nan=True)
    else:
        wrong = new != old
    if not wrong.any():
        return None
    example = f"{old[wrong][0].item():.8g} became {new[wrong][0].item():.8g}"
    return f"differs in {int(wrong.sum())} of {wrong.numel()} elements: {example}"


def check_values(before: Any, after: Any, tolerance: float, calls: int = 1) -> str | None:
    for label, old, new in paired_outputs(before, after, calls):
        if found := gap_between(old, new, tolerance):
            return f"{label} {found}"
    return None


def symptom():
    return check_values(Before, After, tolerance=0.094)


if __name__ == "__main__":
    found = symptom()
    print(f"reproduced: {found}" if found else "not reproduced")
    sys.exit(1 if found else 0)
