"""The child's side of `workbench run`: saving what was recorded when the program is about to die.

The program's thread stays where the signal found it, so none of its code runs that would not run
under plain `python`. The parent learns what goes on from the files that are named here.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench._torch.compile_lock import abandon_compile
from workbench.api.isolation.shared_call import RunningCall, SharedCall
from workbench.execution.hazards import CALL_OBSERVERS, Site

# `faulthandler` writes to the first two without the GIL, so also when Python cannot go on.
STOPPED, CRASHED = "stopped", "crashed"
BEGUN = "begun"  # The number of the signal, once the rescue is under way.
ENDED = "ended"  # How the program has ended, if by itself. Its process goes on to judge.
RUNNING, RECORDING, STATUS = "running", "recording.wb", "status"


def stop_signals() -> tuple[int, ...]:
    """The signals that end a program from outside. The parent sends SIGXCPU on a timeout."""
    names = "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"
    return tuple(signal.Signals[name] for name in names)


class Rescue:
    """Signal handlers that call `save` before the process dies, and an observer of guarded calls.

    As an observer it shows the parent which pass or compiled graph is running.
    """

    def __init__(self, folder: Path, save: Callable[[Path], None]) -> None:
        self._folder, self._save, self._once = folder, save, threading.Lock()
        with (folder / RUNNING).open("r+b") as file:
            self._shared, self._sites = SharedCall(file.fileno()), list[Site]()
        self._stopped, self._crashed = ((folder / n).open("w") for n in (STOPPED, CRASHED))
        self._handlers = contextlib.ExitStack()
        self._is_armed = False
        CALL_OBSERVERS.append(self)
        os.register_at_fork(after_in_child=self._detach)

    def __enter__(self) -> None:
        for number in stop_signals():
            if signal.getsignal(number) is signal.SIG_DFL:
                self._handlers.callback(self._restore, number)
                signal.signal(number, self._on_stop)
                faulthandler.register(number, self._stopped, all_threads=False, chain=True)
                signal.siginterrupt(number, True)  # Or a blocking read would go on waiting.
        # A handler from `signal.signal` would wait for the faulting instruction to finish.
        self._on_crash = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._die)
        faulthandler.disable()
        for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL):
            self._handlers.callback(_set_native_handler, number, None)
            _set_native_handler(number, self._on_crash)
        faulthandler.enable(self._crashed, all_threads=False)  # It goes on to our handler.
        self._handlers.callback(faulthandler.disable)
        self._is_armed = True

    def __exit__(self, *_: object) -> None:
        self._is_armed = False
        self._handlers.close()

    def _restore(self, number: int) -> None:
        handler: Any = signal.getsignal(number)
        faulthandler.unregister(number)
        signal.signal(number, signal.SIG_DFL if handler == self._on_stop else handler)

    def _detach(self) -> None:
        """Stand down in a forked worker, whose death is not that of the program."""
        if self in CALL_OBSERVERS:
            CALL_OBSERVERS.remove(self)
        self.__exit__()

    def _on_stop(self, number: int, _frame: object) -> None:
        if signal.getsignal(number) == self._on_stop:  # Or the program's own handler has called us.
            self._die(number)

    def _die(self, number: int) -> None:
        try:
            self._once.acquire()  # Any other thread that faults waits here.
            self._is_armed = False
            (self._folder / BEGUN).write_text(str(number))
            abandon_compile()
            # A new thread has none of the modes of the compiler that this one may be in.
            thread = threading.Thread(target=self._save, args=(self._folder / RECORDING,))
            thread.start()
            thread.join()
        finally:
            os._exit(1)

    def enter(self, site: Site, given: Any) -> None:
        if self._is_armed:  # The program may have turned it to another file, as pytest does.
            faulthandler.enable(self._crashed, all_threads=False)
        self._sites.append(site)
        self._show()

    def leave(self) -> None:
        self._sites.pop()
        self._show()

    def give_up(self, reason: str) -> None:
        """Do nothing, so that the program goes on as it would without us."""

    def _show(self) -> None:
        if not self._once.locked():  # The parent must find the call that was fatal.
            self._shared.show(RunningCall(self._sites[-1], 0, 0) if self._sites else None)


def _set_native_handler(number: int, handler: object) -> None:
    """Set a signal's handler in C. None restores the default action."""
    ctypes.CDLL(None).signal(int(number), handler)
