"""Process-wide settings that hold while the workbench works, and are put back afterwards."""

import contextlib
import gc
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def working_conditions() -> Iterator[None]:
    """Leave inference mode, whose tensors cannot be traced or shared. The grad mode stays.

    Copying graphs also sets off full garbage collections, each of which would walk every object of
    torch and transformers. Those are set aside, so that only our own garbage is collected.
    """
    grad, freezes = torch.is_grad_enabled(), not gc.get_freeze_count()
    try:
        if freezes:
            gc.freeze()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            yield
    finally:
        if freezes:
            gc.unfreeze()
