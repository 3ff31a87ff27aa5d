"""Running the user's Python a second time, where it can do no harm: in a confined child process."""

import contextlib
import contextvars
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from workbench import _torch
from workbench.api.isolation import confinement, transport
from workbench.api.isolation.process import custom_operators, end_child, fork, spawn
from workbench.errors import summarize
from workbench.execution.conditions import forget_other_threads
from workbench.execution.hazards import CALL_OBSERVERS, is_beyond_the_program
from workbench.execution.modes import Modes
from workbench.recording.hooks.reachable import ReachableState, Variable

T = TypeVar("T")
_STARTUP_SECONDS = 120  # For a new process to import torch and the model's modules.


class CannotRun(Exception):
    """Why a child gave no result. The text completes "in a child process,"."""


class Died(CannotRun):
    """The child ended without a word."""


class Again(Protocol):
    """The way to call a function on the subject as it was at first, however often."""

    def __call__(self, function: Callable[[Any], T]) -> T: ...


def time_limit(real_seconds: float) -> float:
    """How long a child may take over work that took the program this long."""
    return 15.0 + 10 * real_seconds


def can_fork() -> bool:
    """Whether a fork could do the work. It cannot use an accelerator."""
    return not _torch.may_use_accelerator()


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotRun(f"nothing could start: {summarize(error)}") from error


class Sandbox(Generic[T]):
    """Work on a subject as it is now, under this thread's modes. Raises CannotRun.

    A fork starts at once. Otherwise the subject is pickled now, with the global variables that its
    `user_objects` lead to, and `result` starts a new process. Until then, `work` may change.
    """

    def __init__(self, subject: Any, work: Callable[[Again], T], user_objects: Any = ()) -> None:
        if not confinement.can_confine():
            raise CannotRun("nothing can be kept from the program's files, except on Linux")
        self.is_forked, self.work, modes = can_fork(), work, Modes.current()
        with _starting():
            if self.is_forked:
                self._start_fork(subject, work, modes)
            else:
                with _torch.unobserved():
                    variables = ReachableState({"": user_objects}).variables
                    self._keep((subject, modes, variables))

    def _start_fork(self, subject: Any, work: Callable[[Again], T], modes: Modes) -> None:
        context = contextvars.copy_context()

        def call(function: Callable[[Any], Any]) -> Any:
            with modes.entered():
                return function(subject)

        def again(function: Callable[[Any], Any]) -> Any:
            return _in_fork(partial(context.run, call, function))

        tempfile.gettempdir()  # Finding it takes a write, and torch asks for it.
        self._start(lambda file: fork(partial(_serve_fork, file, partial(work, again))))
        _receive(self._connection, _STARTUP_SECONDS)  # The child has its own copy of everything.

    def _keep(self, state: tuple[Any, Modes, list[Variable]]) -> None:
        try:
            setup, pickled = _torch.ProcessSetup.current(), transport.dumps(state)
        except Exception as error:  # From the user's objects and settings.
            raise CannotRun(
                f"the call cannot be made, as it does not pickle: {summarize(error, 120)}"
            ) from None
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        pickle.dump((setup, custom_operators()[0], pickled), self._file)
        self._file.seek(0)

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
        if not self.is_forked:
            with self._file as kept, _starting():
                self._start(lambda file: spawn(f"{__name__}:_serve_spawned", (file, kept.fileno())))
        try:
            if not self.is_forked:
                with contextlib.suppress(OSError):  # Its reply, or the lack of one, tells why.
                    self._connection.send_bytes(transport.dumps(self.work))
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
        raise Died("the call kills its process") from None
    if error:
        raise error
    return value


def _send(connection: Connection, work: Callable[[], Any]) -> bool:
    """Send what `work` gives or raises, and return whether it gave something.

    An error in `work` is ours: what the user's code raises is part of a result.
    """
    has_result = False
    try:
        reply, has_result = transport.dumps((work(), None)), True
    except CannotRun as error:
        reply = transport.dumps((None, error))
    except BaseException as error:
        own: Exception = RuntimeError(f"in a child process, {summarize(error)}")
        own.add_note("".join(traceback.format_exception(error)))
        if is_beyond_the_program(error):
            own = CannotRun(f"the device or its memory fails: {summarize(error, 120)}")
        reply = transport.dumps((None, own))
    connection.send_bytes(reply)
    return has_result


def _on_new_thread(connection: Connection, work: Callable[[], Any]) -> None:
    """`_send` on a new thread, since the forking thread's OpenMP pool has not survived."""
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


@contextlib.contextmanager
def _confining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotRun(f"the program's state cannot be kept safe: {summarize(error)}") from None


def _serve_fork(file: int, work: Callable[[], Any]) -> None:
    os.setsid()  # Its own forks are then one group, which ends with it.
    forget_other_threads()
    CALL_OBSERVERS.clear()
    connection = Connection(file)

    def confine() -> None:
        with _confining():
            confinement.die_with_parent()
            confinement.detach_files(file)
            confinement.detach_memory()
            _torch.cut_off_other_ranks()
            confinement.refuse_side_effects()

    if _send(connection, confine):
        _on_new_thread(connection, work)


def _unpickled(modules: list[str], pickled: bytes) -> tuple[Any, Modes]:
    """A new subject. The variables of the user's modules are put back as they were with it."""
    try:
        for module in modules:
            importlib.import_module(module)
        subject, modes, variables = transport.loads(pickled)
        for owner, name, value in variables:
            if vars(owner).get(name, owner) is not value:  # An enum refuses its own members.
                setattr(owner, name, value)
    except (Exception, SystemExit) as error:  # From the user's modules and objects.
        if is_beyond_the_program(error):
            raise
        raise CannotRun(f"the call does not unpickle: {summarize(error, 120)}") from None
    return subject, modes


def _serve_spawned(file: int, kept: int) -> NoReturn:
    os.setsid()
    connection, ready = Connection(file), list[Callable[[], Any]]()

    def start() -> None:
        with open(kept, "rb") as stream:
            setup, modules, pickled = pickle.load(stream)
        work = transport.loads(connection.recv_bytes())
        with _confining():
            confinement.die_with_parent()
            confinement.detach_files(file)
        tempfile.gettempdir()
        sys.dont_write_bytecode = True
        try:
            setup.repeat()
        except RuntimeError as error:  # As where a GPU admits one process alone.
            raise CannotRun(f"the device does not start: {summarize(error, 120)}") from None
        # The driver's threads stay free, and run no Python. Autograd's start later, confined.
        with _confining():
            confinement.refuse_side_effects(confinement.can_allow_devices())
        _unpickled(modules, pickled)  # The user's imports get the time for starting.
        gc.collect()
        gc.freeze()  # Or each collection would walk all of torch.

        def again(function: Callable[[Any], Any]) -> Any:
            setup.reset_compiler()
            gc.collect()  # The last subject, whose weights may fill the device.
            subject, modes = _unpickled(modules, pickled)
            with modes.entered():
                return function(subject)

        ready.append(partial(work, again))

    _send(connection, start)
    for work in ready:
        _send(connection, work)
    os._exit(0)
