"""A lowering as plain data, and its probes as a table."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from workbench.investigate.deep_checks import CheckedPipeline
from workbench.investigate.probes.probe_set import Row
from workbench.investigate.repro.report import versions
from workbench.results.finding import Finding
from workbench.views import text
from workbench.views.snapshot import Snapshot

VERSION = 1  # Goes up when a field changes its meaning or goes away.
_FINDING_FIELDS = (
    *("id", "kind", "severity", "stage", "stage_index", "node", "op"),
    *("headline", "cause", "help", "source", "module", "repaired_by"),
)


def probe_table(rows: Sequence[Row]) -> pd.DataFrame:
    columns = ["input", "family", "outcome", "detail", "probe"]
    return pd.DataFrame([_probe(row) | {"probe": row.probe} for row in rows], columns=columns)


def to_dict(snapshot: Snapshot, checked: CheckedPipeline) -> dict[str, Any]:
    records, verdict = snapshot.records, snapshot.verdict
    probes, gradients = (checked.probes, checked.gradients) if checked.is_complete else (None, None)
    findings = sorted(snapshot.findings, key=lambda finding: finding.stage_index)
    return {
        "version": VERSION,
        "outcome": snapshot.outcome,
        "verdict": verdict and _finding(verdict),
        "findings": [_finding(finding) for finding in findings],
        "stages": [_stage(snapshot, index) for index in range(len(records))],
        "pending": snapshot.pending,
        "disabled": snapshot.disabled,
        "probes": probes and [_probe(row) for row in probes.rows()],
        "gradients": gradients and [r.step.name for r in gradients.results[1:] if r.compared],
        "report": text.report(records, snapshot.pending, snapshot.disabled),
        "environment": versions(torch.device(snapshot.device)),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    own = {name: getattr(finding, name) for name in _FINDING_FIELDS}
    return own | {
        "sites": list(finding.sites),
        "input": finding.probe and finding.probe.description,
    }


def _probe(row: Row) -> dict[str, Any]:
    known = {"input": row.probe.description, "family": row.probe.family}
    return known | {"outcome": row.outcome, "detail": row.detail}


def _stage(snapshot: Snapshot, index: int) -> dict[str, Any]:
    record, diff = snapshot.records[index], snapshot.diffs[index]
    return {
        "name": record.name,
        "status": record.result.status(snapshot.records[-1].faults),
        "snr": record.result.loss.snr
        if record.result.loss and math.isfinite(record.result.loss.snr or math.nan)
        else None,
        "nodes": sum(len(program.nodes) for _, program in record.program.walk()),
        "added": len(diff.added),
        "removed": len(diff.removed),
        "changed": len(diff.changed),
        "drift": record.result.drift
        if record.result.drift is not None and math.isfinite(record.result.drift)
        else None,
        "notes": [*record.result.remarks],
        "unchecked": [reason._asdict() for reason in record.result.unchecked],
        "pass_seconds": record.result.pass_seconds,
        "check_seconds": record.result.check_seconds,
    }
