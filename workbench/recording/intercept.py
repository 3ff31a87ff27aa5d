"""Intercepting the calls of other people's functions for a while."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any

from workbench.execution.hazards import CALL_OBSERVERS, DeviceLost, OutOfMemory, Site

_FORWARDER = """
def outer({free}):
    def forwarder(*_args_, **_kwargs_):
        if False: ({free})
        return "target".__call__(*_args_, **_kwargs_)
    return forwarder
"""


@functools.cache
def _forwarder(free: tuple[str, ...]) -> CodeType:
    """The code that calls a wrapper. It must have the free variables of the code it replaces."""
    scope: dict[str, Any] = {}
    exec(_FORWARDER.format(free=", ".join(free)), scope)
    return scope["outer"](*free).__code__


def _call(reference: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return reference()(*args, **kwargs)


@contextlib.contextmanager
def intercepted(function: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send a Python function's calls to `wrapper`, with the original as first argument.

    The function's code is swapped, and no name is rebound. So this reaches those who have imported
    or stored the function already, and those who do so meanwhile keep nothing of ours.
    """
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    forwarder, target = _forwarder(code.co_freevars), functools.partial(wrapper, original)
    with contextlib.ExitStack() as stack:
        if vars(function).setdefault("__wrapped__", original) is original:  # For its signature.
            stack.callback(vars(function).pop, "__wrapped__")
        # A stored traceback keeps the forwarder's code, whose constants the collector cannot see.
        # So `target` lets go of the wrapper afterwards, and only calls the function itself.
        stack.callback(target.__setstate__, (_call, (weakref.ref(function),), {}, None))  # type: ignore[attr-defined]
        stack.callback(setattr, function, "__code__", code)
        function.__code__ = forwarder.replace(
            co_consts=tuple(target if c == "target" else c for c in forwarder.co_consts),
            co_name=code.co_name,
            co_filename=code.co_filename,
            co_firstlineno=code.co_firstlineno,
        )
        yield


# Each takes an error of ours. A watch adds one, so that its failure does not end the program.
FAILURE_LISTENERS: list[Callable[[BaseException], None]] = []
_OWN_FAILURES = (Exception, OutOfMemory, DeviceLost)


@contextlib.contextmanager
def own_errors_reported() -> Iterator[None]:
    """Hand an error of ours to the innermost watch. Without one, it reaches the caller."""
    try:
        yield
    except _OWN_FAILURES as error:
        if not FAILURE_LISTENERS:
            raise
        FAILURE_LISTENERS[-1](error)


class _Once:
    """The user's own call, which remembers its result or error so that it is made only once."""

    __slots__ = ("error", "has_run", "original", "result")

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original, self.has_run = original, False
        self.error: BaseException | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.has_run = True
        try:
            self.result = self.original(*args, **kwargs)
        except BaseException as error:
            self.error = error
            raise
        return self.result


def shielded(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Guard a wrapper for `intercepted`: if it fails, the call still gives its own result."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        once = _Once(original)
        try:
            return wrapper(once, *args, **kwargs)
        except _OWN_FAILURES as error:
            if error is once.error or not FAILURE_LISTENERS:
                once.error = None  # Or it would be a cycle, with this frame in its traceback.
                raise
            FAILURE_LISTENERS[-1](error)
        if once.error is not None:
            raise once.error
        return once.result if once.has_run else original(*args, **kwargs)

    return call


@contextlib.contextmanager
def announced(site: Site) -> Iterator[None]:
    """Say what is running, in case it kills the process. Unlike `guarded`, this changes nothing."""
    for observer in CALL_OBSERVERS:
        observer.enter(site, ())
    try:
        yield
    finally:
        for observer in CALL_OBSERVERS:
            observer.leave()


def function_behind(callable_: Any) -> tuple[FunctionType, Any] | None:
    """The Python function that a call enters, and the `self` that it gets, if any."""
    while isinstance(callable_, functools.partial):
        callable_ = callable_.func
    if inspect.isfunction(callable_):
        return callable_, None
    method = callable_ if inspect.ismethod(callable_) else getattr(callable_, "__call__", None)  # noqa: B004
    if inspect.ismethod(method) and inspect.isfunction(method.__func__):
        return method.__func__, method.__self__
    return None


def subclasses(kind: type) -> list[type]:
    """A class, and all that derive from it."""
    children: list[type] = type.__subclasses__(kind)
    below = (each for child in children for each in subclasses(child))
    return list(dict.fromkeys([kind, *below]))


class _ImportListener(MetaPathFinder):
    """A finder that leaves the finding to the others, and acts once a module has been run."""

    def __init__(self, waiting: dict[str, Callable[[], None]]) -> None:
        self.waiting = waiting

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                run(module)
                if action := self.waiting.pop(name, None):
                    action()

            loader.exec_module = exec_module
        return spec


@contextlib.contextmanager
def after_imports(actions: Mapping[str, Callable[[], None]]) -> Iterator[None]:
    """Call each action once its module is imported: now, or whenever that happens in the block."""
    listener = _ImportListener({n: a for n, a in actions.items() if n not in sys.modules})
    present = [action for name, action in actions.items() if name not in listener.waiting]
    sys.meta_path.insert(0, listener)
    try:
        for action in present:
            action()
        yield
    finally:
        listener.waiting.clear()
        sys.meta_path.remove(listener)
