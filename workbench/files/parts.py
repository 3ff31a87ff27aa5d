"""What the writer takes and the reader gives: the engine's objects, without the public wrappers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from workbench.engine.plan import Plan
from workbench.investigate.cost import CostFigures
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.results.frames import Frames
from workbench.results.partitions import Partitioning
from workbench.results.reasons import Reason


@dataclass(frozen=True)
class LoweringParts:
    """What a `Lowering` is made from."""

    checked: CheckedPipeline
    plan: Plan
    costs: Sequence[CostFigures]  # One for each stage.
    title: str = ""
    partitioning: Partitioning | None = None


@dataclass(frozen=True)
class FileParts:
    """One lowering, or what a `Recording` is made from."""

    kind: Literal["lowering", "recording", "ranks"]
    lowerings: Sequence[LoweringParts]
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()
    calls: tuple[int, int] = (0, 0)
    frames: Frames = field(default_factory=Frames)
