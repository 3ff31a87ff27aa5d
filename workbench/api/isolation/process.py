"""Starting a child, waiting for its reply, and telling how it died."""

import contextlib
import linecache
import os
import re
import signal
import socket
import sys
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from workbench import _torch
from workbench.api.isolation import child, current_call, transport
from workbench.api.isolation.child import Reply, Request
from workbench.api.isolation.current_call import Attempt, CurrentCall
from workbench.api.isolation.watchdog import KILLED_FOR_MEMORY, Lessons
from workbench.errors import WorkbenchError, summarize
from workbench.graph.places import is_user_file

_POLL = 0.05
_SLOW_FACTOR, _SLOW_SECONDS = 10, 30  # For a call that does a whole graph's work.
_SPAWN = (
    "import sys; sys.path[:] = sys.argv[4:];"
    "from workbench.api.isolation.child import serve_spawned;"
    "serve_spawned(*map(int, sys.argv[1:4]))"
)


class Died(Exception):
    def __init__(self, attempt: Attempt | None, how: str, hung: bool = False) -> None:
        self.attempt, self.how, self.hung = attempt, how, hung


def _end(pid: int, owner: int, *files: Any) -> None:
    if os.getpid() == owner:  # Not in a later child, which inherits this object.
        with contextlib.suppress(OSError):
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        for file in files:
            file.close()


class Process:
    """Starts on the given requests at once, and replies to the last."""

    def __init__(self, requests: list[Request], lessons: Lessons, spawn: bool) -> None:
        messages = _for_a_new_process(requests, lessons) if spawn else []
        ours, theirs = socket.socketpair()
        shared, self._log = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        shared.truncate(current_call.SIZE)
        self._current = CurrentCall(shared.fileno())
        files = theirs.fileno(), shared.fileno(), self._log.fileno()
        self._pid = _spawn(files) if spawn else _fork(files, requests, lessons)
        theirs.close()
        self._connection = Connection(ours.detach())
        self.end = weakref.finalize(
            self, _end, self._pid, os.getpid(), self._connection, shared, self._log
        )
        for message in messages:
            self.send(message)

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `wait` tells why.
            self._connection.send_bytes(message)

    def wait(self, timeout: float | None, on_attempt: Callable[[Attempt], None]) -> Reply:
        seen, since = -1, time.monotonic()
        while True:
            if self._connection.poll(_POLL):
                try:
                    return transport.loads(self._connection.recv_bytes())
                except (EOFError, OSError):
                    raise self._death(os.waitpid(self._pid, 0)[1]) from None
            # A process that the child started may hold the socket open.
            if (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
                raise self._death(ended[1])
            count, attempt = self._current.read()
            if count != seen:
                seen, since = count, time.monotonic()
                if attempt:
                    on_attempt(attempt)
            elif attempt and timeout is not None:
                slow = max(_SLOW_FACTOR * timeout, _SLOW_SECONDS)
                allowed = slow if attempt.site.kind == "whole" else timeout
                if time.monotonic() - since > allowed:
                    os.kill(self._pid, signal.SIGUSR1)
                    time.sleep(4 * _POLL)
                    how = f"hangs: it had not returned after {allowed:g} s{self._last_line()}"
                    raise Died(attempt, how, hung=True)

    def _death(self, status: int) -> Died:
        attempt, code = self._current.read()[1], os.waitstatus_to_exitcode(status)
        if attempt and attempt.death:
            return Died(attempt, attempt.death)
        if code == -signal.SIGKILL:
            return Died(attempt, KILLED_FOR_MEMORY)
        means = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return Died(attempt, f"kills its process with {means}{self._last_line()}")

    def _last_line(self) -> str:
        """The user's innermost line, as faulthandler wrote it for the working thread."""
        self._log.seek(0)
        stack = self._log.read().decode(errors="replace").partition("threading.py")[0]
        for path, line in re.findall(r'File "(.*)", line (\d+)', stack):
            if is_user_file(path) and (code := linecache.getline(path, int(line)).strip()):
                return f", at {os.path.basename(path)}:{line}: {code[:120]}"
        return ""


def _fork(files: tuple[int, int, int], requests: list[Request], lessons: Lessons) -> int:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # Or the child would print it again.
            stream.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside other threads.
        pid = os.fork()
    if not pid:
        child.serve(files, lambda _: (requests, lessons))
    return pid


def fork_can_run_backward() -> bool:
    """Autograd refuses in a fork of a process in which it has worked, and does not say ahead."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        try:
            with torch.inference_mode(False):
                torch.ones((), requires_grad=True).backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _spawn(files: tuple[int, int, int]) -> int:
    for file in files:
        os.set_inheritable(file, True)
    command = [sys.executable, "-c", _SPAWN, *map(str, files), *sys.path]
    try:
        return os.posix_spawn(sys.executable, command, os.environ)
    finally:
        for file in files:
            os.set_inheritable(file, False)


def _for_a_new_process(requests: list[Request], lessons: Lessons) -> list[bytes]:
    try:
        return [transport.dumps(_custom_operators()), transport.dumps((requests, lessons))]
    except Exception as error:
        raise WorkbenchError(
            f"the model or a pass cannot be sent to a new process: {summarize(error)}",
            'take that object out of it, or run on device="cpu" before anything uses the GPU',
        ) from error


def _custom_operators() -> tuple[list[str], list[str]]:
    """The modules that register operators, and the operators that only `__main__` does."""
    by_file = {getattr(m, "__dict__", {}).get("__file__"): n for n, m in list(sys.modules.items())}
    modules, homeless = set(), []
    for name in _torch.operator_names():
        if (namespace := name.partition("::")[0]) in ("aten", "prims"):
            continue
        files = list(filter(is_user_file, _torch.registering_files(name)))
        homes = {by_file.get(file, "__main__") for file in files}
        modules |= homes | ({namespace} & sys.modules.keys())
        homeless += [name] if "__main__" in homes else []
    return sorted(modules - {"__main__"}), homeless
