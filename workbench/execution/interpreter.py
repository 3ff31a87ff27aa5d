"""The one loop over a graph's nodes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Self

from workbench.graph.program import Program

_ON_NODE = ContextVar[Callable[[], None]]("on_node", default=lambda: None)


@contextlib.contextmanager
def reporting_nodes(tick: Callable[[], None]) -> Iterator[None]:
    """Call `tick` after every node of every run, as a progress bar needs."""
    token = _ON_NODE.set(tick)
    try:
        yield
    finally:
        _ON_NODE.reset(token)


class Interpreter:
    """A walk through a graph. Subclasses say how a node is evaluated, and hold the values."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def evaluate(self, name: str) -> None:
        raise NotImplementedError

    def release(self, name: str) -> None:
        raise NotImplementedError

    def run(
        self, hook: Callable[[Self, str], None] | None = None, names: Iterable[str] | None = None
    ) -> Self:
        """Evaluate these nodes, or all, and free each value after its last use.

        `hook` is called after each node, and may put another value in its place.
        """
        calls, tick = self.program.calls, _ON_NODE.get()
        names = list(self.program.nodes if names is None else names)
        last_use = {source: name for name in names for source in calls[name].inputs}
        kept = set(names[-1:])
        if self.program.output in names:
            kept.update(calls[self.program.output].inputs)
        for name in names:
            self.evaluate(name)
            if hook:
                hook(self, name)
            for used in (name, *calls[name].inputs):
                if last_use.get(used, name) == name and used not in kept:
                    self.release(used)
            tick()
        return self
