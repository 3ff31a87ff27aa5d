"""The nodes of a lossy stage, ranked and drawn."""

import math
from html import escape
from typing import Any

import pandas as pd

from workbench.core.loss import Loss
from workbench.core.program import Program, op_name

_DRAWN = 12
_FAINTEST = 60.0  # Decibels at which a bar vanishes.


def worst_nodes(loss: Loss | None, program: Program) -> pd.DataFrame:
    rows = [
        (n.node, op_name(program.nodes[n.node]), program.place(n.node).module, n.own_snr, n.snr)
        for n in (loss.nodes if loss else ())
    ]
    return pd.DataFrame(rows, columns=["name", "op", "module", "own_snr", "snr"]).set_index("name")


def bars(loss: Loss, program: Program) -> list[dict[str, Any]]:
    """The longer a bar, the more noise the node brings in."""
    return [
        {
            "node": each.node,
            "module": program.place(each.node).module,
            "share": round(min(max(1 - each.own_snr / _FAINTEST, 0.01), 1), 3),
            "text": f"{each.own_snr:.1f} dB" if math.isfinite(each.own_snr) else "no signal",
            "over": each.own_snr < loss.min_snr,
        }
        for each in loss.nodes[:_DRAWN]
    ]


def loss_html(loss: Loss, program: Program) -> str:
    cell = '<td style="text-align:left;padding:2px 10px;white-space:nowrap">{}</td>'
    rows = []
    for bar in bars(loss, program):
        colour, mark = ("#e5484d", " ✗") if bar["over"] else ("#c98a00", "")
        style = f"display:inline-block;height:10px;width:{240 * bar['share']:.0f}px"
        drawn = f'<span style="{style};background:{colour}"></span> {bar["text"]}{mark}'
        parts = escape(bar["node"]), escape(bar["module"]), drawn
        rows.append(f"<tr>{''.join(map(cell.format, parts))}</tr>")
    caption = f"The noisiest of {len(loss.nodes)} nodes, each on the old inputs; {loss}."
    return f'<p>{escape(caption)}</p><table style="margin:0">{"".join(rows)}</table>'
