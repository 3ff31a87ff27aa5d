"""The calls of compiled functions, each held beside a call of the user's own eager function."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from workbench._torch import pytree
from workbench.engine.whole_call import compare_calls
from workbench.errors import Raised
from workbench.graph.run import Run
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.graphs import GraphCall, GraphWatcher
from workbench.integrations.inductor.internals import Compiled, Settings
from workbench.recording.intercept import intercepted
from workbench.recording.reachable import PLAIN_VALUES, NotRepeatable
from workbench.recording.real_call import (
    RealCall,
    RepeatedCall,
    eagerly,
    innermost_error,
    with_eager_run,
)
from workbench.recording.saved_call import Copies
from workbench.tensors.comparison import Tolerance

FIRST_CALLS = 5
_CHEAP_SECONDS = 4.0  # Every call is checked until that has cost so much, and then ever fewer.
_SECONDS_TO_JUDGE = 0.25  # For a call that is kept, since it is not plainly eager's.
MOST_KINDS = 12  # Later calls that are checked because their arguments are of a new kind.


@dataclass(eq=False)
class CompiledFunction:
    """A compiled function, and how its calls were dealt with."""

    compiled: Compiled
    calls: int = 0
    checked: int = 0
    seconds: float = 0.0  # What checking its calls has cost, or will.
    kinds: set[Hashable] = field(default_factory=set)
    is_due: bool = False  # It recompiled too late in a call for that call to be checked.
    has_graphs: bool = False
    has_backward: bool = False
    obstacles: dict[str, None] = field(default_factory=dict)

    def wants(self, args: Any, kwargs: Any) -> bool:
        is_new = False
        if len(self.kinds) < FIRST_CALLS + MOST_KINDS:
            kind = torch.is_grad_enabled(), *map(_kind_of, pytree.tree_leaves((args, kwargs)))
            is_new = kind not in self.kinds
            self.kinds.add(kind)
        is_due, self.is_due = self.is_due, False
        is_cheap = self.calls <= FIRST_CALLS or self.seconds < _CHEAP_SECONDS
        return is_cheap or self.calls.bit_count() == 1 or is_new or is_due

    def spend(self, seconds: float) -> None:
        self.seconds += seconds


def _kind_of(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        is_dense = argument.layout == torch.strided and not argument.is_nested
        form = str((argument.shape, argument.stride())) if is_dense else None
        return argument.dtype, argument.requires_grad, form
    return repr(argument) if isinstance(argument, PLAIN_VALUES) else type(argument).__name__


@dataclass(eq=False)
class CheckedCall:
    """One call of a compiled function, with what the eager function does in its place."""

    function: CompiledFunction
    number: int
    real: RealCall
    eager: Run
    drew: bool  # Whether the eager function drew random numbers.
    is_private: bool
    graphs: list[GraphCall] = field(default_factory=list)
    settings: Settings | None = None
    shows_graphs: bool = False  # It is the first to run some graph, or the function's first.
    rerun: RepeatedCall | None = None  # Of the eager function, while a backward pass may come.

    def close(self) -> None:
        """Wait for no backward pass any longer."""
        self.rerun = None
        for tap in (self.real.tap, *(graph.tap for graph in self.graphs if graph.tap)):
            tap.close()


class CallWatcher:
    """The interceptions of compiled functions, those from before the watch too."""

    def __init__(
        self,
        api: SimpleNamespace,
        graphs: GraphWatcher,
        copies: Copies,
        is_on: Callable[[], bool],
        tolerance: Tolerance | None,
    ) -> None:
        self._api, self._graphs, self._copies, self._is_on = api, graphs, copies, is_on
        self._tolerance, self._local = tolerance, threading.local()
        self.functions: list[CompiledFunction] = []
        self.calls: list[CheckedCall] = []

    def install(self, stack: contextlib.ExitStack, finds_earlier: bool) -> None:
        for wrapper in internals.compiled_functions(self._api) if finds_earlier else ():
            self._watch(wrapper)
        self._graphs.intercept_untraced(self._api.wrap, self._wrap)
        stack.enter_context(intercepted(self._api.new_frame, self._new_frame))
        stack.callback(self._let_go)

    def _let_go(self) -> None:
        for call in self.calls:
            call.close()

    def _wrap(self, run: Any, context: Any, function: Any) -> Any:
        compiled = run(context, function)
        if self._is_on() and (wrapper := internals.compiled_function_of(compiled)):
            self._watch(wrapper)
        return compiled

    def _watch(self, wrapper: Any) -> None:
        if compiled := Compiled.behind(self._api, wrapper):
            function = CompiledFunction(compiled)
            self._graphs.intercept_untraced(wrapper, functools.partial(self._call, function))

    def _call(self, function: CompiledFunction, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        local = self._local
        is_inner = getattr(local, "open", None) or self._graphs.compiling
        if is_inner or not self._is_on() or internals.is_helper_compile(self._api):
            return run(*args, **kwargs)
        self.functions += [function] * (not function.calls)
        function.calls += 1
        local.open, local.call, strays = (function, args, kwargs), None, len(self._graphs.strays)
        try:
            if function.wants(args, kwargs) or self._graphs.is_private:
                self._begin(function, args, kwargs)
            try:
                result = run(*args, **kwargs)
            except Exception as error:
                if local.call:
                    local.call.real.result = Run({}, {}, error=Raised.of(innermost_error(error)))
                    self._end(local.call)
                raise
            if call := local.call:
                call.real.returned(result, functools.partial(self._after_backward, call))
                self._end(call)
            function.is_due = len(self._graphs.strays) > strays and not function.obstacles
            return result
        finally:
            local.open = local.call = self._graphs.sink = None

    def _new_frame(self, run: Any, catcher: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        """A call that recompiles is checked, if it has done nothing so far."""
        current = getattr(self._local, "open", None)
        if current and self._local.call is None and current[0].compiled.starts_with(frame.f_code):
            self._begin(*current)
        return run(catcher, frame, *args, **kwargs)

    def _begin(
        self, function: CompiledFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        compiled, self._local.call, started = function.compiled, False, time.perf_counter()
        try:
            if self._api.compiled_autograd.in_compiled_autograd_region:
                raise NotRepeatable("is a backward pass under compiled autograd")
            real, rerun = with_eager_run(
                compiled.target, compiled.function, args, kwargs, self._copies
            )
        except NotRepeatable as obstacle:
            function.obstacles[str(obstacle)] = None
            return
        function.checked += 1
        eager, is_private = rerun.result, self._graphs.is_private
        call = CheckedCall(function, function.calls, real, eager, rerun.drew, is_private)
        call.rerun = rerun if any(result.needs_grad for result in eager.results.values()) else None
        function.spend(2 * (time.perf_counter() - started))  # Comparing takes about as long again.
        self._local.call, self._graphs.sink = call, call.graphs

    def _end(self, call: CheckedCall) -> None:
        function, real = call.function, call.real.result
        call.shows_graphs = not function.has_graphs or any(g.is_first for g in call.graphs)
        function.has_graphs |= real.error is None
        if call.shows_graphs or self._differs(call) or call.real.differentiable:
            call.settings = Settings.current(self._api)
            self.calls.append(call)
        else:
            call.close()
        # A loop that never runs backward must not keep every call's activations.
        waiting = [c for c in self.calls if c.function is function and c.rerun is not None]
        for old in waiting[: -2 * FIRST_CALLS]:
            old.close()
            if not (old.shows_graphs or self._differs(old)):
                self._drop(old)

    def _differs(self, call: CheckedCall) -> bool:
        differs = bool(compare_calls(call.eager, call.real.result, self._tolerance).errors)
        call.function.spend(_SECONDS_TO_JUDGE * differs)
        return differs

    def _drop(self, call: CheckedCall) -> None:
        self.calls.remove(call)
        self._graphs.forget(call.graphs)

    def _after_backward(self, call: CheckedCall) -> None:
        rerun, call.rerun = call.rerun, None
        if rerun is not None and call.real.tap.is_whole:
            with eagerly():
                rerun.backward(call.real.tap.entering)
            call.eager = rerun.result
        function = call.function
        call.shows_graphs |= not function.has_backward
        function.has_backward = True
        if not (call.shows_graphs or self._differs(call)):
            self._drop(call)
