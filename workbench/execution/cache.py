"""Keeping the activations of all stages within a budget, by letting the oldest go."""

import contextlib
import os
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from workbench import _torch
from workbench.errors import WorkbenchError
from workbench.execution.execution import Execution
from workbench.execution.runner import Runner
from workbench.graph.program import Program
from workbench.graph.run import Run

_SHARE_OF_FREE = 0.5
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def parse_budget(given: object) -> int | None:
    """Bytes, from a number or from text such as "2GB" or "512 MiB"."""
    if given is None:
        return None
    text = re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)(I?)B", str(given).upper())
    if text and isinstance(given, str):
        return int(float(text[1]) * (1024 if text[3] else 1000) ** _UNITS[text[2]])
    if isinstance(given, Real) and not isinstance(given, bool) and float(given) >= 0:
        return int(min(float(given), 2.0**62))
    raise WorkbenchError(
        f"{given!r:.60} is not a memory budget", 'pass a number of bytes, or text such as "2GB"'
    )


def free_bytes(device: torch.device) -> int:
    if _torch.is_accelerator(device) and (free := _torch.free_device_bytes(device)) is not None:
        return free
    limits = []
    with contextlib.suppress(OSError, TypeError):
        available = re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
        limits.append(int(available[1]) * 1024)  # type: ignore[index]
    with contextlib.suppress(OSError, ValueError):  # A container's limit, if it has one.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=8 * 2**30)


def _sizes(run: Run) -> dict[int, int]:
    found = {}
    for step in run.steps.values():
        found.update({b.id: b.size for b in step.blocks if not b.tensor.is_meta})
        for inner in (inner for runs in step.bodies.values() for inner in runs):
            found |= _sizes(inner)
    return found


class RunCache:
    """The runs that are held in memory. Stages share most storages, and each is counted once.

    The latest run always stays, and room is left for two more like it: that of the next stage,
    and the replay that judges it.
    """

    def __init__(self, device: torch.device, budget: int | None = None) -> None:
        self.budget = int(free_bytes(device) * _SHARE_OF_FREE) if budget is None else budget
        self.held_bytes = 0
        self._runs: dict[int, tuple[weakref.ref[Run], dict[int, int]]] = {}  # Oldest first.
        self._holders = Counter[int]()
        self._in_use = 0

    def admit(self, run: Run, program: Program, runner: Runner) -> None:
        if run.restore is None:
            borrowed = {name: step.value for name, step in run.steps.items() if step.borrowed}
            run.restore = partial(self._restore, program, runner, borrowed)
        if not run.is_evicted:
            self._enter(run)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Evict nothing in this block. A comparison relies on the identity of storages."""
        self._in_use += 1
        try:
            yield
        finally:
            self._in_use -= 1
            self._trim(keep=1)

    def clear(self) -> None:
        """Evict every run, for good unless it is read again."""
        for key, (reference, _) in list(self._runs.items()):
            self._forget(key)
            if run := reference():
                run.evict(keeps_outline=False)

    def _enter(self, run: Run) -> None:
        key = id(run)
        if key in self._runs:
            self._runs[key] = self._runs.pop(key)
            return
        sizes, cache = _sizes(run), weakref.ref(self)

        def forget(_: object) -> None:
            if alive := cache():
                alive._forget(key)

        self._runs[key] = weakref.ref(run, forget), sizes
        self.held_bytes += sum(size for block, size in sizes.items() if not self._holders[block])
        self._holders.update(sizes.keys())

    def _forget(self, key: int) -> None:
        for block, size in self._runs.pop(key, (None, {}))[1].items():
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self.held_bytes -= size

    def _trim(self, keep: int) -> None:
        if self._in_use or not self._runs:
            return
        room = 2 * sum(list(self._runs.values())[-1][1].values())
        for key, (reference, _) in list(self._runs.items())[:-keep]:
            if self.held_bytes + room <= self.budget:
                break
            if run := reference():
                self._forget(key)
                run.evict()

    def _restore(
        self, program: Program, runner: Runner, borrowed: dict[str, Any], run: Run
    ) -> None:
        self._trim(keep=1)
        latest = next((reference() for reference, _ in reversed(self._runs.values())), None)

        def borrow_again(execution: Execution, name: str) -> None:
            if name in borrowed and not execution.steps[name].has_value:
                execution.substitute(name, borrowed[name], borrowed=True)

        again = runner.run(program, latest, hook=borrow_again)
        run.steps, run.results = again.steps, again.results
        self._enter(run)
