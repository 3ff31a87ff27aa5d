"""The insides of process groups, functional collectives and DTensor."""

import datetime
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def group_timeout() -> datetime.timedelta:
    """How long the default group waits for a rank."""
    group: Any = dist.group.WORLD
    timeout = group._get_backend(group._device_types[0]).options._timeout
    return datetime.timedelta(seconds=timeout.total_seconds())


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def group_ranks(group: Any) -> tuple[int, ...]:
    """The global ranks of a group, which an operator may give by name."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return tuple(dist.get_process_group_ranks(group))


def wait(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(value, module.DTensor)


def has_distributed_types(types: Any) -> bool:
    """A mode that leaves such a call to its subclass gets the calls on plain tensors instead."""
    return any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types or ())


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's shard, or the plain result of a collective. Any other tensor stays."""
    tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return tensor.trigger_wait() if has_distributed_types([type(tensor)]) else tensor


def dtensor_like(like: Any, shard: Tensor) -> Tensor:
    return type(like)(shard, like._spec, requires_grad=like.requires_grad)


def is_faking() -> bool:
    """DTensor works out shapes by running operators on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_fully_sharded(module: torch.nn.Module) -> bool:
    names = (kind.__name__ for kind in type(module).__mro__)
    return not {"FSDPModule", "FullyShardedDataParallel"}.isdisjoint(names)
