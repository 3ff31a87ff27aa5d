"""Process-wide settings that hold while the workbench works, and are put back afterwards."""

import contextlib
import gc
import time
from collections.abc import Iterator

import torch

from workbench import _torch
from workbench.errors import WorkbenchError
from workbench.execution.hazards import (
    OUT_OF_MEMORY_HELP,
    DeviceLost,
    OutOfMemory,
    is_out_of_memory,
)


class _Collector:
    """Keeps full garbage collections to a small share of the time.

    Copying graphs sets off many, and each would walk every object of torch and transformers. So
    older objects are frozen during the work. They are collected before a new lowering instead,
    because a discarded one among them holds a copy of the weights.
    """

    _SHARE = 0.1

    def __init__(self) -> None:
        self._budget = 0.0

    @contextlib.contextmanager
    def older_objects_set_aside(self, collects: bool) -> Iterator[None]:
        if gc.get_freeze_count() or not gc.isenabled():  # The user has taken charge.
            yield
            return
        if collects and self._budget > 0:
            started = time.perf_counter()
            gc.collect()
            self._budget = started - time.perf_counter()
        started = time.perf_counter()
        try:
            gc.freeze()
            yield
        finally:
            gc.unfreeze()
            self._budget += (time.perf_counter() - started) * self._SHARE


_COLLECTOR = _Collector()


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 and cuDNN's search for a kernel make equal calls differ by more than rounding."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    wanted = [
        (cudnn, "benchmark", False),
        (cudnn, "deterministic", True),
        (matmul, "allow_fp16_reduced_precision_reduction", False),
        (matmul, "allow_bf16_reduced_precision_reduction", False),
    ]
    saved = [(holder, name, getattr(holder, name)) for holder, name, _ in wanted]
    try:
        for holder, name, value in wanted:
            setattr(holder, name, value)
        with _torch.without_tf32():
            yield
    finally:
        for holder, name, value in saved:
            setattr(holder, name, value)


@contextlib.contextmanager
def working_conditions(new_lowering: bool = False) -> Iterator[None]:
    """Leave inference mode, whose tensors cannot be traced or shared. The grad mode stays."""
    grad = torch.is_grad_enabled()
    with (
        _COLLECTOR.older_objects_set_aside(new_lowering),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        _full_precision(),
    ):
        try:
            yield
        except DeviceLost as lost:
            raise lost.as_error() from lost
        except (OutOfMemory, MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error) if isinstance(error, OutOfMemory) else "memory ran out"
            raise WorkbenchError(cause, OUT_OF_MEMORY_HELP) from error
