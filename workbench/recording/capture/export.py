"""Calling `torch.export` without its noise, and with the model's own source lines."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from workbench import _torch
from workbench.graph.places import is_layer_file, is_user_file


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """On failure torch prints pages of partial graphs. The exception says all that is needed."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def model_frame_filter() -> Callable[[traceback.FrameSummary], bool]:
    """Accepts the frames of a model that is about to be called, and none of its callers."""
    callers = {(frame.filename, frame.lineno, frame.name) for frame in traceback.extract_stack()}
    callers.add(("<string>", 1, "<lambda>"))  # The wrapper that make_fx generates.

    def accepts(frame: traceback.FrameSummary) -> bool:
        if (frame.filename, frame.lineno, frame.name) in callers:
            return False
        return is_user_file(frame.filename) or (
            is_layer_file(frame.filename) and frame.name == "forward"
        )

    return accepts


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    strict: bool = False,
) -> ExportedProgram:
    with quiet(), _torch.global_hooks_restored(), _torch.stack_frames_kept(model_frame_filter()):
        return torch.export.export(
            model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict
        )
