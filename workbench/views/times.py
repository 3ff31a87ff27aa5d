"""The time of nodes and stages, and where a change of graph loses or gains it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import pandas as pd

from workbench.errors import short_path
from workbench.graph.program import Program, op_name
from workbench.lineage.changes import Changes

if TYPE_CHECKING:
    from workbench.views.diff import Rewrite

Seconds = Mapping[str, float]  # By a node's full name.


def seconds_text(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} µs"


def node_times(program: Program, seconds: Seconds) -> pd.DataFrame:
    rows = []
    for name in sorted(seconds, key=seconds.__getitem__, reverse=True):
        body, local = program.find(name)
        place = body.place(local)
        source = short_path(place.source) if place.source else None
        rows.append((name, op_name(body.nodes[local]), seconds[name], place.module, source))
    return pd.DataFrame(rows, columns=["name", "op", "seconds", "module", "source"]).set_index(
        "name"
    )


def edit_times(
    changes: Changes, edits: Iterable[list["Rewrite"]], before: Seconds, after: Seconds
) -> pd.DataFrame:
    """A row for each edit, and one for each operator of the nodes that no edit touches."""
    old, new = changes.before.program, changes.after.program
    # A node that calls a body has the body's time in its own.
    olds = {name: before[name] for name in old.nodes if name in before}
    news = {name: after[name] for name in new.nodes if name in after}
    rows = []
    for group in (group for group in edits if not group[0].prefix):
        parts = [part for rewrite in group for part in rewrite.parts]
        was = [p.node if p.change == "removed" else p.origin for p in parts if p.change != "added"]
        now = [part.node for part in parts if part.change != "removed"]
        times = sum(olds.pop(n or "", 0.0) for n in was), sum(news.pop(n, 0.0) for n in now)
        rows.append((group[0].describe(), len(group), group[0].site, *times))
    untouched = defaultdict[str, list[str]](list)
    for name in news:
        untouched[op_name(new.nodes[name])].append(name)
    for operator, names in untouched.items():
        earlier = {name: olds.get(changes.lineage.same.get(name, ""), 0.0) for name in names}
        site = max(names, key=lambda name: news[name] - earlier[name])
        times = sum(earlier.values()), sum(map(news.__getitem__, names))
        rows.append((f"{operator}, unchanged", len(names), site, *times))
    table = pd.DataFrame(rows, columns=["edit", "count", "site", "before", "after"])
    table = table.assign(change=table["after"] - table["before"])
    return table.sort_values("change", ascending=False, ignore_index=True)


def time_note(
    seconds: float, before: float | None = None, edits: pd.DataFrame | None = None
) -> str:
    note = f"the nodes take {seconds_text(seconds)}"
    if before is None or edits is None:
        return note
    note += f", and took {seconds_text(before)}"
    if seconds > before and len(edits):
        worst = edits.iloc[0]
        lost = seconds_text(worst["change"])
        note += f"; the most is lost at `{worst['site']}`, {lost}: {worst['edit']}"
    return note
