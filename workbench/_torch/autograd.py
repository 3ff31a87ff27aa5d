"""The insides of autograd and of functorch's transforms."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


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


def running_autograd_number() -> int | None:
    """The number of the autograd node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


@contextlib.contextmanager
def transforms_unwound() -> Iterator[None]:
    """An exception inside a traced `vmap` or `grad` leaves its level on functorch's stack."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def own_backwards(outputs: Iterable[torch.Tensor]) -> list[str]:
    """The `autograd.Function`s, other than torch's, through which gradients would flow back."""
    seen: set[Any] = set()
    waiting = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [below for below, _ in node.next_functions]
    functions = {node._forward_cls for node in seen if hasattr(node, "_forward_cls")}
    return sorted(each.__name__ for each in functions if not each.__module__.startswith("torch."))


def engine_refuses() -> bool:
    """Autograd's engine does not run in a fork of a process that has started its threads."""
    torch.init_num_threads()  # Or the engine's threads race to rebuild a fork's pool, and abort.
    try:
        with torch.inference_mode(False):
            torch.ones((), device="cpu", requires_grad=True).backward()
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def without_the_engine() -> Iterator[None]:
    """In a child process: trace each backward pass, hooks included, and call its graph as it is."""
    from torch._dynamo import compiled_autograd

    if torch.distributed.is_available() and torch.distributed.is_initialized():
        gc.unfreeze()  # Or the parent's objects are not listed.
        objects = gc.get_objects()
        gc.freeze()
        # DDP's hooks cannot be traced, and `autograd.grad` would not call them.
        for each in objects:
            if issubclass(type(each), DistributedDataParallel) and "reducer" in vars(each):
                each._remove_autograd_hooks()
    with torch.compiler.set_stance("default"), compiled_autograd._enable(lambda gm: gm, False):
        yield
