"""The top of a `.wb` file. These fields, and those of the classes they name, are its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.engine.judge import Judge
from workbench.engine.stage import JudgedStage
from workbench.execution.cache import RunCache
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario, StatefulInputs
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.investigate.cost import CostFigures
from workbench.investigate.deep_checks import CheckedPipeline
from workbench.recording.step import Invocation, Policy, StepSource
from workbench.results.reasons import Reason

LIVE = (Runner, RunCache)  # Fields of these types are not saved, and are made again.


@dataclass(frozen=True, eq=False)
class SavedRun:
    """What is known of a stage's run before its values are computed again."""

    outline: dict[str, Any] = field(default_factory=dict)  # Values without their data.
    crashes: tuple[str, ...] = ()
    compiled: Run | None = None  # The results of compiled code, which cannot be computed again.


@dataclass(frozen=True)
class SavedSource:
    """What a file has in place of a `StepSource`."""

    name: str
    listing: dict[str, Any] = field(default_factory=dict)  # Its code, as text to show.
    policy: Policy = field(default_factory=Policy)


@dataclass(frozen=True)
class SavedPipeline:
    """What a file has in place of a `Pipeline`."""

    scenario: Scenario
    judge: Judge
    stages: tuple[JudgedStage, ...]
    runs: tuple[SavedRun | None, ...]
    sources: tuple[StepSource, ...]
    reuse: bool = True
    starts: dict[Program, StatefulInputs] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedEntry:
    """One place in the order of passes."""

    source: StepSource
    enabled: bool = True
    is_done: bool = True


@dataclass(frozen=True)
class SavedLowering:
    """What a file has in place of a `Lowering`."""

    checked: CheckedPipeline
    plan: tuple[SavedEntry, ...]
    costs: tuple[CostFigures, ...] = ()  # One for each stage.


@dataclass(frozen=True)
class SavedFile:
    """One lowering or, with `titles`, a recording."""

    lowerings: tuple[SavedLowering, ...]
    titles: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)


def harmless(invocation: Invocation) -> Invocation:
    """With its switches and numbers only. Text may name a program, as Inductor's `cpp.cxx` does."""

    def plain(options: Mapping[str, Any]) -> dict[str, Any]:
        inner = {key: plain(item) for key, item in options.items() if isinstance(item, Mapping)}
        return inner | {
            key: item for key, item in options.items() if type(item) in (bool, int, float)
        }

    return Invocation(invocation.compiler, plain(invocation.options))
