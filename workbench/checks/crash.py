"""Findings of nodes that raise."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.checks.compare.pair import Pair
from workbench.checks.explain.edits import explain, explain_edit, rewired_input_lines
from workbench.checks.explain.explanation import Explanation, finding_at, inside_body
from workbench.checks.explain.operators import missing_kernel
from workbench.graph.program import op_name
from workbench.graph.run import NodeRun
from workbench.lineage.lineage import Lineage
from workbench.results.finding import Finding
from workbench.tensors.comparison import equal
from workbench.tensors.strides import resolve_shape, view_obstacles
from workbench.tensors.values import is_plain, leaves, show_value, tensors_in

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.view_as.default, "view", "view_as")
_MOST_INPUTS = 4


@dataclass(frozen=True)
class Crash:
    """One node that raises, with what ties it to others and to earlier faults."""

    finding: Finding
    pattern: Hashable
    behind: frozenset[str]  # Old nodes that the site and its cause take the place of.
    was_tried: bool = True


def crashes_in(pair: Pair) -> list[Crash]:
    return [
        crash
        for name in pair.after_run.crashes
        for crash in _in_bodies(pair, name) or [_crash(pair, name)]
    ]


def fold_crashes(crashes: list[Crash]) -> list[Finding]:
    groups: dict[Hashable, list[Finding]] = defaultdict(list)
    for crash in crashes:
        groups[crash.pattern].append(crash.finding)
    return [
        replace(group[0], sites=tuple(dict.fromkeys(site for f in group for site in f.sites)))
        for group in groups.values()
    ]


def _in_bodies(pair: Pair, name: str) -> list[Crash]:
    known = {id(body.after_run): body for _, body in pair.body_pairs(name)}
    found = []
    for path, runs in pair.after_run.steps[name].bodies.items():
        old_path = pair.lineage.bodies.get(path, (path,))[0]
        for run in [run for run in runs if run.crashes][:1]:
            program = pair.after.bodies[path]
            alone = Pair(program, run, program, run, Lineage.unchanged(program), pair.runner)
            for crash in crashes_in(known.get(id(run), alone)):
                behind = {f"{old_path}.{old}" for old in crash.behind}
                behind |= pair.lineage.ancestors(name)
                finding = inside_body(crash.finding, path, old_path)
                found.append(replace(crash, finding=finding, behind=frozenset(behind)))
    return found


def _crash(pair: Pair, name: str) -> Crash:
    node, step = pair.after.nodes[name], pair.after_run.steps[name]
    assert step.error is not None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: step.inputs[n.name])
    why = explain(pair, name)
    why = why if why.lines else _changed_values(pair, name)
    lines, needs_copy = _view_lines(node, args, kwargs)
    if lines:
        why.lines = [line for line in why.lines if line not in rewired_input_lines(pair, name)]
        if needs_copy:
            keep = (why.removed and why.help) or "make the input contiguous"
            why.help = f"{keep}, or use aten.reshape at `{name}`"
    elif name not in pair.after.overrides and (missing := missing_kernel(node, step)).lines:
        lines, why.help = missing.lines, missing.help
    else:
        lines = [f"`{name}` {step.error.outcome}", *_argument_lines(node, step, args, kwargs)]
    pattern = why.pattern or (op_name(node), step.error.type_name)
    finding = finding_at("crash", pair.after, name, lines, why)
    return Crash(
        replace(finding, detail=step.error.type_name, raised=step.error),
        pattern,
        _behind(pair, [name, *why.related]),
        step.error.was_tried,
    )


def _view_lines(node: Node, args: Any, kwargs: Any) -> tuple[list[str], bool]:
    """Why a view is impossible, and whether a copy would do."""
    if not (node.target in _VIEWS and args and isinstance(args[0], Tensor) and is_plain(args[0])):
        return [], False
    tensor, rest = args[0], leaves([args[1:], kwargs])
    requested = list(rest[0].shape) if rest and isinstance(rest[0], Tensor) else rest
    if not all(isinstance(size, int) for size in requested):
        return [], False
    target = resolve_shape(requested, tensor.numel())
    asks = (
        f"`{node.name}` asks for shape {target or tuple(requested)} from `{node.args[0]}`: "
        f"shape {tuple(tensor.shape)}, strides {tensor.stride()}"
    )
    if target is None:
        return [asks, f"that shape cannot hold the tensor's {tensor.numel()} elements"], False
    obstacles = view_obstacles(tensor.shape, tensor.stride(), target)
    return ([asks, *map(str, obstacles)], True) if obstacles else ([], False)


def _argument_lines(node: Node, step: NodeRun, args: Any, kwargs: Any) -> list[str]:
    shown = [f"`{name}`: {show_value(value)}" for name, value in step.inputs.items()]
    lines = [f"it is given {', '.join(shown[:_MOST_INPUTS])}"] if shown else []
    schema = _torch.schema_of(node.target)
    if schema is not None and _torch.schema_mismatch(schema, args, kwargs):
        lines.append(f"its arguments do not fit the schema {schema}")
    devices = {str(tensor.device) for tensor in tensors_in(list(step.inputs.values()))}
    if len(devices) > 1:
        lines.append(f"its inputs are on {' and '.join(sorted(devices))}")
    return lines


def _changed_values(pair: Pair, name: str) -> Explanation:
    """Where the numbers that reach a node changed, for a crash such as a bad index."""

    def differs(source: str) -> bool | None:
        value, olds = pair.after_run.steps[source].value, pair.counterparts(source)
        return not any(equal(value, pair.before_run.steps[o].value) for o in olds) if olds else None

    for root in pair.roots(pair.after.calls[name].inputs, differs)[:1]:
        why = Explanation([f"the numbers that reach it first change at `{root}`"], related=[root])
        return why.extend(explain(pair, root))
    return explain_edit(pair, name)


def _behind(pair: Pair, names: list[str]) -> frozenset[str]:
    """Old nodes that these stand for, and those ahead of them that are now bypassed."""
    found = {old for name in names for old in pair.lineage.ancestors(name)}
    read = {source for name in names for source in pair.after.calls[name].inputs}
    pending = list(found)
    while pending:
        for old in pair.before.calls[pending.pop()].inputs:
            survivor = pair.lineage.survivors.get(old)
            if old not in found and survivor not in read:
                found.add(old)
                if survivor is None or not pair.after.nodes[survivor].users:
                    pending.append(old)
    return frozenset(found)
