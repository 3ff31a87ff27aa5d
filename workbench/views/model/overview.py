"""The banner and the pass list."""

import os
from collections import Counter
from typing import Any

from workbench.results.finding import Finding
from workbench.tensors.values import dtype_name, is_inexact, tensors_in
from workbench.views import loss, text
from workbench.views.model.facts import number
from workbench.views.snapshot import Snapshot
from workbench.views.notebook import MARKS


def overview(snapshot: Snapshot) -> dict[str, Any]:
    *notes, closing = text.closing_lines(snapshot.records, snapshot.pending, snapshot.disabled)
    headline = closing.removeprefix(f"{snapshot.outcome}: ")
    verdict = snapshot.verdict
    return {
        "outcome": snapshot.outcome,
        "headline": verdict.headline if verdict else headline,
        "notes": [note.removeprefix("note: ") for note in notes],
        "setting": " · ".join(filter(None, (snapshot.device, _main_dtype(snapshot)))),
        "input": snapshot.probe and snapshot.probe.description,
        "findings": [_finding(finding) for finding in snapshot.findings],
        "stages": [_stage(snapshot, index) for index in range(len(snapshot.records))],
        "passes": [
            {"name": row.name, "enabled": row.enabled, "stage": row.stage}
            for row in snapshot.passes
        ],
    }


def _main_dtype(snapshot: Snapshot) -> str:
    first = snapshot.records[0]
    results = [result.value for result in first.run.results.values()] if first.run else []
    dtypes = Counter(tensor.dtype for tensor in tensors_in(results) if is_inexact(tensor))
    return dtype_name(dtypes.most_common(1)[0][0]) if dtypes else ""


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "stage": finding.stage_index,
        "node": finding.node,
        "headline": finding.headline,
        "cause": finding.cause.splitlines(),
        "help": finding.help,
        "sites": list(finding.sites),
        "source": os.path.basename(finding.source or ""),
        "module": finding.module,
        "hasProbe": finding.probe is not None,
    }


def _stage(snapshot: Snapshot, index: int) -> dict[str, Any]:
    record, diff = snapshot.records[index], snapshot.diffs[index]
    status = record.result.status(snapshot.records[-1].faults)
    changed = index > 0 and record.changed
    return {
        "name": record.name,
        "status": status,
        "mark": MARKS[status][0],
        "idle": index > 0 and record.step.gave_graph and not record.changed,
        "nodes": sum(len(program.nodes) for _, program in record.program.walk()),
        "counts": [len(diff.added), len(diff.removed), len(diff.changed)] if changed else [0, 0, 0],
        "drift": number(record.result.drift),
        "loss": record.result.loss
        and {
            "text": loss.caption(record.result.loss),
            "bars": loss.bars(record.result.loss, record.program),
        },
        "passSeconds": number(record.result.pass_seconds),
        "checkSeconds": number(record.result.check_seconds),
        "notes": list(record.result.remarks),
    }
