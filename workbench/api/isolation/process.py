"""Starting a child, waiting for its reply, and telling how it died."""

import contextlib
import gc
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
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from workbench import _torch
from workbench.api.isolation import child, shared_call, transport
from workbench.api.isolation.child import Reply, Request
from workbench.api.isolation.shared_call import RunningCall, SharedCall
from workbench.api.isolation.watchdog import KILLED_FOR_MEMORY, FatalCalls
from workbench.errors import WorkbenchError, summarize
from workbench.graph.places import is_user_file

_POLL = 0.05
_SLOW_FACTOR, _SLOW_SECONDS = 10, 30  # For a call that does a whole graph's work.
_SPAWN = (
    "import pkgutil, sys; sys.path[:] = sys.argv[3:];"
    "pkgutil.resolve_name(sys.argv[1])(*map(int, sys.argv[2].split()))"
)


class ChildDied(Exception):
    """The death or hang of a child, with the call that it was in."""

    def __init__(self, running: RunningCall | None, how: str, hung: bool = False) -> None:
        self.running, self.how, self.hung = running, how, hung


def end_child(pid: int, owner: int, *files: Any) -> None:
    if os.getpid() == owner:  # Not in a later child, which inherits this object.
        with contextlib.suppress(OSError):
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        with contextlib.suppress(OSError):  # Its group, which has the processes that it started.
            os.killpg(pid, signal.SIGKILL)
        for file in files:
            file.close()


class ChildProcess:
    """One child. It starts on the given requests at once, and replies to the last."""

    def __init__(self, requests: list[Request], fatal: FatalCalls, is_new: bool) -> None:
        messages = _for_a_new_process(requests, fatal) if is_new else []
        ours, theirs = socket.socketpair()
        shared, self._log = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        shared.truncate(shared_call.SIZE)
        self._shared = SharedCall(shared.fileno())
        files = theirs.fileno(), shared.fileno(), self._log.fileno()
        serve = partial(child.serve, files, lambda _: (requests, fatal))
        self._pid = spawn(f"{child.__name__}:serve_spawned", files) if is_new else fork(serve)
        theirs.close()
        self._connection = Connection(ours.detach())
        self.end = weakref.finalize(
            self, end_child, self._pid, os.getpid(), self._connection, shared, self._log
        )
        for message in messages:
            self.send(message)

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `wait` tells why.
            self._connection.send_bytes(message)

    def wait(self, timeout: float | None, on_call: Callable[[RunningCall], None]) -> Reply:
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
            count, running = self._shared.read()
            if count != seen:
                seen, since = count, time.monotonic()
                if running:
                    on_call(running)
            elif running and timeout is not None:
                slow = max(_SLOW_FACTOR * timeout, _SLOW_SECONDS)
                allowed = slow if running.site.kind == "whole" else timeout
                if time.monotonic() - since > allowed:
                    os.kill(self._pid, signal.SIGUSR1)
                    time.sleep(0.5)  # For it to write its stack, also on a busy machine.
                    how = f"hangs: it had not returned after {allowed:g} s{self._last_line()}"
                    raise ChildDied(running, how, hung=True)

    def _death(self, status: int) -> ChildDied:
        running, code = self._shared.read()[1], os.waitstatus_to_exitcode(status)
        if running and running.death:
            return ChildDied(running, running.death)
        if code == -signal.SIGKILL:
            return ChildDied(running, KILLED_FOR_MEMORY)
        means = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return ChildDied(running, f"kills its process with {means}{self._last_line()}")

    def _last_line(self) -> str:
        """The user's innermost line, as faulthandler wrote it for the working thread."""
        self._log.seek(0)
        stack = self._log.read().decode(errors="replace").partition("threading.py")[0]
        for path, line in re.findall(r'File "(.*)", line (\d+)', stack):
            if is_user_file(path) and (code := linecache.getline(path, int(line)).strip()):
                return f", at {os.path.basename(path)}:{line}: {code[:120]}"
        return ""


def fork(work: Callable[[], object]) -> int:
    """Call `work` in a fork, and return the process id. The fork exits with 0 if `work` returns."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # Or the child would print it again.
            stream.flush()
    collects, parent = gc.isenabled(), os.getpid()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of threads.
            pid = os.fork()
    finally:
        # The parent's garbage may own threads, as a runtime's session does. Freeing it here kills.
        if os.getpid() != parent:
            gc.freeze()
        if collects:
            gc.enable()
    if not pid:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return pid


def fork_can_run_backward() -> bool:
    """Try a backward pass in a fork. Autograd refuses there once it has worked in the parent."""
    pid = fork(lambda: os._exit(_torch.engine_refuses()))
    return os.waitpid(pid, 0)[1] == 0


def spawn(function: str, files: tuple[int, ...]) -> int:
    """Start a new process that calls `module:name` with these files."""
    for file in files:
        os.set_inheritable(file, True)
    command = [sys.executable, "-c", _SPAWN, function, " ".join(map(str, files)), *sys.path]
    try:
        return os.posix_spawn(sys.executable, command, os.environ)
    finally:
        for file in files:
            os.set_inheritable(file, False)


def _for_a_new_process(requests: list[Request], fatal: FatalCalls) -> list[bytes]:
    operators = transport.dumps(custom_operators())
    try:
        return [operators, transport.dumps((requests, fatal))]
    except Exception as error:
        raise WorkbenchError(
            f"the model or a pass cannot be sent to a new process: {summarize(error)}",
            'take that object out of it, or run on device="cpu" before anything uses the GPU',
        ) from error


def custom_operators() -> tuple[list[str], list[str]]:
    """The modules that register operators, and the operators that only `__main__` does."""
    by_file = {getattr(m, "__dict__", {}).get("__file__"): n for n, m in list(sys.modules.items())}
    modules, homeless = set(), []
    for name in _torch.operator_names():
        if (namespace := name.partition("::")[0]) in ("aten", "prims"):
            continue
        files = list(filter(is_user_file, _torch.registering_files(name)))
        homes = {by_file.get(file, "__main__") for file in files}
        modules |= homes | ({namespace} & sys.modules.keys())
        if "__main__" in homes:
            homeless.append(name)
    return sorted(modules - {"__main__"}), homeless
