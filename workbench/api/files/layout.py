"""The top of a `.wb` file. These fields, and those of the classes they name, are its format."""

from dataclasses import dataclass, field
from typing import Any

from workbench.engine.judge import Judge
from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage
from workbench.execution.cache import RunCache
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.run import Run
from workbench.investigate.deep_checks import CheckedPipeline
from workbench.recording.finished import SavedCode
from workbench.results.reasons import Reason

LIVE = (Pipeline, Runner, RunCache)  # Fields of these types are not saved, and are made again.


@dataclass(frozen=True, eq=False)
class SavedRun:
    """What is known of a stage's run before its values are computed again."""

    outline: dict[str, Any] = field(default_factory=dict)  # Values without their data.
    crashes: tuple[str, ...] = ()
    compiled: Run | None = None  # The results of compiled code, which cannot be computed again.


@dataclass(frozen=True)
class SavedPass:
    """One place in the order of passes."""

    name: str
    code: SavedCode
    enabled: bool = True
    is_done: bool = True


@dataclass(frozen=True)
class SavedLowering:
    """A lowering without its code and its activations."""

    scenario: Scenario
    judge: Judge
    stages: tuple[JudgedStage, ...]
    runs: tuple[SavedRun | None, ...]
    passes: tuple[SavedPass, ...]
    checks: CheckedPipeline
    reuse: bool = True


@dataclass(frozen=True)
class SavedFile:
    """One lowering or, with `titles`, a recording."""

    lowerings: tuple[SavedLowering, ...]
    titles: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
