"""The insides of autograd and of functorch's transforms."""

import contextlib
from collections.abc import Iterator

import torch


def last_autograd_number() -> int:
    """The number of the autograd node that was made last."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """The number of the autograd node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@contextlib.contextmanager
def transforms_unwound() -> Iterator[None]:
    """An exception inside a traced `vmap` or `grad` leaves its level on functorch's stack."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
