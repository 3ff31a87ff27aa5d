"""Following one graph through a compiler, with a snapshot after everything that changes it."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.errors import WorkbenchError
from workbench.graph.modules import copy_module, graph_modules, named_tensors
from workbench.graph.program import CALLS, Program, call_of
from workbench.lineage.lineage import Evidence
from workbench.recording.edits.observer import PassObserver
from workbench.recording.step import PassError, Step, StepSource, next_step, step_without_graph
from workbench.recording.tracebacks import pass_error
from workbench.results.reasons import Reason
from workbench.tensors.storage import Copier
from workbench.tensors.values import identity


@dataclass(frozen=True, eq=False)
class Frame:
    """A graph as one step left it. A step that changed nothing shares the module before it."""

    name: str
    level: str  # The compiler's word for this form of the graph.
    module: GraphModule
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    error: PassError | None = None
    seconds: float = 0.0
    function: Any = None  # The pass that made it, if one was seen.


@dataclass(frozen=True, kw_only=True)
class RecordedPass(StepSource):
    """The work of a pass that ran inside a compiler. It holds for one graph only."""

    frame: Frame = field(compare=False, repr=False)
    given: Program = field(compare=False, repr=False)
    program: Program = field(compare=False, repr=False)
    unchecked: tuple[Reason, ...] = ()
    patterns: tuple[tuple[str, frozenset[str]], ...] = ()

    @property
    def code(self) -> Any:
        return self.frame.function

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        if earlier[-1].program is not self.given:
            raise WorkbenchError(
                f"`{self.name}` was recorded inside a compiler, and cannot run on another graph",
                "change the compiler's passes or options, and compile again",
            )
        fields = {"policy": self.policy, "unchecked": self.unchecked, "seconds": self.frame.seconds}
        if self.frame.error:
            return step_without_graph(earlier, name, error=self.frame.error, **fields)
        return next_step(
            earlier, name, self.program, self.frame.evidence, patterns=self.patterns, **fields
        )


def version_of(tensor: Tensor) -> Hashable:
    return id(tensor), identity(tensor), _torch.version_of(tensor)


class FrameRecorder:
    """The frames of one graph that someone else's code edits. Hooks tell it when to look.

    It writes nothing into the graph, so that the compiler gives what it would give without us.
    """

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
        with _torch.modes_off():
            if self.root.graph is not self._graph:
                self._copied(self.root, name, self.level)
            elif self.contents() != self._contents:
                self._snapshot(name, self._observer.finish(self.root, name))
            elif even_if_idle:
                seconds = time.perf_counter() - self._since
                self.frames.append(Frame(name, self.level, self.frames[-1].module, seconds=seconds))
        self._since = time.perf_counter()

    def credit(self, name: str, function: Any) -> None:
        """Name the pass that made the last frame, if that frame is this stage's."""
        if self.frames[-1].name == name:
            self.frames[-1] = replace(self.frames[-1], function=function)

    def move_to(self, root: GraphModule, name: str, level: str | None = None) -> None:
        """Go on with a graph that was made from the present one, or with that one again."""
        if root is self.root:
            self.mark(name)
        else:
            self._copied(root, name, level or self.level)

    def _copied(self, root: GraphModule, name: str, level: str) -> None:
        edits = self._observer.finish(root, name)[""].edits
        stamped = {name: ("", old) for name, old in self.sources_of(root, level).items()}
        self.root, self.level = root, level
        self._snapshot(name, {"": Evidence(stamped=stamped, edits=edits)})

    def sources_of(self, copy: GraphModule, level: str) -> dict[str, str]:
        """For the calls of a copy, the nodes of the present graph that they were made from."""
        return {node.name: node.name for node in copy.graph.nodes if node.op in CALLS}

    def contents(self) -> list[Any]:
        """A value that changes when a node, an argument or a constant does."""
        return [
            [(n, n.name, n.op, id(n.target), call_of(n), _claim(n)) for n in module.graph.nodes]
            for _, module in graph_modules(self.root)
        ] + [[(path, version_of(tensor)) for path, tensor in named_tensors(self.root).items()]]

    def copy_root(self) -> GraphModule:
        """The module of the next frame."""
        return copy_module(self.root, self.keep)

    def fail(self, error: BaseException) -> None:
        last = self.frames[-1]
        failure = pass_error(error, Program(last.module))
        self.frames.append(replace(last, name=self.doing, evidence={}, error=failure))

    def close(self) -> None:
        """Take the hooks off the graph."""
        self._observer.finish(self.root)

    def open(self) -> None:
        self._observer: PassObserver = PassObserver(self.root, stamps=False)

    def _snapshot(self, name: str, evidence: Mapping[str, Evidence]) -> None:
        seconds = time.perf_counter() - self._since
        with _torch.modes_off(), torch.inference_mode(False):  # To copy real constants.
            self.frames.append(Frame(name, self.level, self.copy_root(), evidence, seconds=seconds))
            self._contents: list[Any] = self.contents()
        self._graph: Graph = self.root.graph
        self.open()
        self._since = time.perf_counter()

    def share_constants(self, other: "FrameRecorder") -> None:
        """Go on with another recorder's copies of the weights, and make no second set."""
        self._constants = other._constants
        self.frames[:] = [replace(self.frames[0], module=self.copy_root())]

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.is_mkldnn:  # A packed weight, which does not survive being copied.
            return tensor
        if (version := version_of(tensor)) not in self._constants:
            self._constants[version] = tensor, Copier(Tensor.clone)(tensor)
        return self._constants[version][1]


def _claim(node: Node) -> int:
    """The identity of a node's `val`, since a pass may change nothing but that."""
    return id(node.meta.get("val"))
