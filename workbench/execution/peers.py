"""The other ranks, and a channel to them that the model's own groups know nothing of."""

import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch.distributed as dist

from workbench import _torch
from workbench.errors import raise_if_ours, summarize
from workbench.execution.hazards import Site, guarded

WAITING = Site("whole", "the wait for the other ranks")
_MEETING_SECONDS = 30.0
_PEERS = weakref.WeakKeyDictionary[Any, "Peers"]()


def show_ranks(ranks: Iterable[int]) -> str:
    *others, last = sorted(ranks)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def has_fake_group() -> bool:
    """Its collectives return at once, and need no other rank."""
    return dist.is_available() and dist.is_initialized() and "fake" in str(dist.get_backend())


def peers() -> "Peers | None":
    """Those of the default process group, if there is a real one."""
    if not (dist.is_available() and dist.is_initialized()) or has_fake_group():
        return None
    if dist.group.WORLD not in _PEERS:
        _PEERS[dist.group.WORLD] = Peers()
    return _PEERS[dist.group.WORLD]


class Peers:
    """All ranks of the default group. They talk over gloo, whatever the model uses."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.always = False  # They are known to work together, even on graphs with no collective.
        self.lost = ""  # What became of a rank. After that, nothing more is sent.
        self.silent: tuple[int, ...] = ()
        self._group: Any = None
        self._round = 0

    def all_come_with(self, plan: str) -> bool:
        """Whether every rank soon asks this too, with the same plan. All get the same answer.

        It uses no collective, so a rank that has failed or is busy holds up no other for long.
        """
        store = _torch.default_store()
        try:
            name = f"workbench/meeting{store.add(f'workbench/meetings/{self.rank}', 1)}"
            is_same = store.compare_set(f"{name}/plan", "", plan).decode() == plan
            deadline = time.monotonic() + _MEETING_SECONDS
            count = store.add(f"{name}/ranks", int(is_same))
            while is_same and count < self.size and time.monotonic() < deadline:
                if store.check([f"{name}/answer"]):
                    break
                time.sleep(0.05)
                count = store.add(f"{name}/ranks", 0)
            return store.compare_set(f"{name}/answer", "", str(count == self.size)) == b"True"
        except dist.DistError:  # The store lived in a rank that has ended.
            return False

    def exchange(self, message: Any) -> list[Any] | None:
        """Every rank's message, by rank. None once a rank is lost."""
        if self.lost:
            return None
        messages: list[Any] = [None] * self.size
        self._round += 1
        try:
            guarded(WAITING, (), partial(self._gather, messages, message))
        except RuntimeError as error:
            raise_if_ours(error)
            self.silent = self._behind()
            seconds = _torch.group_timeout().total_seconds()
            who = show_ranks(self.silent) if self.silent else "a rank"
            self.lost = f"{who} died, or did not answer in {seconds:g} s ({summarize(error, 100)})"
            return None
        return messages

    def _gather(self, messages: list[Any], message: Any) -> None:
        add = _torch.default_store().add  # Called through a variable, its errors count as torch's.
        add(f"workbench/rounds/{self.rank}", 1)
        if self._group is None:
            self._group = dist.new_group(backend="gloo", timeout=_torch.group_timeout())
        dist.all_gather_object(messages, message, group=self._group)

    def _behind(self) -> tuple[int, ...]:
        add = _torch.default_store().add
        try:
            rounds = [add(f"workbench/rounds/{rank}", 0) for rank in range(self.size)]
        except RuntimeError as error:  # The store lived in the rank that died.
            raise_if_ours(error)
            return ()
        return tuple(rank for rank, count in enumerate(rounds) if count < self._round)
