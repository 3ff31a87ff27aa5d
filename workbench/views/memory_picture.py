"""The memory picture, as HTML with inline styles that suits any width and either theme.

A large tensor is drawn with its real addresses, and with the middle of each run left out.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from itertools import groupby, pairwise

_DRAWN_WHOLE, _FIRST_RUNS = 36, 2
_RED, _GREEN = "#e5484d", "#2da44e"
_HUES = ("59,130,246", "234,160,20", "168,85,247", "20,184,166", "236,72,153", "132,170,22")
_INLINE = "display:inline-block;vertical-align:middle;text-align:center;white-space:nowrap"
_GAP = f'<span style="{_INLINE};padding:0 2px;opacity:0.6">…</span>'


@dataclass(frozen=True)
class Walk:
    """Some elements along one dim of the new shape. A step is None where others lie between."""

    dim: int
    elements: list[int]
    steps: list[int | None]
    first_step: int


@dataclass(frozen=True)
class MemoryPicture:
    """A tensor's elements, drawn in storage order, in logical order and along a new dim."""

    count: int
    run_length: int
    address: Callable[[int], int]
    walks: list[Walk]
    intruder: int | None

    def html(self) -> str:
        runs = self.count // self.run_length
        told = f"{runs} runs of {self.run_length}" if runs > 1 else "one run"
        shown = self._shown
        parts = [
            _section("In storage", "element, and its @address", self._storage(shown)),
            _section("In logical order", told, self._logical(shown)),
        ]
        if self.walks:
            lines = "".join(f"<div>{self._walk(walk)}</div>" for walk in self.walks)
            title = f"Along new dim {self.walks[0].dim}"
            parts.append(_section(title, "steps must be equal", lines))
        return "".join(parts)

    @cached_property
    def _shown(self) -> list[int]:
        if self.count <= _DRAWN_WHOLE:
            return list(range(self.count))
        starts = range(0, self.count, self.run_length)[:_FIRST_RUNS]
        ends = {start + offset for start in starts for offset in (0, self.run_length - 1)}
        walked = {element for walk in self.walks for element in walk.elements}
        return sorted(ends | walked | {self.intruder or 0})

    def _cell(self, elements: Sequence[int]) -> str:
        runs = sorted({element // self.run_length for element in self._shown})
        hue = _HUES[runs.index(elements[0] // self.run_length) % len(_HUES)]
        style = (
            f"{_INLINE};min-width:20px;padding:2px 3px;margin:2px 1px;border-radius:3px;"
            f"line-height:1.2;background-color:rgba({hue},0.22);border:1px solid rgb({hue})"
        )
        numbers = ",".join(map(str, elements[:3])) + ("…" if len(elements) > 3 else "")
        address = f'<span style="font-size:10px;opacity:0.8">@{self.address(elements[0])}</span>'
        return f'<span style="{style}"><b>{numbers}</b><br>{address}</span>'

    def _storage(self, shown: list[int]) -> str:
        held: dict[int, list[int]] = defaultdict(list)  # An expanded tensor shares addresses.
        for element in shown:
            held[self.address(element)].append(element)
        addresses = sorted(held)
        return self._cell(held[addresses[0]]) + "".join(
            _gap(a, b) + self._cell(held[b]) for a, b in pairwise(addresses)
        )

    def _logical(self, shown: list[int]) -> str:
        spans, last = [], -1
        for _, run in groupby(shown, lambda element: element // self.run_length):
            cells = []
            for element in run:
                cells.append(_gap(last, element) + self._cell([element]))
                last = element
            space = 10 if self.count <= _DRAWN_WHOLE else 1
            spans.append(f'<span style="display:inline-block;margin-right:{space}px">')
            spans += cells
            if last == shown[-1]:
                spans.append(_gap(last, self.count))
            spans.append("</span>")
        return "".join(spans)

    def _walk(self, walk: Walk) -> str:
        spans = [self._cell(walk.elements[:1])]
        for step, element in zip(walk.steps, walk.elements[1:], strict=True):
            if step is None:
                arrow = _GAP
            else:
                even = step == walk.first_step
                style = f"{_INLINE};padding:0 2px;line-height:1.1;font-size:10px"
                style += "" if even else f";color:{_RED};font-weight:bold"
                arrow = f'<span style="{style}">{step:+}<br>{"→" if even else "✗"}</span>'
            spans.append(f'<span style="{_INLINE}">{arrow}{self._cell([element])}</span>')
        return "".join(spans)


def _gap(left: int, right: int) -> str:
    """An ellipsis, if any number lies between the two."""
    return _GAP if right > left + 1 else ""


def _section(title: str, hint: str, content: str) -> str:
    head = f'<b>{title}</b> <span style="opacity:0.7">· {hint}</span>'
    return f'<div style="margin-top:8px">{head}</div><div style="font-size:11px">{content}</div>'


def framed(possible: bool, headline: str, figure: str, reasons: Sequence[str]) -> str:
    mark = f'<b style="color:{_GREEN if possible else _RED}">{"✓" if possible else "✗"}</b>'
    style = "max-width:800px;margin-bottom:10px;font-size:12px;line-height:1.4"
    words = "".join(f'<div style="margin-top:6px">{escape(line)}</div>' for line in reasons)
    return (
        f'<div class="memory-picture" style="{style}">'
        f"<div>{mark} {escape(headline)}</div>{figure}{words}</div>"
    )
