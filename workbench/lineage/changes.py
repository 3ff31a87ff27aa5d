"""What was added, removed and changed between two graphs, and which edits repeat."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch.fx import Node

from workbench import _torch
from workbench.graph.overrides import override_of
from workbench.graph.program import Program, named_arguments, op_name
from workbench.graph.run import Run
from workbench.lineage.edits import EditIndex, PassLine
from workbench.lineage.lineage import Lineage
from workbench.tensors import rounding
from workbench.tensors.comparison import equal, has_data, relative_gap
from workbench.tensors.values import aspect, elements_of, identity, is_plain, leaves, show_aspect

ABSENT = "(absent)"
_FADED = 1e4  # A difference that shrinks by this factor has been made good.


@dataclass(frozen=True)
class Field:
    """One respect in which a node has changed."""

    kind: Literal["op", "argument", "input", "attribute", "override", "shape", "dtype", "strides"]
    name: str
    before: str
    after: str

    @property
    def is_edit(self) -> bool:
        """Whether the pass made this change itself, rather than causing it upstream."""
        return self.kind in ("op", "argument", "input", "attribute", "override")


@dataclass(frozen=True)
class Change:
    """A node that was added, removed or changed."""

    change: Literal["added", "removed", "changed"]
    node: str  # In the later graph, unless it was removed.
    op: str
    origin: str | None = None
    fields: tuple[Field, ...] = ()

    @property
    def is_edit(self) -> bool:
        return self.change != "changed" or any(item.is_edit for item in self.fields)


@dataclass(frozen=True)
class Side:
    """One of two graphs that are compared, with its run if it has one."""

    program: Program
    run: Run | None = None

    def value(self, name: str) -> Any:
        step = self.run.steps.get(name) if self.run else None
        return step.value if step and step.has_value else None

    def own_value(self, name: str) -> Any:
        """What the node itself gave. None if it borrowed a value to get past a crash."""
        step = self.run.steps.get(name) if self.run else None
        return step.value if step and not step.borrowed else None

    def form(self, name: str) -> Any:
        """A value with the right shape, dtype and strides, at no cost if the run was evicted."""
        return self.run.outline.get(name) if self.run and self.run.is_evicted else self.value(name)

    def body(self, path: str) -> "Side":
        runs = self.run.body_runs(path) if self.run else []
        return Side(self.program.bodies[path], runs[0] if runs else None)


def show_argument(value: Any) -> str:
    if type(value) in (int, float, Node, _Bare):  # Most arguments, and the tests below are slow.
        return repr(value)
    if isinstance(value, (tuple, list)):
        return "[" + ", ".join(map(show_argument, value)) + "]"
    if isinstance(value, torch.Tensor):
        return f"tensor of shape {tuple(value.shape)}"
    if isinstance(value, _torch.OpOverload):
        return str(value)
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    return repr(str(value)) if isinstance(value, torch.device) else repr(value)


def show_call(node: Node, rename: Callable[[str], str] = str) -> str:
    """A node as a line of code."""
    if node.op == "placeholder":
        return f"{rename(node.name)} = input"
    if node.op == "get_attr":
        return f"{rename(node.name)} = self.{node.target}"
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: _Bare(rename(n.name)))
    if node.op == "output":
        return f"return {show_argument(args[0] if args else None)}"
    parts = [*map(show_argument, args), *(f"{k}={show_argument(v)}" for k, v in kwargs.items())]
    override = override_of(node)
    remark = f"  # runs as {override.text}" if override and override.function else ""
    return f"{rename(node.name)} = {op_name(node)}({', '.join(parts)}){remark}"


class _Bare(str):
    """A name that prints without quotes."""

    __repr__ = str.__str__


@dataclass
class Changes:
    """The changes to one graph. Those inside its bodies are in `bodies`."""

    before: Side
    after: Side
    lineage: Lineage
    _of: dict[str, Change | None] = field(default_factory=dict)

    def of(self, name: str) -> Change | None:
        """The change to a node of the later graph."""
        if name not in self._of:
            node, old = self.after.program.nodes[name], self.lineage.same.get(name)
            if old is None:
                self._of[name] = Change(
                    "added", name, op_name(node), self.lineage.origins.get(name)
                )
            else:
                fields = (*self._edits(name, old), *self._effects(name, old))
                self._of[name] = (
                    Change("changed", name, op_name(node), old, fields) if fields else None
                )
        return self._of[name]

    def is_edited(self, name: str) -> bool:
        change = self.of(name)
        return change is not None and change.is_edit

    def counterpart(self, name: str) -> str | None:
        """The earlier node to hold a node's value against.

        A fused node stands for several. Unless it agrees with one, take that whose users it has.
        """
        olds = self.lineage.counterparts.get(name, ())
        if len(olds) > 1 and (new := self.after.value(name)) is not None:
            values = {old: value for old in olds if (value := self.before.value(old)) is not None}
            gaps = {o: gap for o, v in values.items() if (gap := relative_gap(new, v)) is not None}
            nearest = min(gaps, key=gaps.__getitem__, default=None)
            if nearest and (not gaps[nearest] or is_close(new, values[nearest])):
                return nearest
            olds = (*gaps, *values, *olds)
        return next(iter(olds), None)

    @cached_property
    def errors(self) -> dict[str, float]:
        """How far each node's value is from that of its counterpart, if it has a true one.

        `a @ b` has none in the `x @ a` that it replaced: the two differ on purpose, and on every
        way to a result that difference is made good.
        """
        found, lasting = {}, dict[str, float]()  # How much of a difference reaches a result.
        known: dict[Hashable, tuple[float | None, bool]] = {}
        steps = self.after.run.steps if self.after.run else {}
        for name, step in reversed(steps.items()):
            node = self.after.program.nodes[name]
            is_result = step.wrote or step.error or node.op == "output"
            onward = (lasting.get(user.name, 0.0) for user in node.users)
            lasting[name] = math.inf if is_result else max(onward, default=0.0)
            new = None if step.borrowed else step.value
            old = self.before.value(self.counterpart(name) or "")
            if new is None or old is None:
                continue
            if new is old and has_data(new):
                found[name] = lasting[name] = 0.0
                continue
            is_alike = _plainly_alike(new, old)  # Their views then differ just as they do.
            key = identity([elements_of(new), elements_of(old)]) if is_alike else name
            if key not in known:
                gap = relative_gap(new, old)
                known[key] = gap, not gap or is_close(new, old)
            gap, agrees = known[key]
            if gap is not None:
                if agrees or not min(gap, 1.0) > lasting[name] * _FADED:
                    found[name] = gap
                lasting[name] = 0.0 if agrees else min(lasting[name], gap)
        return found

    @cached_property
    def has_edits(self) -> bool:
        """Whether the pass did more than rename, here or in a body."""
        edited = self.removed or any(map(self.is_edited, self.after.program.nodes))
        return bool(edited) or any(body.has_edits for body in self.bodies.values())

    @cached_property
    def removed(self) -> dict[str, Change]:
        return {
            name: Change("removed", name, op_name(node), name)
            for name, node in self.before.program.nodes.items()
            if name not in self.lineage.survivors
        }

    def above(self, old: str) -> set[str]:
        """What an earlier node read, directly or through removed nodes."""
        found, waiting = set[str](), [old]
        while waiting:
            inputs = set(self.before.program.calls[waiting.pop()].inputs) - found
            found |= inputs
            waiting += inputs & self.removed.keys()
        return found

    @cached_property
    def bodies(self) -> dict[str, "Changes"]:
        return {
            path: Changes(self.before.body(old), self.after.body(path), lineage)
            for path, (old, lineage) in self.lineage.bodies.items()
        }

    def _edits(self, name: str, old_name: str) -> list[Field]:
        after, before = self.after.program, self.before.program
        new, old = after.nodes[name], before.nodes[old_name]
        fields = []
        if name in after.attributes or old_name in before.attributes:
            is_body = str(new.target) in self.lineage.bodies
            held = after.attributes.get(name), before.attributes.get(old_name)
            is_same = after.same_attribute(name, before, old_name) or _is_copy(*held)
            # One side is from a file without tensors, so neither run has values.
            is_unknown = _plainly_alike(*held) and has_data(held[0]) != has_data(held[1])
            is_unknown = is_unknown and not has_data(self.before.value(old_name))
            if not (is_body or is_same or is_unknown):
                fields.append(Field("attribute", "contents", f"`{old.target}`", f"`{new.target}`"))
        elif new.op != "placeholder" and (new.op != old.op or new.target != old.target):
            fields.append(Field("op", "op", op_name(old), op_name(new)))
        call, old_call = after.calls[name], before.calls[old_name]
        if call.override != old_call.override:
            texts = [c.override.text if c.override else "its operator" for c in (old_call, call)]
            fields.append(Field("override", "runs as", *texts))
        same_inputs = len(call.inputs) == len(old_call.inputs) and all(
            map(self._is_same_input, call.inputs, old_call.inputs)
        )
        if call.literals == old_call.literals and same_inputs:
            return fields
        given = named_arguments(old).keys() | named_arguments(new).keys()
        was, now = named_arguments(old, defaults=True), named_arguments(new, defaults=True)
        for key in [key for key in was | now if key in given]:
            if key in was and key in now and self._is_same_argument(now[key], was[key]):
                continue
            holds_node = _holds_node(was.get(key)) or _holds_node(now.get(key))
            texts = [show_argument(side[key]) if key in side else ABSENT for side in (was, now)]
            fields.append(Field("input" if holds_node else "argument", key, *texts))
        return fields

    def _is_same_input(self, new: str, old: str) -> bool:
        """A node's users have not changed just because it was replaced by a new one."""
        if new in self.lineage.same:
            return self.lineage.same[new] == old
        return old in self.lineage.counterparts.get(new, ()) and old not in self.lineage.survivors

    def _is_same_argument(self, new: Any, old: Any) -> bool:
        if isinstance(new, Node) and isinstance(old, Node):
            return self._is_same_input(new.name, old.name)
        if isinstance(new, (tuple, list)) and isinstance(old, (tuple, list)):
            return len(new) == len(old) and all(map(self._is_same_argument, new, old))
        return identity(new) == identity(old)

    def _effects(self, name: str, old_name: str) -> list[Field]:
        new, old = self.after.form(name), self.before.form(old_name)
        if new is None or old is None or new is old or _plainly_alike(new, old):
            return []
        fields = [
            Field(kind, kind, show_aspect(old, kind), show_aspect(new, kind))
            for kind in ("shape", "dtype")
            if aspect(new, kind) != aspect(old, kind)
        ]
        if aspect(new, "layout") != aspect(old, "layout"):
            texts = show_aspect(old, "strides"), show_aspect(new, "strides")
            fields.append(Field("strides", "strides", *texts))
        return fields

    @cached_property
    def rewrites(self) -> list[list[Change]]:
        """All changes, with those that one rewrite made together, in graph order."""
        groups: dict[Hashable, list[Change]] = defaultdict(list)
        homes = self._homes()
        for name, change in self.removed.items():
            groups[homes[name]].append(change)
        for name in self.after.program.nodes:
            if found := self.of(name):
                groups[homes.get(found.origin or "", found.origin or ("new", name))].append(found)
        order = self.before.program.order
        return [groups[key] for key in sorted(groups, key=lambda k: order.get(k, len(order)))]  # type: ignore[call-overload]

    @cached_property
    def fused(self) -> dict[str, str]:
        """Removed nodes that follow one whose override changed, each with that one's old name."""
        before, after = self.before.program, self.after.program
        homes = {
            old: old
            for new in after.overrides
            if (old := self.lineage.same.get(new))
            and before.overrides.get(old) != after.overrides[new]
        }
        for name in self.removed if homes else ():
            for source in before.calls[name].inputs:
                if source in homes:
                    homes[name] = homes[source]
        return {name: home for name, home in homes.items() if name != home}

    def _homes(self) -> dict[str, str]:
        """For each removed node, the old node whose rewrite took it away."""
        replaced = {
            old for new, old in self.lineage.origins.items() if new not in self.lineage.same
        }
        homes: dict[str, str] = {}
        for name in reversed(self.removed):
            if name in self.fused:
                homes[name] = self.fused[name]
                continue
            users = [user.name for user in self.before.program.nodes[name].users]
            homes[name] = name if name in replaced or not users else homes.get(users[0], users[0])
        return homes

    @cached_property
    def _rewrite_of(self) -> dict[str, list[Change]]:
        return {c.node: group for group in self.rewrites for c in group if c.change != "removed"}

    def rewrite_of(self, name: str) -> list[Change]:
        return self._rewrite_of.get(name, [])

    @cached_property
    def _edit_index(self) -> EditIndex:
        return EditIndex(self.lineage.edits)

    def made_at(self, change: Change) -> tuple[int, PassLine] | None:
        """When the pass made a change, as a position among its edits, and at which line."""
        index = self._edit_index
        if change.change == "removed":
            position = index.removing(change.node)
        elif change.is_edit:
            only_inputs = {f.kind for f in change.fields if f.is_edit} == {"input"}
            position = index.shaping(change.node, self.lineage.ancestors(change.node), only_inputs)
        else:
            position = None
        return None if position is None else (position, index.edits[position].line)


def is_close(new: Any, old: Any) -> bool:
    """Whether two values of one shape differ by no more than a few operators' rounding."""
    pairs = zip(leaves(new), leaves(old), strict=True)
    return all(equal(a, b) or rounding.is_near("loose", a, b) for a, b in pairs)


def _plainly_alike(new: Any, old: Any) -> bool:
    """Whether both are plain tensors of one shape, dtype and strides: the usual, quick case."""
    if not all(isinstance(value, torch.Tensor) and is_plain(value) for value in (new, old)):
        return False
    return (new.shape, new.dtype, new.stride()) == (old.shape, old.dtype, old.stride())


def _is_copy(new: Any, old: Any) -> bool:
    """Whether two weights differ only in where they are stored, as those of two exports do."""
    if not _plainly_alike(new, old) or new.is_meta or old.is_meta:
        return False
    forms = [(t.requires_grad, t.storage_offset(), t.device) for t in (new, old)]
    return forms[0] == forms[1] and equal(new, old)


def _holds_node(argument: Any) -> bool:
    found: list[Node] = []
    torch.fx.map_arg(argument, found.append)
    return bool(found)


def pattern_of(
    rewrite: list[Change], program: Program, before: Program, with_values: bool = False
) -> Hashable:
    """Equal for rewrites that differ only in place and, unless `with_values`, in constants."""

    def shape_of(change: Change) -> tuple[str, ...]:
        node = (before if change.change == "removed" else program).nodes[change.node]
        edits = [f"{item.kind} {item.name}" for item in change.fields if item.is_edit]
        edits += [item.before for item in change.fields if item.kind == "op"]
        if with_values:
            edits += [f"{f.before} {f.after}" for f in change.fields if f.kind == "argument"]
            is_whole = change.change != "changed" or any(f.kind == "op" for f in change.fields)
            if is_whole and node.op != "get_attr":
                edits.append(show_call(node, lambda _: "_").partition("(")[2])
        op = node.op if node.op in ("get_attr", "call_module") else change.op
        return change.change, op, *(edits or [item.kind for item in change.fields])

    return tuple(sorted(map(shape_of, rewrite)))
