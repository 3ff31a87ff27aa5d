"""Another legal input than the example."""

from dataclasses import dataclass, field
from typing import Any, Literal

Family = Literal["size", "layout", "values", "state", "given", "call"]


@dataclass(frozen=True)
class Probe:
    """Another legal input. `model(*probe.args, **probe.kwargs)` is the call."""

    description: str  # How it differs from the example.
    family: Family
    args: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    kwargs: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    values: tuple[Any, ...] = field(default=(), compare=False, repr=False)  # Never written to.
    call: int | None = None  # Its position in a sequence of calls.

    @property
    def calls(self) -> int:
        """How often the model is called. The last call is the one that is judged."""
        return 2 if self.family == "state" else 1
