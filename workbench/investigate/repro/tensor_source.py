"""Tensors as the source of a function that makes them, and as the contents of `tensors.pt`."""

from typing import Any

import torch
from torch import Tensor

from workbench._torch import pytree
from workbench.investigate.repro.python_source import PythonSource, Verbatim
from workbench.tensors.storage import Copier, whole_storage
from workbench.tensors.values import is_plain, storage_id, tensors_in

_MOST_WRITTEN_OUT = 400  # Numbers. With so few, the script needs no other file.


def function_making(name: str, value: Any, source: PythonSource) -> str:
    """A function that makes a value afresh. Tensors on one storage are views of one base."""
    tensors = list({id(t): t for t in tensors_in(value)}.values())
    names, lines = dict[int, str](), []
    bases = {storage_id(t): t for t in tensors if is_plain(t)}
    bases |= {storage_id(t): t for t in reversed(tensors) if is_plain(t) and _is_whole(t)}
    flat = {key: t if _is_whole(t) else whole_storage(t, t.dtype) for key, t in bases.items()}
    is_small = sum(t.numel() for t in flat.values()) <= _MOST_WRITTEN_OUT
    for tensor in [*flat.values(), *tensors]:
        if id(tensor) in names:
            continue
        base = flat.get(storage_id(tensor), tensor)
        if base is tensor or base.dtype != tensor.dtype:
            code = _data(tensor.detach(), is_small, source)
        else:
            form = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            code = f"{names[id(base)]}.as_strided{form}"
        if tensor.requires_grad:
            code += ".requires_grad_()"
        names[id(tensor)] = f"x{len(names)}"
        lines.append(f"{names[id(tensor)]} = {code}")
    named = pytree.tree_map_only(Tensor, lambda t: Verbatim(names[id(t)]), value)
    lines.append(f"return {source.expression(named)}")
    return "\n".join([f"def {name}():", *(f"    {line}" for line in lines)])


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _data(tensor: Tensor, is_small: bool, source: PythonSource) -> str:
    if not (is_small and is_plain(tensor) and tensor.numel()):
        return f"{source.expression(tensor)}.clone()"
    numbers = tensor.tolist()
    if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):  # Nine digits are exact.
        numbers = pytree.tree_map(lambda number: float(f"{number:.9g}"), numbers)
    device = "" if tensor.device.type == "cpu" else f', device="{tensor.device}"'
    return f"torch.tensor({source.expression(numbers)}, dtype={tensor.dtype}{device})"


class Saveable:
    """A map to tensors that share as before, but never one storage as two dtypes: torch refuses."""

    def __init__(self) -> None:
        self._known: dict[int, Tensor] = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._known:
            is_first = self._dtypes.setdefault(storage_id(tensor), tensor.dtype) == tensor.dtype
            self._known[id(tensor)] = (
                tensor if is_first else Copier(Tensor.clone)(tensor)
            ).detach()
        return self._known[id(tensor)]
