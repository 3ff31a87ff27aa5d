"""Telling a wrong rewrite from a right one whose input lost or gained a step.

The rewritten nodes run again on the input that the old ones had. If they then give the old value,
the fault is the edit next to them, such as a dropped attention mask.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from workbench.checks.compare.pair import Pair
from workbench.graph.collectives import communicates
from workbench.graph.program import CALLS
from workbench.graph.subgraph import SubgraphBuilder
from workbench.lineage.changes import is_close
from workbench.tensors.comparison import equal, has_data, same_shape

_MOST_NODES = 32


class Neighbours:
    """The edits at the inputs of one rewritten node, which differs from its counterpart."""

    def __init__(self, pair: Pair, name: str) -> None:
        self._pair, self._name = pair, name
        self._bypassed = {edit.bypassed for edit in pair.lineage.edits}

    def dropped(self) -> tuple[str, str] | None:
        """The removed node whose value is missing, and the node that is read in its place."""
        pair, name = self._pair, self._name
        removed = (c.node for c in pair.changes.rewrite_of(name) if c.change == "removed")
        for old in removed:
            if old in self._bypassed and old not in pair.counterparts(name):
                for source in self._region(name)[1]:
                    is_above = not pair.changes.above(old).isdisjoint(pair.counterparts(source))
                    if is_above and self._is_right_with(source, old):
                        return old, source
        return None

    def inserted(self) -> str | None:
        """The new node that took over the readers of one which is still there."""
        pair = self._pair
        members = self._region(self._name)[0] if self._wanted is not None else []
        for member in members[:-1] if len(members) <= _MOST_NODES else ():
            for source in self._region(member)[1]:
                old = pair.lineage.same.get(source)
                if old and old in self._bypassed and self._is_right_with(member, old):
                    return member
        return None

    @cached_property
    def _wanted(self) -> Any:
        return self._pair.old_value(self._name)

    def _region(self, end: str, cut: str = "") -> tuple[list[str], list[str]]:
        """A node with the new ones and weights that lead to it, and the nodes that they read."""
        pair, members, inputs, waiting = self._pair, set[str](), set[str](), [end]
        while waiting:
            if (member := waiting.pop()) not in members:
                members.add(member)
                for source in pair.after.calls[member].inputs:
                    op = pair.after.nodes[source].op
                    is_inner = op == "get_attr" or (op in CALLS and not pair.counterparts(source))
                    if is_inner and source != cut:
                        waiting.append(source)
                    else:
                        inputs.add(source)
        position = pair.after.order.__getitem__
        return sorted(members, key=position), sorted(inputs, key=position)

    def _is_right_with(self, new: str, old: str) -> bool:
        """Whether the node has its old value once `new` is given that of `old`, which it lacks."""
        pair, wanted = self._pair, self._wanted
        value, lost = pair.after_run.steps[new].value, pair.changes.before.value(old)
        if any(each is None or not has_data(each) for each in (wanted, value, lost)):
            return False
        members, inputs = self._region(self._name, new)
        if len(members) > _MOST_NODES or not same_shape(value, lost) or equal(value, lost):
            return False
        # Old values throughout, so that a fault further up does not change the answer.
        given = {source: pair.old_value(source) for source in inputs} | {new: lost}
        result = self._result(members, given)
        # Being close proves nothing of a step that changed the value as little.
        agrees = equal if is_close(value, lost) else is_close
        return same_shape(result, wanted) and agrees(result, wanted)

    def _result(self, members: list[str], given: Mapping[str, Any]) -> Any:
        program = self._pair.after
        builder = SubgraphBuilder(program)
        for source, value in given.items():
            builder.take(program.nodes[source], value, value)
        for member in members:
            builder.copy(program.nodes[member])
        region = builder.finish([self._name])
        if communicates(region.program):
            return None
        runner = self._pair.runner.but(calls=(region.inputs,), is_example=False, rehearses=True)
        return runner.run(region.program).steps[builder.copies[self._name].name].value
