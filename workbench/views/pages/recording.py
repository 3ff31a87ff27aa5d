"""Text and HTML for the several lowerings of a recording."""

import base64
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from workbench.paths import shared_data, writing_errors
from workbench.results.finding import Finding
from workbench.results.frames import Frames
from workbench.results.reasons import Reason
from workbench.results.stage import Outcome
from workbench.views.frames import report_lines, source_html
from workbench.views.pages import html_file
from workbench.views.text import idle_lines

_MARKS = {"error": ("✗", "#e5484d"), "incomplete": ("?", "#c98a00"), "ok": ("✓", "#2da44e")}
_CELL = "text-align:left;padding:2px 10px"
_MOST_CLEAN_REPORTS = 6
# A frame is filled when it is first opened, and takes this page's policy with it.
_PAGE = """\
<title>{title}</title>
<body style="margin:16px;font:14px system-ui,sans-serif">
<pre style="white-space:pre-wrap">{closing}</pre>
{source}
{sections}
<script>
for (const section of document.querySelectorAll("details[id]")) {{
  const frame = section.querySelector("iframe");
  const fill = () => {{
    if (!section.open || frame.srcdoc) return;
    const bytes = Uint8Array.from(atob(frame.dataset.page), (c) => c.charCodeAt(0));
    frame.srcdoc = new TextDecoder().decode(bytes);
  }};
  section.addEventListener("toggle", fill);
  fill();
}}
for (const chip of document.querySelectorAll("[data-position]")) {{
  chip.onclick = () => void (document.querySelector(chip.hash).open = true);
}}
</script>
</html>
"""
_SECTION = """<details id="lowering-{position}"{open}><summary style="padding:4px;cursor:pointer">
<span style="color:{colour}">{mark}</span> <b>{title}</b>: {line}</summary>
<iframe title="{title}" style="width:100%;height:88vh;border:0" data-page="{page}"></iframe>
</details>"""


@dataclass(frozen=True)
class LoweringRow:
    """One lowering of a recording."""

    title: str
    outcome: Outcome
    stages: int
    finding: Finding | None
    report: str
    has_verdict: bool  # That of the whole recording.
    passes: Sequence[tuple[str, bool]]  # The user's own, each with whether it changed the graph.

    @classmethod
    def of(cls, title: str, lowering: Any, has_verdict: bool) -> "LoweringRow":
        finding = lowering.verdict or next(iter(lowering.findings), None)
        facts = lowering.outcome, len(lowering), finding, repr(lowering), has_verdict
        return cls(title, *facts, lowering._users_passes())

    @property
    def line(self) -> str:
        return self.finding.headline if self.finding else self.report.splitlines()[-1]


@dataclass(frozen=True)
class Overview:
    """A recording as it is shown."""

    rows: Sequence[LoweringRow]
    notes: Sequence[str]
    unchecked: Sequence[Reason]
    outcome: Outcome
    calls: tuple[int, int]  # Of compiled functions: those checked, and all.
    frames: Frames = field(default_factory=Frames)

    @property
    def source(self) -> str:
        """HTML of the compiled functions, if they have graph breaks or recompiles."""
        return source_html(self.frames, [row.title for row in self.rows])

    @property
    def opening(self) -> int:
        """The position of the lowering to show first."""
        ranks = [(not row.has_verdict, not row.finding, row.outcome == "ok") for row in self.rows]
        return ranks.index(min(ranks))

    def closing(self, with_index: bool = True) -> list[str]:
        lines = [f"note: {note}" for note in (*self.notes, *self.unchecked)]
        lines += report_lines(self.frames)
        passes = [each for row in self.rows for each in row.passes]
        lines += idle_lines([name for name, _ in passes if (name, True) not in passes])
        count = f"{len(self.rows)} lowering{'s' * (len(self.rows) != 1)}"
        checked, made = self.calls
        calls = f", checking {checked} of {made} calls" if made > 1 else ""
        if eager := self.frames.eager:
            who = f"{len(eager)} functions" if eager[1:] else f"`{eager[0].function}`"
            calls += f"; {who} fell back to eager"
        for index, row in enumerate(self.rows):
            if row.has_verdict and row.finding:
                title = f"[{index}] {row.title}" if with_index else row.title
                where = f"`{row.finding.stage}` ({row.finding.kind}) in {title}"
                return [*lines, f"verdict: {where}, of {count}{calls}"]
        if self.outcome == "ok":
            return [*lines, f"ok: no error in {count} on these inputs{calls}"]
        if not self.rows:
            return [*lines, "incomplete: there is no lowering"]
        gaps = sum(row.outcome != "ok" for row in self.rows)
        left = f"{gaps} not fully checked" if gaps else "other work not checked"
        return [*lines, f"incomplete: no error found in {count}, with {left}{calls}"]

    def text(self) -> str:
        """Every diagnostic. Where many lowerings are clean, they are only counted."""
        clean = [row for row in self.rows if row.outcome == "ok" and not row.finding]
        hidden = clean if len(clean) > _MOST_CLEAN_REPORTS else []
        parts = [f"== {row.title} ==\n{row.report}" for row in self.rows if row not in hidden]
        if hidden:
            parts.append(f"== {len(hidden)} lowerings without a finding or a gap ==")
        return "\n\n".join([*parts, "\n".join(self.closing())])

    def summary(self) -> str:
        lines = (f"[{i}] {row.title}: {row.line}" for i, row in enumerate(self.rows))
        return "\n".join([*lines, *self.closing()])

    def html(self) -> str:
        rows = []
        for index, row in enumerate(self.rows):
            mark, colour = _MARKS[row.outcome]
            cells = [f"[{index}]", row.title, f"{row.stages} stages", row.line]
            tags = [f'<td style="{_CELL}">{escape(cell)}</td>' for cell in cells]
            tags.insert(1, f'<td style="{_CELL};color:{colour}">{mark}</td>')
            rows.append(f"<tr>{''.join(tags)}</tr>")
        style = "white-space:pre-wrap;margin:8px 0;padding:6px 12px;border-left:4px solid "
        style += _MARKS[self.outcome][1]
        closing = f'<pre style="{style}">{escape(chr(10).join(self.closing()))}</pre>'
        table = f'<table style="margin:0;table-layout:auto">{"".join(rows)}</table>'
        content = table + closing + self.source
        return f'<div class="aten-workbench tex2jax_ignore mathjax_ignore">{content}</div>'

    def write(self, path: object, writers: Sequence[Callable[[Path], Path]]) -> Path:
        """`writers` has the `to_html` of each lowering."""
        target = html_file.require_writable(path)
        with writing_errors(target), tempfile.TemporaryDirectory() as folder:
            pages = [write(Path(folder, "page.html")).read_bytes() for write in writers]
        sections = (
            _SECTION.format(
                position=index,
                open=" open" if index == self.opening else "",
                mark=_MARKS[row.outcome][0],
                colour=_MARKS[row.outcome][1],
                title=escape(shared_data(row.title)),
                line=escape(shared_data(row.line)),
                page=base64.b64encode(page).decode(),
            )
            for index, (row, page) in enumerate(zip(self.rows, pages, strict=False))
        )
        closing = shared_data(self.closing())
        content = _PAGE.format(
            title=escape(closing[-1].replace("`", "")),
            closing=escape("\n".join(closing)),
            source=shared_data(self.source),
            sections="\n".join(sections),
        )
        return html_file.write_page(target, content)
