"""Taking back what a pass did at some nodes, and leaving the rest of its work in place."""

import bisect
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from workbench.graph.layers import is_observer
from workbench.graph.modules import copy_module, set_attribute
from workbench.graph.program import Program
from workbench.investigate.fixes.surgery import arrange, nodes_named
from workbench.lineage.lineage import Lineage
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors


@dataclass(frozen=True, eq=False)
class Undo:
    """A patch that takes back some edits. It is given `after` again, under the same names."""

    before: Program
    after: Program
    lineage: Lineage
    undone: tuple[str, ...]  # In `after`.
    effects: tuple[str, ...] = ()  # In `before`: removed nodes that nothing read, such as writes.

    def __call__(self, module: GraphModule) -> None:
        _Splice(self, module).run()


class _Splice:
    """One application of an `Undo`: old nodes, spliced into the pass's result."""

    def __init__(self, undo: Undo, module: GraphModule) -> None:
        self._undo, self._module, self._graph = undo, module, module.graph
        self._before, self._lineage = undo.before, undo.lineage
        self._nodes = {node.name: node for node in self._graph.nodes}
        self._undone = nodes_named(module, undo.undone)
        self._rebuilt: dict[str, Node] = {}
        self._stand_ins = {
            olds[0]: new
            for new, olds in self._lineage.counterparts.items()
            if new not in self._lineage.same and new not in undo.undone
        }
        self._sequence = list(self._nodes.values())
        origins = (self._lineage.origins.get(name, "") for name in self._nodes)
        self._reached = list(accumulate((self._before.order.get(o, -1) for o in origins), max))

    def run(self) -> None:
        same = self._lineage.same
        for node in self._undone:
            for user in [user for user in node.users if user not in self._undone]:
                if (wanted := self._wanted(node, user)) not in (None, same.get(node.name)):
                    user.replace_input_with(node, self._resolve(str(wanted)))
        for node in self._undone:
            if node.name in same and node.op != "placeholder":
                self._restore(node, same[node.name])
        for old in self._undo.effects:
            self._resolve(old)
        self._erase_unused()
        arrange(self._graph, list(self._graph.nodes))

    def _wanted(self, node: Node, user: Node) -> str | None:
        """The old node whose value this user takes from `node`."""
        olds = self._lineage.counterparts.get(node.name, ())
        calls = [self._before.calls[old] for old in self._lineage.ancestors(user.name)]
        read = (old for old in olds if any(old in call.inputs for call in calls))
        return next(read, olds[0] if olds else None)

    def _resolve(self, old: str) -> Node:
        present = self._lineage.survivors.get(old) or self._stand_ins.get(old)
        if node := self._nodes.get(present or "") or self._lifted_weight(present):
            return node
        if is_observer(self._before.attributes.get(old)):  # It gives its input, and is done with.
            return self._resolve(self._before.calls[old].inputs[0])
        if old not in self._rebuilt:
            source = self._before.nodes[old]
            place = bisect.bisect_left(self._reached, self._before.order[old])
            with self._graph.inserting_before(self._sequence[min(place, len(self._sequence) - 1)]):
                target = self._target(old)
                node = self._rebuilt[old] = self._graph.create_node(source.op, target, name=old)
            self._restore(node, old)
        return self._rebuilt[old]

    def _lifted_weight(self, name: str | None) -> Node | None:
        """A pass may get a program's own graph, in which weights are inputs under other names."""
        after = self._undo.after
        if name not in after.attributes or after.exported is None:
            return None
        specs = after.exported.graph_signature.input_specs
        inputs = (spec.arg.name for spec in specs if spec.target == after.nodes[name].target)
        return self._nodes.get(next(inputs, ""))

    def _restore(self, node: Node, old: str) -> None:
        source = self._before.nodes[old]
        node.op, node.target = source.op, self._target(old)
        arguments = source.args, source.kwargs
        node.args, node.kwargs = torch.fx.map_arg(arguments, lambda n: self._resolve(n.name))
        stamp = {key: item for key, item in node.meta.items() if key == "custom"}
        node.meta = source.meta | stamp

    def _target(self, old: str) -> Any:
        """An attribute that the pass dropped or changed is put back."""
        target, survivor = self._before.nodes[old].target, self._lineage.survivors.get(old)
        if old not in self._before.attributes:
            return target
        after = self._undo.after
        is_body = any(target == path for path, _ in self._lineage.bodies.values())
        if survivor and (is_body or after.same_attribute(survivor, self._before, old)):
            return after.nodes[survivor].target
        value = self._before.attributes[old]
        is_module = isinstance(value, nn.Module)
        copy = copy_module(value, Copier()) if is_module else map_tensors(Copier(), value)
        set_attribute(self._module, str(target), copy)
        return target

    def _erase_unused(self) -> None:
        pending = list(self._undone)
        while pending:
            node = pending.pop()
            is_new = node.name in self._nodes and node.name not in self._lineage.same
            if is_new and not node.users and node.op != "output":
                pending += node.all_input_nodes
                del self._nodes[node.name]
                self._graph.erase_node(node)
