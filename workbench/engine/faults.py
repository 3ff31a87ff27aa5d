"""Following faults from stage to stage: which are new, which inherited, and which repaired."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from workbench.checks import metadata
from workbench.checks.crash import Crash, fold_crashes
from workbench.checks.locate.pass_line import guilty_line
from workbench.engine.stage import JudgedStage
from workbench.graph.places import Place
from workbench.graph.program import Program, op_name
from workbench.recording.step import FailedStep
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import Fault

NUMERIC = ("shape", "dtype", "nonfinite", "values")
BEHAVIOUR = (*NUMERIC, "layout", "aliasing", "mutation")


class FaultTracker:
    """The faults of all earlier stages, brought up to date for a new one."""

    def __init__(self, earlier: Sequence[JudgedStage], stage: JudgedStage) -> None:
        self._earlier, self._stage = earlier, stage
        self._before = earlier[-1].faults if earlier else ()
        self.unchecked: list[Reason] = []  # In place of errors that may be an earlier stage's.
        self.faults = [
            replace(fault, nodes=stage.lineage.descendants(fault.nodes))
            if stage.changed and fault.nodes
            else fault
            for fault in self._before
        ]

    def open(self, *kinds: str) -> list[int]:
        """Positions of the unrepaired faults of these kinds."""
        return [i for i, f in enumerate(self.faults) if f.is_open and f.finding.kind in kinds]

    def add(
        self,
        findings: Iterable[Finding],
        stage: JudgedStage | None = None,
        nodes_now: Sequence[str] = (),
    ) -> None:
        """Record new faults. `stage` is the guilty one, if that is an earlier one."""
        for finding in findings:
            guilty = stage or self._stage
            if excuse := _excuse(finding, guilty, self._earlier[: guilty.index]):
                seen = finding.cause.partition("\n")[0]
                self.unchecked.append(Reason("broken_input", f"{seen}; {excuse}"))
                continue
            before = self._earlier[guilty.index - 1].program if guilty.index else None
            placed = placed_in(guilty, finding, before)
            self.faults.append(Fault(placed, frozenset(nodes_now or finding.sites)))

    def repair(self, positions: Iterable[int]) -> None:
        for position in positions:
            self.faults[position] = self.faults[position].repaired(
                self._stage.index, self._stage.name
            )

    def settle_crashes(self, crashes: list[Crash], did_not_run: Collection[str]) -> None:
        """Tie each crash to an open fault or start a new one, and repair the faults left over.

        `did_not_run` has the old nodes that an earlier crash kept from running.
        """
        known = [i for i in self.open("crash") if i < len(self._before)]
        known = [i for i in known if not self._lasts_unseen(self.faults[i].finding)]
        still: dict[int, set[str]] = {}
        new = []
        for crash in crashes:
            owners = [i for i in known if not crash.behind.isdisjoint(self._before[i].nodes)]
            if not owners and not crash.behind.isdisjoint(did_not_run):
                owners = known
            if owners:
                still.setdefault(owners[0], set()).update(crash.finding.sites)
            elif crash.was_tried:
                new.append(crash)
        for position, sites in still.items():
            self.faults[position] = replace(self.faults[position], nodes=frozenset(sites))
        self.repair(position for position in known if position not in still)
        self.add(fold_crashes(new))

    def _lasts_unseen(self, crash: Finding) -> bool:
        """Whether a crash is still there although no node raises: a lost error, or a hook's."""
        guilty = self._earlier[crash.stage_index].program
        if crash.node == guilty.output and guilty.wrappers and not crash.is_lasting:
            return guilty.wrappers.keys() <= self._stage.program.wrappers.keys()
        return crash.is_lasting

    def settle_behaviour(
        self, found: list[Finding], lasting: list[Finding], known: list[int]
    ) -> list[Finding]:
        """Sort out what differs from the previous stage while `known` faults are open.

        `lasting` is what differs from the stage before the first of them. Returns the lasting
        findings that no stage has been blamed for.
        """

        def is_fault(position: int) -> Callable[[Finding], bool]:
            fault = self.faults[position]
            return lambda other: _same_fault(
                replace(fault.finding, sites=tuple(fault.nodes)), other
            )

        unexplained = [
            finding
            for finding in lasting
            if not any(is_fault(i)(finding) for i in known)
            and not any(_same_fault(f, finding) for f in found)
        ]
        # Where values have come or gone, the rest could not be compared.
        hiding = [finding for finding in lasting if finding.detail == "structure"]
        unclear = {slot for finding in (*unexplained, *hiding) for slot in finding.slots}
        self.repair(
            i
            for i in known
            if not any(map(is_fault(i), lasting))
            and unclear.isdisjoint(self.faults[i].finding.slots)
        )
        self.add(
            f for f in found if any(_same_fault(f, other) for other in lasting) or unclear & f.slots
        )
        blamed = {slot for i in self.open(*BEHAVIOUR) for slot in self.faults[i].finding.slots}
        return [finding for finding in unexplained if blamed.isdisjoint(finding.slots)]

    def settle_metadata(self, stale: Mapping[str, str]) -> None:
        """Repair the faults of stale metadata that no longer holds, or no longer is an error."""
        for position in self.open("stale_meta"):
            fault = self.faults[position]
            left = {stale[name] for name in fault.nodes if name in stale}
            if fault.finding.severity == "error":
                left.intersection_update(metadata.ERRORS)
            if not left:
                self.repair([position])


def _excuse(finding: Finding, stage: JudgedStage, earlier: Sequence[JudgedStage]) -> str | None:
    """Why an error may be damage from an earlier stage, and no fault of this one's pass."""
    if finding.severity != "error" or not earlier:
        return None
    errors = [f.finding for f in earlier[-1].faults if f.is_open and f.finding.severity == "error"]
    # A lossy pass takes its scales from what earlier passes measured on the graph.
    is_noise = stage.step.policy.min_snr is not None and finding.kind in ("values", "nonfinite")
    for other in earlier:
        gaps = {reason.kind for reason in other.result.unchecked}
        was_kept_from_running = errors and "broken_input" in gaps
        has_raised = isinstance(other.step, FailedStep) and other.step.error
        if has_raised and (is_noise or was_kept_from_running):
            return f"the pass is not blamed, since `{other.name}` before it could not run"
    for error in errors if is_noise else ():
        if error.stage_index and error.kind in ("crash", *NUMERIC):
            return f"the pass is not blamed, since it got the graph that `{error.stage}` broke"
    return None


def placed_in(stage: JudgedStage, finding: Finding, before: Program | None = None) -> Finding:
    """The finding with its guilty stage, and with its node's place in the model."""
    finding = replace(finding, stage=stage.name, stage_index=stage.index)
    if before and (line := guilty_line(finding, before, stage.program, stage.lineage)):
        finding = replace(finding, pass_source=line.source, pass_code=line.code)
    if finding.node is None:
        return finding
    program, name = stage.program.find(finding.node)
    # The output node has no line in the model, but what it used to return has.
    gone = (before.place(old) for old in finding.removed if before and old in before.nodes)
    place = program.place(name) or next(gone, Place())
    finding = replace(finding, op_name=op_name(program.nodes[name]))
    return replace(finding, source=place.source, source_code=place.code, module=place.module)


def _same_fault(a: Finding, b: Finding) -> bool:
    if not set(a.sites).isdisjoint(b.sites) and (a.kind in NUMERIC) == (b.kind in NUMERIC):
        return True
    return a.kind == b.kind and a.kind not in NUMERIC and not a.slots.isdisjoint(b.slots)
