"""Nodes of Inductor's graphs that do not run eagerly as they are written."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.graph.dialects import is_stand_in
from workbench.graph.overrides import Override


def _unpacked_linear(x: Tensor, _packed: Tensor, weight: Tensor, bias: Any, _rows: int) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


_OWN_GENERATOR = Override("it draws from Inductor's own generator, unless fallback_random is on")
_BY_OPERATOR = {
    "prims::inductor_random": _OWN_GENERATOR,
    "prims::inductor_randint": _OWN_GENERATOR,
    # Its kernel crashes on a copy of the packed weight.
    "mkl::_mkl_linear": Override("linear with the unpacked weight", _unpacked_linear),
}


def override_of(node: Node) -> Override | None:
    target = node.target
    if schema := _torch.schema_of(target) or _torch.schema_of(getattr(target, "default", None)):
        return _BY_OPERATOR.get(schema.name)
    if hasattr(target, "_inductor_lowering_function") and not is_stand_in(target):
        return Override("it works on Inductor's own representation, not on tensors")
    return None
