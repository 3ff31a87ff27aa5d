"""`follow`: a lowering inside a watch, for a compiler with a driver of its own."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench.api.annotations import Args
from workbench.errors import WorkbenchError
from workbench.recording.backend import CompileFunction, backend, parse_waived
from workbench.recording.hooks.pass_calls import SUBJECTS
from workbench.recording.intercept import own_errors_reported, shielded
from workbench.recording.passes.returned import unwrap_result
from workbench.recording.tracebacks import compiler_error
from workbench.results.generated import Kernel
from workbench.results.reasons import Reason
from workbench.watching.compiled_model import (
    Arguments,
    CallContext,
    CheckedCallable,
    CompiledModel,
    Intermediate,
    LoadedModel,
)
from workbench.watching.export_history import ExportHistory
from workbench.watching.exported import ExportWatcher, current_watcher
from workbench.watching.judging import WATCHED


class EmittedModel:
    """What a compiler has made, which a program may load any number of times."""

    def __init__(self, context: CallContext | None = None) -> None:
        self._context = weakref.ref(context) if context else lambda: None

    def failed(self, error: BaseException) -> None:
        """Say that the program has tried to load it, and that the runtime raised."""
        if context := self._context():
            context.model.error = compiler_error(error)

    def loaded(self) -> LoadedModel:
        """A new instance, in the state that the graph starts from."""
        return LoadedModel(self._context())

    def also_try(self, args: Sequence[object], any_layout: bool = False) -> None:
        """After the block, run the code on these inputs too, if its graph takes them.

        Without `any_layout`, they must also be laid out as the example is.
        """
        if (context := self._context()) and context.is_on():
            with own_errors_reported():
                context.keep_to_try((tuple(args), {}), any_layout)


class FollowedGraph:
    """A graph on its way through a compiler. Outside a watch it only passes calls on."""

    def __init__(
        self, watcher: ExportWatcher | None = None, history: ExportHistory | None = None
    ) -> None:
        """The references are weak, so that a driver which keeps this keeps no snapshots."""
        self._watcher = weakref.ref(watcher) if watcher else lambda: None
        self._history = weakref.ref(history) if history else lambda: None

    def _live(self) -> tuple[ExportWatcher, ExportHistory] | None:
        watcher, history = self._watcher(), self._history()
        return (watcher, history) if watcher and history and watcher.activity.is_on else None

    def apply(
        self,
        function: Callable[..., object],
        program: GraphModule | ExportedProgram,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Return `function(program, *args, **kwargs)`, and record that as a stage under its name.

        The pass may edit the GraphModule, Graph or ExportedProgram, or return another. One that
        changes numbers on purpose is given as `wb.lossy(function)`.
        """
        if not callable(function):
            raise WorkbenchError(
                f"a {type(function).__name__} is not a pass", "call graph.apply(function, program)"
            )
        run = partial(function, program, *args, **kwargs)
        if (live := self._live()) is None:
            return run()
        return shielded(self._applied)(run, *live, function, program, (run.args, run.keywords))

    def _applied(
        self,
        run: Any,
        watcher: ExportWatcher,
        history: ExportHistory,
        function: Any,
        program: Any,
        arguments: Any,
    ) -> Any:
        if not isinstance(program, SUBJECTS):  # The compiler's own IR, which its code is judged by.
            return run()
        watcher.histories.continue_with(history, program)
        history_at = watcher.histories.history_at
        try:
            result = watcher.pass_calls.call(function, program, run, arguments)
        except Exception:
            self._move_to(history_at(program))
            raise
        self._move_to(history_at(unwrap_result(result).made) or history_at(program))
        return result

    def _move_to(self, history: ExportHistory | None) -> None:
        if history is not None:
            self._history = weakref.ref(history)

    def became(self, name: str, program: GraphModule | ExportedProgram) -> None:
        """Record what the compiler has made of the graph, where `apply` cannot make the call."""
        _require_name(name)
        _require_graph(program)
        if live := self._live():
            with own_errors_reported():
                live[0].histories.advance(live[1], program, name)

    @property
    def options(self) -> Mapping[str, object]:
        """Those that were given to `Hooks.follow`."""
        history = self._history()
        return history.invocation.options if history and history.invocation else {}

    def use_next_call(self) -> None:
        """Judge later passes on the inputs of the graph's next call, as after calibration."""
        if live := self._live():
            live[1].awaits_call = True

    def compiled(
        self,
        name: str,
        run: Callable[..., object],
        recompile: CompileFunction | None = None,
        *,
        waive: Collection[str] = (),
        min_snr: float | None = None,
        generated: Iterable[Kernel] = (),
    ) -> Callable[..., object]:
        """End the lowering with compiled code. Returns a callable like `run`, with checked calls.

        Args:
            name: The name of the last stage.
            run: Takes the graph's inputs and returns its outputs. Only your program calls it.
            recompile: Takes a GraphModule and a list of inputs, and returns a callable. After the
                block it is given subgraphs, to narrow a fault down to a node.
            waive: Aspects that the code does not promise to keep, as in `backend`.
            min_snr: For code that is lossy on purpose, the decibels that it must keep.
            generated: The code's source, for `stage.generated` and the Code tab.
        """
        if not callable(run):
            raise WorkbenchError(
                f"a {type(run).__name__} cannot be called", "pass the function that runs your code"
            )
        emitted = self.emitted(
            name, recompile=recompile, waive=waive, min_snr=min_snr, generated=generated
        )
        return CheckedCallable(run, emitted.loaded()) if self._live() else run

    def emitted(
        self,
        name: str,
        *,
        load: Callable[[], Callable[..., object]] | None = None,
        recompile: CompileFunction | None = None,
        waive: Collection[str] = (),
        min_snr: float | None = None,
        generated: Iterable[Kernel] = (),
        reference: Callable[[list[str]], int] | None = None,
        intermediates: Iterable[Intermediate] = (),
        may_crash: bool = False,
    ) -> EmittedModel:
        """Like `compiled`, for code that is loaded and called elsewhere, as a file is.

        Args:
            load: Gives a new callable that takes the graph's flat inputs. After the block it is run
                on the example, on probes, and on other sizes where those are dynamic. Where the
                code cannot run on this machine, it raises a `WorkbenchError` that says why.
            reference: From the names of the stages, the position of the one to hold the code
                against, for a `recompile` that cannot take the last.
            intermediates: The forms that the code had on its way, in their order.
            may_crash: Whether to call `load` and its result in a fork, which cannot write files.
        """
        _require_name(name)
        if recompile is not None:
            backend(recompile, name)
        policy = replace(WATCHED, waived=parse_waived(waive), min_snr=min_snr)
        kernels = tuple(generated)
        if not all(isinstance(kernel, Kernel) for kernel in kernels):
            raise WorkbenchError(
                f"`generated` is {generated!r:.60}",
                "pass a list of wb.plugins.Kernel(name, source)",
            )
        model = CompiledModel(name, policy, load, recompile, generated=kernels, reference=reference)
        return self._end(replace(model, intermediates=tuple(intermediates), may_crash=may_crash))

    def failed(
        self, name: str, error: BaseException, recompile: CompileFunction | None = None
    ) -> None:
        """End the lowering with a compile that has raised."""
        _require_name(name)
        self._end(CompiledModel(name, WATCHED, None, recompile, compiler_error(error)))

    def unchecked(self, text: str) -> None:
        """End the lowering with code that cannot be run here. The outcome is then `incomplete`."""
        self._end(CompiledModel("", WATCHED, gaps={Reason("opaque", text): None}))

    def covered(self) -> None:
        """End the lowering without code: that is checked with its parent, or in its partitions."""
        self._end(CompiledModel("", WATCHED))

    def expect(self, text: str) -> None:
        """Say that the compiler has more to do. Unless the lowering ends, `text` is its gap."""
        if live := self._live():
            live[1].unfinished = Reason("unfinished", text)

    def _end(self, model: CompiledModel) -> EmittedModel:
        if live := self._live():
            with own_errors_reported():
                return end_with(*live, model)
        return EmittedModel()


def end_with(watcher: ExportWatcher, history: ExportHistory, model: CompiledModel) -> EmittedModel:
    """Make a compiled model the last stage of a history, or of a fork if that has ended."""
    history = watcher.histories.end(history, model)
    recorder = history.recorder
    model.policy = replace(model.policy, waived=model.policy.waived | history.rules.waived)

    def weights() -> Hashable:
        """Code that is loaded from a file has weights of its own."""
        return None if model.load else recorder.weights()

    context = CallContext(
        model,
        watcher.copies,
        lambda: watcher.activity.is_on,
        watcher.activity.muted,
        partial(_flattened, history),
        weights,
        None if model.load else recorder.recorded_weights,
    )
    watcher.kept.append(context)
    return EmittedModel(context)


def _flattened(history: ExportHistory, arguments: Arguments) -> tuple[Any, ...] | None:
    graph = history.recorder.frames[0].module.graph
    names = [node.name for node in graph.find_nodes(op="placeholder")]
    return history.example.flattened(arguments, names)


def _require_name(name: object) -> None:
    if not (isinstance(name, str) and name):
        raise WorkbenchError(f"{name!r:.60} is not a name", 'pass a string, such as "npu"')


def follow(
    program: GraphModule | ExportedProgram,
    args: Args | None = None,
    kwargs: Mapping[str, object] | None = None,
) -> FollowedGraph:
    """Start a lowering inside a watch, for a compiler with a driver of its own.

    Call each pass through the result's `apply`, and give the compiled code to its `compiled`.
    Outside a watch these only pass calls on, so they can stay in the driver.

    Args:
        program: A GraphModule or an ExportedProgram.
        args: Its inputs, as a tuple or one tensor. By default those that it was exported on, or
            else those of the first call of the compiled code.
        kwargs: Keyword inputs.
    """
    watcher = current_watcher()
    return FollowedGraph(watcher, followed_history(watcher, program, args, kwargs))


def _require_graph(program: object) -> None:
    if not isinstance(program, (GraphModule, ExportedProgram)):
        raise WorkbenchError(
            f"a {type(program).__name__} is not a graph to follow",
            "pass a GraphModule or an ExportedProgram, as torch.export.export(model, args) gives",
        )


def followed_history(
    watcher: ExportWatcher | None,
    program: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    step: str = "compile",
) -> ExportHistory | None:
    _require_graph(program)
    args = (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, (tuple, list, type(None))):
        raise WorkbenchError(f"`args` is a {type(args).__name__}", "pass a tuple of inputs")
    arguments = None if args is None and not kwargs else (tuple(args or ()), dict(kwargs or {}))
    if watcher is not None and watcher.activity.is_on and not watcher.activity.is_busy:
        with own_errors_reported():
            return watcher.histories.follow(program, arguments, step)
    return None
