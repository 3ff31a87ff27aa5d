"""What the child is in the middle of, in memory that outlives it."""

import mmap
import pickle
import struct
from collections.abc import Hashable
from typing import NamedTuple

from workbench.execution.hazards import Site

SIZE = 16_384
_HEADER = struct.Struct("QI")


class RunningCall(NamedTuple):
    """A guarded call that has begun and not returned."""

    site: Site
    key: Hashable  # The same when the same call is made again, in this process or another.
    request: int
    death: str = ""  # Set by a child that ends itself.


class SharedCall:
    """The shared memory in which the child shows its running call to the parent."""

    def __init__(self, file: int) -> None:
        self._memory, self._count = mmap.mmap(file, SIZE), 0

    def show(self, running: RunningCall | None) -> None:
        data = pickle.dumps(running)
        self._count += 1
        self._memory[_HEADER.size : _HEADER.size + len(data)] = data
        _HEADER.pack_into(self._memory, 0, self._count, len(data))

    def read(self) -> tuple[int, RunningCall | None]:
        """A number that changes with every `show`, and what was shown."""
        count, length = _HEADER.unpack_from(self._memory)
        try:
            return count, pickle.loads(self._memory[_HEADER.size : _HEADER.size + length])
        except Exception:  # Nothing is shown yet, or it is being written.
            return count, None
