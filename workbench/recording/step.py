"""Passes that were watched at work, and cannot be called."""

from dataclasses import dataclass, field
from typing import NoReturn

from workbench.errors import WorkbenchError
from workbench.graph.program import Program
from workbench.recording.passes.apply import Application
from workbench.recording.passes.conventions import Pass
from workbench.results.finding import Kind


@dataclass(frozen=True)
class RecordedPass(Pass):
    """A pass that ran inside someone else's compiler. It cannot be applied to another graph."""

    given: Program | None = field(default=None, compare=False, repr=False)
    application: Application = field(default_factory=Application, compare=False, repr=False)
    unchecked: tuple[str, ...] = ()
    excused: tuple[Kind, ...] = ()  # Differences that the compiler makes good outside the graph.

    @property
    def as_given(self) -> "RecordedPass":
        return self

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise self._not_repeatable()

    def applied_to(self, program: Program) -> Application:
        if program is not self.given:
            raise self._not_repeatable()
        return self.application

    def _not_repeatable(self) -> WorkbenchError:
        return WorkbenchError(
            f"`{self.name}` was recorded inside a compiler, and cannot run on another graph",
            "change the compiler's passes or options, and compile again",
        )
