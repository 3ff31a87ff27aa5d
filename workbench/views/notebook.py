"""What a notebook shows for a lowering: the diagnostic, the stages and the failing neighbourhood."""

import base64
from collections.abc import Sequence
from html import escape

from workbench.compare.changes import show_call
from workbench.core.record import StageRecord, Status, status_of, verdict_of
from workbench.views import dot, text
from workbench.views.diff import Diff
from workbench.views.layout import LayoutError, to_svg

_RED, _GREEN, _AMBER, _GREY = "#e5484d", "#2da44e", "#c98a00", "#888"
_MARKS: dict[Status, tuple[str, str]] = {
    "failed": ("✗", _RED),
    "repaired": ("!", _AMBER),
    "inherits": ("↓", _GREY),
    "not run": ("○", _AMBER),
    "unchecked": ("?", _AMBER),
    "unchanged": ("·", _GREY),
    "exact": ("✓", _GREEN),
    "close": ("≈", _GREEN),
}
_CELL = 'style="text-align:left;padding:2px 10px;white-space:nowrap'


def lowering_html(
    records: Sequence[StageRecord], diffs: Sequence[Diff], pending: Sequence[str]
) -> str:
    blocks = [
        _block(str(finding), _RED if finding.severity == "error" else _AMBER)
        for finding in text.ordered_findings(records)
    ]
    closing = _block("\n".join(text.closing_lines(records, pending)), _GREY)
    verdict = verdict_of(records[-1].faults)
    view = verdict and dot.around_finding(diffs[verdict.stage_index].changes, verdict)
    panels = _stage_table(records, diffs) + (_picture(view) if view else "")
    row = f'<div style="display:flex;flex-wrap:wrap;gap:24px;align-items:flex-start">{panels}</div>'
    return f'<div class="aten-workbench tex2jax_ignore">{"".join(blocks[:1])}{row}{"".join(blocks[1:])}{closing}</div>'


def _block(content: str, colour: str) -> str:
    head, _, rest = content.partition("\n")
    body = f"<b>{escape(head)}</b>\n{escape(rest)}" if colour != _GREY else escape(content)
    style = f"white-space:pre-wrap;margin:8px 0;padding:6px 12px;line-height:1.45;border-left:4px solid {colour}"
    return f'<pre style="{style}">{body}</pre>'


def _stage_table(records: Sequence[StageRecord], diffs: Sequence[Diff]) -> str:
    rows = [
        "".join(f'<th {_CELL}">{title}</th>' for title in ("", "stage", "status", "nodes", "drift"))
    ]
    for record, diff in zip(records, diffs, strict=True):
        status = status_of(record, records[-1].faults)
        mark, colour = _MARKS[status]
        nodes = diff.counts if record.index else str(len(record.program.nodes))
        drift = "" if record.drift is None else f"{record.drift:.1e}" if record.drift else "0"
        cells = [
            f'<td {_CELL}">{escape(cell)}</td>'
            for cell in (str(record.index), record.name, nodes, drift)
        ]
        cells.insert(2, f'<td {_CELL};color:{colour}">{mark} {status}</td>')
        rows.append("".join(cells))
    return f'<table style="margin:0;table-layout:auto">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


def _picture(view: dot.Neighbourhood) -> str:
    """An image, which an untrusted notebook still shows and in which no script can run."""
    try:
        svg = to_svg(dot.to_dot(view))
    except (LayoutError, ImportError) as error:
        nodes = view.changes.after.program.nodes
        lines = [
            f"{'✗' if name == view.focus else ' '} {show_call(nodes[name])}" for name in view.names
        ]
        return _block("\n".join([str(error), "", *lines]), _GREY)
    data = base64.b64encode(svg.encode()).decode()
    alt = escape(f"The graph around {view.focus}")
    return f'<img alt="{alt}" style="max-width:100%;border-radius:6px;margin:0" src="data:image/svg+xml;base64,{data}">'
