"""Following one graph through the compiler, with a snapshot after everything that changes it."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.graph.lineage import Evidence
from workbench.graph.modules import copy_module, graph_modules, named_tensors
from workbench.graph.program import CALLS, call_of
from workbench.recording.watcher import Watcher, remove_stamps
from workbench.tensors.storage import Copier
from workbench.tensors.values import leaves

Level = Literal["dynamo", "aten", "joint", "forward", "backward"]


@dataclass(frozen=True)
class Frame:
    """A graph as one step left it. A step that changed nothing shares the module before it."""

    name: str
    level: Level
    module: GraphModule
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    error: BaseException | None = None
    seconds: float = 0.0


def _version(tensor: Tensor) -> Hashable:
    return id(tensor), None if tensor.is_inference() else tensor._version


def _contents(root: GraphModule) -> list[Any]:
    """Equal only while no node, argument or constant has changed."""
    return [
        [(n, n.name, n.op, id(n.target), call_of(n)) for n in module.graph.nodes]
        for _, module in graph_modules(root)
    ] + [[(path, _version(tensor)) for path, tensor in named_tensors(root).items()]]


def _traced_from(node: Node) -> str | None:
    """Tracing notes a node's source. The partitioner and other copiers keep its name instead."""
    sources = node.meta.get("from_node") or []
    return sources[-1].name if sources else None


def _carry_descriptions(before: Frame, module: GraphModule, level: Level) -> None:
    """A pass that makes a new output node loses what AOTAutograd says of each output."""
    olds, news = (each.graph.find_nodes(op="output") for each in (before.module, module))
    if olds and news and "desc" in olds[0].meta and "desc" not in news[0].meta:
        described = list(olds[0].meta["desc"])
        if level != before.level:  # The forward results stay in front, and saved values follow.
            described = [each for each in described if each is not None and not each.is_grad()]
            described += [None] * (len(leaves(news[0].args)) - len(described))
        news[0].meta["desc"] = described


class Recorder:
    def __init__(self, root: GraphModule, level: Level) -> None:
        self.frames: list[Frame] = []
        self.root, self.level = root, level
        self.phases: list[str] = []  # Those that have ended.
        self.doing = "compile_fx"  # The stage to blame for an exception.
        self._constants: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._since = time.perf_counter()
        self._snapshot("trace", {})

    def holds(self, module: Any) -> str | None:
        """The path of the graph, or of one of its bodies."""
        return next((path for path, held in graph_modules(self.root) if held is module), None)

    def is_copied_as(self, module: GraphModule) -> bool:
        inputs = [
            [n.name for n in m.graph.find_nodes(op="placeholder")] for m in (self.root, module)
        ]
        return inputs[0] == inputs[1]

    def mark(self, name: str, even_if_idle: bool = False) -> None:
        if self.root.graph is not self._graph:
            self._copied(self.root, name, self.level)
        elif _contents(self.root) != self._contents:
            self._snapshot(name, self._watcher.finish(self.root))
        elif even_if_idle:
            seconds = time.perf_counter() - self._since
            self.frames.append(Frame(name, self.level, self.frames[-1].module, seconds=seconds))
        self._since = time.perf_counter()

    def move_to(self, root: GraphModule, name: str, level: Level | None = None) -> None:
        """Go on with a graph that was made from the present one, or with that one again."""
        if root is self.root:
            self.mark(name)
        else:
            self._copied(root, name, level or self.level)

    def _copied(self, root: GraphModule, name: str, level: Level) -> None:
        self.close()
        traced = self.level == "dynamo" and level != "dynamo"
        stamped = {
            node.name: ("", source)
            for node in root.graph.nodes
            if node.op in CALLS and (source := _traced_from(node) if traced else node.name)
        }
        self.root, self.level = root, level
        self._snapshot(name, {"": Evidence(stamped=stamped)})

    def fail(self, error: BaseException) -> None:
        self.frames.append(replace(self.frames[-1], name=self.doing, evidence={}, error=error))

    def close(self) -> None:
        self._watcher.finish(self.root)

    def _snapshot(self, name: str, evidence: Mapping[str, Evidence]) -> None:
        seconds = time.perf_counter() - self._since
        module = copy_module(self.root, self._keep)
        if self.frames:
            _carry_descriptions(self.frames[-1], module, self.level)
        self.frames.append(Frame(name, self.level, module, evidence, seconds=seconds))
        self._graph: Graph = self.root.graph
        self._contents: list[Any] = _contents(self.root)
        self._watcher: Watcher = Watcher(self.root)
        remove_stamps(self.root)  # Inductor reads that metadata, and edits its graphs in place.
        self._since = time.perf_counter()

    def _keep(self, tensor: Tensor) -> Tensor:
        if tensor.is_mkldnn:  # A packed weight, which does not survive being copied.
            return tensor
        if _version(tensor) not in self._constants:
            self._constants[_version(tensor)] = tensor, Copier(Tensor.clone)(tensor)
        return self._constants[_version(tensor)][1]
