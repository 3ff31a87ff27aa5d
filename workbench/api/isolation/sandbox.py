"""Running the user's Python a second time, where it can do no harm: in a confined child process."""

import contextlib
import contextvars
import importlib
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import torch

from workbench import _torch
from workbench.api.isolation import confinement, transport
from workbench.api.isolation.process import custom_operators, end_child, fork, spawn
from workbench.errors import summarize
from workbench.execution.conditions import forget_other_threads
from workbench.execution.hazards import CALL_OBSERVERS
from workbench.execution.modes import Modes

T = TypeVar("T")
_STARTUP_SECONDS = 120  # For a new process to import torch and the model's modules.


class CannotRun(Exception):
    """Why a child gave no result. The text completes "in a child process,"."""


class Again(Protocol):
    """The way to call a function on the subject as it was at first, however often."""

    def __call__(self, function: Callable[[Any], T]) -> T: ...


def can_fork() -> bool:
    """A fork cannot use an accelerator that its parent has started."""
    return not _torch.has_started_accelerator()


class Sandbox(Generic[T]):
    """Work on a subject as it is now, under this thread's modes. Raises CannotRun.

    A fork starts at once. Otherwise the subject is pickled now, and `result` starts a new process.
    """

    def __init__(self, subject: Any, work: Callable[[Again], T]) -> None:
        if not confinement.can_confine():
            raise CannotRun("nothing can be kept from the program's files, except on Linux")
        self.is_forked, modes = can_fork(), Modes.current()
        try:
            if self.is_forked:
                self._start_fork(subject, work, modes)
            else:
                self._keep(subject, work, modes)
        except OSError as error:
            raise CannotRun(f"nothing could start: {summarize(error)}") from error

    def _start_fork(self, subject: Any, work: Callable[[Again], T], modes: Modes) -> None:
        context, stack = contextvars.copy_context(), _torch.function_modes()

        def call(function: Callable[[Any], Any]) -> Any:
            with modes.entered(), _torch.function_modes_set(stack):
                return function(subject)

        def again(function: Callable[[Any], Any]) -> Any:
            return _in_fork(partial(context.run, call, function))

        tempfile.gettempdir()  # Finding it takes a write, and torch asks for it.
        self._start(lambda file: fork(partial(_serve_fork, file, partial(work, again))))
        _receive(self._connection, _STARTUP_SECONDS)  # The child has its own copy of everything.

    def _keep(self, subject: Any, work: Callable[[Again], T], modes: Modes) -> None:
        try:
            pickled = transport.dumps(subject)
        except Exception as error:  # From the user's objects.
            raise CannotRun(
                f"the call cannot be made, as it does not pickle: {summarize(error, 120)}"
            ) from None
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(
            transport.dumps((custom_operators()[0], transport.dumps((work, modes)), pickled))
        )

    def _start(self, start: Callable[[int], int]) -> None:
        ours, theirs = socket.socketpair()
        # An interrupt between these lines would leave a child behind, or run the program in it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            pid = start(theirs.fileno())
            self._connection = Connection(ours.detach())
            self._end = weakref.finalize(self, end_child, pid, os.getpid(), self._connection)
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def result(self, seconds: float) -> T:
        try:
            if not self.is_forked:
                self._start(lambda file: spawn(f"{__name__}:_serve_spawned", (file,)))
                self._file.seek(0)
                with contextlib.suppress(OSError):  # Its reply, or the lack of one, tells why.
                    self._connection.send_bytes(self._file.read())
                self._file.close()
                _receive(self._connection, _STARTUP_SECONDS)
            return _receive(self._connection, seconds)
        finally:
            self._end()


def _receive(connection: Connection, seconds: float | None) -> Any:
    if not connection.poll(seconds):
        raise CannotRun(f"the call had not returned after {seconds:.0f} s")
    try:
        value, error = transport.loads(connection.recv_bytes())
    except (EOFError, OSError):
        raise CannotRun("the call kills its process") from None
    if error:
        raise error
    return value


def _send(connection: Connection, work: Callable[[], Any]) -> None:
    """An error in `work` is ours: what the user's code raises is part of a result."""
    try:
        reply = transport.dumps((work(), None))
    except CannotRun as error:
        reply = transport.dumps((None, error))
    except BaseException as error:
        own = RuntimeError(f"in a child process, {summarize(error)}")
        own.add_note("".join(traceback.format_exception(error)))
        reply = transport.dumps((None, own))
    connection.send_bytes(reply)


def _on_new_thread(connection: Connection, work: Callable[[], Any]) -> None:
    """OpenMP's pool belongs to the thread that made it, and does not survive a fork."""
    thread = threading.Thread(target=_send, args=(connection, work))
    thread.start()
    thread.join()


def _in_fork(work: Callable[[], T]) -> T:
    ours, theirs = (Connection(each.detach()) for each in socket.socketpair())
    pid = fork(partial(_on_new_thread, theirs, work))
    theirs.close()
    with ours:
        result: T = _receive(ours, None)
    os.waitpid(pid, 0)
    return result


def _confined(*steps: Callable[[], Any]) -> None:
    try:
        for step in (*steps, confinement.refuse_side_effects):
            step()
    except OSError as error:
        raise CannotRun(f"the program's state cannot be kept safe: {summarize(error)}") from None


def _serve_fork(file: int, work: Callable[[], Any]) -> None:
    os.setsid()  # Its own forks are then one group, which ends with it.
    forget_other_threads()
    CALL_OBSERVERS.clear()
    connection, is_confined = Connection(file), list[bool]()
    steps = confinement.die_with_parent, partial(confinement.detach_files, file)
    last = confinement.detach_memory, _torch.cut_off_other_ranks
    _send(connection, lambda: is_confined.append(_confined(*steps, *last) is None))  # type: ignore[func-returns-value]
    if is_confined:
        _on_new_thread(connection, work)


def _serve_spawned(file: int) -> NoReturn:
    os.setsid()
    connection, ready = Connection(file), list[Callable[[], Any]]()

    def start() -> None:
        modules, work_and_modes, subject = transport.loads(connection.recv_bytes())
        # A driver opens its device for writing. Importing the user's modules runs their code.
        _confined(partial(confinement.detach_files, file), _torch.start_accelerator)
        sys.dont_write_bytecode = True
        work, modes = transport.loads(work_and_modes)

        def again(function: Callable[[Any], Any]) -> Any:
            try:
                for module in modules:
                    importlib.import_module(module)
                own = transport.loads(subject)
            except Exception as error:  # From the user's modules and objects.
                raise CannotRun(f"the call does not unpickle: {summarize(error, 120)}") from None
            torch.compiler.reset()
            with modes.entered():
                return function(own)

        ready.append(partial(work, again))

    _send(connection, start)
    for work in ready:
        _send(connection, work)
    os._exit(0)
