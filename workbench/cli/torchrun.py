"""How the commands that torchrun has started, one for each rank, agree on who reports.

They meet in the store of torchrun's own agent. It spans all nodes, and outlives both the program's
process group and the program.
"""

import contextlib
import datetime
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

_POLL = 0.1
_CHUNK = 4 << 20  # The store refuses values of 8 MB.
_START_SECONDS = 60.0  # Until a rank that has not joined counts as lost.
_SILENT_SECONDS = 10.0  # Until one that has joined does.
_PARTING_SECONDS = 15.0  # Of the 30 that torchrun leaves between SIGTERM and SIGKILL.
_FAILING_SECONDS = 5.0  # For a rank to meet by itself the error that another one has met.
_TELLING_SECONDS = 2.0  # For all ranks to read the exit status.


def own_rank() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if torchrun has started several."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        return None
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return (rank, size) if size > 1 else None


def _agents_store() -> dist.Store:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise dist.DistStoreError("torchrun shares no store with its ranks")
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=_START_SECONDS))
    return dist.PrefixStore(f"workbench/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)


def is_first_to(task: str, rank: int) -> bool:
    """For the program's process: whether no other rank has taken on a task."""
    try:
        store = _agents_store()
        return store.add(f"{store.add(f'runs/{rank}', 0)}/{task}", 1) == 1
    except dist.DistError:
        return rank == 0


class Meeting:
    """One rank's part in the meeting. Without the store, any method raises `dist.DistError`."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self._ranks, store = rank, range(size), _agents_store()
        # A shell script under torchrun may call the command several times.
        self._store = dist.PrefixStore(str(store.add(f"runs/{rank}", 1)), store)
        self._heard = dict.fromkeys(self._ranks, (0, time.monotonic()))
        self._failed_at = self._stopped_at = float("inf")
        self._has_left = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        with contextlib.suppress(dist.DistError):
            while not self._has_left.wait(_POLL * 5):
                self._store.add(f"beats/{self.rank}", 1)
                if self._store.check(["failed"]):
                    self._failed_at = min(self._failed_at, time.monotonic())

    def has_failed(self) -> bool:
        """Whether the program has failed on some rank, for which torchrun would stop the rest."""
        return time.monotonic() > self._failed_at + _FAILING_SECONDS

    def tell_failure(self) -> None:
        with contextlib.suppress(dist.DistError):
            self._store.set("failed", "yes")

    def hurry(self, *_: object) -> None:
        """Note that this process has been told to end, and will soon be killed."""
        self._stopped_at = min(self._stopped_at, time.monotonic())

    def hand_in(self, words: str, recording: Path) -> None:
        """Put how the program failed in the store, with its recording if there is one."""
        count = 0
        if recording.exists():
            with recording.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    self._store.set(f"chunks/{self.rank}/{count}", chunk)  # type: ignore[arg-type]
                    count += 1
        self._store.set(f"handed_in/{self.rank}", f"{count} {words}")

    def collect(self, rank: int, recording: Path) -> str | None:
        """The words that a rank has handed in, if it has. Its file is written to `recording`."""
        if not self._has_handed_in(rank):
            return None
        count, _, words = self._store.get(f"handed_in/{rank}").decode().partition(" ")
        for index in range(int(count)):
            with recording.open("ab") as file:
                file.write(self._store.get(f"chunks/{rank}/{index}"))
        return words

    def status(self, report: Callable[[], int]) -> int:
        """What `report` returns on the lowest rank that is alive, once all have handed in."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self.hurry)
        while not self._store.check(["status"]):
            if self._is_its_turn():
                self._store.set("status", str(report()))
            time.sleep(_POLL)
        status = int(self._store.get("status"))
        # torchrun answers the first exit with SIGTERM for the others, and then ends the store.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        deadline = time.monotonic() + _TELLING_SECONDS
        with contextlib.suppress(dist.DistError):
            self._store.add("told", 1)
            while self._store.add("told", 0) < len(self._ranks) and time.monotonic() < deadline:
                time.sleep(_POLL)
        self._has_left.set()
        return status

    def _is_its_turn(self) -> bool:
        """Whether this rank is to report now. It does not wait until it is killed."""
        is_late = time.monotonic() > self._stopped_at + _PARTING_SECONDS

        def is_out(rank: int) -> bool:
            return self._is_lost(rank) or (is_late and not self._has_handed_in(rank))

        if not all(map(is_out, range(self.rank))):
            return False
        return all(self._has_handed_in(rank) or is_out(rank) for rank in self._ranks)

    def _has_handed_in(self, rank: int) -> bool:
        return self._store.check([f"handed_in/{rank}"])

    def _is_lost(self, rank: int) -> bool:
        beats, now = self._store.add(f"beats/{rank}", 0), time.monotonic()
        if beats != self._heard[rank][0]:
            self._heard[rank] = beats, now
        return now > self._heard[rank][1] + (_SILENT_SECONDS if beats else _START_SECONDS)
