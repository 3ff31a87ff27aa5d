"""The history of one exported graph."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule

from workbench import _torch
from workbench._torch import pytree
from workbench.execution.scenario import Autocast
from workbench.recording.hooks.exported_recorder import ExportedRecorder
from workbench.recording.hooks.recorder import Frame
from workbench.recording.step import Invocation
from workbench.results.reasons import Reason
from workbench.watching.compiled_model import Arguments, CompiledModel
from workbench.watching.dialect import GraphRules
from workbench.watching.eager_export import EagerExport

_OF_EXPORT = ("trace", "run_decompositions", "module")


@dataclass(frozen=True)
class Example:
    """The inputs that a graph was exported on, and what the eager model gives for them."""

    values: tuple[Any, ...] | None
    autocast: Autocast = ()
    precision: _torch.Precision | None = None
    eager: EagerExport | None = None
    is_helper: bool = False
    spec: Any = None  # The containers around the values.

    def flattened(self, arguments: Arguments, names: Sequence[str]) -> tuple[Any, ...] | None:
        """The inputs with these names, from a call like the example or from flat values.

        A runtime may take them by name, and may leave out those that are constants.
        """
        if self.spec is not None:
            with contextlib.suppress(ValueError):
                values = self.spec.flatten_up_to(arguments)
                if len(pytree.tree_leaves(values)) == len(values) == len(names):
                    return tuple(values)
        args, named = list(arguments[0]), arguments[1]
        if len(args) == 1 and isinstance(args[0], dict) and not named:
            args, named = [], args[0]
        flat = pytree.tree_leaves(args, lambda each: isinstance(each, dict))
        example = dict(zip(names, self.values or (), strict=False))
        constants = {n: v for n, v in example.items() if not isinstance(v, torch.Tensor)}
        given = (constants if len(flat) + len(named) < len(names) else {}) | named
        others = [name for name in names if name not in given]
        if len(flat) != len(others) or given.keys() - names or dict in map(type, flat):
            return None
        given |= zip(others, flat, strict=True)
        return tuple(given[name] for name in names)


@dataclass(eq=False)
class ExportHistory:
    """One graph on its way through passes, from its example to whatever runs it in the end."""

    recorder: ExportedRecorder
    example: Example
    title: str = "graph"
    rules: GraphRules = field(default_factory=GraphRules)
    invocation: Invocation | None = None
    last: CompiledModel | None = None
    is_taken_over: bool = False  # By work that is not watched on purpose, such as quantizing.
    awaits_call: bool = False  # The next call of its graph gives it inputs.
    unfinished: Reason | None = None  # Its gap if no code ends it.
    parent: "ExportHistory | None" = None  # For a partition, the graph that it was cut from.
    cut_from: Frame | None = None  # The parent's last frame at that time.

    @property
    def has_failed(self) -> bool:
        return self.recorder.last.error is not None

    @property
    def has_raised(self) -> bool:
        """Whether a pass has raised, or the compiler after the passes."""
        return self.has_failed or bool(self.last and self.last.error)

    @property
    def has_passes(self) -> bool:
        """Whether any compiler worked on it, beyond what every compiler starts with."""
        return any(f.level != "between" and f.name not in _OF_EXPORT for f in self.recorder.frames)

    def fail(self, name: str, error: BaseException) -> None:
        """Blame a stage for an exception, unless one further in has been blamed already."""
        if not self.has_failed:
            self.recorder.doing = name
            self.recorder.fail(error)

    def forked(self, count: int, root: GraphModule) -> "ExportHistory":
        return replace(self, recorder=self.recorder.forked(count, root), last=None)
