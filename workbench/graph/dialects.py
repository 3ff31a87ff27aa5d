"""Nodes of other projects' dialects that do not run eagerly as they are written."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench import _torch

_FROM_SEED = ("prims::inductor_random", "prims::inductor_randint")


def fused_activation(bounds: Any, op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """XNNPACK clamps the result to the bounds that `FuseActivationPass` leaves in `meta`."""
    result, limits = op(*args, **kwargs), [float(bounds.output_min), float(bounds.output_max)]
    if not result.is_floating_point():  # A real bound would make it real.
        whole = torch.iinfo(result.dtype)
        limits = [int(min(max(limit, whole.min), whole.max)) for limit in limits]
    return result.clamp(*limits)


def _unpacked_linear(x: Tensor, _packed: Tensor, weight: Tensor, bias: Any, _rows: int) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


BY_META_KEY = {"XNN_FUSED_ACTIVATION": fused_activation}

# Words, and what runs in the operator's place. Without a function, the words say why nothing can.
# The Inductor integration adds the operators of Inductor's random generator.
BY_OPERATOR: dict[str, tuple[str, Callable[..., Any] | None]] = {
    # Its kernel crashes on a copy of the packed weight.
    "mkl::_mkl_linear": ("linear with the unpacked weight", _unpacked_linear),
}


def is_delegate(attribute: Any) -> bool:
    """Whether it is a subgraph that ExecuTorch has compiled for a backend."""
    return all(hasattr(type(attribute), name) for name in ("processed_bytes", "original_module"))


def is_stand_in(target: Any) -> bool:
    """Whether one of Inductor's lowering functions has been taught to run on tensors."""
    return hasattr(target, "replaced_nodes")


def computes_draws(target: Any) -> bool:
    """Whether it makes random numbers from a seed of Inductor's, without torch's generator."""
    return getattr(_torch.schema_of(target), "name", None) in _FROM_SEED


def draws_seeds(target: Any) -> bool:
    """Whether it takes Inductor's seeds from torch's generator."""
    return getattr(target, "__name__", "").partition(".")[0] == "inductor_seeds"


def known_target(target: Any) -> tuple[str, Callable[..., Any] | None] | None:
    if schema := _torch.schema_of(target) or _torch.schema_of(getattr(target, "default", None)):
        return BY_OPERATOR.get(schema.name)
    if hasattr(target, "_inductor_lowering_function") and not is_stand_in(target):
        return "it works on Inductor's own representation, not on tensors", None
    return None
