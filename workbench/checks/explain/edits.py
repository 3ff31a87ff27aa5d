"""Saying in words what a pass did at a node."""

import itertools
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node

from workbench.checks.compare.neighbours import Neighbours
from workbench.checks.compare.pair import Pair
from workbench.checks.explain.explanation import Explanation
from workbench.checks.explain.lost_options import lost_options
from workbench.checks.explain.operators import undeclared_write
from workbench.errors import listed
from workbench.graph.program import op_name
from workbench.lineage.changes import ABSENT, Change, Field, pattern_of, show_argument, show_call
from workbench.tensors.comparison import equal, gap
from workbench.tensors.values import (
    facts_of,
    is_plain,
    show_aspect,
    show_value,
    storage_id,
    tensors_in,
)

_MOST_LINES = 6


def explain(pair: Pair, name: str) -> Explanation:
    """Why a node behaves differently: an edit of its own, or of something that it reads."""
    why = explain_edit(pair, name)
    for other in (_changed_attributes, _overwritten_inputs, _shifted_draws):
        why.extend(other(pair, name))
    return why if why.lines else _reshaped_inputs(pair, name)


def explain_edit(pair: Pair, name: str) -> Explanation:
    change = pair.changes.of(name)
    if change is None or not change.is_edit:
        return Explanation()
    rewrite = pair.changes.rewrite_of(name)
    replaced = change.change == "added" or any(item.kind == "op" for item in change.fields)
    # A node that only reads something else is one of many: the fault is what went or came.
    rewired = not replaced and all(item.kind == "input" for item in change.fields if item.is_edit)
    if not rewired and (dropped := Neighbours(pair, name).dropped()):
        return _dropped_step(pair, name, *dropped)
    why = _replacement(pair, change, rewrite) if replaced else _edited_arguments(pair, change)
    if rewired and why.removed:
        why.pattern = ("removed", *sorted({op_name(pair.before.nodes[n]) for n in why.removed}))
    else:
        rewrite = pair.changes.rewrite_of(why.related[0]) if rewired and why.related else rewrite
        why.pattern = (pattern_of([c for c in rewrite if c.is_edit], pair.after, pair.before),)
    return why


def _dropped_step(pair: Pair, name: str, old: str, source: str) -> Explanation:
    node = pair.before.nodes[old]
    lines = [
        f"the pass removed {show_call(node)}",
        f"it also rewrote `{name}`, which would be right with `{old}` in place of `{source}`",
    ]
    return Explanation(lines, ("removed", op_name(node)), [source], [old], f"keep `{old}`")


def _replacement(pair: Pair, change: Change, rewrite: list[Change]) -> Explanation:
    made = [c.node for c in rewrite if c.change == "added" or c is change]
    gone = [c.node for c in rewrite if c.change == "removed"]
    if change.change == "changed" and change.origin:
        gone.append(change.origin)
    new_nodes = [pair.after.nodes[name] for name in made]
    old_nodes = [pair.before.nodes[name] for name in gone]
    why = Explanation(related=[name for name in made if name != change.node])
    why.removed = [name for name in gone if name in pair.changes.removed]
    key = [change.node, *_with_other_numbers(new_nodes, old_nodes)]
    if not gone:
        why.lines = ["the pass inserted", *_code("+", new_nodes, key)]
        return why
    old_key = [change.origin or "", *_with_other_numbers(old_nodes, new_nodes)]
    why.lines = ["the pass rewrote", *_code("-", old_nodes, old_key), *_code("+", new_nodes, key)]
    for old, name, value in lost_options(pair, change.node, old_nodes, new_nodes):
        option = f"{name}={show_argument(value)}"
        why.lines.append(f"`{old.name}` had {option}, which appears in none of the new nodes")
        why.help = f"carry {option} over, or leave nodes that set `{name}` alone"
    return why


def _with_other_numbers(nodes: list[Node], others: list[Node]) -> list[str]:
    """The nodes that hold a number which none of the others has, real numbers first."""

    def numbers(node: Node) -> set[object]:
        return {x for x in (*node.args, *node.kwargs.values()) if type(x) in (int, float)}

    theirs = set().union(*map(numbers, others))
    own = {node.name: numbers(node) - theirs for node in nodes}
    return sorted(filter(own.get, own), key=lambda n: all(type(x) is int for x in own[n]))


def _code(sign: str, nodes: list[Node], key: Sequence[str] = ()) -> list[str]:
    """A few lines of code, among them those of the `key` nodes. Views say the least."""
    by_interest = sorted(nodes, key=lambda node: not getattr(node.target, "is_view", False))
    names = [node.name for node in reversed(by_interest)]
    wanted = list(dict.fromkeys(name for name in (*key, *names) if name in names))
    # "… 1 more" would take as much room as the line that it hides.
    shown = set(wanted if len(names) == _MOST_LINES + 1 else wanted[:_MOST_LINES])
    lines = []
    for is_shown, group in itertools.groupby(nodes, lambda node: node.name in shown):
        texts = list(map(show_call, group))
        lines += texts if is_shown else [f"… {len(texts)} more"]
    return [f"  {sign} {line}" for line in lines]


def _rewired_line(name: str, item: Field) -> str:
    return f"`{item.name}` of `{name}` was `{item.before}` and is now `{item.after}`"


def rewired_input_lines(pair: Pair, name: str) -> list[str]:
    """Those lines of an explanation that only say which node this one reads now."""
    change = pair.changes.of(name)
    return [_rewired_line(name, f) for f in (change.fields if change else ()) if f.kind == "input"]


def _edited_arguments(pair: Pair, change: Change) -> Explanation:
    name, why = change.node, Explanation()
    for item in change.fields:
        subject = f"`{item.name}` of `{name}`"
        if item.kind == "argument":
            now = "is gone" if item.after == ABSENT else f"is now {item.after}"
            why.lines.append(f"{subject} was {item.before} and {now}")
            if sum(other.is_edit for other in change.fields) == 1:  # Or another may be the fault.
                why.help = f"restore {item.name}={item.before} at `{name}`"
                if item.before == ABSENT:
                    why.help = f"leave {item.name} out at `{name}`"
        elif item.kind == "input":
            why.lines.append(_rewired_line(name, item))
        elif item.kind == "override":
            why.lines.append(f"`{name}` ran as {item.before} and now runs as {item.after}")
            fused = [old for old, home in pair.changes.fused.items() if home == change.origin]
            if fused:
                why.lines += ["in place of", *_code("-", [pair.before.nodes[o] for o in fused])]
                why.removed += fused
            why.help = why.help or f"check the metadata that the pass leaves on `{name}`"
        elif item.kind == "attribute":
            why.lines.append(f"the pass changed the contents of {item.after}")
    old_inputs = pair.before.calls[change.origin or ""].inputs
    new_inputs = pair.after.calls[name].inputs
    for old in dict.fromkeys(old_inputs):
        if old in pair.changes.removed and not _is_rebuilt(pair, old, new_inputs):
            why.extend(_removal(pair, old))
    is_rewired = any(item.kind == "input" for item in change.fields)
    for new in dict.fromkeys(new_inputs if is_rewired else ()):
        if new not in pair.lineage.same and pair.after.nodes[new].op != "get_attr":
            why.lines.append(f"the pass added {show_call(pair.after.nodes[new])}")
            why.related.append(new)
    return why


def _is_rebuilt(pair: Pair, old: str, new_inputs: tuple[str, ...]) -> bool:
    added = (new for new in new_inputs if new not in pair.lineage.same)
    return any(pair.lineage.counterparts.get(new, (None,))[0] == old for new in added)


def _removal(pair: Pair, old: str) -> Explanation:
    step = pair.before_run.steps[old]
    source, made = next(iter(step.inputs.values()), None), step.value
    line = f"the pass removed {show_call(pair.before.nodes[old])}"
    if all(isinstance(v, Tensor) and is_plain(v) for v in (source, made)) and equal(source, made):
        assert source is not None
        if source.dtype == made.dtype and facts_of(source).layout != facts_of(made).layout:
            result = "contiguous" if made.is_contiguous() else f"take strides {made.stride()}"
            line = f"before this pass, `{old}` made the tensor {result}; the pass removed it"
    return Explanation([line], removed=[old], help=f"keep `{old}`").extend(_lost_shield(pair, old))


def _lost_shield(pair: Pair, old: str) -> Explanation:
    """Where a write lands now, if the removed node was a copy made to take it."""
    made = {block.id for block in pair.before_run.steps[old].blocks}
    for name, step in pair.before_run.steps.items():
        writer = pair.lineage.survivors.get(name)
        written = tensors_in([step.inputs[source] for source in step.wrote])
        if writer and any(storage_id(tensor) in made for tensor in written):
            now = listed(pair.after_run.steps[writer].wrote) or "other memory"
            op = op_name(pair.after.nodes[writer])
            line = f"`{old}` took the write of `{writer}` ({op}), which now lands in {now}"
            return Explanation([line], related=[writer])
    return Explanation()


def _changed_attributes(pair: Pair, name: str) -> Explanation:
    why, pending, seen = Explanation(), list(pair.after.calls[name].inputs), set[str]()
    while pending:
        source = pending.pop(0)
        node, step = pair.after.nodes[source], pair.after_run.steps[source]
        if source in seen:
            continue
        seen.add(source)
        if node.op != "get_attr":
            pending += [] if pair.counterparts(source) else pair.after.calls[source].inputs
            continue
        old = pair.old_value(source)
        if not isinstance(step.value, Tensor) or not isinstance(old, Tensor):
            continue
        if step.value.dtype == old.dtype and equal(step.value, old):
            continue
        apart = gap(step.value, old)
        detail = f"{show_value(old)} became {show_value(step.value)}"
        if apart and step.value.dtype == old.dtype:
            detail = f"by up to {apart.largest:.3g}"
        if source in pair.lineage.same:
            why.lines.append(f"it reads `{node.target}`, which the pass changed ({detail})")
        else:
            was = pair.counterparts(source)[0]
            why.lines.append(f"it reads `{node.target}`, which differs from `{was}` ({detail})")
        why.extend(Explanation([], ("attribute",), [source]))
    return why


def _overwritten_inputs(pair: Pair, name: str) -> Explanation:
    """In-place nodes that this one now sees, or no longer sees, ahead of it."""
    olds = pair.counterparts(name) or [pair.lineage.same.get(name, "")]
    old_step = pair.before_run.steps.get(olds[0])
    seen_before = set(old_step.writers if old_step else ())
    writers = pair.after_run.steps[name].writers
    why = Explanation()
    for writer in writers:
        reads_its_result = pair.after.calls[name].inputs == (writer,)
        if seen_before.isdisjoint(pair.lineage.ancestors(writer)) and not reads_its_result:
            target = listed(pair.after_run.steps[writer].wrote)
            line = f"`{writer}` now overwrites {target} before `{name}` reads that memory"
            remedy = f"let `{writer}` write to a copy, or run it after `{name}`"
            secret = undeclared_write(pair.after.nodes[writer], pair.after_run.steps[writer])
            why.extend(Explanation([line], ("overwritten",), [writer], [], secret.help or remedy))
            why.lines += secret.lines
            why.extend(explain_edit(pair, writer))
    still_seen = {old for writer in writers for old in pair.lineage.ancestors(writer)}
    old_inputs = set(pair.before.calls[olds[0]].inputs if old_step else ())
    for old in sorted(seen_before - still_seen - old_inputs):
        line = f"`{name}` used to see the write of `{old}`, and no longer does"
        gone = [old] if old in pair.changes.removed else []
        secret = undeclared_write(pair.before.nodes[old], pair.before_run.steps[old])
        remedy = secret.help or f"keep `{old}` ahead of `{name}`"
        why.extend(Explanation([line, *secret.lines], ("unwritten",), [], gone, remedy))
    return why


def _shifted_draws(pair: Pair, name: str) -> Explanation:
    step, olds = pair.after_run.steps[name], pair.counterparts(name)
    if step.drew_from is None or not olds:
        return Explanation()
    if pair.before_run.steps[olds[0]].drew_from in (None, step.drew_from):
        return Explanation()
    drew = [old for old, s in pair.before_run.steps.items() if s.drew_from is not None]
    gone = [old for old in drew if old in pair.changes.removed]
    reason = f"removed {listed(gone)}" if gone else "added or reordered random operators"
    line = f"`{name}` draws other numbers from the same seed, because the pass {reason}"
    return Explanation([line], ("draws",), [], gone, "keep every random operator, in its order")


def _reshaped_inputs(pair: Pair, name: str) -> Explanation:
    aspects = ("shape", "dtype", "layout", "device")
    inputs = [i for i in pair.after.calls[name].inputs if pair.differs(i, *aspects) is not False]
    why = Explanation()
    for source in inputs[:1]:
        new, old = pair.after_run.steps[source].value, pair.old_value(source)
        changed = [a for a in aspects if pair.differs(source, a)]
        for word in ("strides" if a == "layout" else a for a in changed[:1]):
            was, now = show_aspect(old, word), show_aspect(new, word)
            why.lines.append(f"its input `{source}` had {word} {was} and now has {now}")
        why.related.append(source)
        roots = pair.roots([source], lambda n: pair.differs(n, *aspects))
        for root in roots[:1] or [source]:
            why.related.append(root)
            why.extend(explain_edit(pair, root)).extend(_changed_attributes(pair, root))
            if root == source and pair.after.nodes[root].op == "get_attr":
                why.pattern += ("attribute",)
    return why
