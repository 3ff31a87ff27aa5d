"""All the hooks on torch.compile together, and private compiles of the graphs that they saw."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from workbench import _torch
from workbench.api.options import Options
from workbench.execution.conditions import working_conditions
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.calls import CallWatcher
from workbench.integrations.inductor.compiled import with_options
from workbench.integrations.inductor.frames import FrameWatcher
from workbench.integrations.inductor.graph_records import GraphCall
from workbench.integrations.inductor.graphs import GraphWatcher
from workbench.integrations.inductor.hooks import Hooks
from workbench.integrations.inductor.interface import Adapter
from workbench.integrations.inductor.lowerings import GraphSteps
from workbench.integrations.inductor.private import repeated
from workbench.integrations.inductor.settings import graph_caches_off, has_setting
from workbench.recording.edits.edit_log import edits_logged
from workbench.recording.hooks.copies import Copies
from workbench.recording.hooks.pass_calls import PassCall, PassCalls
from workbench.results.stage import Outcome
from workbench.tensors.values import tensors_in


class CompileWatcher:
    """The watcher of every `torch.compile`."""

    def __init__(self, copies: Copies, is_on: Callable[[], bool], options: Options) -> None:
        self.api, self._copies, self.options = internals.load(), copies, options
        self.hooks = Hooks(self.api)
        self.adapter = Adapter(self.api, self.hooks.stand_ins)
        self.graphs = GraphWatcher(self.api, self.hooks, copies, is_on)
        self.frames = FrameWatcher(self.api, self.graphs, is_on)
        self.calls = CallWatcher(
            self.api, self.graphs, copies, is_on, options.tolerance, self._screen
        )

    def install(self, stack: contextlib.ExitStack, pass_calls: PassCalls, is_private: bool) -> None:
        self.graphs.is_private = is_private
        self.hooks.install(stack, pass_calls)
        self.frames.install(stack)
        self.graphs.install(stack, finds_earlier=not is_private)
        self.calls.install(stack, finds_earlier=not is_private)

    @property
    def is_compiling(self) -> bool:
        return self.graphs.compiling is not None

    @property
    def calls_checked(self) -> tuple[int, int]:
        functions = self.calls.functions
        return sum(each.checked for each in functions), sum(each.calls for each in functions)

    def pass_caller(self) -> Callable[[PassCall], Any] | None:
        return self.hooks.call_pass if self.hooks.recorder else None

    def _screen(self, call: GraphCall) -> Outcome | None:
        """A quick look at a call, inside the user's block. None if copies do not suffice."""
        budget = self.options.memory_budget
        size = sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(call.whole.inputs))
        runs_alone = call.graph.runs_alone and not (call.needs_ranks or call.takes_dtensors)
        if not runs_alone or (budget is not None and size > budget):
            return None
        options = Options(self.options.tolerance, memory_budget=budget, progress=False)
        with working_conditions(as_it_is=True), _torch.unobserved():
            pipeline = GraphSteps(self.api, self.adapter, options, call).brief()
            outcome = pipeline.outcome
            pipeline.discard()
        return None if outcome != "ok" and call.graph.hides_its_draws(self.api) else outcome

    def recompile(
        self, call: GraphCall, options: Mapping[str, Any] | None = None, backward: bool = False
    ) -> GraphCall:
        """The same call of the same graph, through a private compile that no cache serves.

        With `backward`, one that had no backward pass gets one.
        """
        api, thread = self.api, threading.get_ident()
        own = {k: v for k, v in (options or {}).items() if self.is_inductor_option(k)}
        of_autograd = {k: v for k, v in (options or {}).items() if k not in own}
        own["freezing_discard_parameters"] = False
        graphs = GraphWatcher(
            api, self.hooks, self._copies, lambda: threading.get_ident() == thread
        )
        graphs.is_private = True
        with contextlib.ExitStack() as stack:
            self.hooks.install(stack, PassCalls(stack, self.hooks.call_pass))
            graphs.install(stack, finds_earlier=False)
            stack.enter_context(edits_logged())
            stack.enter_context(call.graph.settings.restored(api))
            stack.enter_context(api.config.patch(own))
            stack.enter_context(api.aot_config.patch(of_autograd))
            stack.enter_context(graph_caches_off(api))
            backend = with_options(call.graph.backend, own)
            return repeated(api, graphs, call, backend, backward)

    def is_inductor_option(self, key: str) -> bool:
        return has_setting(self.api.config, key)

    def knows(self, key: str) -> bool:
        return self.is_inductor_option(key) or has_setting(self.api.aot_config, key)
