"""Process-wide settings that hold while the workbench works, and are put back afterwards."""

import contextlib
import gc
import threading
import time
import weakref
from collections.abc import Iterator

import torch

from workbench import _torch
from workbench.errors import WorkbenchError, raise_escaped
from workbench.execution.hazards import (
    LOST,
    OUT_OF_MEMORY_HELP,
    DeviceLost,
    OutOfMemory,
    is_out_of_memory,
)


class _CollectionPolicy:
    """A policy that keeps full garbage collections to a small share of the time.

    Copying graphs sets off many, and each would walk every object of torch and transformers. So
    older objects are frozen during the work, and young ones are looked at less often. The old are
    collected before a new lowering instead, if a discarded one may hold a copy of the weights.
    """

    _SHARE = 0.1
    _THRESHOLDS = 100_000, 10, 2

    def __init__(self) -> None:
        self._budget = 0.0
        self._user_froze = False  # Remembered, since asking walks every frozen object.
        self.holders = weakref.WeakSet[object]()

    @contextlib.contextmanager
    def older_objects_set_aside(self, collects: bool) -> Iterator[None]:
        self._user_froze = self._user_froze or gc.get_freeze_count() > 0
        if self._user_froze or not gc.isenabled():  # The user has taken charge.
            yield
            return
        if collects and self.holders and self._budget > 0:
            started = time.perf_counter()
            gc.collect()
            self._budget = started - time.perf_counter()
        started, thresholds = time.perf_counter(), gc.get_threshold()
        try:
            gc.freeze()
            gc.set_threshold(*self._THRESHOLDS)
            yield
        finally:
            gc.set_threshold(*thresholds)
            gc.unfreeze()
            self._budget += (time.perf_counter() - started) * self._SHARE


_COLLECTION = _CollectionPolicy()


def holds_weights(holder: object) -> None:
    """While this exists, a new lowering starts with a garbage collection."""
    _COLLECTION.holders.add(holder)


class _Settings:
    """The lock on the settings and generators that all threads share."""

    lock = threading.RLock()
    holder: int | None = None  # The thread that has set them.


def is_working() -> bool:
    """Whether this thread is inside `working_conditions`."""
    return _Settings.holder == threading.get_ident()


def forget_other_threads() -> None:
    """In a forked child, the thread that held the lock is gone."""
    _Settings.lock, _Settings.holder = threading.RLock(), None


@contextlib.contextmanager
def working_conditions(new_lowering: bool = False, as_it_is: bool = False) -> Iterator[None]:
    """Work in full precision, and outside inference mode, whose tensors cannot be traced.

    With `as_it_is`, as in a watch, nothing changes that another thread could notice.
    Threads take turns. Leaving the outermost block turns a hazard into a `WorkbenchError`.
    """
    with _Settings.lock, contextlib.ExitStack() as stack:
        if is_working():
            yield
            return
        grad = torch.is_grad_enabled()
        stack.enter_context(_COLLECTION.older_objects_set_aside(new_lowering))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        if not as_it_is:
            stack.enter_context(_torch.full_precision())
        for kind in LOST:
            stack.enter_context(_torch.accelerator_hidden(kind))
        stack.callback(setattr, _Settings, "holder", None)
        stack.callback(raise_escaped)
        _Settings.holder = threading.get_ident()
        try:
            yield
        except DeviceLost as lost:
            raise WorkbenchError(
                f"{lost}, and the GPU is unusable in this process",
                'pass device="cpu", or restart Python and pass isolate=True to get a finding',
            ) from lost
        except (OutOfMemory, MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error) if isinstance(error, OutOfMemory) else "memory ran out"
            raise WorkbenchError(cause, OUT_OF_MEMORY_HELP) from error
