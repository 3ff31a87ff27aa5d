"""What a watch must know of the state of the user's thread and process."""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _disable_current_modes


def may_use_accelerator() -> bool:
    """Dynamo starts CUDA wherever there is a GPU, for a model on the CPU too. This starts none."""
    return torch.cuda.device_count() > 0 or torch.xpu.is_initialized()


@dataclass(frozen=True)
class ProcessSetup:
    """What a program has set up in torch, which a fork inherits and a new process does not."""

    gpus: tuple[int, ...]  # Those in use, and last the current one.
    rank_and_size: tuple[int, int] | None
    is_deterministic: bool
    dynamo: bytes
    sizes_seen: bytes  # Dynamo makes those dynamic that it has seen to vary.

    @classmethod
    def current(cls) -> "ProcessSetup":
        gpus = [0]
        if torch.cuda.is_initialized():
            used = filter(torch.cuda.memory_allocated, range(torch.cuda.device_count()))
            gpus = [*used, torch.cuda.current_device()]
        has_ranks = dist.is_available() and dist.is_initialized()
        return cls(
            tuple(gpus),
            (dist.get_rank(), dist.get_world_size()) if has_ranks else None,
            torch.are_deterministic_algorithms_enabled(),
            torch._dynamo.config.save_config(),
            pickle.dumps(torch._dynamo.pgo._CODE_STATE),
        )

    def repeat(self) -> None:
        """In a new process. Its collectives return at once, having exchanged nothing."""
        for index in self.gpus if torch.cuda.is_available() else ():
            torch.cuda.set_device(index)
            torch.zeros(1, device="cuda")  # Making a context takes sockets.
        if self.rank_and_size:
            store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore
            rank, size = self.rank_and_size
            dist.init_process_group("fake", rank=rank, world_size=size, store=store())
        torch.use_deterministic_algorithms(self.is_deterministic, warn_only=True)
        torch._dynamo.config.load_config(self.dynamo)

    def reset_compiler(self) -> None:
        """Forget what this process has compiled. Its next trace is like the program's."""
        torch.compiler.reset()
        torch._dynamo.pgo._CODE_STATE = pickle.loads(self.sizes_seen)


def is_capturing() -> bool:
    """Whether this thread's kernels go into a CUDA graph, where the host may read nothing."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_memory(tensor: Tensor) -> bool:
    """FSDP frees a weight's storage between uses, and CUDA graphs take that of a stale result."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return True
    if tensor.is_nested or tensor.is_meta or not tensor.numel():
        return True
    try:
        return bool(torch._C._data_address(tensor)) and bool(tensor.untyped_storage().nbytes())  # type: ignore[attr-defined]
    except RuntimeError:
        return False


def graph_module_call() -> Any:
    """The function that every call of a GraphModule goes through."""
    return torch.fx.graph_module._WrappedCall.__call__


def function_modes() -> list[Any]:
    return list(_get_current_function_mode_stack())


@contextlib.contextmanager
def function_modes_set(modes: list[Any]) -> Iterator[None]:
    """For a new thread, which has none. One of them holds the default device."""
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch._C._pop_torch_function_stack()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our work from the user's modes and from their hooks on saved tensors."""
    modes = [torch._C._pop_torch_function_stack() for _ in function_modes()]
    try:
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        with _disable_current_modes(), hooks if has_hooks else contextlib.nullcontext():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def cut_off_other_ranks() -> None:
    """In a child process: make every collective return at once, having exchanged nothing."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    c10d: Any = sys.modules["torch._C._distributed_c10d"]
    for group in list(dist.distributed_c10d._world.pg_map):
        # The real backend must outlive the child: its destructor waits for threads that are gone.
        _CUT_OFF.extend(group._get_backend(device) for device in group._device_types)
        fake = c10d.FakeProcessGroup._create_internal(group.rank(), group.size())
        name = group.group_name  # The backend holds it, and functional collectives need it.
        for device in group._device_types:
            group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, fake)
        group._set_group_name(name)


_CUT_OFF: list[Any] = []
