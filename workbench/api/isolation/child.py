"""The child process: it repeats the requests so far, and then answers new ones."""

import contextlib
import faulthandler
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import torch

from workbench import _torch
from workbench.api.isolation import transport
from workbench.api.isolation.shared_call import SharedCall
from workbench.api.isolation.watchdog import FatalCalls, Watchdog
from workbench.api.objects.fix import Fix
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.stage import Stage
from workbench.errors import WorkbenchError, summarize
from workbench.execution.conditions import forget_other_threads
from workbench.execution.hazards import CALL_OBSERVERS
from workbench.investigate.repro.repro import Repro
from workbench.recording.intercept import intercepted
from workbench.views.diff import Diff
from workbench.views.model.controller import Controller

# The kinds of object of which the parent gets a handle, and no copy. Features above add theirs.
STAY_BEHIND: list[type] = [Lowering, Stage, Diff, Fix, Repro, Controller]


class Handle(NamedTuple):
    """A name for an object of the child: the request that first gave it out, so a replay agrees."""

    request: int
    position: int
    kind: type


@dataclass(frozen=True)
class Request:
    """A call, or a read of an attribute, for the child to make."""

    number: int
    subject: Handle | None  # Without one, `member` is a function.
    member: Any
    args: tuple[Any, ...] | None = None  # None reads an attribute.
    kwargs: dict[str, Any] = field(default_factory=dict)
    grad: bool = True


class Reply(NamedTuple):
    """The pickled value that a request gave, or its error."""

    value: Any
    error: BaseException | None
    made_handles: bool


class _Server:
    """The holder of the child's objects, which answers requests about them."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._objects: dict[Handle, Any] = {}
        self._handles: dict[int, Handle] = {}

    def answer(self, request: Request) -> bytes:
        known = len(self._objects)

        def handle_of(value: Any) -> Hashable:
            kind = next((kind for kind in STAY_BEHIND if isinstance(value, kind)), None)
            if kind and id(value) not in self._handles:
                handle = Handle(request.number, len(self._objects) - known, kind)
                self._handles[id(value)], self._objects[handle] = handle, value
            return self._handles[id(value)] if kind else None

        self._watchdog.begin(request.number)
        try:
            with torch.set_grad_enabled(request.grad):
                value = transport.dumps(self._perform(request), handle_of)
            return transport.dumps(Reply(value, None, len(self._objects) > known))
        except BaseException as error:
            return transport.dumps(Reply(None, _portable(error), False))
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()

    def _perform(self, request: Request) -> Any:
        def own(item: Any) -> Any:
            return self._objects[item] if isinstance(item, Handle) else item

        subject = request.subject and self._objects[request.subject]
        member = request.member if request.subject is None else getattr(subject, request.member)
        if request.args is None:
            return member
        return member(*map(own, request.args), **{k: own(v) for k, v in request.kwargs.items()})


def _portable(error: BaseException) -> BaseException:
    if isinstance(error, _OperatorMissing):
        return WorkbenchError(
            f"a new process cannot get the operator {error}, which no module registers",
            'move it into a module, or run on device="cpu" before anything uses the GPU',
        )
    if isinstance(error, WorkbenchError):
        return WorkbenchError(error.cause, error.remedy)
    if type(error) in (AttributeError, TypeError, KeyboardInterrupt):
        return type(error)(str(error))
    portable = RuntimeError(f"in the child process, {summarize(error)}")
    portable.add_note("".join(traceback.format_exception(error)))
    return portable


def serve(
    files: tuple[int, int, int], start: Callable[[Connection], tuple[list[Request], FatalCalls]]
) -> NoReturn:
    """`files` are the socket, the shared memory and the file for tracebacks."""

    def work() -> None:
        connection = Connection(files[0])
        with contextlib.suppress(EOFError, OSError):
            try:
                requests, fatal = start(connection)
            except (Exception, _OperatorMissing) as error:
                connection.send_bytes(transport.dumps(Reply(None, _portable(error), False)))
                return
            watchdog = Watchdog(SharedCall(files[1]), fatal)
            CALL_OBSERVERS[:] = [watchdog]
            server = _Server(watchdog)
            for request in requests:
                reply = server.answer(request)
            while True:
                connection.send_bytes(reply)
                reply = server.answer(transport.loads(connection.recv_bytes()))

    try:
        parent = os.getppid()
        os.setsid()  # The processes that passes start are then one group, which ends with this one.
        forget_other_threads()
        with contextlib.suppress(ValueError):
            signal.set_wakeup_fd(-1)
        faulthandler.enable(files[2], all_threads=False)
        faulthandler.register(signal.SIGUSR1, files[2])
        # OpenMP's pool belongs to the thread that made it, and did not survive the fork.
        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        while worker.is_alive() and os.getppid() == parent:
            time.sleep(0.2)
        if os.getppid() != parent:
            os.killpg(os.getpid(), signal.SIGKILL)
    finally:
        os._exit(1)


class _OperatorMissing(BaseException):
    """The lack of an operator of the parent's. As an Exception, it would be blamed on a pass."""


def _look_up(missing: set[str], run: Callable[..., Any], namespace: Any, name: str) -> Any:
    """Refuse a missing operator when it is looked up: this work may never need it."""
    full_name = f"{namespace.name}::{name}"
    if any(operator.partition(".")[0] == full_name for operator in missing):
        raise _OperatorMissing(full_name)
    return run(namespace, name)


def serve_spawned(*files: int) -> NoReturn:
    for_good = contextlib.ExitStack()

    def start(connection: Connection) -> tuple[list[Request], FatalCalls]:
        modules, operators = transport.loads(connection.recv_bytes())
        work = connection.recv_bytes()
        for module in modules:
            with contextlib.suppress(ImportError):  # Its operators then count as missing.
                importlib.import_module(module)
        if missing := set(operators) - set(_torch.operator_names()):
            for_good.enter_context(
                intercepted(_torch.operator_lookup(), partial(_look_up, missing))
            )
        return transport.loads(work)

    serve((files[0], files[1], files[2]), start)
