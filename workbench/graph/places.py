"""Where in the model a node comes from."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)(?:\n {4}(.*))?')
_OF_PASSES = re.compile(r"pass|pattern|lowering|decomp|partition|verifier|transforms|torch_lib")
_OF_RUNNERS = re.compile(r"(pass_base|pass_manager|pattern_matcher|observer)\.py$")
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OPTIMIZERS = TORCH_FOLDER + "optim" + os.sep
_PYTHON = os.path.dirname(os.__file__) + os.sep
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_user_file(path: str) -> bool:
    """Whether a file may hold a model or a pass, as opposed to the machinery that calls them."""
    if path.startswith(PACKAGE_FOLDER):
        return path.startswith(PACKAGE_FOLDER + "examples")
    if path.startswith(_PYTHON) and "-packages" not in path:
        return False
    # Export makes up a frame in "torch/fx" for the size checks that it adds.
    return not path.startswith((TORCH_FOLDER, "torch/", "<eval_with_key>", "<frozen"))


def is_own_file(path: str | None) -> bool:
    """Whether a file is the user's own, and no part of an installed library."""
    return path is not None and is_user_file(path) and f"-packages{os.sep}" not in path


def is_library_pass_file(path: str) -> bool:
    """Whether a library's file holds passes, patterns or lowerings, and not what runs them."""
    within = path.rpartition(f"-packages{os.sep}")[2].removeprefix(TORCH_FOLDER)
    is_library = not (is_own_file(path) or path.startswith(PACKAGE_FOLDER))
    return is_library and bool(_OF_PASSES.search(within)) and not _OF_RUNNERS.search(within)


def is_layer_file(path: str) -> bool:
    return path.startswith(TORCH_FOLDER + "nn" + os.sep)


class Frame(NamedTuple):
    """One line of a node's stack trace."""

    path: str
    line: str
    function: str
    code: str


@dataclass(frozen=True)
class Place:
    """A node's source lines and module, and its part in a training step."""

    stack_trace: str = ""
    module: str = ""
    phase: str = ""  # Forward, backward or update.
    link: int | None = None  # Shared by a forward node and its backward nodes.

    @classmethod
    def from_meta(cls, meta: dict[str, Any]) -> "Place":
        stack = meta.get("nn_module_stack")
        innermost = next(reversed(stack.values())) if isinstance(stack, dict) and stack else ""
        module = innermost[0] if isinstance(innermost, (tuple, list)) else innermost
        custom = meta.get("custom")
        training = custom.get("training", ()) if isinstance(custom, dict) else ()
        return cls(str(meta.get("stack_trace") or ""), str(module), *training)

    def __bool__(self) -> bool:
        return bool(self.stack_trace or self.module or self.phase)

    @cached_property
    def frames(self) -> list[Frame]:
        """The outermost first."""
        return [Frame(*found) for found in _FRAME.findall(self.stack_trace)]

    @cached_property
    def _frame(self) -> Frame | None:
        own = [frame for frame in self.frames if is_user_file(frame.path)]
        library = [
            f for f in self.frames if is_layer_file(f.path) or f.path.startswith(_OPTIMIZERS)
        ]
        readable = [frame for frame in own if frame.code.strip()]  # Generated code has no lines.
        found = readable or library or own
        return found[-1] if found else None

    @property
    def source(self) -> str | None:
        """`path:line` of the innermost frame that is the model's own."""
        return f"{self._frame.path}:{self._frame.line}" if self._frame else None

    @property
    def code(self) -> str:
        return self._frame.code.strip() if self._frame else ""

    @property
    def generated_name(self) -> str | None:
        """The node that was running, if the innermost frame lies in a graph's generated code."""
        frames = self.frames
        is_generated = frames and frames[-1].path.startswith("<eval_with_key>")
        return frames[-1].code.partition("=")[0].strip() if is_generated else None
