"""Counterexamples in a notebook: the verdict, and one workbench with a chooser."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from workbench.api.entry import debug
from workbench.api.objects.recording import Recording
from workbench.investigate.repro.repro import Repro
from workbench.results.stage import Outcome
from workbench.views.notebook import verdict_html
from workbench.views.pages.recording import Overview


@dataclass(frozen=True)
class _Overview(Overview):
    """An overview whose closing lines are the search's, with the verdict last."""

    @property
    def opening(self) -> int:
        return 0

    def closing(self, with_index: bool = True) -> list[str]:
        return list(self.notes)

    def html(self) -> str:
        lines = (f"<li>{escape(row.line)}</li>" for row in self.rows)
        listed = f'<ol start="0">{"".join(lines)}</ol>' if len(self.rows) > 1 else ""
        return verdict_html("\n".join(reversed(self.notes)), self.outcome) + listed


class Counterexamples(Recording):
    """A lowering for each repro, under the verdict of the search that found them."""

    def __init__(
        self, repros: Sequence[Repro], outcome: Outcome, lines: Sequence[str], text: str
    ) -> None:
        """`lines` start with the verdict. `text` is for where there is no HTML."""
        titled = ((repro.headline, debug(repro, progress=False)) for repro in repros)
        super().__init__(titled, reversed(lines))
        self._outcome, self._text = outcome, text

    def _overview(self) -> Overview:
        return _Overview(super()._overview().rows, self.notes, (), self._outcome, self.calls)

    def __repr__(self) -> str:
        return self._text
