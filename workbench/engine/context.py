"""What the stages around a new finding add to it."""

from dataclasses import replace

from workbench.checks.crash import Crash
from workbench.checks.explain.explanation import finding_at, with_line
from workbench.checks.nonfinite import origin_of, own_nonfinite
from workbench.checks.raised import with_whole_message
from workbench.engine.faults import FaultTracker, placed_in
from workbench.engine.stage import JudgedStage, Stages
from workbench.errors import listed
from workbench.graph.program import op_name
from workbench.recording.step import PassStep
from workbench.results.finding import Finding
from workbench.results.stage import Fault
from workbench.tensors.values import show_aspect


def in_context(fault: Fault, stages: Stages) -> Fault:
    """The fault with what other stages tell of it, such as its origin or the passes in doubt."""
    step, finding = stages[fault.finding.stage_index].step, _with_origin(fault.finding, stages)
    if step.policy.derives_gradients and finding.kind in ("values", "nonfinite"):
        finding = replace(finding, kind="gradient")
    if not step.policy.is_repeatable:
        if finding.raised and finding.raised.is_fatal and finding.node is None:
            finding = replace(finding, title=f"the program dies in `{step.name}`")
        finding = _with_mistraced_inputs(finding, stages[0])
        finding = _with_span(_with_plain_operator(finding, stages), stages)
    if isinstance(step, PassStep) and step.patterns:
        nodes = {*finding.sites, *finding.related}
        names = [name for name, made in step.patterns if nodes & made]
        names = names or [name for name, _ in step.patterns]
        line = f"the pattern that matched is {' or '.join(dict.fromkeys(names))}"
        finding = with_line(finding, line)
    is_of_a_node = finding.kind == "crash" and isinstance(step, PassStep)
    if not is_of_a_node and (finding.stage_index or not step.policy.is_repeatable):
        finding = with_whole_message(finding)
    return replace(fault, finding=finding)


def with_own_nonfinite(first: JudgedStage, is_eagers_too: bool = False) -> JudgedStage:
    """A first stage, with a warning if its outputs are not finite and no finding says so."""
    if first.run is None or any(f.finding.kind == "nonfinite" for f in first.faults):
        return first
    found = own_nonfinite(first.program, first.run, is_eagers_too and not first.faults)
    return first.but(
        faults=(*first.faults, *(Fault(placed_in(first, f), frozenset()) for f in found))
    )


def _with_origin(finding: Finding, stages: Stages) -> Finding:
    """Add where a NaN or an infinity first appears, which may be after the node at fault."""
    stage = stages[finding.stage_index]
    if finding.kind not in ("nonfinite", "dtype") or stage.run is None or stage.is_compiled:
        return finding
    if (origin := origin_of(stage.program, stage.run, finding.slots)) is None:
        return finding
    lines = [origin.symptom] if finding.kind == "dtype" else []
    return replace(finding, cause="\n".join([finding.cause, *lines, *origin.lines]))


def _with_plain_operator(finding: Finding, stages: Stages) -> Finding:
    """Name a Python function plainly, since it would print with its address."""
    if finding.node is None:
        return finding
    program, name = stages[finding.stage_index].program.find(finding.node)
    node = program.nodes[name]
    return replace(finding, op=op_name(node)) if str(node.target).startswith("<") else finding


def _with_mistraced_inputs(finding: Finding, first: JudgedStage) -> Finding:
    """Add the inputs whose dtype is not the one that tracing saw and later stages rely on."""
    lines = [
        f"the input `{name}` is {show_aspect(first.run.steps[name].value, 'dtype')}, and was "
        f"traced as {show_aspect(first.program.nodes[name].meta['val'], 'dtype')}"
        for name in first.program.placeholders
        if first.run and first.result.stale.get(name) == "dtype"
    ]
    return replace(finding, cause="\n".join([finding.cause, *lines]))


def _with_span(finding: Finding, stages: Stages) -> Finding:
    """Name all the passes in doubt, where the graphs before this one could not be run."""
    before = stages[: finding.stage_index]
    start = max((stage.index for stage in before if stage.run is not None), default=0)
    span = [stage.name for stage in before[start + 1 :] if stage.changed]
    if not span or finding.kind in ("pass_raised", "malformed") or finding.title:
        return finding
    names = listed([*span, finding.stage])
    if len(span) > 2:
        names = f"the {len(span) + 1} stages from `{span[0]}` to `{finding.stage}`"
    what = f"`{finding.node}`" if finding.node else "the graph"
    return replace(finding, title=f"one of {names} breaks {what}")


def as_expected(crash: Crash) -> Crash:
    """A crash as a warning, for a first graph that raises as the model does."""
    return replace(crash, finding=replace(crash.finding, severity="warning"))


def settle_expected_error(earlier: Stages, stage: JudgedStage, tracker: FaultTracker) -> None:
    """Blame the stage that stops raising an error which the model raises."""
    for position, fault in enumerate(earlier[-1].faults):
        crash = fault.finding
        if crash.kind != "crash" or crash.stage_index or crash.raised is None:
            continue
        if tracker.faults[position].is_open and not stage.is_compiled:
            continue
        nodes = stage.lineage.descendants(fault.nodes) & stage.program.nodes.keys()
        node = max(nodes, key=stage.program.order.__getitem__, default=None)
        lines = [
            f"eager raises {crash.raised}",
            f"that is at `{crash.node}`",
            "from this stage on nothing is raised, and the compiled function returns a result",
        ]
        lost = replace(
            finding_at("crash", stage.program, node, lines),
            title=f"pass {stage.index} `{stage.name}` loses the error of `{crash.node}`",
            help="check this input yourself: the compiled code does not",
            detail=f"lost {crash.raised.type_name}",
            is_lasting=True,
        )
        del tracker.faults[position]
        tracker.add([lost])
        return
