"""The one table of statuses. Python, the static views and the widget all use its words."""

from typing import Literal, NamedTuple


class StatusStyle(NamedTuple):
    """The mark, the colour and the meaning of one status."""

    mark: str
    colour: Literal["green", "amber", "red", "grey"]
    meaning: str


STATUSES = {
    "exact": StatusStyle("✓", "green", "same results, bit for bit"),
    "close": StatusStyle("≈", "green", "same results, up to rounding"),
    "lossy": StatusStyle("~", "green", "other results, within its bound on noise"),
    "unchanged": StatusStyle("·", "grey", "changed nothing"),
    "failed": StatusStyle("✗", "red", "brings in an error"),
    "repaired": StatusStyle("!", "amber", "brings in an error that a later pass repairs"),
    "inherits": StatusStyle("↓", "grey", "keeps an earlier error"),
    "unchecked": StatusStyle("?", "amber", "could not be fully checked"),
    "not run": StatusStyle("○", "amber", "could not be run"),
    # Of passes that have no stage: `lowering.pending` and `lowering.disabled`.
    "pending": StatusStyle("○", "grey", "has not been applied yet"),
    "disabled": StatusStyle("–", "grey", "is switched off"),
}
