"""What the recorder must know of AOTAutograd's and Inductor's graphs."""

from typing import Literal

from torch.fx import GraphModule

from workbench.graph.modules import attribute, graph_modules
from workbench.graph.program import CALLS
from workbench.recording.recorder import Recorder
from workbench.tensors.values import leaves

Level = Literal["dynamo", "aten", "joint", "forward", "backward"]


class InductorRecorder(Recorder):
    """The frames of one of Dynamo's graphs on its way through a backend."""

    def __init__(self, root: GraphModule, level: Level = "dynamo") -> None:
        super().__init__(root, level)
        self.phases: list[str] = []  # Those that have ended.
        self.has_failed = False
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
        """Tracing notes a node's source. The partitioner and other copiers keep its name."""
        if self.level != "dynamo" or level == "dynamo":
            return super().sources_of(copy, level)
        calls = (node for node in copy.graph.nodes if node.op in CALLS)
        sources = {n.name: n.meta["from_node"][-1] for n in calls if n.meta.get("from_node")}
        callers = {  # The names in a body are its own, so its nodes count as those of its caller.
            id(body.graph): caller.name
            for holder in self.root.graph.find_nodes(op="get_attr")
            if isinstance(held := attribute(self.root, holder.target), GraphModule)
            for _, body in graph_modules(held)
            for caller in holder.users
        }
        return {name: callers.get(each.graph_id, each.name) for name, each in sources.items()}

    def copy_root(self) -> GraphModule:
        """A pass that makes a new output node loses what AOTAutograd says of each output."""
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
