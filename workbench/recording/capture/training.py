"""Telling the forward, backward and update of a training step apart while it is traced."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from workbench import _torch
from workbench.errors import deliberate
from workbench.graph.program import CALLS
from workbench.graph.training import Phase, set_phase

aten = torch.ops.aten


class TrainingStep(Exception):
    """The refusal to export a model that trains: export would drop the update without a word."""


class _BackwardRefused(TorchFunctionMode):
    """A mode in which `backward` raises."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.backward or func is torch.autograd.backward:
            raise deliberate(TrainingStep("the model calls backward"))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def training_refused(strict: bool) -> Iterator[None]:
    """A strict export refuses a training step by itself."""

    def refuse(*_: Any) -> None:
        raise deliberate(TrainingStep("the model steps an optimizer"))

    mode = contextlib.nullcontext() if strict else _BackwardRefused()
    with register_optimizer_step_pre_hook(refuse), mode:
        yield


class PhaseTracker:
    """The phase of each node of a recording, and the forward node behind each backward one."""

    def __init__(self) -> None:
        self._phases: dict[Node, tuple[Phase, int | None]] = {}
        self._forward: dict[int, Node] = {}  # By the number of its autograd node.
        self._number = _torch.next_node_number() - 1
        self._optimizers = 0

    @contextlib.contextmanager
    def following_optimizers(self) -> Iterator[None]:
        def count(change: int) -> None:
            self._optimizers += change

        with (
            register_optimizer_step_pre_hook(lambda *_: count(1)),
            register_optimizer_step_post_hook(lambda *_: count(-1)),
        ):
            yield

    def note(self, node: Node) -> None:
        """Call this while the node's operator is being dispatched."""
        number, running = _torch.next_node_number() - 1, _torch.running_autograd_number()
        is_new, self._number = number != self._number, number
        if running is not None:
            self._phases[node] = "backward", running
        elif is_new:
            self._phases[node], self._forward[number] = ("forward", number), node
        elif self._optimizers and not torch.is_grad_enabled():  # A closure runs with grad on.
            self._phases[node] = "update", None

    def label(self, graph: Graph) -> None:
        """Write the phases into the graph, if it does more than run forward."""
        phases = self._phases
        if all(phase == "forward" for phase, _ in phases.values()):
            return
        for node in (node for node in graph.nodes if node.op in CALLS):
            given = [phases[source] for source in node.all_input_nodes if source in phases]
            phase, link = phases.get(node, (None, None))
            if node.target is operator.getitem and given:
                phase, link = given[0]
            elif phase is None and (reader := self._reader_of_seed(node)):
                phase, link = phases[reader]
            elif phase is None:
                phase = "update" if any(p != "forward" for p, _ in given) else "forward"
            elif phase == "backward" and link not in self._forward:  # It accumulates a `.grad`.
                link = next((n for p, n in given if p == "backward"), None)
            phases[node] = phase, link
            set_phase(node, phase, link)
            if phase == "backward" and link in self._forward:
                for key in ("stack_trace", "nn_module_stack"):
                    node.meta[key] = self._forward[link].meta[key]

    def _reader_of_seed(self, node: Node) -> Node | None:
        """`backward` makes the gradient of the loss itself before autograd begins."""
        source = node.all_input_nodes[0] if node.target is aten.detach.default else node
        if source.target is not aten.ones_like.default:
            return None
        while len(node.users) == 1 and node not in self._phases:
            node = next(iter(node.users))
            if node.target is not aten.detach.default:
                break
        return node if self._phases.get(node, ("", None))[0] == "backward" else None
