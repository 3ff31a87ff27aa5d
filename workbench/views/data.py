"""A lowering as plain data, and its probes as a table."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from typing_extensions import TypeAliasType

from workbench.engine.follower import ProbeRow
from workbench.investigate.repro.report import versions
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.results.finding import Finding
from workbench.results.record import was_compared
from workbench.views import partitions, text
from workbench.views.snapshot import LoweringSnapshot

Json = TypeAliasType("Json", dict[str, Any])
VERSION = 1  # Goes up when a field changes its meaning or goes away.
_FINDING_FIELDS = (
    *("id", "kind", "severity", "stage", "stage_index", "node", "op"),
    *("headline", "cause", "help", "source", "pass_source", "module", "repaired_by"),
)


def probe_table(rows: Sequence[ProbeRow]) -> pd.DataFrame:
    columns = ["input", "family", "outcome", "detail", "probe"]
    return pd.DataFrame([_probe(row) | {"probe": row.probe} for row in rows], columns=columns)


def to_dict(snapshot: LoweringSnapshot, checked: CheckedPipeline) -> dict[str, Any]:
    stages, verdict = snapshot.stages, snapshot.verdict
    probes = checked.probes if checked.is_complete else None
    gradients = [s.name for s in stages[1:] if was_compared(s.result.compared, "gradients")]
    calls = checked.calls if checked.is_complete else None
    findings = sorted(snapshot.findings, key=lambda finding: finding.stage_index)
    return {
        "version": VERSION,
        "outcome": snapshot.outcome,
        "verdict": verdict and finding_dict(verdict),
        "findings": [finding_dict(finding) for finding in findings],
        "stages": [_stage(snapshot, index) for index in range(len(stages))],
        "pending": snapshot.pending,
        "disabled": snapshot.disabled,
        "probes": probes and [_probe(row) for row in probes.rows()],
        "calls": calls and [_probe(row) for row in calls.rows()],
        "gradients": gradients if checked.pipeline.scenario.gradients else None,
        "partitioning": snapshot.partitioning and partitions.to_dict(snapshot.partitioning),
        "report": text.report(snapshot),
        "environment": versions(torch.device(snapshot.device)),
    }


def finding_dict(finding: Finding) -> dict[str, Any]:
    own = {name: getattr(finding, name) for name in _FINDING_FIELDS}
    return own | {
        "sites": list(finding.sites),
        "call": finding.call,
        "ranks": list(finding.ranks),
        "input": finding.probe and finding.probe.description,
    }


def _probe(row: ProbeRow) -> dict[str, Any]:
    known = {"input": row.probe.description, "family": row.probe.family}
    return known | {"outcome": row.outcome, "detail": row.detail}


def _stage(snapshot: LoweringSnapshot, index: int) -> dict[str, Any]:
    result = snapshot.stages[index].result
    return {
        "name": result.name,
        "status": snapshot.status(index),
        "snr": _finite(result.loss.snr if result.loss else None),
        **snapshot.counts(index),
        "drift": _finite(result.drift),
        **snapshot.costs(index),
        "patched": snapshot.rows[index].patched,
        "notes": snapshot.notes(index),
        "unchecked": [reason._asdict() for reason in result.unchecked],
        "pass_seconds": result.pass_seconds,
        "check_seconds": result.check_seconds,
    }


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
