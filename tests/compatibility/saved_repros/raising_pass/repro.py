"""A failure of one pass, reduced. Run it with Python: it exits with 1 while the failure shows."""

# error[pass_raised]: pass 1 `read_missing_argument` raises at `sin` (aten.sin.default)
#   the pass raised IndexError: tuple index out of range
#   in read_missing_argument, save_repros.py:27: node.args[3]
#   it was working on sin = aten.sin.default(args_0)
#   later passes get the graph from before this one
#   help: mend the pass, and try it with lowering.replace(...)

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

aten = torch.ops.aten


def read_missing_argument(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.args[3]


# Before `read_missing_argument`
class Before(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()

    def forward(self, args_0):
        # args_0: float32 (3, 2)
        sin = aten.sin.default(args_0)  # float32 (3, 2), <- the fault
        return (sin,)


def load_tensors() -> dict[str, Any]:
    """A fresh copy each time, with the strides, offsets and sharing that they had."""
    return torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)


def check_pass_raised(before: Any, run_pass: Any, error: str, dynamic_shapes: Any) -> str | None:
    tensors = load_tensors()
    module, args = before(tensors[before.__name__]), tuple(tensors["args"])
    program = torch.export.export(module, args, dynamic_shapes=dynamic_shapes)
    try:
        run_pass(program)
    except (Exception, SystemExit) as raised:
        if type(raised).__name__ != error:
            raise
        return f"the pass raises {error}: {raised}"
    return None


def symptom():
    return check_pass_raised(Before, lambda program: read_missing_argument(program.module(check_guards=False)), 'IndexError', None)


if __name__ == "__main__":
    found = symptom()
    print(f"reproduced: {found}" if found else "not reproduced")
    sys.exit(1 if found else 0)
