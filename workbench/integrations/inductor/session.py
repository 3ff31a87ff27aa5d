"""The backend that Dynamo is given: it compiles with Inductor, and notes what goes in and out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.errors import Raised
from workbench.execution.randomness import seeded
from workbench.execution.scenario import current_autocast
from workbench.graph.modules import copy_module
from workbench.graph.program import CALLS
from workbench.graph.run import Slot
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.hooks import Hooks
from workbench.integrations.inductor.recorder import InductorRecorder
from workbench.recording.capture.saved_state import SavedState
from workbench.recording.step import CompiledCall
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors, tensors_in

Autocast = dict[str, torch.dtype]  # By device type, where it is on.


@dataclass
class GraphCall:
    """The first call of a compiled graph."""

    inputs: tuple[Any, ...]
    autocast: Autocast
    outcome: CompiledCall = field(default_factory=CompiledCall)


@dataclass
class Compile:
    """One graph of Dynamo's. `calls` has the keys "dynamo", "forward" and "backward"."""

    forward: InductorRecorder
    backward: InductorRecorder | None = None
    calls: dict[str, GraphCall] = field(default_factory=dict)
    errors: dict[str, Raised] = field(default_factory=dict)  # From code generation.


class WatchingBackend:
    """One watched `torch.compile`, with each graph that it compiles."""

    def __init__(
        self, api: SimpleNamespace, config: Mapping[str, Any], saved: SavedState, gradients: bool
    ) -> None:
        self._api, self._config, self._saved, self._gradients = api, config, saved, gradients
        self.hooks = Hooks(api)
        self.compiles: list[Compile] = []
        self.leaves: dict[int, Tensor] = {}  # Inputs of graphs that have gradients.

    def backend(self, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        with self.hooks.recording():
            record = Compile(InductorRecorder(module, "dynamo"))
        eager = _eager(record.forward)
        try:
            with (
                self.hooks.following(record.forward),
                self._api.config.patch(self._config),
                internals.graph_caches_off(self._api),
            ):
                inner = functools.partial(self._compile_inner, record)
                compiled = self._api.compile_fx(module, examples, inner_compile=inner)
        except Exception as error:
            if internals.steers_dynamo(self._api, error):
                raise
            _note_failure(record, record.forward, "dynamo", error)
            compiled = eager  # So that the graphs after this one are reached.
        else:
            self._require_hooks(record.forward)
        self.compiles.append(record)

        def call(*inputs: Any) -> Any:
            return self._call(record, "dynamo", inputs, lambda: compiled(*inputs), eager)

        return call

    def _require_hooks(self, recorder: InductorRecorder) -> None:
        """Passes that ran unseen, as in another process, must not pass for a clean compile."""
        has_calls = any(node.op in CALLS for node in recorder.root.graph.nodes)
        if has_calls and "post_grad" not in recorder.phases:
            self.hooks.failure = RuntimeError("it compiled without calling its post-grad phase")

    def _compile_inner(self, record: Compile, module: GraphModule, *args: Any, **kw: Any) -> Any:
        if kw.get("is_backward"):
            return self._compile_backward(record, module, *args, **kw)
        recorder = record.forward
        with self.hooks.recording():
            if recorder.level == "joint":
                recorder.move_to(module, "partition", "forward")
            elif recorder.level == "dynamo":  # The joint passes are switched off.
                recorder.move_to(module, "aot_autograd", "aten")
            else:
                recorder.move_to(module, "before_compile_fx_inner")
        compiled = self._api.compile_fx_inner(module, *args, **kw)
        return self._overheard(record, "forward", compiled, None)

    def _compile_backward(self, record: Compile, module: GraphModule, *args: Any, **kw: Any) -> Any:
        with self.hooks.recording():
            recorder = record.backward = (
                InductorRecorder(module, "backward") if self._gradients else None
            )
        with (
            self.hooks.following(recorder),
            self._api.config.patch(self._config),
            internals.graph_caches_off(self._api),
        ):
            if recorder is None:
                return self._api.compile_fx_inner(module, *args, **kw)
            eager = _eager(recorder)
            try:
                compiled = self._api.compile_fx_inner(module, *args, **kw)
            except Exception as error:
                _note_failure(record, recorder, "backward", error)

                def compiled(inputs: list[Any]) -> Any:
                    return eager(*inputs)

        return self._overheard(record, "backward", compiled, eager)

    def _overheard(self, record: Compile, key: str, compiled: Any, eager: Any) -> Any:
        """Inductor's own callable takes one list, and empties it."""
        run = getattr(compiled, "current_callable", compiled)

        def call(inputs: list[Any]) -> Any:
            return self._call(record, key, tuple(inputs), lambda: run(inputs), eager)

        if run is compiled:
            vars(call)["_boxed_call"] = True
            return call
        compiled.current_callable = call
        return compiled

    def _call(
        self, record: Compile, key: str, inputs: tuple[Any, ...], run: Callable[[], Any], eager: Any
    ) -> Any:
        """Every call starts from the seed of the engine's runs, so that both draw alike."""
        devices = {tensor.device for tensor in tensors_in(inputs)}
        if key in record.calls:
            return eager(*inputs) if eager and record.calls[key].outcome.error else run()
        self.leaves |= {
            id(t): t
            for t in tensors_in(inputs)
            if t.requires_grad and t.is_leaf and key == "dynamo"
        }
        call = record.calls[key] = GraphCall(self._copy(inputs), dict(current_autocast()))
        try:
            with seeded(devices):
                outputs = run()
        except Exception as error:
            call.outcome = CompiledCall(error=Raised.of(error))
            if eager is None:
                raise
            return eager(*inputs)
        # A backward graph may use its saved inputs as scratch space.
        after = () if key == "backward" else self._copy(inputs)
        state = {Slot("input", index): value for index, value in enumerate(after)}
        call.outcome = CompiledCall(map_tensors(_copier(Tensor.clone), tuple(outputs)), state)
        return outputs

    def _copy(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Writes to what has been kept are undone, and one copy serves every graph."""

        def storage(data: Tensor) -> Tensor:
            kept = self._saved.keep(data)
            return kept if self._saved.is_intact(data) else data.clone()

        return tuple(map_tensors(_copier(storage), values))


def _copier(copy_storage: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    copy = Copier(copy_storage)
    return lambda tensor: copy(tensor.detach())


def _eager(recorder: InductorRecorder) -> Callable[..., Any]:
    """The graph as it was before any pass."""

    def call(*inputs: Any) -> Any:
        module = copy_module(recorder.frames[0].module, lambda tensor: tensor)
        return torch.fx.Interpreter(module).run(*inputs, enable_io_processing=False)

    return call


def _note_failure(
    record: Compile, recorder: InductorRecorder, key: str, error: BaseException
) -> None:
    error = internals.innermost(error)
    if "post_grad" in recorder.phases:
        record.errors[key] = Raised.of(error)
    else:
        recorder.fail(error)
