"""Nodes of Inductor's graphs that do not run eagerly as they are written."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.graph.dialects import FROM_SEED, SEED_DRAWS, is_stand_in
from workbench.graph.overrides import Override
from workbench.integrations.inductor.draws import draw_seeds, generated_randint, generated_random


def _unpacked_linear(x: Tensor, _packed: Tensor, weight: Tensor, bias: Any, _rows: int) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


FROM_SEED.update(["inductor_random", "inductor_randint"])
SEED_DRAWS.add("inductor_seeds")
_BY_OPERATOR = {
    "prims::inductor_seeds": Override("the draw of seeds that generated code makes", draw_seeds),
    "prims::inductor_random": Override("Inductor's own generator", generated_random),
    "prims::inductor_randint": Override("Inductor's own generator", generated_randint),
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
