"""A failure of one pass, reduced. Run it with Python: it exits with 1 while the failure shows."""

# error[values]: pass 1 `mark_bounds` breaks `sin` (aten.sin.default)
#   output[0] differs by up to 0.986, in 5 of 6 elements: -0.986325 became 0 at [0, 0]
#   `sin` ran as its operator and now runs as clamped((0.0, 0.5))
#   help: check the metadata that the pass leaves on `sin`

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

aten = torch.ops.aten


def clamped(bounds, op, *args):
    return op(*args).clamp(*bounds)


# Before `mark_bounds`
class Before(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()

    def forward(self, args_0):
        # args_0: float32 (3, 2)
        sin = aten.sin.default(args_0)  # float32 (3, 2)
        return (sin,)


# After `mark_bounds`
class After(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()

    def forward(self, args_0):
        # args_0: float32 (3, 2)
        sin = clamped((0.0, 0.5), aten.sin.default, args_0)  # float32 (3, 2), <- the fault
        return (sin,)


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
    return check_values(Before, After, tolerance=0.25)


if __name__ == "__main__":
    found = symptom()
    print(f"reproduced: {found}" if found else "not reproduced")
    sys.exit(1 if found else 0)
