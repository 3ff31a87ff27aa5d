"""The nodes of a lossy stage, ranked and drawn."""

from html import escape
from typing import Any

import pandas as pd

from workbench.graph.program import Program, op_name
from workbench.results.loss import Loss

_DRAWN = 12
_FAINTEST = 60.0  # Decibels at which a bar vanishes.


def worst_nodes(loss: Loss | None, program: Program) -> pd.DataFrame:
    rows = [
        (
            n.node,
            op_name(program.nodes[n.node]),
            program.place(n.node).module,
            n.output_snr,
            n.own_snr,
            n.snr,
        )
        for n in (loss.nodes if loss else ())
    ]
    return pd.DataFrame(
        rows, columns=["name", "op", "module", "output_snr", "own_snr", "snr"]
    ).set_index("name")


def bars(loss: Loss, program: Program) -> list[dict[str, Any]]:
    """The longer a bar, the more noise the node brings in."""
    traced = {n.node: n.output_snr for n in loss.nodes if n.output_snr is not None}
    ratios = traced or {n.node: n.own_snr for n in loss.nodes}
    return [
        {
            "node": name,
            "module": program.place(name).module,
            "share": round(min(max(1 - ratio / _FAINTEST, 0.01), 1), 3),
            "text": f"{ratio:.1f} dB",
            "over": bool(traced) and ratio < loss.min_snr,  # The bound is on outputs alone.
        }
        for name, ratio in sorted(ratios.items(), key=lambda item: item[1])[:_DRAWN]
    ]


def caption(loss: Loss) -> str:
    traced = any(each.output_snr is not None for each in loss.nodes)
    figure = (
        "what the output keeps with that node's noise alone"
        if traced
        else "what that node's result keeps when its inputs are the old ones"
    )
    return f"Here {loss}. A longer bar is more noise. Its figure is {figure}."


def loss_html(loss: Loss, program: Program) -> str:
    cell = '<td style="text-align:left;padding:2px 10px;white-space:nowrap">{}</td>'
    rows = []
    for bar in bars(loss, program):
        colour, mark = ("#e5484d", " ✗") if bar["over"] else ("#c98a00", "")
        style = f"display:inline-block;height:10px;width:{240 * bar['share']:.0f}px"
        drawn = f'<span style="{style};background:{colour}"></span> {bar["text"]}{mark}'
        parts = escape(bar["node"]), escape(bar["module"]), drawn
        rows.append(f"<tr>{''.join(map(cell.format, parts))}</tr>")
    return f'<p>{escape(caption(loss))}</p><table style="margin:0">{"".join(rows)}</table>'
