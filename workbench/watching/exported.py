"""Watching graphs outside torch.compile: exports, and whatever passes are then called on them."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from workbench import _torch
from workbench._torch import pytree
from workbench.api.objects.lowering import Lowering
from workbench.api.options import Options
from workbench.execution.hazards import Site
from workbench.execution.scenario import current_autocast
from workbench.graph.program import call_of
from workbench.recording.hooks.copies import Copies, has_own_data
from workbench.recording.hooks.exported_recorder import ExportedRecorder
from workbench.recording.hooks.pass_calls import PassCall, PassCalls
from workbench.recording.intercept import announced, intercepted, own_errors_reported, shielded
from workbench.recording.passes.binding import referents
from workbench.recording.passes.returned import unwrap_result
from workbench.results.reasons import Reason
from workbench.tensors.values import map_tensors, tensors_in
from workbench.watching.compiled_model import Arguments, CompiledModel, are_same
from workbench.watching.eager_export import EagerExport
from workbench.watching.export_history import Example, ExportHistory, judged_histories
from workbench.watching.judging import Remark


@dataclass(frozen=True)
class _Place:
    """Where a graph stands in a history."""

    history: ExportHistory
    count: int  # Of the frames up to it.
    program: ExportedProgram | None
    calls: Hashable  # What the graph was then.
    name: str = ""  # The stage that it makes if it is used, and proves to differ from its frame.


@dataclass
class _Open:
    """A pass that is running."""

    name: str
    history: ExportHistory | None
    is_manager: bool
    was_split: bool = False


@dataclass
class _Thread:
    """What one thread is in the middle of."""

    passes: list[_Open] = field(default_factory=list)
    muted: int = 0


_WATCHERS: list["ExportWatcher"] = []


def current_watcher() -> "ExportWatcher | None":
    """The one that records what this thread does, if any."""
    return next((watcher for watcher in reversed(_WATCHERS) if watcher.is_on), None)


class ExportWatcher:
    """The watcher of exported and traced graphs. It knows a graph by its `Graph` object."""

    def __init__(self, copies: Copies, is_on: Callable[[], bool]) -> None:
        self.copies, self._is_on, self._local = copies, is_on, threading.local()
        self._places: weakref.WeakKeyDictionary[Graph, _Place] = weakref.WeakKeyDictionary()
        self._examples: weakref.WeakKeyDictionary[Graph, Example] = weakref.WeakKeyDictionary()
        self._edited: dict[int, str] = {}  # By graph, the stage after which it changed unseen.
        self._awaiting = weakref.WeakKeyDictionary[GraphModule, ExportHistory]()
        self.histories: list[ExportHistory] = []
        self.remarks: list[Remark] = []
        self.kept: list[Any] = []  # What the user's objects refer to weakly, until the block ends.
        self.preparers: list[Callable[[GraphModule, ExportedRecorder], None]] = []

    def install(self, stack: contextlib.ExitStack, pass_calls: PassCalls) -> None:
        self.stack, self.pass_calls = stack, pass_calls
        self.intercept(torch.export.export, self._export)
        self.intercept(ExportedProgram.module, self._module)
        self.intercept(Graph.__deepcopy__, self._deepcopy)
        self.intercept(_torch.make_fx_trace(), self._make_fx)
        pass_calls.hook_function(ExportedProgram.run_decompositions)
        self.intercept(GraphModule.recompile, self._recompile)
        self.intercept(_torch.graph_module_call(), self._called)
        stack.callback(self._close)
        _WATCHERS.append(self)
        stack.callback(_WATCHERS.remove, self)

    def intercept(self, function: Any, wrapper: Callable[..., Any]) -> None:
        def when_on(run: Any, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(run, *args, **kwargs) if self.is_on else run(*args, **kwargs)

        self.stack.enter_context(intercepted(function, shielded(when_on)))

    @property
    def _thread(self) -> _Thread:
        return vars(self._local).setdefault("thread", _Thread())

    @property
    def is_on(self) -> bool:
        return not self._thread.muted and self._is_on()

    @property
    def is_busy(self) -> bool:
        return bool(self._thread.muted or self._thread.passes)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """For work whose graphs are nobody's lowering."""
        self._thread.muted += 1
        try:
            yield
        finally:
            self._thread.muted -= 1

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """For a lowering of its own inside a pass, as that of a delegate's partition."""
        outer, self._local.thread = self._thread, _Thread()
        try:
            yield
        finally:
            self._local.thread = outer

    # Where graphs come from

    def _is_helper(self) -> bool:
        return self.is_busy or _torch.is_importing_library()

    def _export(self, run: Any, mod: Any, args: Any = (), kwargs: Any = None, **more: Any) -> Any:
        if self._is_helper() or not isinstance(args, tuple):
            with self.muted():
                program = run(mod, args, kwargs, **more)
            self._examples[program.graph] = Example(None, is_helper=True)
            return program
        with self.muted():
            example = self.example_of((args, kwargs or {}))
            eager = (
                EagerExport(mod, args, dict(kwargs or {}), more, self.copies)
                if example.values is not None
                else None
            )
            started = time.perf_counter()
            program = run(mod, args, kwargs, **more)
            if eager:
                eager.wait(time.perf_counter() - started)
        self._examples[program.graph] = replace(example, eager=eager)
        self.history_of(program)
        return program

    def example_of(self, arguments: Any) -> Example:
        values, spec = pytree.tree_flatten(arguments)
        if not all(map(has_own_data, tensors_in(values))):
            return Example(None)
        return Example(
            tuple(map_tensors(self.copies.copier(), tuple(values))),
            current_autocast(),
            _torch.current_precision(),
            spec=spec,
        )

    def _make_fx(self, run: Any, tracer: Any, function: Any, *args: Any) -> Any:
        if self.is_busy:
            return run(tracer, function, *args)
        example = self.example_of(args)
        with self.muted():
            module = run(tracer, function, *args)
        self._examples[module.graph] = example
        return module

    def _module(self, run: Any, program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        with self.muted():
            module = run(program, *args, **kwargs)
        if place := self._places.get(program.graph):
            self._places[module.graph] = replace(
                place, program=None, calls=_calls_of(module.graph), name="module"
            )
        elif not self.is_busy and program.example_inputs:
            known = self._examples.get(program.graph)
            self._examples[module.graph] = known or self.example_of(program.example_inputs)
        return module

    def _deepcopy(self, run: Any, graph: Graph, *args: Any, **kwargs: Any) -> Graph:
        made = run(graph, *args, **kwargs)
        for known in (self._places, self._examples):
            if graph in known:
                known[made] = known[graph]  # type: ignore[assignment]
        return made

    def forget(self, module: GraphModule) -> None:
        """For a graph that becomes another model on purpose."""
        self._edited.pop(id(module.graph), None)
        self._awaiting.pop(module, None)
        if place := self._places.pop(module.graph, None):
            place.history.is_taken_over = True

    def _recompile(self, run: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if not self.is_busy:
            self._look_at(module.graph)
        return run(module, *args, **kwargs)

    def _look_at(self, graph: Graph) -> None:
        """Note a graph that has changed outside any pass. Handing it to one makes that a stage."""
        place = self._places.get(graph)
        if place and place.history.last is None and place.calls != _calls_of(graph):
            self._edited[id(graph)] = place.history.recorder.frames[place.count - 1].name

    def _close(self) -> None:
        with own_errors_reported():
            for graph in list(self._places):
                self._look_at(graph)
        self._awaiting.clear()
        self._places.clear()
        self.kept.clear()

    # Histories

    def follow(self, subject: Any, arguments: Arguments | None) -> ExportHistory | None:
        """The history of a graph. Other inputs than it had so far make a new one."""
        module = _module_of(subject)
        assert module is not None
        known = self._examples.get(module.graph)
        given = None if arguments is None else self.example_of(arguments)
        is_new = module.graph not in self._places and (known is None or known.is_helper)
        if is_new and not (given is None and isinstance(subject, ExportedProgram)):
            return self.history_of(subject, example=given or Example(None))
        history = self.history_of(subject, "compile")
        if history is None or given is None or given.values is None:
            return history
        if history.example.values is None:
            history.example = given
        elif not are_same(given.values, history.example.values):
            history.is_taken_over = True
            return self.history_of(subject, example=given)
        return history

    def history_at(self, subject: Any) -> ExportHistory | None:
        module = _module_of(subject)
        place = None if module is None else self._places.get(module.graph)
        return place.history if place else None

    def continue_with(self, history: ExportHistory, subject: Any) -> None:
        """Take an unknown graph for the next of a history. If it differs, that makes a stage."""
        module = _module_of(subject)
        if module is not None and module.graph not in self._places:
            program = subject if isinstance(subject, ExportedProgram) else None
            program = program or _torch.program_holding(module)
            count = len(history.recorder.frames)
            self._places[module.graph] = _Place(history, count, program, _calls_of(module.graph))

    def end(self, history: ExportHistory, model: CompiledModel) -> ExportHistory:
        """Returns the history that now ends with this code: a fork, if this one has ended."""
        recorder = history.recorder
        self._look_at(recorder.root.graph)
        if (name := self._edited.pop(id(recorder.root.graph), None)) and not model.remark:
            model.remark = f"this includes edits of the graph after `{name}`, outside any pass"
        history = history if history.last is None else self.branch(history)
        history.last = model
        return history

    def branch(self, history: ExportHistory) -> ExportHistory:
        """A fork at the end of a history, for a compiler that works on a copy of the graph."""
        recorder = history.recorder
        self.histories.append(history.forked(len(recorder.frames), recorder.root))
        return self.histories[-1]

    def await_call(self, history: ExportHistory) -> None:
        self._awaiting[history.recorder.root] = history

    @property
    def calls(self) -> tuple[int, int]:
        """How many calls of compiled code were checked, and how many were made."""
        models = [history.last for history in self.histories if history.last]
        return sum(each.checked for each in models), sum(each.count for each in models)

    def history_of(
        self, subject: Any, name: str = "", example: Example | None = None
    ) -> ExportHistory | None:
        """The history that ends with this graph. With `example`, a new one in any case."""
        program = subject if isinstance(subject, ExportedProgram) else None
        module = _module_of(subject)
        if module is None:
            return None
        place = None if example else self._places.get(module.graph)
        if place is None:
            return self._new_history(module, program, example)
        history = place.history
        if place.count < len(history.recorder.frames) or history.last is not None:
            history = history.forked(place.count, module)
            self.histories.append(history)
        recorder = history.recorder
        if place.program is None and program is None:
            recorder.holds_weights()
        recorder.adopt(module, filter(None, [program, place.program]))
        recorder.rebased(module, place.name or f"before_{name}")
        self._settle(history)
        return history

    def _new_history(
        self, module: GraphModule, program: ExportedProgram | None, example: Example | None
    ) -> ExportHistory | None:
        example = example or self._examples.get(module.graph)
        if example is None and self._is_helper():
            return None
        program = program or _torch.program_holding(module)
        if example is None and program is not None and program.example_inputs:
            example = self.example_of(program.example_inputs)
        if example is not None and example.is_helper:
            return None
        history = ExportHistory(ExportedRecorder(module, program), example or Example(None))
        history.recorder.prepare = self._prepare
        if program is not None:  # As its module form has them.
            vars(history.recorder.last.module)["range_constraints"] = program.range_constraints
        if history.example.values is None and program is None:
            self._awaiting[module] = history
        self.histories.append(history)
        self._settle(history)
        return history

    def _prepare(self, module: GraphModule, recorder: ExportedRecorder) -> None:
        for prepare in self.preparers:
            prepare(module, recorder)

    def _called(self, run: Any, wrapper: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A graph that awaits inputs takes this call's. If it had others, both are judged."""
        if not self.is_busy and (history := self._awaiting.pop(module, None)):
            given, place = self.example_of((args, kwargs)), self._places.get(module.graph)
            if history.example.values is None:
                history.example = given
            elif place and given.values and not are_same(given.values, history.example.values):
                fork = self.branch(history)
                fork.example, history.is_taken_over = given, True
                self._places[module.graph] = replace(place, history=fork)
        return run(wrapper, module, *args, **kwargs)

    def _settle(self, history: ExportHistory) -> None:
        recorder = history.recorder
        recorder.close()
        graph = recorder.root.graph
        self._places[graph] = _Place(
            history, len(recorder.frames), recorder.program, _calls_of(graph)
        )
        self._edited.pop(id(graph), None)

    # Passes

    def call_pass(self, call: PassCall) -> Any:
        """A pass inside another is a stage only as one of a manager's, on the same graph."""
        if not self.is_on:
            return call.run()
        passes = self._thread.passes
        outer = passes[-1] if passes else None
        if outer and outer.name == "<lambda>":
            outer.name = call.name
        if outer:
            is_same = outer.history and _module_of(call.subject) is outer.history.recorder.root
            if not (outer.history and (outer.is_manager or (call.is_manager and is_same))):
                return self._unseen(call)
            outer.history.recorder.close()
        history = self.history_of(call.subject, call.name)
        if history is None:
            return self._unseen(call)
        current = _Open(call.name, history, call.is_manager)
        passes.append(current)
        history.recorder.open()
        try:
            with announced(Site("pass", call.name)):
                result = call.run()
        except Exception as error:
            history.fail(current.name, error)
            raise
        else:
            self._finish(current, call, result)
            return result
        finally:
            passes.pop()
            history.recorder.close()
            if outer:
                outer.was_split = True

    def _unseen(self, call: PassCall) -> Any:
        with self.inside(call.name):
            return call.run()

    @contextlib.contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """For the work of one pass, in which no other pass is a stage."""
        self._thread.passes.append(_Open(name, None, False))
        try:
            yield
        finally:
            self._thread.passes.pop()

    def advance(self, history: ExportHistory, program: ExportedProgram, name: str) -> None:
        """Add a stage whose pass has made a new program."""
        history.recorder.adopt(program.graph_module, [program])
        history.recorder.move_to(program.graph_module, name)
        self._settle(history)

    def _finish(self, current: _Open, call: PassCall, result: Any) -> None:
        made, modified = unwrap_result(result)
        made = made if isinstance(made, (ExportedProgram, GraphModule)) else call.subject
        module, history = _module_of(made), current.history
        assert history is not None and module is not None
        if current.was_split and module.graph in self._places:
            self.history_of(made, f"the end of {current.name}")
            return
        recorder = history.recorder
        # Some managers drop a new graph that is reported as not modified.
        is_dropped = modified is False and module is not recorder.root
        held = [each for each in referents(call.function) if isinstance(each, ExportedProgram)]
        programs = [made, *held] if isinstance(made, ExportedProgram) else held
        if recorder.program is not None or isinstance(made, ExportedProgram):
            recorder.adopt(recorder.root if is_dropped else module, programs)
        if is_dropped or module.graph is recorder.root.graph:
            recorder.root = recorder.root if is_dropped else module
            recorder.mark(current.name, even_if_idle=not current.was_split)
        else:
            recorder.move_to(module, current.name)
        recorder.credit(current.name, call.function)
        self._settle(history)
        if is_dropped:
            self._places[module.graph] = replace(
                self._places[recorder.root.graph], calls=_calls_of(module.graph), name=current.name
            )

    def lowerings(self, options: Options) -> Iterator[tuple[str, Lowering] | Remark]:
        yield from judged_histories(self.histories, options)
        yield from self.remarks
        for name in self._edited.values():
            text = f"a graph was edited after `{name}`, outside any pass that is watched"
            yield Reason("unseen", f"{text}; call the code that edits it through wb.follow")


def _calls_of(graph: Graph) -> Hashable:
    """Equal for a graph and its copies. It leaves out names, which a copy may change."""
    position = {node.name: index for index, node in enumerate(graph.nodes)}
    calls = ((node, call_of(node)) for node in graph.nodes if node.op != "placeholder")
    return tuple(
        (node.op, str(node.target), call.literals, tuple(map(position.get, call.inputs)))
        for node, call in calls
    )


def _module_of(subject: Any) -> GraphModule | None:
    if isinstance(subject, ExportedProgram):
        return subject.graph_module
    return subject.owning_module if isinstance(subject, Graph) else subject
