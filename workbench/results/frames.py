"""How Dynamo cut a program into graphs: where it broke off, and why it compiled again."""

from dataclasses import dataclass, replace
from typing import Literal

# What came of a break or a recompile: another graph, the function running eagerly, or an error.
Effect = Literal["graph", "eager", "raises"]


@dataclass(frozen=True)
class GraphBreak:
    """A line that Dynamo could not trace."""

    function: str
    source: str  # `path:line`.
    reason: str
    effect: Effect = "graph"
    hint: str = ""


@dataclass(frozen=True)
class Recompile:
    """A call that no graph of its function would take."""

    function: str
    source: str  # Where the function begins, or resumes after a break.
    reason: str
    effect: Effect = "graph"
    guard: str = ""
    old: str | None = None
    new: str | None = None
    lowering: int | None = None  # The position of the graph that was then compiled.
    previous: int | None = None  # That of the graph whose guard failed.


@dataclass(frozen=True)
class Listing:
    """The source of a function, with the graphs that were traced from its lines."""

    function: str
    source: str  # Of its first line.
    code: str
    graphs: tuple[tuple[int, int], ...] = ()  # A line's number, and a lowering's position.


@dataclass(frozen=True)
class Frames:
    """The breaks, recompiles and functions of a recording. Positions are those of its lowerings."""

    breaks: tuple[GraphBreak, ...] = ()
    recompiles: tuple[Recompile, ...] = ()
    listings: tuple[Listing, ...] = ()

    @property
    def eager(self) -> list[GraphBreak | Recompile]:
        """The first reason for which each function fell back to eager."""
        events: list[GraphBreak | Recompile] = [*self.recompiles, *self.breaks]
        found = {(e.function, e.source): e for e in reversed(events) if e.effect == "eager"}
        return list(reversed(found.values()))

    def __add__(self, other: "Frames") -> "Frames":
        breaks = tuple(dict.fromkeys([*self.breaks, *other.breaks]))
        return Frames(breaks, self.recompiles + other.recompiles, self.listings + other.listings)

    def moved(self, positions: dict[int, int]) -> "Frames":
        """The frames with their lowerings at new positions. Those not listed have gone."""

        def new(position: int | None) -> int | None:
            return None if position is None else positions.get(position)

        def kept(graphs: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
            return tuple((line, positions[old]) for line, old in graphs if old in positions)

        return Frames(
            self.breaks,
            tuple(
                replace(r, lowering=new(r.lowering), previous=new(r.previous))
                for r in self.recompiles
            ),
            tuple(replace(listing, graphs=kept(listing.graphs)) for listing in self.listings),
        )
