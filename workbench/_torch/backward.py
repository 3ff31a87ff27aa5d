"""The insides of a running backward pass, and of the graph that it walks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def next_node_number() -> int:
    """Autograd nodes are numbered in the order in which a thread makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    """The node of a leaf has the largest number that there is."""
    return node._sequence_nr()


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def computes_all_gradients() -> bool:
    """Whether the running backward pass is one without `inputs`."""
    return torch.autograd._is_checkpoint_valid()
