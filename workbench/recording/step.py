"""Steps: what calling a pass, watching a compiler or tracing a model leaves for the judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from workbench.errors import Raised
from workbench.execution.randomness import SEED, RandomState
from workbench.graph.lineage import Evidence, Lineage, inherit_places, lineage_between
from workbench.graph.matching import match
from workbench.graph.program import Program
from workbench.graph.run import Run, Slot
from workbench.results.finding import Finding, Kind
from workbench.results.reasons import Reason


@dataclass(frozen=True)
class Policy:
    """The terms on which a step is judged."""

    is_builtin: bool = False  # Torch's own work, whose metadata later passes start from.
    is_repeatable: bool = True  # False for work that was watched inside a compiler.
    min_snr: float | None = None  # In decibels, for a step that is declared lossy.
    excused: tuple[Kind, ...] = ()  # Differences that the compiler makes good outside the graph.


@dataclass(frozen=True)
class PassError:
    """An exception from a pass, and the node that it was working on."""

    raised: Raised
    node: str | None = None
    is_own: bool = False  # It also raises on the last graph that was sound.
    hint: str = ""


@dataclass(frozen=True)
class CompiledCall:
    """The result of compiling a graph and calling it once."""

    outputs: tuple[Any, ...] = ()
    state: Mapping[Slot, Any] = field(default_factory=dict)  # Inputs and attributes afterwards.
    error: Raised | None = None
    compiled: bool = True
    kernels: tuple[tuple[str, str], ...] = ()  # The name and source of each that was generated.

    @property
    def failure(self) -> tuple[bool, str] | None:
        """Equal for calls that raise in the same way, and None if nothing raised."""
        return None if self.error is None else (self.compiled, self.error.type_name)


@dataclass(frozen=True)
class Compiler:
    """A backend's function, and what the real compile of the whole graph gave, if it was seen."""

    function: Callable[..., Any] | None  # None where subgraphs cannot be compiled alike.
    seen: CompiledCall | None = None


@dataclass(frozen=True)
class Invocation:
    """The user's call of the compiler that made some steps, for a repro to make it again."""

    compiler: Literal["torch.export", "torch.compile", "executorch", "onnx"]
    options: Mapping[str, Any]  # Its keywords, as live objects.
    model: Any = None
    calls: tuple[tuple[tuple[Any, ...], dict[str, Any]], ...] = ()  # The model's args and kwargs.
    backward: bool = False


@dataclass(frozen=True, eq=False)
class Step:
    """One graph of a sequence, with the evidence that links it to the one before.

    A step that gave no graph holds the graph before it, and the sequence goes on from that.
    """

    name: str
    program: Program
    lineage: Lineage = field(default_factory=Lineage)
    policy: Policy = Policy()
    changed: bool = True
    reported_change: bool | None = None  # What the pass itself said.
    gave_graph: bool = True
    error: PassError | None = None
    signature_error: Raised | None = None  # Why its ExportedProgram has no module form.
    compiler: Compiler | None = None  # For a backend, which gives code in place of a graph.
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()
    warnings: tuple[Finding, ...] = ()  # Found while the step was made.
    random_state: int | RandomState = SEED  # What the next pass draws from.
    seconds: float = 0.0
    invocation: Invocation | None = None  # On the first step of what a compiler did.

    @property
    def modified(self) -> bool:
        """Whether a manager would go round again for this step."""
        return self.changed if self.reported_change is None else self.reported_change


def last_usable(steps: Sequence[Step]) -> int:
    """The position of the graph that the next pass is given."""
    return max(i for i, step in enumerate(steps) if step.signature_error is None)


def next_step(
    earlier: Sequence[Step],
    name: str,
    program: Program,
    evidence: Mapping[str, Evidence],
    **fields: Any,
) -> Step:
    """The step to a graph that was made from the last usable one."""
    start, last = last_usable(earlier), len(earlier) - 1
    given, previous = earlier[start].program, earlier[last].program
    changed = not program.same_computation(previous)
    lineage = match(given, program, evidence) if changed else Lineage.unchanged(program)
    if changed and start != last:
        lineage = lineage_between(earlier, last, start).then(lineage)
    if program is not given:
        inherit_places(program, previous, lineage)
    return Step(name, program, lineage, changed=changed, **fields)


def step_without_graph(earlier: Sequence[Step], name: str, **fields: Any) -> Step:
    last = earlier[-1]
    fields = {"signature_error": last.signature_error, "random_state": last.random_state} | fields
    lineage = Lineage.unchanged(last.program)
    return Step(name, last.program, lineage, changed=False, gave_graph=False, **fields)


@dataclass(frozen=True)
class StepSource:
    """An item of a pipeline: a pass to call, a backend, or work that a compiler has done."""

    name: str
    function: Any = None
    policy: Policy = field(default=Policy(), kw_only=True)

    @property
    def as_given(self) -> Any:
        """What makes this item again in a list of passes."""
        return self

    @property
    def code(self) -> Any:
        """The pass itself, also where only its work is at hand."""
        return self.function

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        """Make the step that follows `earlier`. `call` applies a pass to the last of them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Eager:
    """The results of the user's own model. Without a run, the first graph stands for it."""

    run: Run | None = None
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()
