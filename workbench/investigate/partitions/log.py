"""The hooks on `torch.fx`'s partitioners, and the log that they and integrations write to."""

import contextlib
import functools
import inspect
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes import splitter_base
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner

from workbench.graph.modules import attribute
from workbench.graph.places import Place
from workbench.graph.program import CALLS, op_name
from workbench.investigate.inside.control_flow import SourceFile
from workbench.investigate.partitions.rejections import RejectionTracer
from workbench.recording.intercept import intercepted, shielded
from workbench.results.partitions import Assignment, Partitioning

_MOST_TRACED = 50  # Calls of one predicate on one operator. Tracing makes a call much slower.
_DROPPED = "it is supported, but its partition was not kept, as happens to one that is too small"


class PartitionLog:
    """What partitioners have decided while it was installed, the latest last."""

    def __init__(self, is_on: Callable[[], bool] = lambda: True) -> None:
        self._is_on = is_on
        self._latest: Callable[[], Any] = lambda: None  # The graph of the last partitioning.
        self.partitionings: list[Partitioning] = []
        self._own_reasons = weakref.WeakKeyDictionary[Node, str]()
        self._answers = weakref.WeakKeyDictionary[Node, str]()
        self._traced, self._files = Counter[Any](), functools.cache(SourceFile)
        self._depth = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        hooks: dict[Any, Callable[..., Any]] = {
            CapabilityBasedPartitioner.propose_partitions: self._propose,
            CapabilityBasedPartitioner.fuse_partitions: self._fuse,
            splitter_base.FxNetAccNodesFinder.__call__: self._with_support,
            splitter_base._SplitterBase.tag: self._tag,
        }
        with contextlib.ExitStack() as stack:
            for function, wrapper in hooks.items():
                stack.enter_context(intercepted(function, shielded(wrapper)))
            yield

    def _with_support(self, run: Any, partitioner: Any) -> Any:
        method = type(partitioner.operator_support).is_node_supported
        if not (self._is_on() and inspect.isfunction(method)):
            return run(partitioner)
        with intercepted(method, shielded(self.ask)):
            return run(partitioner)

    def _propose(self, run: Any, partitioner: Any) -> Any:
        partitions = self._with_support(run, partitioner)
        self._add_partitions(partitioner, partitions)
        return partitions

    def _fuse(self, run: Any, partitioner: Any, partitions: Any, *args: Any, **kwargs: Any) -> Any:
        """Note the partitions again, since some that were proposed may have been dropped."""
        self._add_partitions(partitioner, partitions)
        return run(partitioner, partitions, *args, **kwargs)

    def _add_partitions(self, partitioner: Any, partitions: Any) -> None:
        parts = {node: f"partition {n}" for n, each in enumerate(partitions) for node in each.nodes}
        self.add(type(partitioner).__name__, partitioner.graph_module, parts)

    def _tag(self, run: Any, splitter: Any, subgraphs: Any) -> Any:
        result = run(splitter, subgraphs)
        parts = {node: node.tag for each in subgraphs if each.is_acc for node in each.nodes}
        self.add(type(splitter).__name__, splitter.module, parts)
        return result

    def ask(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        """Make the call of a predicate on a node, and note the test that decides against it."""
        node = next((each for each in (*args, *kwargs.values()) if isinstance(each, Node)), None)
        if node is None or node.op not in CALLS or self._depth or not self._is_on():
            return run(*args, **kwargs)
        code = run.original.__code__
        self._traced[key := (code, op_name(node))] += 1
        tracer = RejectionTracer(code.co_filename, node, self._files)
        self._depth += 1
        is_traced = self._traced[key] <= _MOST_TRACED
        try:
            with tracer.tracing() if is_traced else contextlib.nullcontext():
                answer = run(*args, **kwargs)
        finally:
            self._depth -= 1
        if answer is False or answer is None:
            self._answers[node] = tracer.reason() or f"`{code.co_qualname}` turned it down"
        else:
            self._answers.setdefault(node, _DROPPED)
        return answer

    def turned_down(self, node: Node, reason: str) -> None:
        """A partitioner's own reason, which outranks that of a test. The first one counts."""
        if self._is_on():
            self._own_reasons.setdefault(node, reason)

    def add(self, name: str, module: GraphModule, parts: Mapping[Node, str]) -> None:
        """Note a partitioning. It replaces the last one if that was of the same graph."""
        if not self._is_on():
            return
        nodes = []
        for prefix, node in _calls(module, ""):
            part = parts.get(node) or _earlier_part(node)
            reason = self._own_reasons.get(node) or self._answers.get(node)
            reason = "" if part else reason or f"`{name}` did not take it, and gave no reason"
            place = Place.from_meta(node.meta)
            facts = part, reason, place.source, place.module
            nodes.append(Assignment(prefix + node.name, op_name(node), *facts))
        if self._latest() is module.graph:
            self.partitionings.pop()
        self._latest = weakref.ref(module.graph)
        self.partitionings.append(Partitioning(name, tuple(nodes)))


def _calls(module: GraphModule, prefix: str) -> Iterator[tuple[str, Node]]:
    """The operators of a graph and of the bodies of its control flow."""
    for node in module.graph.nodes:
        is_plumbing = node.target is operator.getitem or node.target == "_guards_fn"
        if node.op in CALLS and not is_plumbing:
            yield prefix, node
        elif node.op == "get_attr" and isinstance(
            body := attribute(module, node.target), GraphModule
        ):
            yield from _calls(body, f"{prefix}{node.target}.")


def _earlier_part(node: Node) -> str | None:
    """A graph that another partitioner has cut calls its parts as modules."""
    module = node.graph.owning_module
    is_part = node.op == "call_module" and isinstance(
        attribute(module, str(node.target)), GraphModule
    )
    return str(node.target) if is_part else None
