"""Following a pass branch by branch, with Python's trace function.

Lines are too coarse: `if a and b and c` is three tests, and a matcher's progress lies in them.
"""

import contextlib
import dis
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from workbench.recording.edits.pass_lines import is_pass_file

_INSTALLED = sysconfig.get_path("purelib") + os.sep


class Jump(NamedTuple):
    """A conditional jump."""

    opname: str
    following: int  # The offset at which the code goes on if it does not jump.
    tested: dis.Positions | None  # Of the instruction before it, which gave the value.


@functools.lru_cache(4096)
def jumps_of(code: CodeType) -> dict[int, Jump]:
    """By the offset at which a trace sees each. A return counts, since its caller tests it."""
    found, tested, start = {}, None, None
    instructions = list(dis.get_instructions(code))
    for this, following in zip(instructions, [*instructions[1:], None], strict=True):
        start = this.offset if start is None else start
        if this.opname == "EXTENDED_ARG":
            continue
        if "_IF_" in this.opname or this.opname in ("RETURN_VALUE", "YIELD_VALUE"):
            jump = Jump(this.opname, following.offset if following else -1, tested)
            found[start] = found[this.offset] = jump
            tested = None
        elif this.opname not in ("TO_BOOL", "COPY"):
            tested = None if this.opname == "LOAD_CONST" else this.positions
        start = None
    return found


class BranchTracer:
    """A follower of the code of some passes. Subclasses say what to do with what it sees."""

    def __init__(self, homes: Iterable[str]) -> None:
        """`homes` are the passes' files. Of installed libraries, only their folders count."""
        self._homes = tuple(homes)
        self._folders = tuple(
            filter(os.sep.__ne__, (os.path.dirname(p) + os.sep for p in self._homes))
        )
        self.follows = functools.cache(self._follows)

    def _follows(self, path: str) -> bool:
        if path == "<string>":  # As a rule, the methods that a dataclass generates.
            return path in self._homes
        is_near = not self._homes or not path.startswith(_INSTALLED)
        return is_pass_file(path) and (is_near or path.startswith(self._folders))

    def entered(self, frame: FrameType) -> None:
        """A function of a pass has been called."""

    def entered_other(self, frame: FrameType) -> Any:
        """Another function has been called. Returns the trace function for it, if any."""

    def reached(self, frame: FrameType) -> None:
        """A line is about to run."""

    def branched(self, frame: FrameType, jump: Jump, offset: int, has_jumped: bool) -> None:
        """A test has been decided."""

    def returned(self, frame: FrameType, jump: Jump, value: Any) -> None:
        """A function returns or yields."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        debugger, here = sys.gettrace(), sys._getframe()
        here.f_trace_opcodes = True  # Python 3.12 reports none unless some frame asked beforehand.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if not self.follows(code.co_filename) or code.co_name == "<module>":
            return self.entered_other(frame)
        jumps, pending = jumps_of(code), -1

        def follow(frame: FrameType, event: str, value: Any) -> Any:
            nonlocal pending
            offset = frame.f_lasti
            if pending >= 0 and offset != pending and event in ("opcode", "line"):
                jump = jumps[pending]
                if not pending < offset < jump.following:
                    self.branched(frame, jump, pending, offset != jump.following)
                    pending = -1
            if event == "opcode" and offset in jumps and "_IF_" in jumps[offset].opname:
                pending = offset
            elif event == "line":
                self.reached(frame)
            elif event == "return" and offset in jumps:
                self.returned(frame, jumps[offset], value)
            return follow

        self.entered(frame)
        frame.f_trace, frame.f_trace_opcodes = follow, True
        return follow
