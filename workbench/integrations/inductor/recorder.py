"""What the recorder must know of AOTAutograd's and Inductor's graphs."""

import os
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from torch.fx import GraphModule, Node

from workbench.graph.modules import attribute
from workbench.graph.program import CALLS, op_name
from workbench.recording.hooks.recorder import FrameRecorder
from workbench.results.generated import Kernel
from workbench.tensors.values import leaves

Level = Literal["dynamo", "aten", "joint", "forward", "backward"]


def checkpoints(module: GraphModule) -> list[tuple[Node, str, GraphModule]]:
    """The nodes of Dynamo's graph that call a checkpointed body, each with its path and body."""
    calls: list[Any] = [n for n in module.graph.nodes if op_name(n) == "tag_activation_checkpoint"]
    return [(n, n.args[0].target, attribute(module, n.args[0].target)) for n in calls]


def _prefixes(module: GraphModule, outer: str = "") -> Iterator[tuple[int, str]]:
    """For each checkpointed graph, what its names begin with once it is part of the outer one."""
    for _, path, body in checkpoints(module):
        yield id(body.graph), f"{outer}{path}_"
        yield from _prefixes(body, f"{outer}{path}_")


def pattern_name(entry: Any) -> str:
    handler = getattr(entry, "handler", None)
    code = getattr(getattr(handler, "__wrapped__", handler), "__code__", None)
    if code is None:
        return f"`{getattr(entry, 'pattern_name', None) or entry.pattern}`"
    return f"`{code.co_name}` ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"


class InductorRecorder(FrameRecorder):
    """The frames of one of Dynamo's graphs on its way through a backend."""

    def __init__(self, root: GraphModule, level: Level = "dynamo") -> None:
        super().__init__(root, level)
        self.phases: list[str] = []  # Those that have ended.
        self.has_failed = False
        self.generated: list[Kernel] = []
        # Patterns that matched: the position of the frame, the pattern, and the nodes it left.
        self.matches: list[tuple[int, str, list[str]]] = []

    @property
    def has_ended(self) -> bool:
        """Whether Inductor is through with its passes, or has none to run."""
        has_calls = any(node.op in CALLS for node in self.frames[-1].module.graph.nodes)
        return self.has_failed or "post_grad" in self.phases or not has_calls

    def follow_tracing(self, module: GraphModule) -> bool:
        """Go on with a graph if it is AOTAutograd's trace of Dynamo's."""
        is_traced = any("desc" in node.meta for node in module.graph.find_nodes(op="output"))
        if self.level != "dynamo" or not is_traced:
            return False
        described = (node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder"))
        has_backward = any(each and each.is_tangent() for each in described)
        self.move_to(module, "aot_autograd", "joint" if has_backward else "aten")
        return True

    def sources_of(self, copy: GraphModule, level: str) -> dict[str, str]:
        """The source of each call: what tracing noted, or its namesake after any other copy."""
        if self.level != "dynamo" or level == "dynamo":
            return super().sources_of(copy, level)
        calls = (node for node in copy.graph.nodes if node.op in CALLS)
        sources = {n.name: n.meta["from_node"][-1] for n in calls if n.meta.get("from_node")}
        prefixes = dict(_prefixes(self.root))
        return {name: prefixes.get(s.graph_id, "") + s.name for name, s in sources.items()}

    def fail(self, error: BaseException) -> None:
        super().fail(error)
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        entries = [frame.f_locals.get("entry") for frame in frames]
        last = self.frames[-1]
        if entry := next((e for e in entries if type(e).__name__.endswith("PatternEntry")), None):
            assert last.error is not None
            hint = f"the pattern that matched is {pattern_name(entry)}"
            self.frames[-1] = replace(last, error=replace(last.error, hint=hint))

    def copy_root(self) -> GraphModule:
        """A snapshot, with AOTAutograd's output descriptions put back if a pass dropped them."""
        snapshot = super().copy_root()
        for before in self.frames[-1:]:
            olds, news = (each.graph.find_nodes(op="output") for each in (before.module, snapshot))
            if olds and news and "desc" in olds[0].meta and "desc" not in news[0].meta:
                described = list(olds[0].meta["desc"])
                if self.level != before.level:  # Forward results stay in front of saved values.
                    described = [d for d in described if d is not None and not d.is_grad()]
                    described += [None] * (len(leaves(news[0].args)) - len(described))
                news[0].meta["desc"] = described
        return snapshot
