"""The parent's side of `workbench run`: passing signals on, and telling how the program ended."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.api.isolation.shared_call import SharedCall
from workbench.cli import rescue
from workbench.execution.hazards import Site

_POLL = 0.1
_ANSWER_SECONDS = 3  # For a dying program to start on its rescue.
_RESCUE_SECONDS = 120
_STOP_SECONDS = 30  # For a handler of the program's own to end it, as under torchrun.
# A terminal sends these to every process of a job. `kill` sends the others to the program alone.
_OF_A_TERMINAL = "SIGINT", "SIGQUIT", "SIGHUP", "SIGWINCH"
_PASSED_ON = *_OF_A_TERMINAL, "SIGTERM", "SIGUSR1", "SIGUSR2"
# Kills a process group once its input closes with no line, as it does when we are killed.
_GUARD = 'read line || kill -s KILL -- "-$0"'


class Ending(NamedTuple):
    """How the program's process ended."""

    how: str  # Completes a sentence about the program.
    site: Site | None  # The pass or compiled code that is to blame.
    stopped_by: int | None  # The last signal that was passed on to end it.
    is_stop: bool = False  # Whether it was ended from outside.


class Supervisor:
    """One run of a program. `folder` holds the files that it shares with its `Rescue`.

    The program gets SIGTERM once `must_stop` says so.
    """

    def __init__(
        self,
        folder: Path,
        running: SharedCall,
        timeout: float | None,
        must_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self._folder, self._running, self._timeout = folder, running, timeout
        self._must_stop = must_stop
        self._stopped_by: int | None = None
        self._is_rescuing = False

    def run(self, command: Sequence[str]) -> Ending:
        # In a session of its own, it gets each signal once, and all its processes are one group.
        self._child = subprocess.Popen(command, start_new_session=True, close_fds=False)
        guard = ["/bin/sh", "-c", _GUARD, str(self._child.pid)]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(guard, start_new_session=True, **pipes) as guarding, self._relay():  # type: ignore[call-overload]
            ending = self._wait()
            if self._has(rescue.STATUS) and not self._stopped_by:
                guarding.communicate(b"\n")  # What a finished program leaves running is its affair.
        return ending

    @contextlib.contextmanager
    def _relay(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in (*_PASSED_ON, "SIGTSTP"):
                number = signal.Signals[name]
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under `nohup`.
                    handler = self._suspend if name == "SIGTSTP" else self._pass_on
                    stack.callback(signal.signal, number, signal.signal(number, handler))
            yield

    def _pass_on(self, number: int, _frame: object) -> None:
        name = signal.Signals(number).name
        if name in ("SIGINT", "SIGQUIT", "SIGHUP", "SIGTERM"):
            self._stopped_by = number
            if self._is_rescuing:
                self._child.kill()
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if name in _OF_A_TERMINAL else os.kill)(self._child.pid, number)

    def _suspend(self, _number: int, _frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            os.killpg(self._child.pid, signal.SIGCONT)

    def _wait(self) -> Ending:
        shown, waited, hangs, stopped_at = None, 0.0, False, None
        while not self._ends_within(_POLL):
            if self._must_stop() and not self._has(rescue.ENDED):
                if stopped_at is None:
                    stopped_at = time.monotonic()
                    self._child.terminate()
                elif time.monotonic() > stopped_at + _STOP_SECONDS:
                    break
            count, call = self._running.read()
            shown, waited = count, waited + _POLL if call and count == shown else 0.0
            hangs = self._timeout is not None and waited > self._timeout
            if hangs:
                self._child.send_signal(signal.SIGXCPU)
            if hangs or any(map(self._has, (rescue.STOPPED, rescue.CRASHED, rescue.BEGUN))):
                break
        number = self._wait_for_rescue()
        if self._has(rescue.CRASHED) and not (hangs or self._has(rescue.STOPPED)):
            print((self._folder / rescue.CRASHED).read_text(errors="replace"), file=sys.stderr)
        return self._ending(number, hangs)

    def _wait_for_rescue(self) -> int | None:
        """Returns the signal that ended the program, where that is known."""
        was_forced = False
        # Only a fatal signal gets a program out of native code, to its rescue.
        for last_resort in (signal.SIGABRT, signal.SIGKILL):
            if self._ends_within(_ANSWER_SECONDS, unless=rescue.BEGUN):
                break
            if self._has(rescue.BEGUN):
                self._is_rescuing = True
                print("the program has ended; judging what was recorded", file=sys.stderr)
                self._ends_within(_RESCUE_SECONDS)
                break
            was_forced = True
            self._child.send_signal(last_resort)
        self._child.kill()
        code = self._child.wait()
        if was_forced:
            return None
        if self._has(rescue.BEGUN):  # The rescue itself may have died of something else.
            return int((self._folder / rescue.BEGUN).read_text())
        return -code if code < 0 else None

    def _ending(self, number: int | None, hangs: bool) -> Ending:
        call, stop = self._running.read()[1], self._stopped_by
        site = call.site if call else None
        if hangs:
            return Ending(f"does not finish within {self._timeout:g} s", site, stop)
        is_stop = self._has(rescue.STOPPED) or number in (signal.SIGINT, *rescue.stop_signals())
        if is_stop or (stop and number == signal.SIGKILL):  # That is no fault of what was running.
            name = signal.Signals(stop or number or signal.SIGTERM).name
            return Ending(f"is stopped by {name}", None, stop, True)
        code = self._child.returncode
        unnamed = "a fatal signal" if code < 0 else f"exit status {code}"
        means = signal.Signals(number).name if number else unnamed
        return Ending(f"kills its process with {means}", site, stop)

    def _ends_within(self, seconds: float, unless: str | None = None) -> bool:
        deadline = time.monotonic() + seconds
        while self._child.poll() is None:
            if time.monotonic() > deadline or (unless and self._has(unless)):
                return False
            time.sleep(_POLL / 4)
        return True

    def _has(self, name: str) -> bool:
        path = self._folder / name
        return path.exists() and path.stat().st_size > 0
