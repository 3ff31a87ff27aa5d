"""Calls that can do worse than raise: run out of memory, hang, or kill the process."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch

from workbench.errors import WorkbenchError, summarize

T = TypeVar("T")
OUT_OF_MEMORY_HELP = 'use smaller inputs, a lower `memory_budget` or device="meta"'


class Site(NamedTuple):
    kind: Literal["node", "pass", "whole"]
    what: str  # The operator, the pass, or words for a call of a whole graph.
    node: str = ""

    def __str__(self) -> str:
        if self.kind == "node":
            return f"`{self.node}` ({self.what})"
        return f"the pass `{self.what}`" if self.kind == "pass" else self.what


class OutOfMemory(BaseException):
    """No Exception, so that nothing takes it for the fault of a pass or of a node."""


class Fatal(Exception):
    """Raised in place of a call that is known to kill its process, or to hang."""


class NotTried(Exception):
    """Stands for the result of a call that could not be made. It is nobody's fault."""


class Watchdog(Protocol):
    def enter(self, site: Site, given: Any) -> None: ...
    def leave(self) -> None: ...
    def give_up(self, reason: str) -> None: ...


WATCHDOGS: list[Watchdog] = []  # One, in a process that works for an isolated lowering.


def outcome_of(error: BaseException) -> str:
    return str(error) if isinstance(error, (Fatal, NotTried)) else f"raises {summarize(error)}"


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator has no exception type of its own.
    from_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return from_cpu or isinstance(error, (MemoryError, torch.OutOfMemoryError, OutOfMemory))


def guarded(site: Site, given: Any, call: Callable[[], T]) -> T:
    """`given` has a node's arguments, by which the same call is known in a later stage."""
    for watchdog in WATCHDOGS:
        watchdog.enter(site, given)
    try:
        result = call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # Or a kernel's error would be raised by some later call.
        return result
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"memory ran out in {site}") from error
        _require_device(site, error)
        raise
    finally:
        for watchdog in WATCHDOGS:
            watchdog.leave()


class DeviceLost(BaseException):
    """After a device-side assert every call fails, and none of those failures means anything."""

    def as_error(self) -> WorkbenchError:
        return WorkbenchError(
            f"{self}, and the GPU is unusable in this process",
            "restart Python, and pass isolate=True to get a finding instead",
        )


def _require_device(site: Site, error: Exception) -> None:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception:
        for watchdog in WATCHDOGS:
            watchdog.give_up(f"takes the GPU down with {summarize(error, 120)}")
        raise DeviceLost(f"{site} raised {summarize(error, 120)}") from error
