"""A diagnostic, as data."""

import hashlib
import textwrap
from dataclasses import dataclass, field
from typing import Literal

from workbench.errors import Raised, short_path
from workbench.graph.run import Slot
from workbench.results.probe import Probe

Kind = Literal[
    "pass_raised",
    "malformed",
    "crash",
    "shape",
    "dtype",
    "nonfinite",
    "values",
    "layout",
    "aliasing",
    "mutation",
    "gradient",
    "stale_meta",
    "check",
]
Severity = Literal["error", "warning"]

_VERBS = {
    "pass_raised": "raises at",
    "gradient": "breaks the gradient at",
    "check": "brings in",
    "stale_meta": "leaves stale metadata on",
}
_MOST_SITES = 48


@dataclass(frozen=True)
class Finding:
    """One fault: its symptom, the stage and node that bring it in, and why."""

    kind: Kind
    cause: str
    severity: Severity = "error"
    stage: str = ""
    stage_index: int = 0
    node: str | None = None
    op: str | None = None
    sites: tuple[str, ...] = ()
    source: str | None = None
    source_code: str = ""
    module: str = ""
    help: str = ""
    related: tuple[str, ...] = ()  # Other nodes of this stage that the cause names.
    removed: tuple[str, ...] = ()  # Nodes of the stage before that the cause names.
    repaired_by: str | None = None
    slots: frozenset[Slot] = frozenset()  # Where it shows.
    by_rounding: bool = False  # The pass only rounds differently, and a later step magnifies that.
    probe: Probe | None = None  # The input that shows it, where the example does not.
    op_name: str | None = field(default=None, compare=False)  # `op` as people write it.
    title: str = ""  # The headline, where no pass is to blame.
    detail: str = ""  # Which of its kind: an exception's type, a graph's defect or a stale aspect.
    raised: Raised | None = field(default=None, compare=False)  # Behind a crash or a failed pass.
    call: int | None = None  # The position of the first call that shows it.
    ranks: tuple[int, ...] = ()  # Those that show it.
    pass_source: str | None = field(default=None, compare=False)  # `path:line` of the faulty edit.
    pass_code: str = field(default="", compare=False)
    is_lasting: bool = False  # The model's error went missing, which no later stage repairs.

    @property
    def id(self) -> str:
        """A name for the fault that outlasts new wording, a repair and a rerun."""
        facts = self.stage, self.kind, self.node, self.detail, self.probe and self.probe.description
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]

    @property
    def is_hidden(self) -> bool:
        """Whether a forward run on the example shows nothing of it."""
        return self.probe is not None or self.kind == "gradient"

    @property
    def is_models_own(self) -> bool:
        """Whether it is a NaN or an infinity that the model gives before any pass."""
        return (self.kind, self.detail) == ("nonfinite", "origin")

    @property
    def is_of_behaviour(self) -> bool:
        """False where the graph still computes what it should."""
        return self.kind not in ("stale_meta", "check")

    @property
    def headline(self) -> str:
        """One line that names the stage, the node and the symptom."""
        if self.title:
            return self.title
        who = f"pass {self.stage_index} `{self.stage}`" if self.stage_index else "`trace`"
        if self.node is None:
            return f"{who} {'raises' if self.kind == 'pass_raised' else 'breaks the graph'}"
        op = "" if self.op == self.node else f" ({self.op_name or self.op})"
        more = f", and {len(self.sites) - 1} more like it" if len(self.sites) > 1 else ""
        verb = 'leaves no meta["val"] on' if self._lacks_meta else _VERBS.get(self.kind, "breaks")
        return f"{who} {verb} `{self.node}`{op}{more}"

    @property
    def _lacks_meta(self) -> bool:
        return (self.kind, self.detail) == ("stale_meta", "missing")

    def __str__(self) -> str:
        if self._lacks_meta:  # Most passes that add nodes get this, and it must not bury an error.
            return f"{self.severity}[{self.kind}]: {self.headline}"
        lines = self.cause.splitlines()
        if self.pass_source and self.kind != "pass_raised":  # Its cause has the line already.
            lines += [f"edited at {short_path(self.pass_source)}"]
            lines += [f"  {self.pass_code}"] if self.pass_code else []
        place = [f"at {short_path(self.source)}"] if self.source else []
        place += [f"in {self.module}"] if self.module else []
        lines += [", ".join(place)] if place else []
        lines += [f"  {self.source_code}"] if self.source_code else []
        if len(self.sites) > 1:
            listing = ", ".join(self.sites[:_MOST_SITES])
            if len(self.sites) > _MOST_SITES:
                listing += f" and {len(self.sites) - _MOST_SITES} more"
            lines += textwrap.wrap(f"sites: {listing}", 96, subsequent_indent=" " * 7)
        lines += [f"help: {self.help}"] if self.help else []
        return "\n  ".join([f"{self.severity}[{self.kind}]: {self.headline}", *lines])

    __repr__ = __str__
