"""The calls of compiled functions, each held beside a call of the user's own eager function."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from workbench._torch import pytree
from workbench.errors import Raised
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.graphs import GraphCall, GraphWatcher
from workbench.integrations.inductor.internals import Compiled, Settings
from workbench.investigate.call_differences import differences_between
from workbench.recording.intercept import intercepted
from workbench.recording.reachable import PLAIN_VALUES, NotRepeatable
from workbench.recording.real_call import (
    CallResult,
    RealCall,
    RepeatedCall,
    eagerly,
    innermost_error,
    with_eager_run,
)
from workbench.recording.saved_call import Copies
from workbench.tensors.comparison import Tolerance

FIRST_CALLS = 5
MOST_KINDS = 12  # Later calls that are checked because their arguments are of a new kind.


@dataclass(eq=False)
class CompiledFunction:
    """A compiled function, and how its calls were dealt with."""

    compiled: Compiled
    calls: int = 0
    checked: int = 0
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
        return self.calls <= FIRST_CALLS or is_new or is_due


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
    eager: CallResult
    is_private: bool
    graphs: list[GraphCall] = field(default_factory=list)
    settings: Settings | None = None
    shows_graphs: bool = False  # It is the first to run some graph, or the function's first.
    rerun: RepeatedCall | None = None  # Of the eager function, while a backward pass may come.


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
            call.real.tap.close()
            call.rerun = None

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
                    local.call.real.result = CallResult(error=Raised.of(innermost_error(error)))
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
        compiled, self._local.call = function.compiled, False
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
        call = CheckedCall(function, function.calls, real, rerun.result, self._graphs.is_private)
        call.rerun = rerun if rerun.result.differentiable else None
        self._local.call, self._graphs.sink = call, call.graphs

    def _end(self, call: CheckedCall) -> None:
        function, real = call.function, call.real.result
        call.shows_graphs = not function.has_graphs or any(g.is_first for g in call.graphs)
        function.has_graphs |= real.error is None
        if call.shows_graphs or real.differentiable or self._differs(call):
            call.settings = Settings.current(self._api)
            self.calls.append(call)
        else:
            call.real.tap.close()
        # A loop that never runs backward must not keep every call's activations.
        waiting = [c for c in self.calls if c.function is function and c.rerun is not None]
        for old in waiting[: -2 * FIRST_CALLS]:
            old.real.tap.close()
            old.rerun = None

    def _differs(self, call: CheckedCall) -> bool:
        real = call.real
        return bool(differences_between(real.result, call.eager, real, self._tolerance))

    def _after_backward(self, call: CheckedCall) -> None:
        rerun, call.rerun = call.rerun, None
        if rerun is not None and call.real.tap.is_whole:
            with eagerly():
                rerun.backward(call.real.tap.entering)
        function = call.function
        call.shows_graphs |= not function.has_backward
        function.has_backward = True
        if not (call.shows_graphs or self._differs(call)):
            self.calls.remove(call)
            self._graphs.forget(call.graphs)
