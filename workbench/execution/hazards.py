"""Calls that can do worse than raise: run out of memory, hang, or take down a process or a GPU."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch

from workbench import _torch
from workbench.errors import raise_if_ours, summarize
from workbench.execution.rehearsal import Rehearsal
from workbench.results.reasons import Reason

T = TypeVar("T")

OUT_OF_MEMORY_HELP = 'use smaller inputs, a lower `memory_budget`, device="cpu" or device="meta"'
# Only torch's own GPU allocator has an exception type for this.
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator|std::bad_alloc|_ALLOC_FAILED|_ALLOCATION_FAILED|ErrorMemoryAllocation"
    r"|OUT_OF_(DEVICE_)?MEMORY|\b(CUDA|HIP|XPU|MPS)\b.{0,20} out of memory"
)

LOST: set[str] = set()  # Types of device that are unusable for the rest of this process.


class Site(NamedTuple):
    """A call that may go wrong."""

    kind: Literal["node", "pass", "whole"]
    what: str  # The operator, the pass, or words for a call of a whole graph.
    node: str = ""

    def __str__(self) -> str:
        if self.kind == "node":
            return f"`{self.node}` ({self.what})"
        return f"the pass `{self.what}`" if self.kind == "pass" else self.what


class OutOfMemory(BaseException):
    """A lack of memory. It is no Exception, so nothing takes it for a pass's or node's fault."""


class DeviceLost(BaseException):
    """A device-side assert, after which every call fails and no failure means anything."""


class CallObserver(Protocol):
    """An observer of every guarded call, in a process that works for an isolated lowering."""

    def enter(self, site: Site, given: Any) -> None: ...
    def leave(self) -> None: ...
    def give_up(self, reason: str) -> None: ...


CALL_OBSERVERS: list[CallObserver] = []

_ACCELERATORS = ContextVar[tuple[torch.device, ...]]("accelerators", default=())
_REHEARSES = ContextVar("rehearses", default=False)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Compilers and passes wrap the error in their own, so its causes count too."""
    while error is not None:
        if isinstance(error, (MemoryError, torch.OutOfMemoryError, OutOfMemory)):
            return True
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
            return True
        error = error.__cause__ or getattr(error, "inner_exception", None)
    return False


def is_beyond_the_program(error: BaseException) -> bool:
    """Whether memory or the device failed. In a child, that says nothing of the user's own call."""
    return is_out_of_memory(error) or isinstance(error, torch.AcceleratorError)


@contextlib.contextmanager
def using(devices: Iterable[torch.device], rehearses: bool = False) -> Iterator[None]:
    """Have guarded calls wait for these devices, and with `rehearses` never assert on them."""
    accelerators = tuple(dict.fromkeys(filter(_torch.is_accelerator, devices)))
    with contextlib.ExitStack() as stack:
        stack.callback(_ACCELERATORS.reset, _ACCELERATORS.set(accelerators))
        stack.callback(_REHEARSES.reset, _REHEARSES.set(rehearses and bool(accelerators)))
        for device in accelerators[:1]:
            stack.enter_context(torch.accelerator.device_index(device.index))
        yield


def guarded(site: Site, given: Any, call: Callable[[], T]) -> T:
    """Make a call, and raise OutOfMemory or DeviceLost where its error is not its own fault.

    `given` has a node's arguments, by which the same call is known in a later stage.
    """
    for observer in CALL_OBSERVERS:
        observer.enter(site, given)
    try:
        if _REHEARSES.get():
            with Rehearsal():
                result = call()
        else:
            result = call()
        for device in _ACCELERATORS.get():
            _torch.synchronize(device)  # Or a kernel's error would be raised by some later call.
        return result
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"memory ran out in {site}") from error
        for device in _ACCELERATORS.get():
            _require_usable(device, site, error)
        raise
    finally:
        for observer in CALL_OBSERVERS:
            observer.leave()


def _require_usable(device: torch.device, site: Site, error: Exception) -> None:
    try:
        _torch.synchronize(device)
    except RuntimeError as again:
        raise_if_ours(again)
        LOST.add(device.type)
        for observer in CALL_OBSERVERS:
            observer.give_up(f"takes the GPU down with {summarize(error, 120)}")
        raise DeviceLost(f"{site} raised {summarize(error, 120)}") from error


def memory_reason(error: BaseException) -> Reason:
    """The gap for a lack of memory. Any other error is raised again."""
    if not is_out_of_memory(error):
        raise error
    where = str(error) if isinstance(error, OutOfMemory) else "memory ran out"
    return Reason(
        "memory", f"{where}; no pass is blamed for being out of memory: {OUT_OF_MEMORY_HELP}"
    )
