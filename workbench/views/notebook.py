"""Plain HTML for a lowering, a stage and a finding. It shows with no kernel and no script."""

import base64
from collections.abc import Sequence
from html import escape

from workbench.engine.stage import JudgedStage
from workbench.lineage.changes import Changes, show_call
from workbench.results.finding import Finding
from workbench.results.stage import Outcome, Status
from workbench.views import dot, loss, memory, text
from workbench.views.cost import bytes_text, flops_text
from workbench.views.diff import Diff
from workbench.views.layout import LayoutError, to_svg
from workbench.views.snapshot import LoweringSnapshot
from workbench.views.statuses import STATUSES

_COLOURS = {"red": "#e5484d", "green": "#2da44e", "amber": "#c98a00", "grey": "#888"}
_CELL = 'style="text-align:left;padding:2px 10px;white-space:nowrap'


def lowering_html(snapshot: LoweringSnapshot) -> str:
    blocks, verdict = [_diagnostic(finding) for finding in snapshot.findings], snapshot.verdict
    closing = _block("\n".join(text.closing_lines(snapshot)), "grey")
    pictures = (
        _pictures(verdict, snapshot.rows[verdict.stage_index].diff.changes) if verdict else []
    )
    return _frame(*blocks[:1], _row(_stage_table(snapshot), *pictures), *blocks[1:], closing)


def stage_html(
    stage: JudgedStage, status: Status, heading: str, findings: Sequence[Finding], diff: Diff
) -> str:
    mark, colour, _ = STATUSES[status]
    head = _block(f"{mark} {heading}", colour)
    found = [finding_html(finding, diff.changes) for finding in findings]
    found += [loss.loss_html(stage.result.loss, stage.program)] if stage.result.loss else []
    return _frame(head, *found, diff._repr_html_() if len(diff) else "")


def finding_html(finding: Finding, changes: Changes) -> str:
    return _frame(_diagnostic(finding), _row(*_pictures(finding, changes)))


def verdict_html(lines: str, outcome: Outcome) -> str:
    return _frame(_block(lines, {"ok": "green", "error": "red", "incomplete": "amber"}[outcome]))


def _frame(*parts: str) -> str:
    content = text.printable("".join(parts))
    return f'<div class="aten-workbench tex2jax_ignore mathjax_ignore">{content}</div>'


def _row(*panels: str) -> str:
    style = "display:flex;flex-wrap:wrap;gap:24px;align-items:flex-start"
    return f'<div style="{style}">{"".join(panels)}</div>'


def _diagnostic(finding: Finding) -> str:
    return _block(str(finding), "red" if finding.severity == "error" else "amber")


def _pictures(finding: Finding, changes: Changes) -> list[str]:
    view = dot.around_finding(changes, finding)
    if view is None:
        return []
    why = memory.failed_view(view.changes.after, view.focus)
    return [_picture(view), *([why._repr_html_()] if why else [])]


def _block(content: str, colour: str) -> str:
    head, _, rest = content.partition("\n")
    body = f"<b>{escape(head)}</b>\n{escape(rest)}" if colour != "grey" else escape(content)
    style = "white-space:pre-wrap;margin:8px 0;padding:6px 12px;line-height:1.45"
    return f'<pre style="{style};border-left:4px solid {_COLOURS[colour]}">{body}</pre>'


def _stage_table(snapshot: LoweringSnapshot) -> str:
    titles = ("", "stage", "status", "nodes", "drift", "FLOPs", "peak memory")
    rows = ["".join(f'<th {_CELL}">{title}</th>' for title in titles)]
    for index, (stage, row) in enumerate(zip(snapshot.stages, snapshot.rows, strict=True)):
        status, drift, cost = snapshot.status(index), stage.result.drift, row.cost
        mark, colour, _ = STATUSES[status]
        counts = row.diff.counts if stage.changed else "no change"
        figures = (
            index,
            stage.name,
            counts if index else snapshot.counts(0)["nodes"],
            f"{drift:.1e}" if drift else "" if drift is None else "0",
            "" if cost.flops is None else flops_text(cost.flops),
            "" if cost.peak_bytes is None else bytes_text(cost.peak_bytes),
        )
        cells = [f'<td {_CELL}">{escape(str(figure))}</td>' for figure in figures]
        patch = f', <b style="color:{_COLOURS["amber"]}">patched</b>' if row.patched else ""
        cells.insert(2, f'<td {_CELL};color:{_COLOURS[colour]}">{mark} {status}{patch}</td>')
        rows.append("".join(cells))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table style="margin:0;table-layout:auto">{body}</table>'


def _picture(view: dot.Neighbourhood) -> str:
    """An image, which an untrusted notebook still shows and in which no script can run."""
    try:
        svg = to_svg(dot.to_dot(view))
    except (LayoutError, ImportError) as error:
        nodes = view.changes.after.program.nodes
        lines = [
            f"{'✗' if name == view.focus else ' '} {show_call(nodes[name])}" for name in view.names
        ]
        return _block("\n".join([str(error), "", *lines]), "grey")
    data = base64.b64encode(svg.encode()).decode()
    alt = escape(f"The graph around {view.focus}")
    style = "max-width:100%;border-radius:6px;margin:0"
    return f'<img alt="{alt}" style="{style}" src="data:image/svg+xml;base64,{data}">'
