"""What the recorder must know of AOTAutograd's and Inductor's graphs."""

from typing import Literal

from torch.fx import GraphModule, Node

from workbench.recording.recorder import Recorder
from workbench.tensors.values import leaves

Level = Literal["dynamo", "aten", "joint", "forward", "backward"]


class InductorRecorder(Recorder):
    """The frames of one graph on its way through `compile_fx`."""

    def __init__(self, root: GraphModule, level: Level) -> None:
        super().__init__(root, level)
        self.phases: list[str] = []  # Those that have ended.
        self.doing = "compile_fx"

    def source_of(self, node: Node, level: str) -> str | None:
        """Tracing notes a node's source. The partitioner and other copiers keep its name."""
        if self.level != "dynamo" or level == "dynamo":
            return node.name
        sources = node.meta.get("from_node") or []
        return sources[-1].name if sources else None

    def annotate(self, snapshot: GraphModule) -> None:
        """A pass that makes a new output node loses what AOTAutograd says of each output."""
        if not self.frames:
            return
        before = self.frames[-1]
        olds, news = (each.graph.find_nodes(op="output") for each in (before.module, snapshot))
        if olds and news and "desc" in olds[0].meta and "desc" not in news[0].meta:
            described = list(olds[0].meta["desc"])
            if self.level != before.level:  # Forward results stay in front; saved values follow.
                described = [each for each in described if each is not None and not each.is_grad()]
                described += [None] * (len(leaves(news[0].args)) - len(described))
            news[0].meta["desc"] = described
