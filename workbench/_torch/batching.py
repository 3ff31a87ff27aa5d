"""Looking inside `vmap`."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils import _pytree as pytree

is_batched = _functorch.is_functorch_wrapped_tensor


def whole_batch(tensor: torch.Tensor) -> torch.Tensor:
    """The ordinary tensor inside any wrappers of functorch."""
    return whole_batch(_functorch.get_unwrapped(tensor)) if is_batched(tensor) else tensor


def _picked(tensor: torch.Tensor, number: int) -> torch.Tensor:
    """One element of each batch that a tensor stands for. Tensors of one batch agree on which."""
    if not is_batched(tensor):
        return tensor
    level, dim = _functorch.maybe_get_level(tensor), _functorch.maybe_get_bdim(tensor)
    inner = _picked(_functorch.get_unwrapped(tensor), number)
    if not _functorch.is_batchedtensor(tensor):
        return inner
    return inner.select(dim, random.Random(f"{number} {level}").randrange(inner.shape[dim]))


@contextlib.contextmanager
def unbatched(args: tuple[Any, ...]) -> Iterator[Iterator[tuple[Any, ...]]]:
    """A call's arguments as ordinary tensors: once, or under `vmap` an endless sample of them."""
    tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if any(map(torch._is_functional_tensor, tensors)):
        yield iter(())
    elif not any(map(is_batched, tensors)):
        yield iter([args])
    else:
        with temporarily_clear_interpreter_stack():
            yield (
                pytree.tree_map_only(torch.Tensor, partial(_picked, number=number), args)
                for number in itertools.count()
            )
