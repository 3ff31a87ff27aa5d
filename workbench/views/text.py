"""The diagnostic."""

from collections.abc import Sequence

from workbench.engine.stage import JudgedStage
from workbench.results.finding import Finding
from workbench.results.stage import Status, outcome_of, verdict_of
from workbench.views.diff import Diff


def ordered_findings(records: Sequence[JudgedStage]) -> list[Finding]:
    """The verdict, then the other errors, then the warnings."""
    verdict = verdict_of(records[-1].faults)
    findings = (fault.finding for fault in records[-1].faults)
    return sorted(findings, key=lambda f: (f is not verdict, f.severity, f.stage_index))


def report(
    records: Sequence[JudgedStage], pending: Sequence[str], disabled: Sequence[str] = ()
) -> str:
    parts = [str(finding) for finding in ordered_findings(records)]
    return "\n\n".join([*parts, "\n".join(closing_lines(records, pending, disabled))])


def closing_lines(
    records: Sequence[JudgedStage], pending: Sequence[str], disabled: Sequence[str] = ()
) -> list[str]:
    """What was and was not checked."""
    faults, last = records[-1].faults, records[-1]
    reasons: dict[str, list[str]] = {}
    for record in records:
        for reason in record.result.remarks:
            reasons.setdefault(reason, []).append(record.name)
    lines = [f"note: in {_stages(names)}, {reason}" for reason, names in reasons.items()]
    lines += [f"note: {line}" for line in last.result.coverage]
    lines += [
        f"note: `{r.name}` is lossy: {r.result.loss}"
        for r in records
        if r.result.loss and not r.result.exact
    ]
    if pending:
        lines.append(f"note: {_stages(pending)} did not run; lowering.resume() goes on")
    if disabled:
        lines.append(f"note: switched off, and so not checked: {_stages(disabled)}")
    count = f"{len(records)} stage{'s' * (len(records) > 1)}"
    if verdict := verdict_of(faults):
        return [*lines, f"verdict: `{verdict.stage}` ({verdict.kind}), of {count}"]
    incomplete = sum(bool(r.result.unchecked) or not r.result.ran for r in records)
    if outcome_of([record.result for record in records], bool(pending)) == "incomplete":
        left = [f"{incomplete} not fully checked"] * bool(incomplete)
        left += [f"{len(pending)} more not run"] * bool(pending)
        return [*lines, f"incomplete: no error found in {count}, with {' and '.join(left)}"]
    drift = "" if last.result.drift is None else f"; the last is {last.result.drift:.1e} from eager"
    drift = "; the last equals eager" if last.result.drift == 0 else drift
    return [*lines, f"ok: no error in {count} on these inputs{drift}"]


def _stages(names: Sequence[str]) -> str:
    return f"`{names[0]}`" + f" and {len(names) - 1} more" * (len(names) > 1)


def stage_text(record: JudgedStage, status: Status, findings: Sequence[Finding], diff: Diff) -> str:
    head = f"stage {record.index} `{record.name}`: {status}, {len(record.program.nodes)} nodes"
    lines = [f"{head}, {diff.counts}" if record.index else head]
    lines += [f"note: {note}" for note in record.result.remarks]
    return "\n".join([*lines, *map(str, findings)])
