"""The edits that a pass made to a graph, each with the line of the pass that made it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

EditKind = Literal["create", "change", "rewire", "erase"]


@dataclass(frozen=True)
class PassLine:
    """A line in the source of a pass."""

    path: str
    number: int
    code: str

    @property
    def source(self) -> str:
        return f"{self.path}:{self.number}"


@dataclass(frozen=True)
class Edit:
    """One call that edited a graph. A node that the result lacks has an old name only."""

    kind: EditKind
    line: PassLine
    new: str | None = None  # The node's name in the later graph.
    old: str | None = None  # In the earlier graph, the node itself or the one that it replaced.
    bypassed: str | None = None  # Of a rewire, the earlier node that is no longer read.


class EditIndex:
    """The edits of one graph by node. Each answer is a position in the order of the edits."""

    def __init__(self, edits: Iterable[Edit]) -> None:
        self.edits = tuple(edits)
        self._last: dict[tuple[str, EditKind, str], int] = {}
        for position, edit in enumerate(self.edits):
            names = {"new": edit.new, "old": None if edit.new else edit.old}
            for side, name in (names | {"bypassed": edit.bypassed}).items():
                # A retrace makes a node again, after the line that decided on it.
                is_remade = edit.kind == "create" and ("new", "create", name) in self._last
                if name is not None and not (side == "new" and is_remade):
                    self._last[side, edit.kind, name] = position

    def _latest(self, side: str, kinds: Iterable[EditKind], names: Iterable[str]) -> int | None:
        found = (self._last.get((side, kind, name)) for name in names for kind in kinds)
        return max((position for position in found if position is not None), default=None)

    def shaping(self, name: str, ancestors: Iterable[str], is_rewired: bool) -> int | None:
        """The edit that gave a node its call. A retrace that only copies it comes last."""
        olds, kinds = list(ancestors), ("change", "rewire") if is_rewired else ("change",)
        return _first(
            self._latest("new", kinds, [name]),  # type: ignore[arg-type]
            self._latest("old", (*kinds, "create"), olds),
            self._latest("new", ["create"], [name]),
        )

    def removing(self, old: str) -> int | None:
        """The edit that took a node's readers away, or else the one that erased it."""
        return _first(
            self._latest("bypassed", ["rewire", "change"], [old]),
            self._latest("old", ["erase"], [old]),
        )


def _first(*positions: int | None) -> int | None:
    return next((position for position in positions if position is not None), None)
