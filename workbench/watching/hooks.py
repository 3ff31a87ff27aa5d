"""What an integration may do inside a watch."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.fx import GraphModule

from workbench.api.registry import Integration
from workbench.errors import WorkbenchError
from workbench.recording.backend import parse_waived
from workbench.recording.intercept import after_imports, own_errors_reported
from workbench.recording.step import Invocation
from workbench.results.reasons import Reason
from workbench.watching.export_history import Dialect
from workbench.watching.exported import ExportWatcher
from workbench.watching.following import FollowedGraph, followed_history


class Hooks:
    """The means of one integration in one watch. All that it installs is gone after the block.

    An error in a hook never reaches the user's program. The watch stops, and is `incomplete`.
    """

    def __init__(self, integration: Integration, watcher: ExportWatcher) -> None:
        self._integration, self._watcher = integration, watcher

    def after_import(self, module: str, install: Callable[["Hooks"], object]) -> None:
        """Call `install` with these hooks once a module is imported, which may be now."""
        self._watcher.stack.enter_context(after_imports({module: partial(self._install, install)}))

    def _install(self, install: Callable[["Hooks"], object]) -> None:
        with own_errors_reported():
            install(self)

    def intercept(self, function: Any, wrapper: Callable[..., Any]) -> None:
        """Send each call of a Python function or method to `wrapper(original, *args, **kwargs)`.

        The wrapper must call `original` once, and return what that returns.
        """
        self._watcher.intercept(_python_function(function), wrapper)

    def record_pass(self, subject: Any, name: str | None = None) -> None:
        """Make a stage of each call of a function, or of an instance of a class or its subclasses.

        The first graph among the call's arguments is what the pass works on.
        """
        if isinstance(subject, type):
            self._watcher.pass_calls.hook_class(subject)
        else:
            self._watcher.pass_calls.hook_function(_python_function(subject), name)

    def follow(
        self,
        program: Any,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        options: Mapping[str, Any] | None = None,
    ) -> FollowedGraph:
        """Like `wb.follow`, with the integration's name and waivers. `options` go to its repro."""
        own, history = self._integration, followed_history(self._watcher, program, args, kwargs)
        if history is not None:
            history.title, history.dialect = own.name, Dialect(parse_waived(own.waive), True)
            history.invocation = Invocation(own.name, options or {}) if own.repro else None
        return FollowedGraph(self._watcher, history)

    def release(self, module: Any) -> None:
        """Stop following a graph that becomes another model on purpose, as by training."""
        if isinstance(module, GraphModule):
            self._watcher.forget(module)

    def ignoring(self) -> contextlib.AbstractContextManager[None]:
        """A block in which nothing is recorded, for work whose graphs are nobody's lowering."""
        return self._watcher.muted()

    def note(self, text: str) -> None:
        """Add a line to the recording's notes."""
        self._watcher.remarks.append(text)

    def unchecked(self, text: str) -> None:
        """Say that the compiler did work which cannot be checked. That rules out `ok`."""
        self._watcher.remarks.append(Reason("opaque", text))


def watcher_of(hooks: Hooks) -> ExportWatcher:
    """For those of our own integrations that need more than the public interface has."""
    return hooks._watcher


def _python_function(function: Any) -> Any:
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        raise WorkbenchError(
            f"{function!r:.60} is not a Python function, so its calls cannot be seen",
            "hook the Python function that calls it",
        )
    return function
