"""One stage of a lowering, as users see it."""

from functools import cached_property
from typing import Any

import pandas as pd
from torch.fx import GraphModule
from typing_extensions import TypeAliasType

from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError, unknown_name
from workbench.execution.conditions import working_conditions
from workbench.execution.scenario import Scenario
from workbench.graph.modules import copy_module
from workbench.investigate.cost import Cost
from workbench.investigate.fixes.patched import PatchedPass
from workbench.investigate.inside.why_not import WhyNot, why_not
from workbench.lineage.changes import Changes, Side
from workbench.lineage.lineage import Lineage
from workbench.recording.finished import SavedCode
from workbench.recording.step import StepSource
from workbench.results.finding import Finding
from workbench.results.record import Compared
from workbench.results.stage import Fault, Status
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors
from workbench.views import loss, notebook, tables, text
from workbench.views.cost import growth_notes
from workbench.views.diff import Diff
from workbench.views.finding import ShownFinding
from workbench.views.snapshot import StageRow
from workbench.views.times import node_times, time_note

Value = TypeAliasType("Value", Any)  # A tensor, a number, or a tuple of them.


class Stage:
    """The graph after one pass, and what running it showed."""

    def __init__(
        self,
        judged: JudgedStage,
        history: list[JudgedStage],
        source: StepSource | None,
        costs: tuple[Cost, Cost],
    ) -> None:
        """`source` is the pass. `costs` are those of the stage before and of this one."""
        self._judged, self._history, self._source = judged, history, source
        self._function = source and source.code
        self._cost_before, self._cost = costs
        self._shown_findings: dict[Finding, Finding] = {}
        self._link()

    def _link(self) -> None:
        judged = self._judged
        previous = self._history[judged.index - 1] if judged.index else judged
        lineage = judged.lineage if judged.index else Lineage.unchanged(judged.program)
        before, after = (Side(each.program, each.run) for each in (previous, judged))
        self._changes, self._previous_name = Changes(before, after, lineage), previous.name

    def _update(self, judged: JudgedStage, scenario: Scenario) -> None:
        """Take the latest judgement of the same step."""
        self._scenario = scenario
        has_other_run, self._judged = judged.run is not self._judged.run, judged
        if has_other_run:
            self._link()
            vars(self).pop("diff", None)

    @property
    def name(self) -> str:
        """That of its pass. A pass that runs again has `#2` and so on after it."""
        return self._judged.name

    @property
    def index(self) -> int:
        """Its position in the lowering. That of `trace` is 0."""
        return self._judged.index

    @property
    def _faults(self) -> tuple[Fault, ...]:
        """The faults as the last stage has them, since a later pass may repair one."""
        current = any(stage is self._judged for stage in self._history)
        return (self._history[-1] if current else self._judged).faults

    @property
    def status(self) -> Status:
        """Its standing, such as `exact`, `close` or `failed`. docs/findings.md has them all."""
        return self._judged.result.status(self._faults)

    @property
    def findings(self) -> list[Finding]:
        """The errors and warnings that this stage brings in."""
        own = (f.finding for f in self._faults if f.finding.stage_index == self.index)
        return [self._shown(finding) for finding in own]

    def _shown(self, finding: Finding) -> Finding:
        """The same object each time, which a notebook displays with its pictures."""
        return self._shown_findings.setdefault(finding, ShownFinding.of(finding, self._changes))

    @property
    def notes(self) -> tuple[str, ...]:
        """What limits the check of this stage, a fix's patch, and costs that more than double."""
        return *self._judged.result.remarks, *self._own_notes()

    def _own_notes(self) -> list[str]:
        patch = [text.patch_note(self.patched)] if self.patched else []
        is_torchs = self._judged.step.policy.is_builtin
        growth = [] if is_torchs else growth_notes(self._cost_before, self._cost)
        return [*patch, *growth, *self._time_notes()]

    def _time_notes(self) -> list[str]:
        """The note on this stage's time, once times have been asked for."""
        before, seconds = self._cost_before.seconds, self._cost.seconds
        if seconds is None or (self.index and self._cost is self._cost_before):
            return []
        if self.index and before is not None:
            return [time_note(seconds, before, self.diff.times())]
        return [time_note(seconds)]

    @property
    def patched(self) -> str | None:
        """If a fix has patched the pass, what the patch does. The status is that of both."""
        if isinstance(self._function, SavedCode):
            return self._function.patch
        return self._function.description if isinstance(self._function, PatchedPass) else None

    @cached_property
    def graph_module(self) -> GraphModule:
        """A copy that is yours to run and edit. It shares weights until one is written to."""
        return copy_module(self._judged.program.module, Copier())

    @property
    def nodes(self) -> pd.DataFrame:
        """A row for each node, under its name, with its operator, source, form and range."""
        return tables.node_table(self._changes, self._judged.step.generated)

    def times(self) -> pd.DataFrame:
        """The `seconds` of each node, the slowest first: the best of up to three runs."""
        with working_conditions():
            return node_times(self._judged.program, self._cost.timed())

    @property
    def generated(self) -> dict[str, str]:
        """Of a compiled stage, the source of each kernel by its name. See `nodes.kernel`."""
        return {kernel.name: kernel.source for kernel in self._judged.step.generated}

    @property
    def compared(self) -> pd.DataFrame:
        """The record behind the status: a row for each slot and aspect that was compared."""
        return pd.DataFrame(list(self._judged.result.compared), columns=Compared._fields)

    @property
    def snr(self) -> float | None:
        """Of a lossy stage, the decibels that its worst output keeps against the stage before."""
        return self._judged.result.loss.snr if self._judged.result.loss else None

    @property
    def worst_nodes(self) -> pd.DataFrame:
        """Of a lossy stage, the nodes that bring in noise, the worst first."""
        return loss.worst_nodes(self._judged.result.loss, self._judged.program)

    @cached_property
    def diff(self) -> Diff:
        """What changed since the stage before."""
        return Diff(self._changes, self._previous_name, self.name, (self._cost_before, self._cost))

    def value(self, node_name: str) -> Value:
        """A copy of what a node gave, as it was before any later in-place operator."""
        program, run = self._judged.program, self._judged.run
        self._require_node(node_name)
        node_run = run.find(node_name) if run else None
        if run and node_name == program.output and not run.crashes:
            return map_tensors(Copier(), tuple(result.value for result in run.outputs.values()))
        if node_run and node_run.error:
            raise WorkbenchError(
                f"`{node_name}` has no value: it raises {node_run.error}",
                "look at the values of its inputs, or at this node in the stage before",
            )
        if self._judged.is_compiled and not (node_run and node_run.has_value):
            raise WorkbenchError(
                "the values inside compiled code cannot be seen", "look at the stage before"
            )
        if node_run is None or not node_run.has_value or node_run.borrowed:
            raise WorkbenchError(
                f"`{node_name}` did not run in `{self.name}`",
                "the graph is malformed, an input crashed, or it lies in a branch not taken",
            )
        return map_tensors(Copier(), node_run.value)

    def why_not(self, node_name: str) -> WhyNot:
        """Why the pass left a node alone: the test that turned it down, and what that test saw.

        The pass is called once more, on a copy of the graph that it was given.
        """
        if self._source is None:
            raise WorkbenchError("tracing is not a pass", "ask the stage of one of your passes")
        if node_name in self._changes.removed and node_name not in self._judged.program.nodes:
            raise WorkbenchError(f"`{self.name}` removed `{node_name}`", "see stage.diff")
        self._require_node(node_name)
        steps = [*(stage.step for stage in self._history[: self.index]), self._judged.step]
        if not any(stage is self._judged for stage in self._history):
            raise WorkbenchError(f"`{self.name}` has left the pipeline", "apply its pass again")
        with working_conditions():
            return why_not(node_name, self._changes, steps, self._source, self._scenario)

    def _require_node(self, node_name: str) -> None:
        program = self._judged.program
        names = [prefix + name for prefix, body in program.walk() for name in body.nodes]
        if node_name not in names:
            raise unknown_name(f"node in `{self.name}`", node_name, names, "stage.nodes")

    def _heading(self) -> str:
        status = f"{self.status}, patched" if self.patched else self.status
        return text.stage_heading(self._judged, status, self.notes, self.diff)

    def _row(self) -> StageRow:
        return StageRow(self.diff, self._cost, self._function, self.patched, self._own_notes)

    def __repr__(self) -> str:
        return "\n".join([self._heading(), *map(str, self.findings)])

    def _repr_html_(self) -> str:
        return notebook.stage_html(
            self._judged, self.status, self._heading(), self.findings, self.diff
        )
