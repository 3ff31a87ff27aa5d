"""Findings of passes that throw."""

from dataclasses import replace

from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.errors import PatchMisfit, Raised, TracebackLine
from workbench.graph.places import is_library_pass_file, is_own_file, is_user_file
from workbench.graph.program import Program
from workbench.lineage.changes import show_call
from workbench.recording.step import PassError, Policy
from workbench.recording.tracebacks import suspects_in
from workbench.results.finding import Finding

_REMEDY = "fix the pass, and try it with lowering.replace(...)"
_TORCH_REMEDY = (
    "this is torch's run_decompositions, not one of your passes: give `decompose` a table without "
    "the operator at fault, or decompose=False"
)


def shown_frames(raised: Raised, is_builtin: bool = False) -> list[TracebackLine]:
    """Where the pass or pattern was, and the innermost frame outside torch. Else torch's own."""
    outside = [frame for frame in raised.frames if is_user_file(frame.path)]
    outside = [frame for frame in outside if frame.code] or ([] if is_builtin else outside)
    own = [frame for frame in outside if is_own_file(frame.path)][:1]
    in_pass = own or [frame for frame in raised.frames if is_library_pass_file(frame.path)][-1:]
    return list(dict.fromkeys([*(in_pass or outside[:1]), *outside[-1:]] or raised.frames[-1:]))


def with_whole_message(finding: Finding) -> Finding:
    """The finding with the rest of its exception's message, last since it may run to pages."""
    raised = finding.raised
    if raised is None or raised.is_fatal or raised.message in finding.cause:
        return finding
    is_whole = raised.summary in finding.cause and raised.message.startswith(raised.summary)
    text = raised.message.removeprefix(raised.summary) if is_whole else raised.message
    heading = "the message goes on" if is_whole else "the whole message is"
    lines = [f"  {line}" for line in text.splitlines() if line.strip()]
    return replace(finding, cause="\n".join([finding.cause, heading, *lines]))


def working_on(program: Program, name: str) -> str:
    body, own = program.find(name)
    return f"it was working on {show_call(body.nodes[own])}"


def raised_finding(error: PassError, program: Program, policy: Policy) -> Finding:
    """The finding for a pass that raised when it was given `program`."""
    raised = error.raised
    known = [error.node] if error.node in program.nodes else []
    node = None if raised.is_fatal else next(iter([*known, *suspects_in(raised, program)]), None)
    if raised.type_name == PatchMisfit.__name__:
        return Finding(
            "pass_raised",
            f"{raised.summary.partition(': ')[2]}\nthis says nothing of the pass itself",
            title="the patch of a fix does not fit this graph",
            help="take the patch off, with lowering.revert()",
            detail=raised.type_name,
            raised=raised,
        )
    is_torch = policy.is_builtin and policy.is_repeatable and not raised.is_fatal
    lines = [f"the pass {raised.outcome}" if raised.is_fatal else f"the pass raised {raised}"]
    lines += [] if raised.is_fatal else map(str, shown_frames(raised, is_torch))
    lines += [working_on(program, node)] if node else []
    lines += [error.hint] if error.hint else []
    if policy.is_repeatable:
        lines.append("later passes get the graph from before this one")
        remedy = _TORCH_REMEDY if is_torch else _REMEDY
    else:
        lines.append("the compiler stopped here")
        remedy = "" if policy.is_builtin else "fix the pass, and compile again"
    finding = finding_at(
        "pass_raised", program, node, lines, Explanation(help=error.help or remedy)
    )
    return replace(finding, detail=raised.type_name, raised=raised)
