"""`watch`: recording every compiler that runs inside a block, and judging on leaving it."""

import contextlib
import inspect
import mmap
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Unpack, cast

from workbench.api.entry import debug
from workbench.api.keywords import JudgeKeywords, keywords_of
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.api.options import OF_THE_JUDGE, Options, require_known
from workbench.api.registry import integrations, load_plugins
from workbench.errors import WorkbenchError, summarize
from workbench.execution.conditions import is_working, working_conditions
from workbench.execution.hazards import is_out_of_memory
from workbench.investigate.partitions.log import PartitionLog
from workbench.investigate.partitions.placement import placed
from workbench.recording.edits.edit_log import edits_logged
from workbench.recording.hooks.copies import Copies
from workbench.recording.hooks.pass_calls import PassCall, PassCalls
from workbench.recording.intercept import FAILURE_LISTENERS, own_errors_reported
from workbench.results.frames import Frames
from workbench.results.reasons import Reason
from workbench.watching.exported import ExportWatcher
from workbench.watching.hooks import Hooks

_WATCHES: list["Watch"] = []  # Only the innermost one records.
_IN_A_FORK = Reason("unseen", "a forked process used a compiler or compiled code; watch it there")
_IN_ANOTHER = Reason("unseen", "another watch took over for a while, and has what happened then")


def parse_options(given: dict[str, Any]) -> Options:
    given = {k: v for k, v in given.items() if v or k not in ("isolate", "timeout")}
    for name in sorted(given.keys() - set(OF_THE_JUDGE)):
        if name in ("isolate", "timeout"):
            raise WorkbenchError(
                f"a `with` block cannot move to a child process, so it takes no `{name}`",
                "use `workbench run script.py`, or wb.debug_compile(..., isolate=True)",
            )
        if name in inspect.signature(debug).parameters:
            raise WorkbenchError(
                f"`{name}` is the business of the code inside the block",
                f"leave it out; `watch` takes {', '.join(OF_THE_JUDGE)}",
            )
    require_known(given, OF_THE_JUDGE, "watch")
    return Options.parse(given)


class CompilerWatcher(Protocol):
    """The hooks on a compiler that works while the program runs, and what they have recorded."""

    @property
    def is_compiling(self) -> bool:
        """Whether it is at work on this thread. What it exports meanwhile is its own business."""

    @property
    def calls_checked(self) -> tuple[int, int]:
        """How many calls of compiled code were checked, and how many were made."""

    def install(
        self, stack: contextlib.ExitStack, pass_calls: PassCalls, is_private: bool
    ) -> None: ...

    def pass_caller(self) -> Callable[[PassCall], Any] | None:
        """What is to make the call of a pass, if this compiler is the one that calls it."""

    def lowerings(self) -> Iterator[tuple[str, Lowering] | str | Reason | Frames]:
        """After the block: its lowerings with their titles, its notes, gaps and graph breaks."""


class Watch:
    """The hooks on every compiler, and what they have recorded."""

    def __init__(self, options: Options, is_private: bool = False) -> None:
        """`is_private` is for a compile of our own, whose results nobody reads."""
        self._options, self._is_private, self._copies = options, is_private, Copies()
        self.compilers: dict[str, CompilerWatcher] = {}
        self.gaps: dict[Reason, None] = {}
        self.has_begun = self._has_failed = False
        self._process, self._forked_work = os.getpid(), mmap.mmap(-1, 1)  # Forks share this byte.
        self.exports = ExportWatcher(self._copies, self._is_idle, PartitionLog(self._is_on))

    def _is_on(self) -> bool:
        """Whether to record now. It is off for a `debug` inside the block, and in a fork."""
        if self._has_failed or self not in _WATCHES or (is_working() and not self._is_private):
            return False
        if os.getpid() != self._process:
            self._forked_work[0] = True
            return False
        if _WATCHES[-1] is not self and not _WATCHES[-1]._is_private:
            self.gaps[_IN_ANOTHER] = None
        return _WATCHES[-1] is self

    def _fail(self, error: BaseException) -> None:
        """Stop recording after an error of ours. What was recorded so far stays valid."""
        self._has_failed = True
        if is_out_of_memory(error):
            self.gaps[Reason("memory", "the watch's own copies did not fit in memory")] = None
        else:
            trace = "".join(traceback.format_exception(error)).rstrip()
            text = (
                f"the workbench itself failed, and left the program alone from there on:\n{trace}"
            )
            self.gaps[Reason("own_error", text)] = None

    @contextlib.contextmanager
    def _failing_softly(self) -> Iterator[None]:
        """Turn our own errors into gaps. In a private watch, they reach the caller."""
        listeners = [] if self._is_private else [self._fail]
        FAILURE_LISTENERS.extend(listeners)
        try:
            yield
        finally:
            for listener in listeners:
                FAILURE_LISTENERS.remove(listener)

    def _is_idle(self) -> bool:
        """Whether no compiler is at work, whose helpers export graphs too."""
        return self._is_on() and not any(each.is_compiling for each in self.compilers.values())

    def _watches_compiles(self) -> bool:
        return self._is_on() and not self.exports.activity.is_busy

    def _call_pass(self, call: PassCall) -> Any:
        callers = filter(None, (each.pass_caller() for each in self.compilers.values()))
        return next(callers, self.exports.call_pass)(call)

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with self._failing_softly(), contextlib.ExitStack() as stack:
            pass_calls = PassCalls(stack, self._call_pass)
            for name, integration in integrations().items():
                if make := integration.watcher:
                    made = make(self._copies, self._watches_compiles, self._options)
                    self.compilers[name] = cast(CompilerWatcher, made)
                    self.compilers[name].install(stack, pass_calls, self._is_private)
            self.exports.install(stack, pass_calls)
            for integration in integrations().values():
                hooks = Hooks(integration, self.exports)
                for module, install in integration.hooks.items():
                    hooks.after_import(module, install)
            self.gaps |= dict.fromkeys(() if self._is_private else load_plugins())
            stack.enter_context(edits_logged())
            stack.enter_context(self.exports.partitions.installed())
            _WATCHES.append(self)
            stack.callback(_WATCHES.remove, self)
            self.has_begun = True
            yield

    def judged(self) -> Recording:
        found: list[Any] = []
        with self._failing_softly():
            compiled = (each.lowerings() for each in self.compilers.values())
            for part in (*compiled, self.exports.lowerings(self._options)):
                with own_errors_reported(), working_conditions(new_lowering=True, as_it_is=True):
                    found.extend(part)
        found += self.gaps
        if self._forked_work[0]:
            found.append(_IN_A_FORK)
        counts = [*(each.calls_checked for each in self.compilers.values()), self.exports.calls]
        titled = [each for each in found if type(each) is tuple and isinstance(each[1], Lowering)]
        with self._failing_softly(), own_errors_reported():
            stages = [lowering._history for _, lowering in titled]
            for at, partitioning in placed(self.exports.partitions.partitionings, stages).items():
                titled[at][1]._add_partitioning(partitioning)
        unique = dict.fromkeys(each for each in found if isinstance(each, (str, Reason)))
        return Recording(
            titled,
            (each for each in unique if isinstance(each, str)),
            (each for each in unique if isinstance(each, Reason)),
            (sum(checked for checked, _ in counts), sum(made for _, made in counts)),
            sum((each for each in found if isinstance(each, Frames)), Frames()),
        )


@contextlib.contextmanager
def _watching(options: Options) -> Iterator[Recording]:
    watch = Watch(options)
    recording = Recording(unchecked=[Reason("interrupted", "the block has not ended yet")])

    def judge() -> None:
        judged = watch.judged()
        recording[:] = judged
        vars(recording).update(vars(judged))

    try:
        with watch.hooked():
            yield recording
    except KeyboardInterrupt:
        recording.unchecked = (Reason("interrupted", "the block was interrupted"),)
        raise
    except BaseException as error:  # Also `SystemExit`, and the outcomes of pytest.
        if not (isinstance(error, SystemExit) and not error.code):
            watch.gaps[Reason("raised", f"the block raised {summarize(error)}")] = None
        if watch.has_begun:
            judge()
        if recording.verdict:
            error.add_note(f"the workbench found: {recording.verdict}")
        raise
    judge()


@keywords_of(debug)
def watch(**keywords: Unpack[JudgeKeywords]) -> contextlib.AbstractContextManager[Recording]:
    """Record every compiler that runs inside a `with` block, and judge it on leaving.

    This sees `torch.compile`, `torch.export`, ExecuTorch, `torch.onnx.export`, and any `torch.fx`
    `PassManager` or `PassBase`. The code inside gives what it would give without the block.
    A backward pass that runs in the block is always checked. Unlike in `debug`, stages run on
    their graph's own device unless `device` names another.
    """
    return _watching(parse_options(dict(keywords)))
