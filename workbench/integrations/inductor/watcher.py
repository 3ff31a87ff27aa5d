"""All the hooks on torch.compile together, and private compiles of the calls that they saw."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from workbench.execution.randomness import seeded
from workbench.graph.run import Run
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.calls import CallWatcher, CheckedCall
from workbench.integrations.inductor.graphs import GraphCall, GraphWatcher
from workbench.integrations.inductor.hooks import Hooks
from workbench.integrations.inductor.interface import Adapter
from workbench.recording.pass_calls import PassCall, PassCalls
from workbench.recording.real_call import RepeatedCall, eager_rerun, eagerly
from workbench.recording.saved_call import Copies
from workbench.tensors.comparison import Tolerance


@dataclass(frozen=True)
class PrivateCompile:
    """A call made again on copies, through a private compile that no cache served."""

    result: Run
    graphs: list[GraphCall]


class CompileWatcher:
    """The watcher of every `torch.compile`."""

    def __init__(
        self, copies: Copies, is_on: Callable[[], bool], tolerance: Tolerance | None
    ) -> None:
        self.api, self._copies = internals.load(), copies
        self.hooks = Hooks(self.api)
        self.adapter = Adapter(self.api, self.hooks.stand_ins)
        self.graphs = GraphWatcher(self.api, self.hooks, copies, is_on)
        self.calls = CallWatcher(self.api, self.graphs, copies, is_on, tolerance)
        self._session: contextlib.ExitStack | None = None

    def install(self, stack: contextlib.ExitStack, pass_calls: PassCalls, is_private: bool) -> None:
        self.graphs.is_private = is_private
        self.hooks.install(stack, pass_calls)
        self.graphs.install(stack)
        self.calls.install(stack, finds_earlier=not is_private)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """After the watch. What is compiled in this block is forgotten at its end."""
        self._private = GraphWatcher(self.api, self.hooks, self._copies, lambda: self._is_replaying)
        self._private.is_private, self._is_replaying = True, False
        self._kept: dict[Any, Any] = {}
        with internals.dynamo_restored(self.api), contextlib.ExitStack() as stack:
            self._session = stack
            yield
        self._kept.clear()

    def _hook_once(self) -> None:
        if stack := self._session:
            self._session = None
            self.hooks.install(stack, PassCalls(stack, self._call_pass))
            self._private.install(stack)

    def _call_pass(self, call: PassCall) -> Any:
        return self.hooks.call_pass(call)

    def replay(
        self,
        call: CheckedCall,
        backend: str | None = None,
        options: Mapping[str, Any] | None = None,
        goes_on: bool = False,
    ) -> PrivateCompile:
        """With `goes_on`, the function's earlier such replay keeps its graphs for this one."""
        self._hook_once()
        api, compiled, graphs = self.api, call.function.compiled, list[GraphCall]()
        chosen = api.lookup_backend(backend) if backend else compiled.backend
        own = {k: v for k, v in (options or {}).items() if self.is_inductor_option(k)}
        of_autograd = {k: v for k, v in (options or {}).items() if k not in own}
        own["freezing_discard_parameters"] = False
        function = replace(compiled, backend=internals.with_options(chosen, own)).privately(api)
        if goes_on and all(not graph.is_first for graph in call.graphs):
            function = self._kept.get(call.function, function)
        self._kept |= {call.function: function} if goes_on else {}
        assert call.settings is not None
        self._private.sink, self._is_replaying = graphs, backend is None
        try:
            with (
                call.settings.restored(api),
                api.config.patch(own),
                api.aot_config.patch(of_autograd),
                internals.graph_caches_off(api),
                torch.compiler.set_stance("default"),
            ):
                rerun = RepeatedCall(call.real, function, "the compiled function")
                rerun.backward(call.real.tap.entering)
        finally:
            self._private.sink, self._is_replaying = None, False
        return PrivateCompile(rerun.result, graphs)

    def is_inductor_option(self, key: str) -> bool:
        return internals.has_setting(self.api.config, key)

    def knows(self, key: str) -> bool:
        return self.is_inductor_option(key) or internals.has_setting(self.api.aot_config, key)

    def make_up_backward(self, call: CheckedCall) -> None:
        """For a call whose backward pass the user did not run."""
        real = call.real
        with seeded(real.saved.devices):
            for slot in real.differentiable:
                real.tap.entering[slot] = torch.randn_like(real.result.results[slot].value)
        rerun = eager_rerun(real, call.function.compiled.function)
        with eagerly():
            rerun.backward(real.tap.entering)
        call.eager = rerun.result
