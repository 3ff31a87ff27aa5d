"""Proxies for the child's objects, and the way into an isolated lowering."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from workbench.api.isolation.child import Handle
from workbench.api.isolation.process import fork_can_run_backward
from workbench.api.isolation.supervisor import Supervisor
from workbench.api.objects.lowering import Lowering
from workbench.errors import WorkbenchError
from workbench.views.pages import display

if TYPE_CHECKING:
    from workbench.views.pages.widget import Workbench

T = TypeVar("T")
_SPECIAL = ("__repr__", "__str__", "__len__", "__iter__", "__getitem__", "__contains__")


class Proxy:
    """An object of the child, to which every call and attribute is forwarded."""

    def __init__(self, supervisor: Supervisor, handle: Handle) -> None:
        self._supervisor, self._handle = supervisor, handle

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._handle.kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_ipython", "_repr_")):  # What tools probe for.
            raise AttributeError(name)
        return self._supervisor.request(self._handle, name)


def _forwarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def sent(item: Any) -> Any:
        if isinstance(item, os.PathLike) or (name in ("save", "to_html") and isinstance(item, str)):
            return os.path.abspath(os.path.expanduser(item))  # The child has its own directory.
        return item._handle if issubclass(type(item), Proxy) else item

    @functools.wraps(method)
    def call(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        named = {key: sent(item) for key, item in kwargs.items()}
        return self._supervisor.request(self._handle, name, tuple(map(sent, args)), named)

    return call


class LoweringProxy(Proxy):
    """An isolated lowering. Its widget lives in this process, and asks the child for its data."""

    _widget: "Workbench | None" = None

    @property
    def _lock(self) -> Any:
        return self._supervisor.lock

    @property
    def widget(self) -> "Workbench":
        if self._widget is None or self._widget.comm is None:
            self._widget = display.widget_of(self)
            self._supervisor.followers.append(self._widget.follow_lowering)
        return self._widget

    def _ipython_display_(self) -> None:
        display.show_lowering(self)

    def _follow(self, follower: Callable[[], None]) -> None:
        self._supervisor.followers.append(follower)


@functools.cache
def _proxy_class(kind: type) -> type:
    base = LoweringProxy if kind is Lowering else Proxy
    methods = {
        name: _forwarded(name, member)
        for name, member in inspect.getmembers_static(kind)
        if inspect.isfunction(member) and (name in _SPECIAL or not hasattr(base, name))
    }
    return type(f"Isolated{kind.__name__}", (base,), methods)


def require_isolation_options(isolate: object, timeout: object) -> None:
    if isolate not in (True, False, "spawn"):
        raise WorkbenchError(f"`isolate` is {isolate!r:.60}", 'pass True, False or "spawn"')
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise WorkbenchError(
            f"{timeout!r:.60} is not a timeout", "pass seconds, such as timeout=60"
        )
    if not isolate:
        raise WorkbenchError("only a child process can be timed out", "also pass isolate=True")


def in_child(make: Callable[[], T], spawn: bool, timeout: float | None, progress: bool | None) -> T:
    if os.name != "posix":
        raise WorkbenchError("`isolate` needs Linux or macOS", "leave it out")
    supervisor = Supervisor(spawn, timeout, progress, lambda s, h: _proxy_class(h.kind)(s, h))
    try:
        return supervisor.request(None, make, ())
    except BaseException:
        supervisor.close()
        raise


def must_spawn(device: object, gradients: bool) -> bool:
    """Whether the child must be a new process.

    A fork sees all that a notebook has defined, but cannot use CUDA, and is unsafe on macOS.
    """
    may_use_gpu = torch.cuda.device_count() > 0 and str(device) not in ("cpu", "meta")
    if sys.platform != "linux" or may_use_gpu or torch.cuda.is_initialized():
        return True
    return gradients and not fork_can_run_backward()
