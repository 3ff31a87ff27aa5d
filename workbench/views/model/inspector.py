"""Everything that the inspector shows of one node."""

from collections.abc import Hashable
from functools import cache
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from workbench import _torch
from workbench.errors import short_path
from workbench.graph.program import named_arguments, op_name
from workbench.lineage.changes import show_argument
from workbench.tensors.comparison import equal, has_data
from workbench.tensors.values import elements_of, identity, is_plain, tensors_in
from workbench.views import memory
from workbench.views.dispatch import dispatch_table
from workbench.views.model.facts import clip, facts
from workbench.views.model.flat_graph import FlatGraph, Vertex
from workbench.views.model.measures import bytes_of
from workbench.views.model.statistics import error_map, statistics

_LONGEST_ARGUMENT, _MOST_LINKS, _MOST_TENSORS = 200, 40, 8


class Inspector:
    """The source of the inspector's data, with a cache of statistics and kernels."""

    def __init__(self, hides_weights: bool) -> None:
        self._hides_weights = hides_weights
        self._statistics = WeakIdKeyDictionary()  # Stages share most of their tensors.
        self._by_storage = WeakIdKeyDictionary()  # A view has the statistics of its base.
        self._kernels: dict[Hashable, dict[str, Any]] = {}
        self._short_path = cache(short_path)

    def describe(self, graph: FlatGraph, name: str, compares: bool) -> dict[str, Any]:
        vertex = graph.vertices[name]
        node, node_run, value = vertex.node, vertex.node_run, vertex.value
        old, change = vertex.old_value if compares else None, vertex.change
        place = vertex.place
        why = memory.failed_view(vertex.side, vertex.local)
        withheld = self._hides_weights and name in graph.from_weights
        same = _is_same(value, old)
        is_step = same is False and not vertex.has_true_counterpart
        same = None if is_step else same
        tensors, override = tensors_in(value), vertex.side.program.overrides.get(vertex.local)
        return {
            "name": name,
            "op": op_name(node),
            "schema": str(_torch.schema_of(node.target) or ""),
            "kernels": self._kernels_of(vertex),
            "override": override and override.text,
            "change": change and change.change,
            "isEdited": bool(change and change.is_edit),
            "fields": [[f.name, f.before, f.after] for f in change.fields] if change else [],
            "arguments": _arguments(vertex),
            "inputs": vertex.inputs[:_MOST_LINKS],
            "users": graph.users[name][:_MOST_LINKS],
            "raises": str(node_run.error) if node_run and node_run.error else None,
            "ran": node.op == "output"
            or bool(node_run and node_run.has_value and not node_run.borrowed),
            "afterCrash": value is not None and name in graph.from_stand_ins,
            "after": facts(value),
            "before": facts(old),
            "device": str(tensors[0].device) if tensors else None,
            "bytes": bytes_of(vertex),
            "same": same,
            "isStep": is_step,
            "against": vertex.changes.counterpart(vertex.local) if same is not None else None,
            "withheld": withheld,
            "statistics": [] if withheld else self._statistics_of(value),
            "moreTensors": max(len(tensors) - _MOST_TENSORS, 0),
            "errorMap": error_map(value, old) if same is False and not withheld else None,
            "memory": why and why._repr_html_(),
            "phase": vertex.phase,
            "forward": graph.forward_nodes.get(name),
            "module": place.module,
            "source": self._short_path(place.source or ""),
            "code": place.code,
        }

    def _kernels_of(self, vertex: Vertex) -> dict[str, Any] | None:
        operator = _torch.operator_of(vertex.node.target)
        if operator is None or not _torch.is_dispatched(operator):
            return None
        tensors = tensors_in(vertex.node_run.inputs) if vertex.node_run else []
        key = operator, *{(t.device, t.layout, t.is_nested, t.is_quantized) for t in tensors}
        if key not in self._kernels:
            table = dispatch_table(operator, *tensors)
            is_custom = operator.namespace not in ("aten", "prims")
            shown = [row for row in table.rows if row.is_usual or row.selected or is_custom]
            rows = [[row.key, row.text, row.selected] for row in shown]
            self._kernels[key] = {"rows": rows, "outcome": table.outcome}
        return self._kernels[key]

    def _statistics_of(self, value: Any) -> list[dict[str, Any]]:
        """Of each tensor in a value, under the index that reaches it."""
        leaves: Any = [((), value)]
        if not isinstance(value, Tensor):
            leaves = _torch.pytree.tree_flatten_with_path(value)[0]
        tensors = [(path, leaf) for path, leaf in leaves if isinstance(leaf, Tensor)]
        found = []
        for path, tensor in tensors[:_MOST_TENSORS]:
            if (figures := self._statistics.get(tensor)) is None:
                figures = self._statistics[tensor] = self._shared_statistics(elements_of(tensor))
            if figures:
                found.append(figures | {"index": _torch.pytree.keystr(path)})
        return found

    def _shared_statistics(self, elements: Tensor) -> dict[str, Any] | None:
        if not is_plain(elements):
            return statistics(elements)
        known = self._by_storage.setdefault(elements.untyped_storage(), {})
        if (key := identity(elements)) not in known:
            known[key] = statistics(elements)
        return known[key]


def _is_same(new: Any, old: Any) -> bool | None:
    """None where either has no numbers to compare."""
    if new is None or old is None or not has_data(new):
        return None
    return new is old or (equal(new, old) if has_data(old) else None)


def _arguments(vertex: Vertex) -> list[dict[str, Any]]:
    given, node_run = named_arguments(vertex.node), vertex.node_run
    rows = []
    for name, argument in named_arguments(vertex.node, defaults=True).items():
        row: dict[str, Any] = {
            "name": name,
            "text": clip(show_argument(argument), _LONGEST_ARGUMENT),
        }
        if isinstance(argument, Node):
            row["node"] = vertex.prefix + argument.name
            row["facts"] = facts(node_run.inputs.get(argument.name)) if node_run else None
        elif name not in given:
            row["default"] = True
        rows.append(row)
    return rows
