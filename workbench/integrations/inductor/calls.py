"""The calls of compiled functions: which are checked, and which are kept until the block ends."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench.api.isolation.sandbox import CannotRun, Sandbox, can_fork, time_limit
from workbench.engine.whole_call import WholeCall
from workbench.errors import Raised, innermost_error
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.compiled import (
    Compiled,
    compiled_function_of,
    compiled_functions,
)
from workbench.integrations.inductor.graph_records import GraphCall
from workbench.integrations.inductor.graphs import GraphWatcher
from workbench.integrations.inductor.tracing import Call, TracingReport, check_tracing
from workbench.recording.hooks.copies import Copies
from workbench.recording.hooks.reachable import PLAIN_VALUES
from workbench.recording.intercept import intercepted, shielded
from workbench.recording.stops import Stop
from workbench.results.reasons import Reason
from workbench.results.stage import Outcome
from workbench.tensors.comparison import Tolerance
from workbench.watching.sampling import CallSample, StateChanges

_FIRST_CALLS = 5
# Every call is checked until that has cost so many seconds, and then ever fewer.
_SECONDS_FOR_GRAPHS, _SECONDS_FOR_TRACING = 4.0, 2.0
_MOST_SUSPECTS = 2  # Later calls of a graph that are kept, since a quick look left a doubt.
_IN_COMPILED_AUTOGRAD = CannotRun("a backward pass under compiled autograd cannot be repeated")


@dataclass(eq=False)
class CompiledFunction:
    """A compiled function, and how its calls were dealt with."""

    compiled: Compiled
    calls: int = 0
    checked: int = 0  # Calls whose graphs were held against their compiled code.
    traced: int = 0  # Calls that were held against the eager function too.
    graph_seconds: float = 0.0
    tracing_seconds: float = 0.0
    longest_call: float = 0.0
    sample: CallSample = field(default_factory=lambda: CallSample(_FIRST_CALLS))
    is_due: bool = False  # It recompiled too late in a call for that call to be checked.
    obstacle: CannotRun | None = None  # What kept a child from running it.
    has_graphs: bool = False
    has_gradients: bool = False  # Those of some call were held against eager's.
    backward_error: Raised | None = None  # What kept them from it in a child.
    ran_backward: bool = False  # In the user's own program.
    changes: StateChanges = field(default_factory=StateChanges)
    error: Raised | None = None  # What its first call raised.
    gaps: dict[Reason, None] = field(default_factory=dict)

    def stands_out(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a call is checked whatever that costs."""

        def kind() -> Hashable:
            return torch.is_grad_enabled(), *map(_kind_of, (*args, *kwargs.values()))

        is_due, self.is_due = self.is_due, False
        return self.sample.takes(self.calls, kind) or is_due


def _kind_of(argument: Any) -> object:
    if type(argument) is Tensor and argument.layout == torch.strided and not argument.is_nested:
        return argument.dtype, argument.requires_grad, argument.shape, argument.stride()
    return repr(argument) if type(argument) in PLAIN_VALUES else type(argument)


@dataclass(eq=False)
class CheckedCall:
    """One call of a compiled function, with the graphs that it ran."""

    function: CompiledFunction
    number: int
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # Copies, for a repro.
    child: Sandbox[TracingReport] | None = None  # Until it has given its report.
    report: TracingReport | None = None
    error: Raised | None = None
    stop: Stop | None = None  # Where Dynamo itself raised.
    graphs: list[GraphCall] = field(default_factory=list)
    kept: list[GraphCall] = field(default_factory=list)  # Those that are judged in full.
    is_counted: bool = True
    has_new_state: bool = False  # Dynamo should have recompiled, if its graphs depend on that.

    @property
    def words(self) -> str:
        return f"call {self.number} of `{self.function.compiled.name}`"

    @property
    def has_news(self) -> bool:
        """Whether the check of Dynamo's tracing has a finding, or has yet to report."""
        return bool(self.child or (self.report and self.report.whole.finding))

    def collect_report(self) -> None:
        child, self.child, function = self.child, None, self.function
        assert child is not None
        if not child.is_forked:
            afresh = any(each.graph.module is None for each in self.graphs)
            reused = [each.reused_graph() for each in self.graphs if self.has_new_state]
            reused = reused if any(reused) and not afresh else []
            child.work = functools.partial(child.work, afresh=afresh, reused=reused)  # type: ignore[call-arg]
        try:
            self.report = child.result(time_limit(function.longest_call))
        except CannotRun as obstacle:
            function.obstacle = obstacle.with_traceback(None)
            self.report = _untried(obstacle)
        if self.report and len(self.report.graphs) == len(self.graphs):
            for graph, module in zip(self.graphs, self.report.graphs, strict=True):
                graph.graph.backend = graph.graph.backend or function.compiled.backend
                graph.adopt(module)
        if self.report:
            function.has_gradients |= self.report.has_gradients
            function.backward_error = function.backward_error or self.report.backward_error
        if self.report and not self.report.whole.gap:
            function.traced += 1


def _untried(obstacle: CannotRun) -> TracingReport:
    text = f"the call was not held against eager: in a child process, {obstacle}"
    return TracingReport(WholeCall(gap=Reason("untried", text)))


class _Thread(threading.local):
    """The outermost call that a thread is in."""

    open: tuple[Any, ...] | None = None  # The function, its original, the args and the kwargs.
    call: CheckedCall | None = None


class CallWatcher:
    """The interceptions of compiled functions, those from before the watch too.

    `screen` holds a later call's compiled code against its graph, or gives None if it cannot.
    """

    def __init__(
        self,
        api: SimpleNamespace,
        graphs: GraphWatcher,
        copies: Copies,
        is_on: Callable[[], bool],
        tolerance: Tolerance | None,
        screen: Callable[[GraphCall], Outcome | None],
    ) -> None:
        self._api, self._graphs, self._copies, self._is_on = api, graphs, copies, is_on
        self._tolerance, self._screen = tolerance, screen
        self._thread, self._lock = _Thread(), threading.RLock()
        self.functions: list[CompiledFunction] = []
        self.calls: list[CheckedCall] = []
        self.eager_error: Raised | None = None  # Of the latest call that a child has made.
        self.has_missed_function = False  # A graph ran outside every function that is intercepted.

    def install(self, stack: contextlib.ExitStack, finds_earlier: bool) -> None:
        for wrapper in compiled_functions(self._api) if finds_earlier else ():
            self._watch(wrapper)
        self._graphs.intercept_untraced(self._api.wrap, self._wrap)
        self._graphs.after_backward, self._graphs.on_stray = self._after_backward, self._on_stray
        stack.enter_context(intercepted(self._api.new_frame, shielded(self._new_frame)))

    def finish(self) -> None:
        """Settle all calls after the block, when no backward pass is still to come."""
        for call in list(self.calls):
            if call.child:
                call.collect_report()
                self.eager_error = call.report.eager_error if call.report else None
            self._settle(call, waits=False)

    def _wrap(self, run: Any, context: Any, function: Any) -> Any:
        compiled = run(context, function)
        if self._is_on() and (wrapper := compiled_function_of(compiled)):
            self._watch(wrapper)
        return compiled

    def _watch(self, wrapper: Any) -> None:
        if compiled := Compiled.behind(self._api, wrapper):
            function = CompiledFunction(compiled)
            self._graphs.intercept_untraced(wrapper, functools.partial(self._call, function))

    def _call(self, function: CompiledFunction, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread, graphs = self._thread, self._graphs
        if (
            thread.open
            or graphs.compiling
            or not self._is_on()
            or internals.is_helper_compile(self._api)
        ):
            return run(*args, **kwargs)
        with self._lock:
            if not function.calls:
                self.functions.append(function)
            function.calls += 1
        try:
            thread.open = function, run, args, kwargs
            stands_out = function.stands_out(args, kwargs) or graphs.is_private
            if stands_out or function.graph_seconds < _SECONDS_FOR_GRAPHS:
                self._begin(stands_out or function.tracing_seconds < _SECONDS_FOR_TRACING)
            started = time.perf_counter()
            try:
                return run(*args, **kwargs)
            except Exception as error:
                if thread.call:
                    thread.call.error = Raised.of(innermost_error(error))
                raise
            except BaseException:  # An interrupt must not wait for our checks.
                thread.call = None
                raise
            finally:
                if thread.call:
                    seconds = time.perf_counter() - started
                    function.longest_call = max(function.longest_call, seconds)
                    self._end(thread.call)
        finally:
            thread.open = thread.call = graphs.sink = None

    def _new_frame(self, run: Any, catcher: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        """Start checking a call that recompiles, if it has done nothing so far."""
        current, call = self._thread.open, self._thread.call
        is_unheld = call is None or not (call.child or call.report or call.graphs)
        if current and is_unheld and current[0].compiled.starts_with(frame.f_code):
            self._begin(True, is_recompile=True)
        try:
            return run(catcher, frame, *args, **kwargs)
        except Exception as error:  # Further out, Dynamo takes its frames off the traceback.
            if self._thread.call:
                self._thread.call.stop = Stop.of(error)
            raise

    def _begin(self, checks_tracing: bool, is_recompile: bool = False) -> None:
        assert self._thread.open is not None
        function, run, args, kwargs = self._thread.open
        if _torch.is_capturing():  # Any kernel of ours would become part of the user's graph.
            return
        started = time.perf_counter()
        for earlier in [each for each in self.calls if each.function is function]:
            self._settle(earlier, waits=False)  # Or a loop without backward would keep every call.
        call = CheckedCall(function, function.calls, self._copies.of((args, kwargs)))
        function.graph_seconds += time.perf_counter() - started
        if checks_tracing:
            started = time.perf_counter()
            call.has_new_state = function.changes.has_news(function.compiled.target, args, kwargs)
            # A new process or a fork's gradients take seconds, so only a new case gets them.
            is_new = is_recompile or function.calls == 1 or call.has_new_state
            if is_new or can_fork():
                wants = is_new or not (function.has_gradients or function.backward_error)
                wrapper = getattr(run, "original", run)
                self._start_child(call, Call(function.compiled, args, kwargs, wrapper, wants))
            function.tracing_seconds += time.perf_counter() - started
        self._thread.call, self._graphs.sink = call, call.graphs

    def _start_child(self, call: CheckedCall, subject: Call) -> None:
        function = call.function
        if not can_fork():
            own = replace(subject.compiled, function=subject.compiled.target, backend=None)
            subject = replace(subject, compiled=own, wrapper=None)
        try:
            if self._api.compiled_autograd.in_compiled_autograd_region:
                raise _IN_COMPILED_AUTOGRAD
            if function.obstacle is None:
                with self._api.compile_lock:  # A child must not begin inside another's compile.
                    work = functools.partial(check_tracing, call.words, self._tolerance)
                    objects = subject.compiled.target, subject.args, subject.kwargs
                    call.child = Sandbox(subject, work, objects)
        except CannotRun as obstacle:
            function.obstacle = obstacle.with_traceback(None)
        call.report = _untried(function.obstacle) if function.obstacle else None

    def _end(self, call: CheckedCall) -> None:
        function, started = call.function, time.perf_counter()
        if call.child and call.child.is_forked:
            call.collect_report()
        function.tracing_seconds += time.perf_counter() - started
        with self._lock:
            function.checked += 1
            function.has_graphs |= bool(call.graphs)
            if function.checked == 1:
                function.error = call.error
            self.calls.append(call)
            self.eager_error = call.report.eager_error if call.report else None
        self._settle(call)

    def _on_stray(self) -> None:
        if self._thread.open:
            self._thread.open[0].is_due = True
        else:
            self.has_missed_function = True

    def _after_backward(self, graph: GraphCall) -> None:
        for call in [each for each in self.calls if graph in each.graphs]:
            self._settle(call)

    def _settle(self, call: CheckedCall, waits: bool = True) -> None:
        """Look at each graph that waits for no backward pass, and keep only what needs more."""
        started = time.perf_counter()
        with self._lock:
            for graph in list(call.graphs):
                call.function.ran_backward |= graph.has_gradients
                if graph.has_gradients and not graph.graph.has_backward:
                    graph.graph.has_backward = graph.shows_graph = True
                if graph in call.kept:
                    continue
                if graph.shows_graph or call.has_news:
                    call.kept.append(graph)
                elif not (waits and graph.awaits_backward):
                    graph.close()
                    if self._is_suspect(call, graph):
                        call.kept.append(graph)
                    else:
                        call.graphs.remove(graph)
            if call in self.calls and not (call.graphs or call.has_news):
                self.calls.remove(call)
                if call.report and call.report.whole.gap:
                    call.function.gaps[call.report.whole.gap] = None
        call.function.graph_seconds += time.perf_counter() - started

    def _is_suspect(self, call: CheckedCall, graph: GraphCall) -> bool:
        """Whether a quick look at a later call leaves a doubt, and there is room to keep it."""
        outcome, function = self._screen(graph), call.function
        if outcome == "ok":
            return False
        if outcome and graph.graph.suspects < _MOST_SUSPECTS:
            graph.graph.suspects += 1
            return True
        if outcome == "error":
            text = f"more calls of `{function.compiled.name}` look wrong than could be kept"
            function.gaps[Reason("unseen", text)] = None
        if call.is_counted:
            function.checked -= 1
        call.is_counted, function.graph_seconds = False, _SECONDS_FOR_GRAPHS
        return False
