"""How a partitioner cut a graph: the part that took each operator, or why none did."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assignment:
    """One operator of the graph. Without a part it is a fallback, and has a reason."""

    node: str  # Its full name.
    op: str
    part: str | None = None
    reason: str = ""
    source: str | None = None
    module: str = ""
    flops: int | None = None
    size: int = 0  # The bytes that it allocates.


@dataclass(frozen=True)
class Partitioning:
    """The work of one partitioner on one graph."""

    partitioner: str
    nodes: tuple[Assignment, ...]
    stage: int = 0  # The position of the stage that has the graph.

    @property
    def fallbacks(self) -> list[Assignment]:
        """The operators in no part, the costliest first: by FLOPs, and then by bytes written."""
        left = (each for each in self.nodes if each.part is None)
        return sorted(left, key=lambda each: (-(each.flops or 0), -each.size))

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(each.part for each in self.nodes if each.part is not None))

    @property
    def flops(self) -> int:
        return sum(each.flops or 0 for each in self.nodes)

    @property
    def delegated_share(self) -> float | None:
        """The share of the FLOPs that parts took. None if there are none, or some are unknown."""
        if not self.flops or any(each.flops is None for each in self.nodes):
            return None
        return 1 - sum(each.flops or 0 for each in self.fallbacks) / self.flops
