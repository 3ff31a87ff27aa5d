"""The records of a `.wb` file. Their fields are the format, which docs/file-format.md describes.

They say what a user has, and name no class of the engine. A new field with a default needs no new
version. Any other change does, with a migration.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

Value = Any  # A Python value, in the JSON of `values.py`.
Row = int  # A position in the table that the field's name or comment gives.

# Text that may hold more than a file should. `privacy.py` has a filter for each sort.
Label = Annotated[str, "label"]  # A name that the user chose, which may be a file's.
Source = Annotated[str, "source"]  # `path` or `path:line`.
Traceback = Annotated[str, "traceback"]
Prose = Annotated[str, "prose"]  # Sentences, which may quote paths and values.

Slot = tuple[Literal["output", "input", "attribute"], int | str]
Gap = tuple[str, Prose]  # The kind of a gap in a check, and its words.
Compared = tuple[Prose, str, Label, str, str]  # Slot, aspect, reference, result and scenario.


# Graphs


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where in the model a node comes from."""

    stack_trace: Traceback = ""
    module: str = ""
    phase: str = ""
    link: int | None = None


@dataclass(frozen=True, kw_only=True)
class Argument:
    """An input or output in the signature of an exported program."""

    type: str
    name: str
    value: Value = None
    class_name: str = ""
    kind: str = ""
    target: str | None = None
    persistent: bool | None = None


@dataclass(frozen=True, kw_only=True)
class ModuleCall:
    """How a module of an exported program is called."""

    path: str
    inputs: tuple[Argument, ...] = ()
    outputs: tuple[Argument, ...] = ()
    trees: Value = None
    names: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Exported:
    """A graph as an exported program of a dialect, whose passes take no other form."""

    module: Row
    dialect: str
    inputs: tuple[Argument, ...] = ()
    outputs: tuple[Argument, ...] = ()
    calls: tuple[ModuleCall, ...] = ()
    state: dict[str, Value] = field(default_factory=dict)
    constants: dict[str, Value] = field(default_factory=dict)
    example: Value = None
    ranges: tuple[tuple[Any, Any, Any], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Graph:
    """A graph with its weights."""

    module: Row
    places: dict[str, Row] = field(default_factory=dict)
    exported: Exported | None = None


@dataclass(frozen=True, kw_only=True)
class Edit:
    """One call by which a pass edited a graph."""

    kind: Literal["create", "change", "rewire", "erase"]
    path: Source
    line: int
    code: str = ""
    new: str | None = None
    old: str | None = None
    bypassed: str | None = None


@dataclass(frozen=True, kw_only=True)
class Lineage:
    """Which node became which. Each mapping goes from later names to earlier ones."""

    same: dict[str, str] = field(default_factory=dict)
    counterparts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    bodies: dict[str, tuple[str, "Lineage"]] = field(default_factory=dict)
    guessed: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()


# Findings


@dataclass(frozen=True, kw_only=True)
class Error:
    """An exception."""

    type: str
    summary: Prose
    outcome: Prose
    fatal: bool = False
    tried: bool = True
    frames: tuple[tuple[str, Source, int, str], ...] = ()  # Function, path, line and code.


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault, with the stage and node that bring it in."""

    kind: str
    cause: Prose
    severity: Literal["error", "warning"] = "error"
    stage: Label = ""
    stage_index: int = 0
    node: str | None = None
    op: str | None = None
    op_name: str | None = None
    sites: tuple[str, ...] = ()
    related: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    slots: tuple[Slot, ...] = ()
    title: Label = ""
    detail: str = ""
    help: Prose = ""
    module: str = ""
    source: Source | None = None
    source_code: str = ""
    pass_source: Source | None = None
    pass_code: str = ""
    repaired_by: Label | None = None
    by_rounding: bool = False
    lasting: bool = False
    error: Error | None = None
    probe: Row | None = None
    call: int | None = None
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A finding as it stands at one stage."""

    finding: Row
    nodes: tuple[str, ...] = ()
    repaired_at: int | None = None


# Inputs, and what the stages gave on them


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Another input than the example: a probe, or one call of a sequence."""

    description: str
    family: Literal["size", "layout", "values", "state", "given", "call"]
    args: tuple[Value, ...] = ()
    kwargs: dict[str, Value] = field(default_factory=dict)
    values: tuple[Value, ...] = ()
    call: int | None = None


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A value for each placeholder, and the attributes that differ from the graph's own."""

    values: tuple[Value, ...] = ()
    names: tuple[str, ...] = ()
    state: dict[str, Value] | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a caller sees in one slot after a call."""

    slot: Slot
    label: str
    value: Value = None
    node: str | None = None
    initial: Value = None
    written: bool = False


@dataclass(frozen=True, kw_only=True)
class Eager:
    """What the user's own model gave. Without results, the first graph stands for it."""

    results: tuple[Result, ...] | None = None
    structure: str | None = None
    notes: tuple[Prose, ...] = ()
    gaps: tuple[Gap, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Run:
    """What is known of a run before its values are computed again."""

    forms: dict[str, Value] = field(default_factory=dict)
    crashes: tuple[str, ...] = ()
    results: tuple[Result, ...] | None = None  # Of compiled code, which cannot run again.


@dataclass(frozen=True, kw_only=True)
class Noise:
    """What a lossy stage has cost, in decibels."""

    snr: float | None
    min_snr: float
    nodes: tuple[tuple[str, float, float, float | None], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Check:
    """What one stage showed on one input. Its status follows from the first six fields."""

    faults: tuple[Fault, ...] = ()  # Of this stage and all before it.
    gaps: tuple[Gap, ...] = ()
    compared: tuple[Compared, ...] = ()
    ran: bool = False
    changed: bool = False
    lossy: bool = False
    runs_backward: bool = False
    confirmed: bool = False
    notes: tuple[Prose, ...] = ()
    stale: dict[str, str] = field(default_factory=dict)
    noise: Noise | None = None
    drift: float | None = None
    pass_seconds: float = 0.0
    check_seconds: float = 0.0
    run: Row | None = None  # In the scenario's `runs`.
    start: Inputs | None = None
    received: Value = None
    # On a probe:
    refusal: Prose | None = None
    remarks: tuple[Prose, ...] = ()
    # On a call:
    carried: tuple[tuple[Slot, Value], ...] = ()
    added: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """One input, followed through the stages: the example, a probe or a call."""

    probe: Row | None = None
    inputs: tuple[Inputs, ...] = ()
    eager: Eager = Eager()
    baseline: tuple[Result, ...] | None = None  # What drift is measured from, if not eager.
    checks: tuple[Check, ...] = ()
    runs: tuple[Run, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Probes:
    """The other inputs that were tried on a trace."""

    tried: tuple[Scenario, ...] = ()
    refused: tuple[tuple[Row, Prose], ...] = ()  # Each of `probes`, and why.
    untried: int = 0
    unreached: tuple[str, ...] = ()
    default_decompositions: bool = True


@dataclass(frozen=True, kw_only=True)
class Call:
    """One call of a sequence."""

    trace: Row  # In the lowering's `traces`.
    scenario: Scenario
    sources: tuple[tuple[Slot, int, Slot], ...] = ()  # A slot, and the call and slot it came from.


@dataclass(frozen=True, kw_only=True)
class Calls:
    """A sequence of calls, with state carried from each to the next."""

    made: tuple[Call, ...]
    given: Row | None = None  # The trace that was made with `args`, and not with a call.
    gaps: tuple[Gap, ...] = ()


# Stages and passes


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The terms on which a pass is judged."""

    builtin: bool = False
    repeatable: bool = True
    min_snr: float | None = None
    waived: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Failure:
    """The exception that a pass raised."""

    error: Error
    node: str | None = None
    own: bool = False
    hint: Prose = ""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One piece of a compiler's generated code."""

    name: str
    source: Label = ""  # A file without weights has none, as compilers write small ones into it.
    language: str = "text"
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What tracing, a pass or a compiler left. None of it depends on the input."""

    name: Label
    kind: Literal["trace", "graph", "no_graph", "compiled"]
    graph: Row
    lineage: Lineage = field(default_factory=Lineage)
    matched: Lineage | None = None  # The lineage, if equal values have added to it.
    terms: Terms = Terms()
    changed: bool = True
    reported_change: bool | None = None
    failure: Failure | None = None
    signature_error: Error | None = None
    notes: tuple[Prose, ...] = ()
    gaps: tuple[Gap, ...] = ()
    warnings: tuple[Row, ...] = ()  # In `findings`.
    seconds: float = 0.0
    generated: tuple[Kernel, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The device, modes and bounds under which a trace's stages run."""

    home: str
    device: str
    device_is_asked_for: bool = False
    grad: bool = True
    autocast: dict[str, Value] = field(default_factory=dict)
    random: Value = None  # A seed, or the states of torch's, Python's and NumPy's generators.
    gradients: bool = False
    gradients_of: tuple[str, ...] = ()
    precision: Value = None  # Torch's flags for TF32 and sums, if not those of full precision.
    is_example: bool = True
    reuse: bool = True
    tolerance: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One traced graph and its stages."""

    stages: tuple[Stage, ...]
    conditions: Conditions
    example: Scenario
    probes: Probes | None = None
    covered: int = 0  # How many stages the probes and calls have been through.
    whole_call: Check | None = None  # A compiled function's call, held against eager.
    unreached: tuple[Gap, ...] = ()  # Gaps in a watched compiler's work, beyond those of a stage.
    compiler: str | None = None
    options: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One place in the order of passes. Each that is enabled and done made one stage."""

    name: Label
    terms: Terms = Terms()
    enabled: bool = True
    done: bool = True
    path: Source | None = None
    line: int = 1
    code: str = ""
    patch: str | None = None
    patch_code: str = ""


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What a stage costs to run."""

    flops: int | None = None
    peak_bytes: int | None = None
    node_flops: dict[str, int | None] = field(default_factory=dict)
    node_seconds: dict[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """An operator, with the partition that took it or the reason why none did."""

    node: str
    op: str
    part: str | None = None
    reason: Prose = ""
    source: Source | None = None
    module: str = ""
    flops: int | None = None
    size: int = 0


@dataclass(frozen=True, kw_only=True)
class Partitioning:
    """How a partitioner cut the graph of one stage."""

    partitioner: str
    stage: int = 0
    nodes: tuple[Assignment, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Lowering:
    """A model and its passes. The first trace is shown, and any others are those of calls."""

    traces: tuple[Trace, ...]
    passes: tuple[Pass, ...] = ()
    calls: Calls | None = None
    costs: tuple[Cost, ...] = ()
    title: Label = ""
    partitioning: Partitioning | None = None
    # What the user was shown, from all scenarios together. These are for other programs to read.
    statuses: tuple[str, ...] = ()
    findings: tuple[Row, ...] = ()


# What Dynamo did with the program


@dataclass(frozen=True, kw_only=True)
class GraphBreak:
    """A line that Dynamo could not trace."""

    function: str
    source: Source
    reason: Prose
    effect: Literal["graph", "eager", "raises"] = "graph"
    hint: Prose = ""


@dataclass(frozen=True, kw_only=True)
class Recompile:
    """A call that no graph of its function would take."""

    function: str
    source: Source
    reason: Prose
    effect: Literal["graph", "eager", "raises"] = "graph"
    guard: Prose = ""
    old: Prose | None = None
    new: Prose | None = None
    lowering: Row | None = None
    previous: Row | None = None


@dataclass(frozen=True, kw_only=True)
class Listing:
    """The source of a compiled function."""

    function: str
    source: Source
    code: str = ""
    graphs: tuple[tuple[int, Row], ...] = ()  # A line's number, and one of `lowerings`.


@dataclass(frozen=True, kw_only=True)
class File:
    """One lowering, or a recording of several."""

    kind: Literal["lowering", "recording", "ranks"]
    lowerings: tuple[Lowering, ...] = ()
    notes: tuple[Prose, ...] = ()
    gaps: tuple[Gap, ...] = ()
    calls: tuple[int, int] = (0, 0)  # Of compiled functions: those checked, and all.
    breaks: tuple[GraphBreak, ...] = ()
    recompiles: tuple[Recompile, ...] = ()
    listings: tuple[Listing, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    graphs: tuple[Graph, ...] = ()
    places: tuple[Place, ...] = ()
    findings: tuple[Finding, ...] = ()
    probes: tuple[Probe, ...] = ()
