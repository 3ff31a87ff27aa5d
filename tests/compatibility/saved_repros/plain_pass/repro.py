"""A failure of one pass, reduced. Run it with Python: it exits with 1 while the failure shows."""

# error[crash]: pass 1 `remove_clones` breaks `view_9` (aten.view.default)
#   `view_9` asks for shape (1, 3, 8) from `permute_3`: shape (1, 3, 4, 2), strides (24, 2, 6, 1)
#   dims 2 and 3 cannot merge: that needs stride[2] == 2, and it is 6
#   before this pass, `clone` made the tensor contiguous; the pass removed it
#   at transformer.py:20, in layers.0.attention
#     merged = context.permute(0, 2, 1, 3).contiguous().view(batch, tokens, width)
#   help: keep `clone`, or use aten.reshape at `view_9`

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

aten = torch.ops.aten


# Before `remove_clones`
class Before(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()

    def forward(self, permute_3):
        # permute_3: float32 (1, 3, 4, 2), strides (24, 2, 6, 1)
        clone = aten.clone.default(permute_3, memory_format=torch.contiguous_format)  # float32 (1, 3, 4, 2)
        view_9 = aten.view.default(clone, [1, 3, 8])  # float32 (1, 3, 8)
        return (view_9,)


# After `remove_clones`
class After(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()

    def forward(self, permute_3):
        # permute_3: float32 (1, 3, 4, 2), strides (24, 2, 6, 1)
        view_9 = aten.view.default(permute_3, [1, 3, 8])  # <- the fault
        return (view_9,)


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


def check_crash(before: Any, after: Any, error: str, calls: int = 1) -> str | None:
    run_graph(before, calls)
    try:
        run_graph(after, calls)
    except Exception as raised:
        if type(raised).__name__ != error:
            raise
        return f"the graph raises {error}: {raised}"
    return None


def symptom():
    return check_crash(Before, After, error='RuntimeError')


if __name__ == "__main__":
    found = symptom()
    print(f"reproduced: {found}" if found else "not reproduced")
    sys.exit(1 if found else 0)
