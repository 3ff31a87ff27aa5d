"""Steps that were made elsewhere, as items of a pipeline: those of a file, or a second program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.errors import WorkbenchError
from workbench.graph.program import Program
from workbench.recording.step import Step, StepSource


@dataclass(frozen=True, eq=False)
class SavedCode:
    """What a file keeps of a pass: its source, as the workbench lists it."""

    listing: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Finished(StepSource):
    """A step whose pass is not at hand. It holds only for the graph that it was `given`."""

    given: Program | None = field(default=None, compare=False, repr=False)
    step: Step | None = field(default=None, compare=False, repr=False)

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        if self.step is None or self.step.compiler or earlier[-1].program is not self.given:
            raise WorkbenchError(
                f"`{self.name}` cannot be run: this lowering does not have its code",
                "undo back to the stage before it, and apply the pass itself",
            )
        return replace(self.step, name=name)


def finished(name: str, given: Program, step: Step, code: SavedCode | None = None) -> Finished:
    policy = replace(step.policy, is_repeatable=False)
    return Finished(name, code, policy=policy, given=given, step=step)
