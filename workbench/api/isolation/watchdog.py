"""In the child: announcing each risky call, and refusing those that killed an earlier child."""

import os
import zlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from workbench.api.isolation.shared_call import RunningCall, SharedCall
from workbench.errors import Fatal, NotTried
from workbench.execution.hazards import OutOfMemory, Site
from workbench.tensors.comparison import numbers_of
from workbench.tensors.values import facts_of, identity, leaves

KILLED_FOR_MEMORY = "was killed by the system, as happens when memory runs out"
_MOST_SAMPLED = 2**18


@dataclass
class FatalCalls:
    """The calls that have killed a child. Each holds for one request only."""

    deaths: dict[Hashable, str] = field(default_factory=dict)  # By key, what happened.
    given_up: set[tuple[int, str]] = field(default_factory=set)  # Requests and operators.


def _digest(value: Any) -> str:
    if not isinstance(value, Tensor):
        is_plain = value is None or isinstance(value, (int, float, str, torch.dtype))
        return repr(identity(value)) if is_plain else type(value).__name__
    if value.is_meta:
        return repr(facts_of(value))
    numbers = numbers_of(value).flatten()
    sample = numbers[:: numbers.numel() // _MOST_SAMPLED + 1]
    sample = sample.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    total = numbers.float().sum().item() if numbers.numel() > _MOST_SAMPLED else None
    return repr((facts_of(value), zlib.crc32(sample.cpu().numpy().tobytes()), total))


class Watchdog:
    """The child's observer of guarded calls."""

    def __init__(self, shared: SharedCall, fatal: FatalCalls) -> None:
        self._shared, self._fatal = shared, fatal
        self._open: list[RunningCall] = []
        self.begin(0)

    def begin(self, request: int) -> None:
        self._request, self._calls, self._refused = request, Counter[Site](), set[str]()

    def enter(self, site: Site, given: Any) -> None:
        if site.kind == "node":  # Known by its inputs, since later stages make the same call.
            mark = zlib.crc32("".join(map(_digest, leaves(given))).encode())
        else:
            mark = self._calls[site] = self._calls[site] + 1
        key = self._request, site.what[:200], mark
        if death := self._fatal.deaths.get(key):
            self._refused.add(site.what)
            if death.startswith(KILLED_FOR_MEMORY):
                raise OutOfMemory(f"the process, in {site}, {KILLED_FOR_MEMORY}")
            raise Fatal(death)
        if site.what in self._refused and (self._request, site.what) in self._fatal.given_up:
            raise NotTried("has been fatal too often")
        short = site._replace(what=site.what[:2000], node=site.node[:2000])
        self._open.append(RunningCall(short, key, self._request))
        self._shared.show(self._open[-1])

    def leave(self) -> None:
        self._open.pop()
        self._shared.show(self._open[-1] if self._open else None)

    def give_up(self, reason: str) -> None:
        self._shared.show(self._open[-1]._replace(death=reason))
        os._exit(1)
