"""What an integration may do inside a watch."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from workbench.api.annotations import Args
from workbench.api.registry import Integration
from workbench.errors import WorkbenchError
from workbench.graph.program import Program
from workbench.recording.backend import parse_waived
from workbench.recording.hooks.exported_recorder import ExportedRecorder, Signature, unlifted
from workbench.recording.intercept import after_imports, own_errors_reported
from workbench.recording.step import Invocation
from workbench.recording.tracebacks import compiler_error, suspects_in
from workbench.results.reasons import Reason
from workbench.watching.activity import RunningPass
from workbench.watching.dialect import Dialect, GraphRules
from workbench.watching.export_history import Example, ExportHistory
from workbench.watching.exported import ExportWatcher
from workbench.watching.following import FollowedGraph, followed_history
from workbench.watching.partitions import cut_from_one_of


class Hooks:
    """The means of one integration in one watch. All that it installs is gone after the block.

    An error in a hook never reaches the user's program. The watch stops, and is `incomplete`.
    """

    def __init__(self, integration: Integration, watcher: ExportWatcher) -> None:
        self._integration, self._watcher = integration, watcher
        self._activity, self._histories = watcher.activity, watcher.histories

    def after_import(self, module: str, install: Callable[["Hooks"], object]) -> None:
        """Call `install` with these hooks once a module is imported, which may be now."""
        self._activity.stack.enter_context(after_imports({module: partial(self._install, install)}))

    def _install(self, install: Callable[["Hooks"], object]) -> None:
        with own_errors_reported():
            install(self)

    def intercept(self, function: Callable[..., object], wrapper: Callable[..., object]) -> None:
        """Send each call of a Python function or method to `wrapper(original, *args, **kwargs)`.

        The wrapper must call `original` once, and return what that returns.
        """
        self._activity.intercept(_python_function(function), wrapper)

    def intercept_native(self, kind: type, name: str, wrapper: Callable[..., object]) -> None:
        """Like `intercept`, for a method of a class that is written in C++."""
        self._activity.intercept_native(kind, name, wrapper)

    def record_pass(self, subject: Callable[..., object], name: str | None = None) -> None:
        """Make a stage of each call of a function, or of an instance of a class or its subclasses.

        The first graph among the call's arguments is what the pass works on.
        """
        if isinstance(subject, type):
            self._watcher.pass_calls.hook_class(subject)
        else:
            self._watcher.pass_calls.hook_function(_python_function(subject), name)

    def follow(
        self,
        program: GraphModule | ExportedProgram,
        args: Args | None = None,
        kwargs: Mapping[str, object] | None = None,
        *,
        options: Mapping[str, object] | None = None,
        step: str = "compile",
    ) -> FollowedGraph:
        """Like `wb.follow`, with the integration's name, waivers and dialect.

        `options` go to its repro. Edits since the last stage make one named `before_<step>`.
        """
        history = followed_history(self._watcher, program, args, kwargs, step)
        if history is not None and history.parent is None:
            own, is_own = self._integration, self._is_own(history)
            history.title, history.rules = own.name, rules_of(own)
            if options is not None or not is_own:
                history.invocation = Invocation(own.name, options or {}) if own.repro else None
        return FollowedGraph(self._watcher, history)

    def is_following(self, program: GraphModule | ExportedProgram) -> bool:
        """Whether `follow` was given this graph, or one that it was made or copied from."""
        history = self._histories.history_at(program)
        return history is not None and self._is_own(history)

    def _is_own(self, history: ExportHistory) -> bool:
        return history.title == self._integration.name

    @contextlib.contextmanager
    def step(self, name: str, *graphs: FollowedGraph, split: bool = False) -> Iterator[None]:
        """A block in which the compiler works on these graphs, and may cut partitions from them.

        An exception is the fault of a stage with this name, unless a pass or a partition has raised
        it. Passes in the block make stages only with `split`.
        """
        own = tuple(filter(None, (graph._history() for graph in graphs)))
        running = self._activity.inside(RunningPass(name, cuts=own))
        try:
            with contextlib.nullcontext() if split else running:
                yield
        except Exception as error:
            family = (each for each in self._histories.all if each in own or each.parent in own)
            raised = compiler_error(error)
            named = [h for h in own if suspects_in(raised, Program(h.recorder.last.module))]
            for history in () if any(each.has_raised for each in family) else named or own:
                history.fail(name, error)
            raise

    @contextlib.contextmanager
    def partition(
        self, program: GraphModule | ExportedProgram, name: str
    ) -> Iterator[FollowedGraph]:
        """A block in which the backend `name` compiles part of a graph of the enclosing `step`.

        The part is a lowering of its own, on the values that its inputs have in the whole graph.
        """
        activity = self._activity
        cuts = next((each.cuts for each in reversed(activity.passes) if each.cuts), ())
        if not activity.is_on or activity.is_in_partition or (activity.is_busy and not cuts):
            yield FollowedGraph()
            return
        with activity.in_partition():
            history = self._histories.history_of(program, name, Example(None) if cuts else None)
            if history is not None:
                history.title, history.rules = f"{name} partition", rules_of(self._integration)
                if cuts:
                    cut_from_one_of(history, cuts)
            try:
                yield FollowedGraph(self._watcher, history)
            except Exception as error:
                if history is not None and history.last is None:
                    history.fail(name, error)
                raise

    def record_support(self, predicate: Callable[..., object]) -> None:
        """Follow each call of a function that says whether a node is supported.

        Where it says no, the test that decided is the node's reason in `lowering.fallbacks`.
        """
        self.intercept(predicate, self._watcher.partitions.ask)

    def turned_down(self, node: Node, reason: str) -> None:
        """Give the partitioner's own reason for leaving a node out."""
        self._watcher.partitions.turned_down(node, reason)

    def partitioned(self, name: str, module: GraphModule, parts: Mapping[Node, str]) -> None:
        """Say which part the partitioner `name` has put each node in. The others are fallbacks."""
        self._watcher.partitions.add(name, module, parts)

    def on_snapshot(self, edit: Callable[[GraphModule, Callable[..., GraphModule]], None]) -> None:
        """Call `edit(copy, as_module)` on the watch's copy of each graph, as that is taken.

        `as_module` copies an ExportedProgram that the graph holds into a GraphModule.
        """

        def prepare(module: GraphModule, recorder: ExportedRecorder) -> None:
            def as_module(program: ExportedProgram) -> GraphModule:
                return unlifted(program.graph_module, Signature.of(program), recorder.keep)

            edit(module, as_module)

        self._histories.preparers.append(prepare)

    def release(self, module: GraphModule | ExportedProgram) -> None:
        """Stop following a graph that becomes another model on purpose, as by training."""
        if isinstance(module, GraphModule):
            self._histories.forget(module)

    def ignoring(self) -> contextlib.AbstractContextManager[None]:
        """A block in which nothing is recorded, for work whose graphs are nobody's lowering."""
        return self._activity.muted()

    def note(self, text: str) -> None:
        """Add a line to the recording's notes."""
        self._watcher.remarks.append(text)

    def unchecked(self, text: str) -> None:
        """Say that the compiler did work which cannot be checked. That rules out `ok`."""
        self._watcher.remarks.append(Reason("opaque", text))


def rules_of(integration: Integration) -> GraphRules:
    dialect = cast(Dialect, integration.dialect()) if integration.dialect else None
    return GraphRules(parse_waived(integration.waive), True, dialect)


def watcher_of(hooks: Hooks) -> ExportWatcher:
    """The watcher behind the hooks, for our integrations that need more than the public API."""
    return hooks._watcher


def _python_function(function: Any) -> Any:
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        raise WorkbenchError(
            f"{function!r:.60} is not a Python function, so its calls cannot be seen",
            "hook the Python function that calls it",
        )
    return function
