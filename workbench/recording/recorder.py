"""Following one graph through a compiler, with a snapshot after everything that changes it."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.errors import WorkbenchError
from workbench.graph.lineage import Evidence
from workbench.graph.modules import copy_module, graph_modules, named_tensors
from workbench.graph.program import CALLS, Program, call_of
from workbench.recording.step import PassError, Step, StepSource, next_step, step_without_graph
from workbench.recording.tracebacks import pass_error
from workbench.recording.watcher import Watcher, remove_stamps
from workbench.results.reasons import Reason
from workbench.tensors.storage import Copier


@dataclass(frozen=True)
class Frame:
    """A graph as one step left it. A step that changed nothing shares the module before it."""

    name: str
    level: str  # The compiler's word for this form of the graph.
    module: GraphModule
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    error: PassError | None = None
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Recorded(StepSource):
    """The work of a pass that ran inside a compiler. It holds for one graph only."""

    frame: Frame = field(compare=False, repr=False)
    given: Program = field(compare=False, repr=False)
    program: Program = field(compare=False, repr=False)
    unchecked: tuple[Reason, ...] = ()

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        if earlier[-1].program is not self.given:
            raise WorkbenchError(
                f"`{self.name}` was recorded inside a compiler, and cannot run on another graph",
                "change the compiler's passes or options, and compile again",
            )
        fields = {"policy": self.policy, "unchecked": self.unchecked, "seconds": self.frame.seconds}
        if self.frame.error:
            return step_without_graph(earlier, name, error=self.frame.error, **fields)
        return next_step(earlier, name, self.program, self.frame.evidence, **fields)


def _version(tensor: Tensor) -> Hashable:
    return id(tensor), None if tensor.is_inference() else tensor._version


def _contents(root: GraphModule) -> list[Any]:
    """Equal only while no node, argument or constant has changed."""
    return [
        [(n, n.name, n.op, id(n.target), call_of(n)) for n in module.graph.nodes]
        for _, module in graph_modules(root)
    ] + [[(path, _version(tensor)) for path, tensor in named_tensors(root).items()]]


class Recorder:
    """The frames of one graph that someone else's code edits. Hooks tell it when to look."""

    def __init__(self, root: GraphModule, level: str) -> None:
        self.frames: list[Frame] = []
        self.root, self.level = root, level
        self.doing = "compile"  # The stage to blame for an exception.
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

    def move_to(self, root: GraphModule, name: str, level: str | None = None) -> None:
        """Go on with a graph that was made from the present one, or with that one again."""
        if root is self.root:
            self.mark(name)
        else:
            self._copied(root, name, level or self.level)

    def _copied(self, root: GraphModule, name: str, level: str) -> None:
        self.close()
        stamped = {
            node.name: ("", source)
            for node in root.graph.nodes
            if node.op in CALLS and (source := self.source_of(node, level))
        }
        self.root, self.level = root, level
        self._snapshot(name, {"": Evidence(stamped=stamped)})

    def source_of(self, node: Node, level: str) -> str | None:
        """The node of the present graph that one of a copy was made from."""
        return node.name

    def annotate(self, snapshot: GraphModule) -> None:
        """Complete a snapshot that is about to become the next frame."""

    def fail(self, error: BaseException) -> None:
        last = self.frames[-1]
        failure = pass_error(error, Program(last.module))
        self.frames.append(replace(last, name=self.doing, evidence={}, error=failure))

    def close(self) -> None:
        self._watcher.finish(self.root)

    def _snapshot(self, name: str, evidence: Mapping[str, Evidence]) -> None:
        seconds = time.perf_counter() - self._since
        module = copy_module(self.root, self._keep)
        self.annotate(module)
        self.frames.append(Frame(name, self.level, module, evidence, seconds=seconds))
        self._graph: Graph = self.root.graph
        self._contents: list[Any] = _contents(self.root)
        self._watcher: Watcher = Watcher(self.root)
        remove_stamps(self.root)  # Compilers read that metadata.
        self._since = time.perf_counter()

    def _keep(self, tensor: Tensor) -> Tensor:
        if tensor.is_mkldnn:  # A packed weight, which does not survive being copied.
            return tensor
        if _version(tensor) not in self._constants:
            self._constants[_version(tensor)] = tensor, Copier(Tensor.clone)(tensor)
        return self._constants[_version(tensor)][1]
