"""What the graphs of one compiler mean beyond what eager execution makes of them."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from workbench.engine.pipeline import Pipeline
from workbench.graph.overrides import run_as
from workbench.graph.program import Program
from workbench.graph.snapshot import snapshot
from workbench.recording.hooks.recorder import Frame
from workbench.recording.step import Policy, Waiver
from workbench.watching.judging import WATCHED


class Dialect:
    """How a watch reads one compiler's graphs. Subclass it for `Integration(dialect=...)`.

    Each lowering has an instance of its own.
    """

    def run_as(self, module: GraphModule) -> Mapping[object, Callable[..., object] | None]:
        """How the nodes of one graph run, as in `wb.run_as`. It gets a copy, and may edit that."""
        return {}

    def min_snr(self, before: GraphModule, after: GraphModule | None) -> float | None:
        """The bound in decibels of a step that is lossy on purpose. Code has no `after`."""
        return None

    def inputs_after(self, pass_: object, inputs: list[object]) -> list[object] | None:
        """The graph's new inputs, if a pass has changed what it takes or returns on purpose.

        This is asked as the pass returns. That pass is a gap, and a new lowering starts after it.
        """
        return None

    def is_unreliable(self, operator: object, has_raised: bool) -> bool:
        """Whether an operator's Python kernel is at fault where it raises or gives other values.

        Stages with that operator then count as not run, and no pass is blamed.
        """
        return False


class GraphRules:
    """From the frames of one history to the programs and policies of its steps."""

    def __init__(
        self,
        waived: frozenset[Waiver] = frozenset(),
        is_builtin: bool = False,
        dialect: Dialect | None = None,
    ) -> None:
        """`is_builtin` says that passes outside the user's files are the compiler's own."""
        self.waived, self._is_builtin, self.dialect = waived, is_builtin, dialect or Dialect()
        self._unreliable: list[Any] = []

    def program(self, frame: Frame) -> Program:
        rules = {**self.dialect.run_as(frame.module), **dict.fromkeys(self._unreliable)}
        with contextlib.ExitStack() as stack:
            for subject, function in rules.items():
                stack.enter_context(run_as(subject, function))
            return snapshot(frame.module, lambda tensor: tensor)

    def policy(self, frame: Frame, given: Program, program: Program) -> Policy:
        is_builtin = self._is_builtin or frame.name == "run_decompositions"
        min_snr = self.dialect.min_snr(given.module, program.module)
        return replace(WATCHED, is_builtin=is_builtin, waived=self.waived, min_snr=min_snr)

    def learns_from(self, pipeline: Pipeline) -> bool:
        """Whether the stages have shown an operator to be unreliable, and must be judged again."""
        known = len(self._unreliable)
        for finding in (fault.finding for fault in pipeline.judged[-1].faults):
            if finding.node and finding.stage_index:
                body, name = pipeline.steps[finding.stage_index].program.find(finding.node)
                target, has_raised = body.nodes[name].target, finding.kind == "crash"
                is_new = target not in self._unreliable
                if is_new and self.dialect.is_unreliable(target, has_raised):
                    self._unreliable.append(target)
        return len(self._unreliable) > known
