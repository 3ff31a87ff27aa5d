"""What each thread is in the middle of, which decides whether its graphs are recorded."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from workbench import _torch
from workbench.recording.intercept import intercepted, shielded
from workbench.watching.export_history import ExportHistory


@dataclass
class RunningPass:
    """A pass that has been called, and has not returned yet."""

    name: str
    history: ExportHistory | None = None  # None if it makes no stage of its own.
    is_manager: bool = False
    was_split: bool = False  # Passes inside it have made stages.
    cuts: tuple[ExportHistory, ...] = ()  # The graphs that it may cut partitions from.


@dataclass
class _Thread:
    passes: list[RunningPass] = field(default_factory=list)
    muted: int = 0
    is_in_partition: bool = False


class Activity:
    """The state of one watch's threads, and the hooks that it switches."""

    def __init__(self, is_on: Callable[[], bool]) -> None:
        self._is_on, self._local = is_on, threading.local()
        self.stack = contextlib.ExitStack()  # It takes the hooks off.

    def intercept(self, function: Any, wrapper: Callable[..., Any]) -> None:
        def when_on(run: Any, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(run, *args, **kwargs) if self.is_on else run(*args, **kwargs)

        self.stack.enter_context(intercepted(function, shielded(when_on)))

    def intercept_native(self, kind: type, name: str, wrapper: Callable[..., Any]) -> None:
        """Intercept a C++ method. It has no code to swap, so its class gets a Python one."""
        original = getattr(kind, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs)

        self.stack.callback(setattr, kind, name, vars(kind)[name])
        setattr(kind, name, method)
        self.intercept(method, wrapper)

    @property
    def _thread(self) -> _Thread:
        return vars(self._local).setdefault("thread", _Thread())

    @property
    def passes(self) -> list[RunningPass]:
        return self._thread.passes

    @property
    def is_on(self) -> bool:
        return not self._thread.muted and self._is_on()

    @property
    def is_busy(self) -> bool:
        return bool(self._thread.muted or self._thread.passes)

    @property
    def makes_helpers(self) -> bool:
        """Whether a graph that is made now is a pass's or a library's own, as a pattern is."""
        return self.is_busy or _torch.is_importing_library()

    @property
    def is_in_partition(self) -> bool:
        return self._thread.is_in_partition

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Record nothing on this thread in the block."""
        self._thread.muted += 1
        try:
            yield
        finally:
            self._thread.muted -= 1

    @contextlib.contextmanager
    def inside(self, running: RunningPass) -> Iterator[None]:
        self.passes.append(running)
        try:
            yield
        finally:
            self.passes.pop()

    @contextlib.contextmanager
    def in_partition(self) -> Iterator[None]:
        """Hide the running passes, so that a partition can have a lowering of its own."""
        outer, self._local.thread = self._thread, _Thread(is_in_partition=True)
        try:
            yield
        finally:
            self._local.thread = outer
