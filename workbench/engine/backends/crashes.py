"""From a backend's exception on the whole graph to a finding at a node."""

from collections.abc import Sequence
from dataclasses import replace

from workbench import _torch
from workbench.checks.explain.explanation import moved_to, with_line
from workbench.checks.raised import shown_frames, working_on
from workbench.engine.backends import location
from workbench.engine.backends.narrowing import MOST_UNITS, Group, Narrower
from workbench.errors import Raised, listed, short_path
from workbench.graph.minimise import minimise
from workbench.graph.program import Program, op_name
from workbench.graph.subgraph import Kept
from workbench.recording.tracebacks import suspects_in
from workbench.results.finding import Finding, Kind
from workbench.results.generated import Kernel
from workbench.tensors.values import aspect

_NOT_ALONE = f"{location.NOT_LOCATED} no subgraph raises like this"


def raised(error: Raised, has_compiled: bool) -> Finding:
    """A finding for the whole graph."""
    what = "the compiled graph" if has_compiled else "while compiling, the backend"
    how = error.outcome if error.is_fatal else f"raised {error}"
    frames = [] if error.is_fatal else shown_frames(error, is_builtin=True)
    kind: Kind = "crash" if has_compiled else "pass_raised"
    cause = "\n".join([f"{what} {how}", *map(str, frames)])
    return Finding(kind, cause, detail=error.type_name, raised=error)


def at_suspect(finding: Finding, program: Program) -> Finding | None:
    """The finding at the node that its traceback's frames hold, if they hold one."""
    suspects = suspects_in(finding.raised, program) if finding.raised else []
    if not suspects:
        return None
    return with_line(moved_to(finding, program, suspects[0]), working_on(program, suspects[0]))


def in_kernel(finding: Finding, kernels: Sequence[Kernel]) -> Finding:
    """The finding with the nodes of the kernel that its innermost frames built or called."""
    lines = [frame.code for frame in finding.raised.frames[::-1]] if finding.raised else []
    for kernel in (k for line in lines for k in kernels if k.nodes and line.startswith(k.name)):
        line = f"that is in the kernel `{kernel.name}`, of {listed(kernel.nodes, MOST_UNITS)}"
        return replace(with_line(finding, line), related=kernel.nodes)
    return finding


def narrowed(
    finding: Finding, narrower: Narrower, has_real_sizes: bool, suspects: Sequence[str] = ()
) -> Finding:
    """The finding at the smallest subgraph that raises alike, or with why there is none.

    `suspects` are tried first.
    """
    assert finding.raised is not None
    if not narrower.handles_any_graph():
        return with_line(finding, location.FAILS_ALWAYS, location.USE_THE_GRAPH)
    cutter = narrower.cutter
    suspects = suspects or suspects_in(finding.raised, cutter.program)
    more: dict[Kept, bool] = {
        "sizes": has_real_sizes and cutter.has_dynamic_sizes,
        "dead": cutter.has_dead_nodes,
    }
    keeps = [kept for kept, is_there in more.items() if is_there]
    group = _smallest(narrower, suspects)
    if keeps and not group:
        narrower = narrower.keeping(*keeps)
        group = _smallest(narrower, suspects)
    if group:
        return _at(finding, narrower, group)
    return with_line(finding, location.OUT_OF_TIME if narrower.is_out_of_time else _NOT_ALONE)


def _smallest(narrower: Narrower, suspects: Sequence[str]) -> Group | None:
    units, alone = tuple(narrower.cutter.units), tuple(narrower.cutter.units_of(suspects[:1]))
    if alone and narrower.fails(alone):
        return alone
    return narrower.smallest(units) if narrower.reproduces(units) else None


def _at(finding: Finding, narrower: Narrower, group: Group) -> Finding:
    if not narrower.is_conclusive(group):
        return with_line(finding, location.too_large(group))
    program, units = narrower.cutter.program, tuple(narrower.cutter.units)
    found = location.located(finding, narrower, group, narrower.sites_like(group, units))
    others, is_all = _other_operators(narrower, group[0]) if len(group) == 1 else ([], True)
    if others:
        lines = ["it also raises on each of these by itself"]
        lines += [f"  {_about(program, name)}" for name in others]
        found = with_line(found, "\n".join(lines))
    if not is_all:
        found = with_line(found, "there was no time to try every other operator")
    return found if found.help or len(group) > 1 else _with_decompositions(found, program, others)


def _other_operators(narrower: Narrower, known: str) -> tuple[list[str], bool]:
    """A node of each other operator that raises alone, and whether all were tried.

    One node stands for all with its operator and dtypes, so the size of the model does not matter.
    """
    program, steps, failure = narrower.cutter.program, narrower.cutter.run.steps, narrower.failure
    assert failure is not None

    def raises(group: Group) -> bool:
        error = narrower.trial(group).run.error if group else None
        return error is not None and error.root[0] == failure.root[0]

    def without(name: str, units: Group) -> Group:
        return tuple(u for u in units if program.nodes[u].target != program.nodes[name].target)

    kinds = {
        (op_name(program.nodes[unit]), aspect(steps[unit].inputs, "dtype")): unit
        for unit in reversed(narrower.cutter.units)
    }
    left, found = without(known, tuple(narrower.cutter.units_of(kinds.values()))), list[str]()
    while raises(left):
        group = minimise(left, raises)
        found += group if len(group) == 1 else ()
        left = without(group[-1], left)
    return found, not narrower.is_out_of_time


def _about(program: Program, name: str) -> str:
    node, source = program.nodes[name], program.place(name).source
    count = sum(other.target == node.target for other in program.nodes.values())
    place = f", from {short_path(source)}" if source else ""
    share = f" (1 of {count})" if count > 1 else ""
    return f"{op_name(node)}, at {name}{share}{place}"


def _with_decompositions(finding: Finding, program: Program, others: list[str]) -> Finding:
    names = [name for name in (finding.node or "", *others) if name in program.nodes]
    operators = filter(None, (_torch.operator_of(program.nodes[name].target) for name in names))
    if known := [str(each) for each in operators if _torch.decomposition_of(each)]:
        remedy = f"torch._decomp can decompose {listed(known, 8)} ahead of the backend"
        return replace(finding, help=remedy)
    return finding
