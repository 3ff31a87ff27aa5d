"""What is kept of one of Dynamo's graphs: its compile, and each checked call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from workbench import _torch
from workbench.errors import Raised
from workbench.execution.randomness import RandomState
from workbench.execution.scenario import Autocast
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.run import Run
from workbench.integrations.inductor.recorder import InductorRecorder
from workbench.integrations.inductor.settings import Settings
from workbench.recording.hooks.gradient_tap import GradientTap
from workbench.watching.side_effects import has_collectives, users_code_in


@dataclass(eq=False)
class GraphCompile:
    """The compile of one of Dynamo's graphs."""

    backend: Any
    settings: Settings
    # None for a graph from before the watch, until a child process has traced it again.
    recorder: InductorRecorder | None = None
    backward: InductorRecorder | None = None
    config: dict[str, Any] | None = None  # Inductor's settings, if Inductor had a part in it.
    cache: str | None = None  # The setting of the cache that served it.
    errors: dict[str, Raised] = field(default_factory=dict)  # Of code generation, by direction.
    is_earlier: bool = False
    is_split: bool = False  # DDPOptimizer has compiled it in parts, one for each bucket.
    was_called: bool = False
    has_backward: bool = False  # Some call of it has had one.
    suspects: int = 0  # Later calls that were kept, since a quick look left a doubt.
    draws: bool | None = None  # Whether it draws random numbers, once that is known.
    # The user's tensors that the graph holds as attributes, as it does an optimizer's state.
    held: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def forward(self) -> InductorRecorder:
        assert self.recorder is not None
        return self.recorder

    @property
    def module(self) -> GraphModule | None:
        """The graph as Dynamo traced it."""
        return self.recorder.frames[0].module if self.recorder else None

    def swap(self, tensors: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor]:
        """A function from the graph's snapshot of a held tensor to the one at its path here."""
        known = named_tensors(self.module) if self.module and tensors else {}
        by_id = {id(known[path]): tensors[path] for path in known if path in tensors}
        return lambda tensor: by_id.get(id(tensor), tensor)

    @property
    def is_seen(self) -> bool:
        """Whether its passes ran here. A cache hides them, and so does another process."""
        recorders = filter(None, (self.recorder, self.backward)) if self.config is not None else ()
        is_hidden = self.cache or self.is_earlier or self.is_split
        return not is_hidden and all(each.has_ended for each in recorders)

    @property
    def runs_alone(self) -> bool:
        """Whether running it on copies reaches neither other ranks nor the user's own code."""
        module = self.module
        if module is None or (self.is_earlier and named_tensors(module)):  # Those may have changed.
            return False
        return not (has_collectives(module) or users_code_in(module))

    def hides_its_draws(self, api: SimpleNamespace) -> bool:
        """Whether its code may draw with Inductor's generator, from seeds that are not known."""
        if self.is_seen or not (self.draws and isinstance(self.backend, api.inductor)):
            return False
        return not self._inductor_settings["fallback_random"]

    def is_stock(self, api: SimpleNamespace) -> bool:
        """Whether it was compiled by Inductor, with no pass of the user's."""
        if not isinstance(self.backend, api.inductor):
            return False
        settings = self._inductor_settings.items()
        return not any(value for key, value in settings if "custom" in key and callable(value))

    @property
    def _inductor_settings(self) -> dict[str, Any]:
        """The global settings at the time of the compile, with the backend's options on top."""
        return {**self.settings.inductor, **self.backend.config}


@dataclass(eq=False)
class Exchange:
    """The values that went into compiled code, and what came of it."""

    inputs: tuple[Any, ...]
    random_state: RandomState
    held: dict[str, Tensor] = field(default_factory=dict)  # The graph's attributes before the call.
    drew: bool = False  # Whether torch's generators moved, be it through another thread.
    called: Run | None = None  # None if the compile failed.


@dataclass(eq=False)
class GraphCall:
    """One call of a compiled graph. `forward` and `backward` are those inside AOTAutograd."""

    graph: GraphCompile
    whole: Exchange
    autocast: Autocast
    grad: bool
    needs_grad: tuple[bool, ...]  # For each input.
    precision: _torch.Precision
    shows_graph: bool  # It is the graph's first call, or its first with a backward pass.
    forward: Exchange | None = None
    backward: Exchange | None = None
    autograd_nodes: range = range(0)
    tap: GradientTap | None = None
    differentiable: tuple[bool, ...] = ()  # For each output.

    @property
    def has_gradients(self) -> bool:
        return self.tap is not None and self.tap.has_begun

    @property
    def takes_dtensors(self) -> bool:
        return any(map(_torch.is_dtensor, self.whole.inputs))

    @property
    def needs_ranks(self) -> bool:
        """Whether judging it may take collectives. DTensors hide theirs from Dynamo's graph."""
        recorders = filter(None, (self.graph.recorder, self.graph.backward))
        modules = (each.frames[end].module for each in recorders for end in (0, -1))
        may_hide_some = self.takes_dtensors and not self.graph.is_seen
        return may_hide_some or any(map(has_collectives, modules))

    @property
    def awaits_backward(self) -> bool:
        return self.tap is not None and self.tap.is_listening

    def reused_graph(self) -> GraphModule | None:
        """Dynamo's graph with its attributes as of this call, if an earlier call compiled it."""
        module = None if self.shows_graph else self.graph.module
        return module and copy_module(module, self.graph.swap(self.whole.held))

    def close(self) -> None:
        if self.tap:
            self.tap.close()

    def adopt(self, module: GraphModule) -> None:
        """Take a new trace for the graph, if that was not seen and this one fits the call."""
        fits = len(module.graph.find_nodes(op="placeholder")) == len(self.whole.inputs)
        if self.graph.recorder is None and fits:
            self.graph.recorder = InductorRecorder(module)
            self.graph.recorder.close()

    def with_gradients(self, called: Run) -> Run:
        """The call's record, with what needed a gradient and with its backward pass."""
        flags = {"input": self.needs_grad, "output": self.differentiable}
        results = called.results | {
            slot: replace(result, needs_grad=flags[slot.kind][int(slot.key)])
            for slot, result in called.results.items()
            if slot.kind in flags
        }
        run = replace(called, results=results)
        if self.tap and self.has_gradients and self.tap.is_whole:
            return self.tap.with_gradients(run)
        return run
