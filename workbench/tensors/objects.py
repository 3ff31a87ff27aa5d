"""The numbers in a value that is neither a tensor nor a container, which a Python node may give."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from workbench._torch import pytree
from workbench.tensors.values import tensors_in

_NOT_OPENED = (torch.Tensor, torch.nn.Module, type, tuple, list, dict)


def contents_of(value: Any, depth: int = 8) -> dict[str, Any]:
    """By path: an array as a tensor, a dataclass's fields, or another object's tensors.

    Empty for anything else. `depth` ends the walk through objects that refer to each other.
    """
    if isinstance(value, _NOT_OPENED) or not depth:
        return {}
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biufc"
        return {"": torch.from_numpy(value.copy())} if is_numeric else {}
    if is_dataclass(value):
        held = {each.name: getattr(value, each.name, None) for each in fields(value)}
    else:
        held = {k: v for k, v in getattr(value, "__dict__", {}).items() if tensors_in(v)}
    return {
        f".{name}{pytree.keystr(path)}{inner}": part
        for name, item in held.items()
        for path, leaf in pytree.tree_flatten_with_path(item)[0]
        for inner, part in (contents_of(leaf, depth - 1) or {"": leaf}).items()
    }
