"""The diagnostic."""

import math
from collections.abc import Sequence

from workbench.engine.stage import JudgedStage
from workbench.results.record import EAGER, was_compared
from workbench.views import partitions
from workbench.views.diff import Diff
from workbench.views.snapshot import LoweringSnapshot


def report(snapshot: LoweringSnapshot) -> str:
    return "\n\n".join([*map(str, snapshot.findings), "\n".join(closing_lines(snapshot))])


def closing_lines(snapshot: LoweringSnapshot, with_patches: bool = True) -> list[str]:
    """What was and was not checked. The widget shows patches apart, each with its button."""
    stages, pending, disabled = snapshot.stages, snapshot.pending, snapshot.disabled
    last = stages[-1]
    reasons: dict[str, list[str]] = {}
    for stage in stages:
        patch = snapshot.rows[stage.index].patched
        for reason in snapshot.notes(stage.index):
            if with_patches or not patch or reason != patch_note(patch):
                reasons.setdefault(reason, []).append(stage.name)
    lines = [f"note: in {_stages(names)}, {reason}" for reason, names in reasons.items()]
    lines += [f"note: {line}" for line in last.result.coverage]
    lines += [
        f"note: `{r.name}` is lossy: {r.result.loss}"
        for r in stages
        if r.result.loss and not r.result.exact
    ]
    lines += partitions.report_lines(snapshot.partitioning) if snapshot.partitioning else []
    if pending:
        lines.append(f"note: {_stages(pending)} did not run; lowering.resume() goes on")
    if disabled:
        lines.append(f"note: switched off, and so not checked: {_stages(disabled)}")
    lines += idle_lines([name for name, changed in snapshot.users_passes if not changed])
    count = f"{len(stages)} stage{'s' * (len(stages) > 1)}"
    patched = [s.name for s, row in zip(stages, snapshot.rows, strict=True) if row.patched]
    proviso = f", with {_stages(patched)} patched" if patched else ""
    if verdict := snapshot.verdict:
        return [*lines, f"verdict: `{verdict.stage}` ({verdict.kind}), of {count}"]
    incomplete = sum(bool(stage.result.gaps) for stage in stages)
    if snapshot.outcome == "incomplete":
        left = [f"{incomplete} not fully checked"] if incomplete else []
        if pending:
            left.append(f"{len(pending)} more not run")
        return [*lines, f"incomplete: no error found in {count}, with {' and '.join(left)}"]
    return [*lines, f"ok: no error in {count} on these inputs{proviso}; {_held_against(stages)}"]


def _held_against(stages: Sequence[JudgedStage]) -> str:
    """Words for how far the last stage is from the reference, as the record has it."""
    first, drift = stages[0], stages[-1].result.drift

    def meets_eager(stage: JudgedStage) -> bool:
        return was_compared(row for row in stage.result.compared if row.against == EAGER)

    reference = EAGER if meets_eager(first) else f"the graph of `{first.name}`"
    agrees_later = reference != EAGER and any(map(meets_eager, stages))
    call = ", and the whole call agrees with eager" if agrees_later else ""
    if len(stages) == 1 and reference != EAGER:
        return f"the graph runs{call or ', and there is nothing to hold it against'}"
    if drift is None:
        return f"each was held against the one before{call}"
    if math.isinf(drift):
        return f"the last is not finite in the same places as {reference}{call}"
    return f"the last {'equals' if drift == 0 else f'is {drift:.1e} from'} {reference}{call}"


def idle_lines(names: Sequence[str]) -> list[str]:
    """A note on the passes that never changed a graph, since no check has tested those."""
    quoted = [f"`{name}`" for name in dict.fromkeys(names)]
    return [f"note: changed nothing, and so went untested: {', '.join(quoted)}"] if quoted else []


def patch_note(description: str) -> str:
    return f"the pass is patched: {description}"


def _stages(names: Sequence[str]) -> str:
    return f"`{names[0]}` and {len(names) - 1} more" if len(names) > 1 else f"`{names[0]}`"


def stage_heading(stage: JudgedStage, status: str, notes: Sequence[str], diff: Diff) -> str:
    head = f"stage {stage.index} `{stage.name}`: {status}, {len(stage.program.nodes)} nodes"
    head += f", {diff.counts}" if stage.index else ""
    return "\n".join([head, *(f"note: {note}" for note in notes)])


def printable(words: str) -> str:
    """The text with lone surrogates escaped. An exception may hold them, and a file cannot."""
    return words.encode(errors="backslashreplace").decode()
