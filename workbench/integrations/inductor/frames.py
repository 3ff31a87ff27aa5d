"""The hooks that note each frame that Dynamo compiles, with its graph breaks and failed guards."""

import contextlib
import inspect
import linecache
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from workbench.errors import short_path
from workbench.graph.places import Place, is_user_file
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.failed_guards import FailedGuard, failed_guard
from workbench.integrations.inductor.graph_records import GraphCompile
from workbench.integrations.inductor.graphs import GraphWatcher
from workbench.recording.intercept import intercepted, shielded
from workbench.results.frames import Effect, Frames, GraphBreak, Listing, Recompile

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")
_PART = re.compile(r"^  (Explanation|Hint): (.*)", re.MULTILINE)


@dataclass(eq=False)
class _Frame:
    """One attempt of Dynamo's to compile a function, or the rest of one after a break."""

    function: str
    path: str
    line: int
    compile_id: str
    is_resumed: bool
    effect: Effect = "graph"
    failure: FailedGuard | None = None
    limit: str = ""  # The setting that it has run into, with its value.
    breaks: list[GraphBreak] = field(default_factory=list)

    @property
    def source(self) -> str:
        return f"{self.path}:{self.line}"


class FrameWatcher:
    """The reader of what Dynamo works out for its own logs. It changes no logger."""

    def __init__(
        self, api: SimpleNamespace, graphs: GraphWatcher, is_on: Callable[[], bool]
    ) -> None:
        self._api, self._graphs, self._is_on, self._local = api, graphs, is_on, threading.local()
        self._frames: list[_Frame] = []
        self._frame_of = weakref.WeakKeyDictionary[GraphCompile, _Frame]()

    def install(self, stack: contextlib.ExitStack) -> None:
        """Install the hooks. They must precede `GraphWatcher`'s, whose record they read."""
        wrappers: dict[str, Callable[..., Any]] = {
            "compile_frame": self._compile,
            "call_backend": self._call_backend,
            "log_break": self._log_break,
            "failed_guards": self._failed_guards,
            "exceeds_limit": self._exceeds_limit,
        }
        for key, wrapper in wrappers.items():
            stack.enter_context(intercepted(getattr(self._api, key), shielded(wrapper)))

    @property
    def _frame(self) -> _Frame | None:
        return getattr(self._local, "frame", None)

    def _compile(self, run: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(self._api.compile_frame).bind(code, *args, **kwargs).arguments
        outer, frame = self._frame, None
        is_helper = (
            given["export"] or self._graphs.compiling or internals.is_helper_compile(self._api)
        )
        if self._is_on() and not is_helper:
            frame = _frame_of(code, given["locals"], str(given["compile_id"]))
            self._frames.append(frame)
        self._local.frame = frame
        try:
            return run(code, *args, **kwargs)
        except Exception as error:
            if frame:
                self._ended(frame, error, given)
            raise
        finally:
            self._local.frame = outer

    def _ended(self, frame: _Frame, error: Exception, given: dict[str, Any]) -> None:
        """Note a compile that raised: the frame runs eagerly, unless graph breaks are errors."""
        api, box = self._api, given.get("convert_frame_box")
        is_soft = isinstance(error, (api.unsupported, api.user_error))
        is_strict = given["one_graph"] or getattr(box, "error_on_graph_break", False)
        goes_on = (is_soft or api.dynamo_config.suppress_errors) and not is_strict
        frame.effect = "eager" if goes_on else "raises"
        if not frame.limit and (goes_on or type(error).__name__ in internals.REFUSALS):
            frame.breaks = [_break_of(error, frame)]  # Those before it made no graph.

    def _call_backend(self, run: Any, *args: Any) -> Any:
        if self._frame and self._graphs.compiling:
            self._frame_of.setdefault(self._graphs.compiling, self._frame)
        return run(*args)

    def _log_break(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        errors = [each for each in (*args, *kwargs.values()) if isinstance(each, Exception)]
        if frame := self._frame:
            frame.breaks += [_break_of(error, frame) for error in errors]
        return run(*args, **kwargs)

    def _failed_guards(self, run: Any, entries: Any, live: Any, *args: Any, **kwargs: Any) -> Any:
        """Note why the graph that was used last does not fit. Dynamo lists that one first."""
        reasons = run(entries, live, *args, **kwargs)
        if self._frame and self._frame.failure is None:
            reason = next(iter(reasons), ": Dynamo names no guard")
            self._frame.failure = failed_guard(reason, {**live.f_locals, "G": live.f_globals})
        return reasons

    def _exceeds_limit(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        is_exceeded, setting = answer = run(*args, **kwargs)
        if is_exceeded and self._frame:
            self._frame.limit = f"{setting} of {getattr(self._api.dynamo_config, setting)}"
        return answer

    def origin(self, graph: GraphCompile | None) -> str:
        """The function and line of a graph, for a title. Empty if it was compiled earlier."""
        frame = self._frame_of.get(graph) if graph else None
        return f" of {frame.function} at {short_path(frame.source)}" if frame else ""

    def summary(self, graphs: Sequence[GraphCompile | None]) -> Frames:
        """All graph breaks and recompiles. `graphs` has the compile behind each lowering."""
        first = {graph: at for at, graph in reversed(list(enumerate(graphs))) if graph}
        positions = {f.compile_id: first.get(graph) for graph, f in self._frame_of.items()}
        # A break in a callee ends its caller's graph too, and is met again by each recompile.
        breaks: dict[tuple[str, str], GraphBreak] = {}
        for frame in self._frames:
            for each in frame.breaks:
                key = each.source, each.reason
                if key not in breaks or frame.effect != "graph":
                    breaks[key] = replace(each, effect=frame.effect)
                if frame.effect != "graph" and frame.function != each.function:
                    breaks[key] = each
                    reason = f"it calls `{each.function}`, where: {each.reason}"
                    own = GraphBreak(frame.function, frame.source, reason, frame.effect, each.hint)
                    breaks[frame.source, reason] = own
        recompiles = (_recompile(f, positions) for f in self._frames if f.failure or f.limit)
        listings = _listings(self._frames, first)
        return Frames(tuple(breaks.values()), tuple(recompiles), tuple(listings))


def _frame_of(code: CodeType, variables: Any, compile_id: str) -> _Frame:
    """A new record, named after the layer where Dynamo enters one through a wrapper's `fn`."""
    name, layer = _unresumed(code.co_name), variables.get("fn")
    if not is_user_file(code.co_filename) and issubclass(type(layer), torch.nn.Module):
        name, code = type(layer).__name__, getattr(type(layer).forward, "__code__", code)
    is_resumed = _RESUMED.fullmatch(code.co_name) is not None
    return _Frame(name, code.co_filename, code.co_firstlineno, compile_id, is_resumed)


def _unresumed(name: str) -> str:
    return found[1] if (found := _RESUMED.fullmatch(name)) else name


def _break_of(error: BaseException, frame: _Frame) -> GraphBreak:
    """The break behind an error. In a loop or a `try`, it is the cause that names the line."""
    errors = [error]
    while hasattr(cause := errors[-1].__cause__, "real_stack") and cause is not None:
        errors.append(cause)
    titles = [str(each).strip().partition("\n")[0] or type(each).__name__ for each in errors]
    parts = dict(reversed(_PART.findall(str(errors[-1]))))
    reason = ": ".join(filter(None, [*titles, parts.get("Explanation")]))
    stack = getattr(errors[-1], "real_stack", None) or ()
    own = [line for line in stack if is_user_file(line.filename)] or list(stack)
    if not own:
        return GraphBreak(frame.function, frame.source, reason, hint=parts.get("Hint", ""))
    source = f"{own[-1].filename}:{own[-1].lineno}"
    return GraphBreak(_unresumed(own[-1].name), source, reason, hint=parts.get("Hint", ""))


def _recompile(frame: _Frame, positions: dict[str, int | None]) -> Recompile:
    compile_id, guard, old, new = frame.failure or FailedGuard("", "")
    is_told = new is None or f"actual {new}" in guard
    reason = guard + ("" if is_told else f", and now it is {new}")
    if frame.limit:
        last = f"; the last guard to fail: {reason}" if guard else ""
        reason = f"it hit Dynamo's {frame.limit}{last}"
    places = positions.get(frame.compile_id), positions.get(compile_id)
    return Recompile(frame.function, frame.source, reason, frame.effect, guard, old, new, *places)


def _listings(frames: Sequence[_Frame], positions: dict[GraphCompile, int]) -> Iterator[Listing]:
    traced = {
        (line.path, int(line.line), position)
        for graph, position in positions.items()
        for node in (graph.module.graph.nodes if graph.module else ())
        if node.op != "placeholder"
        for line in Place.from_meta(node.meta).frames
    }
    starts = {(f.path, f.line): f for f in frames if not f.is_resumed}
    for (path, start), frame in starts.items():
        lines = inspect.getblock(linecache.getlines(path)[start - 1 :])
        span = range(start, start + len(lines))
        graphs = sorted((line, at) for file, line, at in traced if file == path and line in span)
        if lines:
            yield Listing(frame.function, frame.source, "".join(lines), tuple(graphs))
