"""Findings of passes that throw."""

from dataclasses import replace

from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.errors import PatchMisfit, Raised, TracebackLine
from workbench.graph.places import is_user_file
from workbench.graph.program import Program
from workbench.lineage.changes import show_call
from workbench.recording.step import PassError, Policy
from workbench.results.finding import Finding

_REMEDY = "fix the pass, and try it with lowering.replace(...)"
_TORCH_REMEDY = (
    "this is torch's run_decompositions, not one of your passes: give `decompose` a table without "
    "the operator at fault, or decompose=False"
)


def shown_frames(raised: Raised, is_builtin: bool = False) -> list[TracebackLine]:
    """The outermost and innermost of the user's own frames, or else the innermost of all."""
    own = [frame for frame in raised.frames if is_user_file(frame.path)]
    own = [frame for frame in own if frame.code] or ([] if is_builtin else own)
    return [own[0], own[-1]] if len(own) > 1 else own or list(raised.frames[-1:])


def raised_finding(error: PassError, program: Program, policy: Policy) -> Finding:
    """`program` is the graph that the pass was given."""
    raised, node = error.raised, None if error.raised.is_fatal else error.node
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
    lines += [f"it was working on {show_call(program.nodes[node])}"] if node else []
    lines += [error.hint] if error.hint else []
    if policy.is_repeatable:
        lines.append("later passes get the graph from before this one")
        remedy = _TORCH_REMEDY if is_torch else _REMEDY
    else:
        lines.append("the compiler stopped here")
        remedy = "fix the pass, and compile again"
    finding = finding_at(
        "pass_raised", program, node, lines, Explanation(help=error.help or remedy)
    )
    return replace(finding, detail=raised.type_name, raised=raised)
