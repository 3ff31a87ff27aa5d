"""Steps that were made elsewhere, as items of a pipeline: those of a file, or a second program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.errors import WorkbenchError
from workbench.graph.program import Program
from workbench.recording.step import CompiledStep, Step, StepSource


@dataclass(frozen=True, eq=False)
class SavedCode:
    """What a file keeps of a pass: its source as text, and what a fix has patched."""

    path: str | None = None  # None if Python did not have the source.
    line: int = 1
    text: str = ""
    patch: str | None = None
    patch_code: str = ""


@dataclass(frozen=True, kw_only=True)
class Finished(StepSource):
    """A pass that is not at hand, and the step that it made of each graph that it was given."""

    steps: dict[Program, Step] = field(default_factory=dict, compare=False, repr=False)

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        step = self.steps.get(earlier[-1].program)
        if step is None or isinstance(step, CompiledStep):
            raise WorkbenchError(
                f"`{self.name}` cannot be run: this lowering does not have its code",
                "undo back to the stage before it, and apply the pass itself",
            )
        return replace(step, name=name)
