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
_PLUMBING = "TO_BOOL", "COPY", "SWAP", "NOP", "NOT_TAKEN", "POP_", "JUMP", "RETURN_", "YIELD_"

Span = dis.Positions | None


class Instruction(NamedTuple):
    """As much of an instruction as holds in every version of Python."""

    offset: int
    opname: str
    span: Span
    gives_value: bool  # It may be the last of an expression that is then tested.
    stores: str  # The variable that it sets, if any.
    falls_to: tuple[int, ...]  # Of a conditional jump, where the code goes on if it does not jump.


@functools.lru_cache(4096)
def instructions_of(code: CodeType, path: str) -> dict[int, Instruction]:
    """By the offsets at which a trace sees each. Equal code may lie in two files."""
    found, offsets = dict[int, Instruction](), list[int]()
    listed = list(dis.get_instructions(code))
    for index, this in enumerate(listed):
        offsets.append(this.offset)
        name, after = this.opname, listed[index + 1 : index + 3]
        if name == "EXTENDED_ARG":
            continue
        # A trace may or may not stop at `NOT_TAKEN`.
        after = after[: 2 if after and after[0].opname == "NOT_TAKEN" else 1]
        falls_to = tuple(each.offset for each in after if "_IF_" in name)
        is_store = name.startswith(("STORE_FAST", "STORE_DEREF"))
        variable = this.argval[0] if is_store and isinstance(this.argval, tuple) else this.argval
        facts = not name.startswith(_PLUMBING), variable if is_store else "", falls_to
        found |= dict.fromkeys(offsets, Instruction(this.offset, name, this.positions, *facts))
        offsets = []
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

    def branched(self, frame: FrameType, jump: Instruction, tested: Span, has_jumped: bool) -> None:
        """A test has been decided. `tested` is the source that gave its value."""

    def stored(self, frame: FrameType, name: str, tested: Span) -> None:
        """A variable has been set."""

    def returned(self, frame: FrameType, tested: Span, value: Any) -> None:
        """A function returns or yields."""

    def raised(self, frame: FrameType, at: Instruction, error: BaseException) -> None:
        """An exception has reached a function, which may yet catch it."""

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
        instructions = instructions_of(code, code.co_filename)
        last: Instruction | None = None
        tested: Span = None

        def follow(frame: FrameType, event: str, value: Any) -> Any:
            nonlocal last, tested
            this = instructions.get(frame.f_lasti)
            if last and this is not last:  # Only now is it known what `last` did.
                if last.falls_to:
                    self.branched(frame, last, tested, frame.f_lasti not in last.falls_to)
                    tested = None
                elif last.stores:
                    self.stored(frame, last.stores, tested)
                tested, last = last.span if last.gives_value else tested, None
            if event == "opcode":
                last = this
            elif event == "line":
                self.reached(frame)
            elif event == "return":
                self.returned(frame, tested, value)
            elif event == "exception" and this:
                last = tested = None
                self.raised(frame, this, value[1])
            return follow

        self.entered(frame)
        frame.f_trace, frame.f_trace_opcodes = follow, True
        return follow
