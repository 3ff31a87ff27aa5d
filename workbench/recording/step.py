"""Steps: what calling a pass, watching a compiler or tracing a model leaves for the judge."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from workbench.errors import Raised
from workbench.execution.randomness import SEED, RandomState
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.lineage.lineage import Evidence, Lineage, inherit_places, lineage_between
from workbench.lineage.matching import match
from workbench.results.finding import Finding
from workbench.results.generated import Kernel
from workbench.results.reasons import Reason
from workbench.results.record import Aspect

Waiver = Aspect | Literal["metadata", "missing_metadata"]


@dataclass(frozen=True)
class Policy:
    """The terms on which a step is judged."""

    is_builtin: bool = False  # Torch's own work, whose metadata later passes start from.
    is_repeatable: bool = True  # False for work that was watched inside a compiler.
    min_snr: float | None = None  # In decibels, for a step that is declared lossy.
    waived: frozenset[Waiver] = frozenset()  # What the compiler makes good outside the graph.
    derives_gradients: bool = False  # The step is autograd's, so wrong numbers are wrong gradients.


@dataclass(frozen=True)
class PassError:
    """An exception from a pass, and the node that it was working on."""

    raised: Raised
    node: str | None = None
    is_own: bool = False  # It also raises on the last graph that was sound.
    hint: str = ""
    help: str = ""


@dataclass(frozen=True)
class Invocation:
    """The user's call of the compiler that made some steps, for a repro to make it again."""

    compiler: str
    options: Mapping[str, Any]  # Its keywords, as live objects.
    model: Any = None
    calls: tuple[tuple[tuple[Any, ...], dict[str, Any]], ...] = ()  # The model's args and kwargs.
    backward: bool = False
    words: str = ""  # Which call it is.
    # All of the compiler as a backend, for subgraphs of the first graph.
    recompile: Callable[..., Any] | None = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class Step:
    """One graph of a sequence, with the evidence that links it to the one before."""

    name: str
    program: Program
    lineage: Lineage = field(default_factory=Lineage)
    policy: Policy = Policy()
    _: KW_ONLY
    changed: bool = True
    signature_error: Raised | None = None  # Why its ExportedProgram has no module form.
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()
    random_state: int | RandomState = SEED  # What the next pass draws from.
    seconds: float = 0.0

    @property
    def modified(self) -> bool:
        """Whether a manager would go round again for this step."""
        return self.changed

    @property
    def generated(self) -> tuple[Kernel, ...]:
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class TraceStep(Step):
    """The first graph."""

    invocation: Invocation | None = None  # Where a compiler was watched.


@dataclass(frozen=True, eq=False, kw_only=True)
class PassStep(Step):
    """The graph that a pass gave."""

    reported_change: bool | None = None  # What the pass itself said.
    warnings: tuple[Finding, ...] = ()  # Found while the step was made.
    patterns: tuple[tuple[str, frozenset[str]], ...] = ()  # Each that matched, with its nodes.

    @property
    def modified(self) -> bool:
        return self.changed if self.reported_change is None else self.reported_change


@dataclass(frozen=True, eq=False, kw_only=True)
class FailedStep(Step):
    """A pass that gave no graph. It holds the one before, and the sequence goes on from that."""

    changed: bool = False
    error: PassError | None = None  # None if the pass could not be called.


@dataclass(frozen=True)
class Compiler:
    """What is known of a compiler that ends a sequence."""

    function: Callable[..., Any] | None  # None where subgraphs cannot be compiled alike.
    seen: Run | None = None  # A real call of its code. Without one, the judge compiles and calls.
    error: Raised | None = None  # What its real compile raised.
    culprit: str = ""  # A line that says where a fault lies, if `function` cannot narrow it down.
    culprit_stage: str = ""  # The earlier stage whose work that is, if it has one.
    help: str = ""
    remark: str = ""  # Lines for the cause of any error, such as which call this is.
    generated: tuple[Kernel, ...] = ()
    # Runs watched code on a probe's inputs, or gives None. Its runs are kept by the inputs' `id`.
    call: Callable[[tuple[Any, ...]], Run | None] | None = None
    probed: dict[int, Run | None] = field(default_factory=dict, compare=False)

    @property
    def was_watched(self) -> bool:
        return bool(self.seen or self.error)


@dataclass(frozen=True, eq=False, kw_only=True)
class CompiledStep(Step):
    """Code in place of a graph. It holds the graph that the code was made from."""

    compiler: Compiler

    @property
    def generated(self) -> tuple[Kernel, ...]:
        return self.compiler.generated


def invocation_of(steps: Sequence[Step]) -> Invocation | None:
    return steps[0].invocation if isinstance(steps[0], TraceStep) else None


def last_usable(steps: Sequence[Step]) -> int:
    """The position of the graph that the next pass is given."""
    return max(i for i, step in enumerate(steps) if step.signature_error is None)


def next_step(
    earlier: Sequence[Step],
    name: str,
    program: Program,
    evidence: Mapping[str, Evidence],
    **fields: Any,
) -> PassStep:
    """The step to a graph that was made from the last usable one."""
    start, last = last_usable(earlier), len(earlier) - 1
    given, previous = earlier[start].program, earlier[last].program
    changed = not program.same_computation(previous)
    lineage = match(given, program, evidence) if changed else Lineage.unchanged(program)
    if changed and start != last:
        lineage = lineage_between(earlier, last, start).then(lineage)
    if program is not given:
        inherit_places(program, previous, lineage)
    return PassStep(name, program, lineage, changed=changed, **fields)


def step_without_graph(earlier: Sequence[Step], name: str, **fields: Any) -> FailedStep:
    last = earlier[-1]
    fields = {"signature_error": last.signature_error, "random_state": last.random_state} | fields
    lineage = Lineage.unchanged(last.program)
    return FailedStep(name, last.program, lineage, **fields)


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
    raises: bool = False  # The model raises on these inputs, and so must whatever is made of it.
    is_part: bool = False  # The graph is a partition, whose results the model may yet mask.


def same_start(known: Iterable[Step], steps: Sequence[Step]) -> int:
    """How many of the first steps are the very same in both."""
    return [*(a is b for a, b in zip(known, steps, strict=False)), False].index(False)
