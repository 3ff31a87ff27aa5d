"""Getting each request answered, by as many children as that takes."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from workbench.api.isolation import transport
from workbench.api.isolation.child import Handle, Reply, Request
from workbench.api.isolation.process import ChildDied, ChildProcess
from workbench.api.isolation.watchdog import KILLED_FOR_MEMORY, FatalCalls
from workbench.errors import WorkbenchError
from workbench.execution.hazards import OUT_OF_MEMORY_HELP
from workbench.views.progress import Progress

# These change nothing that a later request could notice, so no new child repeats them.
_READERS = frozenset(
    ["ask", "state", "save", "to_dict", "to_html", "value", "compare_devices", "why_not"]
)
_READERS |= {"generate", "simplify", "test"}  # The fuzzer's.
# These bring passes, which only a new child is sure to see as they are now.
_BRING_CODE = frozenset(["apply", "load", "replace"])
_MOST_DEATHS, _PATIENCE = 12, 30.0  # For one operator, before its other calls go untried.
_MOST_CHILDREN = 60


class Supervisor:
    """The parent's end of an isolated lowering.

    When a child dies, a new one repeats the journal, and raises in place of the fatal call.
    """

    def __init__(
        self,
        spawn: bool,
        timeout: float | None,
        progress: bool | None,
        make_proxy: Callable[["Supervisor", Handle], Any],
    ) -> None:
        self._spawn, self.timeout, self._progress = spawn, timeout, progress
        self._make_proxy, self._proxies = make_proxy, dict[Handle, Any]()
        self._journal, self._fatal = list[Request](), FatalCalls()
        self._numbers = itertools.count()
        self._process: ChildProcess | None = None
        self.deaths = 0
        self.lock = threading.RLock()
        self.followers: list[Callable[[], None]] = []

    def request(
        self,
        subject: Handle | None,
        member: Any,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with self.lock:
            number, grad = next(self._numbers), torch.is_grad_enabled()
            request = Request(number, subject, member, args, kwargs or {}, grad)
            name = member if subject else ""
            changes = args is not None and not (
                name in _READERS or name.startswith(("__", "_repr"))
            )
            try:
                with Progress(self._progress if changes else False, 0) as progress:
                    reply = self._reply_to(request, name in _BRING_CODE, progress)
            except BaseException:  # An interrupt leaves the lowering as it was before the request.
                self.close()
                raise
            if changes or reply.made_handles:
                self._journal.append(request)
            for follow in self.followers if changes else ():
                follow()
            if reply.error is not None:
                raise reply.error
            return transport.loads(reply.value, self._proxy)

    def close(self) -> None:
        """Ends the child. The next request starts another."""
        if self._process is not None:
            self._process.end()
        self._process = None

    def _proxy(self, handle: Handle) -> Any:
        if handle not in self._proxies:
            self._proxies[handle] = self._make_proxy(self, handle)
        return self._proxies[handle]

    def _reply_to(self, request: Request, needs_new_child: bool, progress: Progress) -> Reply:
        if needs_new_child:
            self.close()
        deaths, started = Counter[str](), time.monotonic()
        for _ in range(_MOST_CHILDREN):
            if self._process is None:
                self._process = ChildProcess([*self._journal, request], self._fatal, self._spawn)
            else:
                self._process.send(transport.dumps(request))
            try:
                return self._process.wait(self.timeout, lambda a: progress.begin(str(a.site)))
            except ChildDied as death:
                self.close()
                self._note_death(death, deaths, time.monotonic() - started > _PATIENCE)
        raise WorkbenchError(
            f"{_MOST_CHILDREN} child processes died in a row", "debug fewer passes at a time"
        )

    def _note_death(self, death: ChildDied, deaths: Counter[str], is_late: bool) -> None:
        running = death.running
        what = running.site.what if running else ""
        deaths[what] += 1
        self.deaths += 1
        if running is None:
            if deaths[what] == 1:  # It may have been killed while it was idle.
                return
            is_memory = death.how == KILLED_FOR_MEMORY
            raise WorkbenchError(
                f"outside any pass or node, the work {death.how}",
                OUT_OF_MEMORY_HELP if is_memory else "look for a kernel that corrupts memory",
            )
        self._fatal.deaths[running.key] = death.how
        enough = 2 if death.hung or is_late else _MOST_DEATHS
        if running.site.kind == "node" and deaths[what] >= enough:
            self._fatal.given_up.add((running.request, what))
