"""Hearing of each call of a pass, in whichever manager it runs."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.passes import pass_manager as plain_managers
from torch.fx.passes.infra.pass_base import PassBase
from torch.fx.passes.infra.pass_manager import PassManager

from workbench.recording.intercept import function_behind, intercepted, shielded, subclasses
from workbench.recording.passes.conventions import Lossy

SUBJECTS = (GraphModule, Graph, ExportedProgram)


@dataclass(frozen=True)
class PassCall:
    """A pass or a manager that is about to be called."""

    function: Any
    name: str
    subject: GraphModule | Graph | ExportedProgram
    run: Callable[[], Any]
    is_manager: bool = False
    arguments: tuple[Any, Any] = ((), {})  # The call's own, with the subject and any `self`.


def pass_name(function: Any) -> str:
    """The name of the pass itself, behind partials, wrappers and adapters."""
    inner = innermost_pass(function)
    owner = getattr(inner, "__self__", inner)
    name = getattr(owner, "__name__", None) or getattr(owner, "pass_name", None)
    return str(name or type(owner).__name__)


def innermost_pass(function: Any) -> Any:
    while True:
        function = inspect.unwrap(function, stop=lambda each: not inspect.isfunction(each))
        if not isinstance(function, functools.partial):
            break
        function = function.func
    held = list(getattr(function, "__dict__", {}).values())
    is_adapter = type(function).__name__.startswith("_") and len(held) == 1 and callable(held[0])
    return innermost_pass(held[0]) if is_adapter else function


def passes_of(manager: Any) -> list[Any]:
    passes = getattr(innermost_pass(manager), "passes", None)
    return list(passes) if isinstance(passes, (list, tuple)) else []


class PassCalls:
    """The hooks on `torch.fx`'s passes and managers. `listener` must make each call it is given."""

    def __init__(self, stack: contextlib.ExitStack, listener: Callable[[PassCall], Any]) -> None:
        self._stack, self._listener, self._local = stack, listener, threading.local()
        self._hooked: set[Any] = set()
        for base in (PassBase, PassManager, plain_managers.PassManager):
            self.hook_class(base)
        for base in (PassManager, plain_managers.PassManager):  # For classes yet to be defined.
            stack.enter_context(intercepted(base.__init__, shielded(self._new_manager)))

    def hook_class(self, base: type) -> None:
        for kind in subclasses(base):
            for name in ("__call__", "call"):  # Tests often go straight to the second.
                if inspect.isfunction(method := vars(kind).get(name)):
                    self._hook(method, self._method_called)

    def hook_function(self, function: Any, name: str | None = None) -> None:
        """Make a plain function a pass. The first graph among its arguments is its subject."""
        named = name or function.__name__

        def called(run: Any, *args: Any, **kwargs: Any) -> Any:
            return self._announce(function, named, run, args, kwargs)

        self._hook(function, called)

    def call(self, function: Any, subject: Any, run: Callable[[], Any], arguments: Any) -> Any:
        """Announce one call of any pass, which `run` makes with these args and kwargs."""
        inner = function.passes if isinstance(function, Lossy) else function
        is_manager = bool(passes_of(inner))

        def call() -> Any:
            with self.split(inner):
                return run()

        own = function if isinstance(function, Lossy) else innermost_pass(function)
        return self._listener(PassCall(own, pass_name(inner), subject, call, is_manager, arguments))

    def _hook(self, function: Any, wrapper: Callable[..., Any]) -> None:
        if function not in self._hooked:
            self._hooked.add(function)
            self._stack.enter_context(intercepted(function, shielded(wrapper)))

    def _new_manager(self, run: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        self.hook_class(type(manager))
        run(manager, *args, **kwargs)

    def _method_called(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        return self._announce(args[0], pass_name(args[0]), run, args, kwargs)

    @property
    def _running(self) -> list[Any]:
        return vars(self._local).setdefault("running", [])

    def _announce(self, function: Any, name: str, run: Any, args: Any, kwargs: Any) -> Any:
        subject = next((a for a in (*args, *kwargs.values()) if isinstance(a, SUBJECTS)), None)
        own = innermost_pass(function)
        # A wrapper, the pass in it and the `__call__` of its base class are all one call.
        if subject is None or any(own is each for each in self._running[-1:]):
            return run(*args, **kwargs)
        is_manager = bool(passes_of(function)) or isinstance(own, PassManager)

        def call() -> Any:
            with self.split(function):
                return run(*args, **kwargs)

        return self._listener(PassCall(own, name, subject, call, is_manager, (args, kwargs)))

    @contextlib.contextmanager
    def split(self, manager: Any) -> Iterator[None]:
        """While something runs, announce each of its `.passes`, whatever calls them."""
        self._running.append(innermost_pass(manager))
        try:
            with contextlib.ExitStack() as stack:
                for function, entries in self._by_function(passes_of(manager)).items():
                    called = functools.partial(self._listed_called, entries)
                    stack.enter_context(intercepted(function, shielded(called)))
                yield
        finally:
            self._running.pop()

    def _by_function(self, passes: Iterable[Any]) -> dict[Any, list[tuple[Any, Any]]]:
        found: dict[Any, list[tuple[Any, Any]]] = {}
        for entry in passes:
            if not isinstance(entry, type) and (behind := function_behind(entry)):
                found.setdefault(behind[0], []).append((behind[1], entry))
        return found

    def _listed_called(
        self, entries: list[tuple[Any, Any]], run: Any, *args: Any, **kwargs: Any
    ) -> Any:
        for owner, entry in entries:
            if owner is None or (args and args[0] is owner):
                return self._announce(entry, pass_name(entry), run, args, kwargs)
        return run(*args, **kwargs)
