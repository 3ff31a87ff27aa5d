"""Watching a pass for evidence of which node became which."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.graph.modules import graph_modules
from workbench.graph.program import CALLS
from workbench.lineage.lineage import Evidence
from workbench.recording.edits.edit_log import begin_log, take_log
from workbench.recording.edits.log_reader import LogReader, Origin

# Of all metadata, only `custom` survives decomposition, `Transformer` and re-export.
_STAMP = "workbench_origin"


def _stamp_of(node: Node) -> Origin | None:
    custom = node.meta.get("custom")
    stamp = custom.get(_STAMP) if isinstance(custom, dict) else None
    if not isinstance(stamp, str):
        return None
    path, _, name = stamp.rpartition("/")
    return path, name


def remove_stamps(root: GraphModule) -> None:
    for _, module in graph_modules(root):
        for holder in (module, *module.graph.nodes):
            custom = holder.meta.get("custom")
            if isinstance(custom, dict) and _STAMP in custom:
                rest = {key: value for key, value in custom.items() if key != _STAMP}
                holder.meta["custom"] = rest
                if not rest:
                    del holder.meta["custom"]


class _Hook:
    """A module's replace hook. It follows a deep copy, and lets a pass pickle the module."""

    def __init__(self, note: Callable[[Node, str, Node], None]) -> None:
        self._note = note

    def __call__(self, old: Node, new: str, user: Node) -> None:
        self._note(old, new, user)

    def __deepcopy__(self, _: object) -> "_Hook":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (dict,)  # Takes the hook's keywords, and does nothing.


class PassObserver:
    """The collector of lineage evidence while one pass runs."""

    def __init__(self, root: GraphModule, restamp: bool = True, stamps: bool = True) -> None:
        """Without `restamp`, nodes stand for those whose stamps they already carry.

        Without `stamps`, nothing is written into the graph, and only edits in place are followed.
        """
        self._origins: dict[Node, Origin] = {}
        self._replaced: dict[tuple[Graph, str], dict[Origin, None]] = defaultdict(dict)
        self._modules = [module for _, module in graph_modules(root)]
        self._graphs = {path: module.graph for path, module in graph_modules(root)}
        self._hook = _Hook(self._note_replacement)
        for path, module in graph_modules(root):
            _torch.replace_hooks(module).append(self._hook)
            begin_log(module.graph)
            for node in module.graph.nodes:
                # Export copies the `custom` of placeholders by name, and asserts where names moved.
                if restamp and stamps and node.op in CALLS:
                    stamp = {_STAMP: f"{path}/{node.name}"}
                    node.meta["custom"] = {**node.meta.get("custom", {}), **stamp}
                if restamp or _stamp_of(node) == (path, node.name):
                    self._origins[node] = path, node.name

    def _note_replacement(self, old: Node, new: str, user: Node) -> None:
        earlier = list(self._replaced.get((user.graph, old.name), ()))
        in_place = user.graph.owning_module in self._modules
        own = self._origins.get(old) if in_place else _stamp_of(old)
        for origin in [own, *earlier] if own else earlier:
            self._replaced[user.graph, new][origin] = None

    def finish(self, result: GraphModule, pass_name: str = "") -> dict[str, Evidence]:
        """Stop watching, and give the evidence for each graph in the result, by path."""
        results, found = dict(graph_modules(result)), {}
        for module in (*self._modules, *results.values()):
            hooks = _torch.replace_hooks(module)
            hooks[:] = [hook for hook in hooks if hook is not self._hook]
        graphs = [*self._graphs.values(), *(module.graph for module in results.values())]
        logs = {graph: take_log(graph) for graph in dict.fromkeys(graphs)}
        origins = {
            history: self._origins[node]
            for log in logs.values()
            for node, history in log.histories.items()
            if node in self._origins
        }
        for path, module in results.items():
            evidence = found[path] = Evidence()
            for node in module.graph.nodes:
                if node in self._origins:
                    evidence.kept[node.name] = self._origins[node]
                elif stamp := _stamp_of(node):
                    evidence.stamped[node.name] = stamp
                if replaced := self._replaced.get((module.graph, node.name)):
                    evidence.replaced[node.name] = list(replaced)
            reader = LogReader(module.graph, logs[module.graph], origins)
            reader.add_retraced(evidence)
            evidence.edits = reader.edits(logs[self._graphs.get(path, module.graph)], pass_name)
        return found
