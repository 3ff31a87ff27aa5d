"""The banner and the pass list."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from workbench.recording.step import FailedStep
from workbench.results.finding import Finding
from workbench.tensors.values import dtype_name, is_inexact, tensors_in
from workbench.views import loss, partitions, text
from workbench.views.model.facts import number
from workbench.views.model.listing import marked_line
from workbench.views.model.sites import at_site, words_of
from workbench.views.snapshot import LoweringSnapshot
from workbench.views.statuses import STATUSES


def overview(
    snapshot: LoweringSnapshot, jobs: Callable[[Finding], list[str]] = lambda _: []
) -> dict[str, Any]:
    """`jobs` gives those of "fixes" and "reduce" that can be done for a finding."""
    *notes, closing = text.closing_lines(snapshot.whole or snapshot, with_patches=False)
    headline = closing.removeprefix(f"{snapshot.outcome}: ")
    verdict, cut = snapshot.verdict, snapshot.partitioning
    return {
        "outcome": snapshot.outcome,
        "headline": verdict.headline if verdict else headline,
        "notes": [note.removeprefix("note: ") for note in notes],
        "setting": " · ".join(filter(None, (snapshot.device, _main_dtype(snapshot)))),
        "inputs": [probe.description for probe in snapshot.inputs],
        "input": snapshot.position_of(snapshot.probe),
        "findings": [_finding(snapshot, f) | {"jobs": jobs(f)} for f in snapshot.findings],
        "stages": [_stage(snapshot, index) for index in range(len(snapshot.stages))],
        "partitioning": cut and {"stage": cut.stage, "text": partitions.summary(cut)},
        "statuses": {name: style._asdict() for name, style in STATUSES.items()},
        "passes": [asdict(row) for row in snapshot.passes],
    }


def _main_dtype(snapshot: LoweringSnapshot) -> str:
    first = snapshot.stages[0]
    results = [result.value for result in first.run.results.values()] if first.run else []
    dtypes = Counter(tensor.dtype for tensor in tensors_in(results) if is_inexact(tensor))
    return dtype_name(dtypes.most_common(1)[0][0]) if dtypes else ""


def _finding(snapshot: LoweringSnapshot, finding: Finding) -> dict[str, Any]:
    sites = snapshot.sites(finding)
    node = finding.node if finding.node in sites else None
    return words_of(at_site(snapshot, finding, node)) | {
        "id": finding.id,
        "kind": finding.kind,
        "severity": finding.severity,
        "stage": finding.stage_index,
        "node": node,
        "line": finding.pass_source and marked_line(finding.pass_source, finding.pass_code),
        "sites": sites,
        "input": snapshot.input_of(finding),
    }


def _stage(snapshot: LoweringSnapshot, index: int) -> dict[str, Any]:
    stage = snapshot.stages[index]
    result, noise = stage.result, stage.result.loss
    return {
        "name": stage.name,
        "status": snapshot.status(index),
        "sameGraph": index > 0 and not isinstance(stage.step, FailedStep) and not stage.changed,
        **snapshot.counts(index),
        "drift": number(result.drift),
        "loss": noise and {"text": loss.caption(noise), "bars": loss.bars(noise, stage.program)},
        "passSeconds": number(result.pass_seconds),
        "checkSeconds": number(result.check_seconds),
        **snapshot.costs(index),
        "canBeAsked": callable(snapshot.rows[index].function)
        and not (stage.is_compiled or snapshot.is_decomposition(index)),
        "patched": snapshot.rows[index].patched,
        "notes": snapshot.notes(index),
    }
