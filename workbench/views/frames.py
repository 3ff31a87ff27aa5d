"""Graph breaks and recompiles as tables, as lines of the report, and marked in their source."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields
from html import escape
from typing import Any

import pandas as pd

from workbench.errors import short_path
from workbench.results.frames import Frames, GraphBreak, Listing, Recompile

_MOST_LINES, _LONGEST_REASON = 3, 160
_MOST_OPEN, _MOST_CHIPS, _CONTEXT = 4, 4, 2
_CELL = "text-align:left;padding:0 8px;vertical-align:top;border:0"
_ROW = (
    f'<tr style="background:none"><td style="{_CELL};white-space:nowrap">{{}}</td>'
    f'<td style="{_CELL};opacity:0.6">{{}}</td><td style="{_CELL};width:100%">{{}}</td></tr>'
)
_GAP = _ROW.format("", "⋮", "")
_CODE = "font:12px/20px ui-monospace,Menlo,Consolas,monospace"
_MARK_COLOURS = {"graph": "#c98a00", "eager": "#e5484d", "raises": "#e5484d"}
_EFFECTS = {"graph": "", "eager": ", so it runs eagerly", "raises": ", which raises"}


def breaks_table(frames: Frames) -> pd.DataFrame:
    return _table(frames.breaks, GraphBreak)


def recompiles_table(frames: Frames) -> pd.DataFrame:
    return _table(frames.recompiles, Recompile).astype({"lowering": "Int64", "previous": "Int64"})


def _table(rows: Sequence[Any], kind: type) -> pd.DataFrame:
    columns = [each.name for each in fields(kind)]
    return pd.DataFrame(list(map(asdict, rows)), columns=columns, dtype=object)


def report_lines(frames: Frames) -> list[str]:
    told = [f"note: {_place(e)} fell back to eager: {_brief(e.reason)}" for e in frames.eager]
    lines = _at_most(told, "functions fell back to eager", "recording.breaks and .recompiles")
    breaks = [each for each in frames.breaks if each.effect != "eager"]
    told = [f"note: graph break in {_place(each)}: {_brief(each.reason)}" for each in breaks]
    lines += _at_most(told, "graph breaks", "recording.breaks")
    again = [each for each in frames.recompiles if each.effect == "graph"]
    last, told = {_place(each): each for each in again}, []
    for place, count in Counter(map(_place, again)).most_common():
        times = "once" if count == 1 else f"{count} times, the last"
        told.append(f"note: {place} was recompiled {times} for: {_brief(last[place].reason)}")
    return lines + _at_most(told, "functions that were recompiled", "recording.recompiles")


def _place(event: GraphBreak | Recompile) -> str:
    return f"`{event.function}` at {short_path(event.source)}"


def _brief(reason: str) -> str:
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[: _LONGEST_REASON - 1]}…"


def _at_most(lines: list[str], what: str, table: str) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines if more < 2 else [*lines[:_MOST_LINES], f"note: {more} more {what}; see {table}"]


def source_html(frames: Frames, titles: Sequence[str]) -> str:
    """Each function with its lines' graphs beside them, and its breaks and recompiles below them.

    Those with a break come first. It is empty for a program that Dynamo took in one piece.
    """
    marks = defaultdict[str, list[str]](list)
    for each in frames.breaks:
        words = f"✂ graph break{_EFFECTS[each.effect]}: {each.reason}"
        marks[each.source].append(_mark(words, each.effect, each.hint))
    for again in frames.recompiles:
        chip = "" if again.lowering is None else _chip(again.lowering, titles)
        words = f"↻ recompile{_EFFECTS[again.effect]}: {again.reason} "
        marks[again.source].append(_mark(words, again.effect, after=chip))
    if not marks:
        return ""
    broken = {each.source for each in (*frames.breaks, *frames.eager)}
    listings = sorted(frames.listings, key=lambda each: broken.isdisjoint(_lines(each)))
    sections = [
        _listing(each, marks, titles, index < _MOST_OPEN) for index, each in enumerate(listings)
    ]
    sections += [f"<p><b>{escape(short_path(s))}</b></p>{''.join(m)}" for s, m in marks.items()]
    return f'<div class="wb-source" style="overflow:auto;margin:8px">{"".join(sections)}</div>'


def _lines(listing: Listing) -> dict[str, tuple[int, str]]:
    """By its source, the number and text of each line."""
    path, _, start = listing.source.rpartition(":")
    return {
        f"{path}:{n}": (n, line) for n, line in enumerate(listing.code.splitlines(), int(start))
    }


def _listing(
    listing: Listing, marks: dict[str, list[str]], titles: Sequence[str], is_open: bool
) -> str:
    """A function's lines near its marks and graphs. The marks shown are taken out of `marks`."""
    lines, rows = _lines(listing), list[str]()
    marked = {number for source, (number, _) in lines.items() if source in marks}
    marked |= {number for number, _ in listing.graphs}
    for source, (number, line) in lines.items():
        if rows and marked.isdisjoint(range(number - _CONTEXT, number + _CONTEXT + 1)):
            if rows[-1] != _GAP:
                rows.append(_GAP)
            continue
        graphs = [position for at, position in listing.graphs if at == number]
        chips = "".join(_chip(position, titles) for position in graphs[:_MOST_CHIPS])
        if len(graphs) > _MOST_CHIPS:
            chips += f"+{len(graphs) - _MOST_CHIPS}"
        shade = _colour(graphs[0], 0.12) if graphs else "none"
        code = f'<div style="white-space:pre-wrap;background:{shade}">{escape(line)}</div>'
        rows.append(_ROW.format(chips, number, code + "".join(marks.pop(source, ()))))
    head = f"<b>{escape(listing.function)}</b> · {escape(short_path(listing.source))}"
    style = f"{_CODE};margin:0 0 8px;border-collapse:collapse;table-layout:auto"
    table = f'<table style="{style}">{"".join(rows)}</table>'
    return f"<details{' open' if is_open else ''}><summary>{head}</summary>{table}</details>"


def _colour(position: int, opacity: float) -> str:
    return f"hsl({(200 + position * 137.5) % 360:.0f} 75% 50% / {opacity})"


def _chip(position: int, titles: Sequence[str]) -> str:
    style = f"background:{_colour(position, 0.35)};color:inherit;text-decoration:none"
    style += ";padding:1px 5px;margin-right:3px;border-radius:4px;white-space:nowrap"
    label, title = " ".join(titles[position].split()[:2]).rstrip(","), titles[position]
    link = f'href="#lowering-{position}" data-position="{position}" title="{escape(title)}"'
    return f'<a {link} style="{style}">{escape(label)}</a>'


def _mark(words: str, effect: str, hint: str = "", after: str = "") -> str:
    style = f"border-left:3px solid {_MARK_COLOURS[effect]};padding-left:8px;margin:2px 0"
    help_ = f'<br><span style="opacity:0.7">{escape(hint)}</span>' if hint else ""
    return (
        f'<div style="{style};font-family:system-ui,sans-serif">{escape(words)}{after}{help_}</div>'
    )
