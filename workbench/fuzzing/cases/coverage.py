"""Which branches of a pass a graph reaches, and what the pass is seen to look for."""

import linecache
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from torch.fx import Graph
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

from workbench.fuzzing.cases.clues import ClueFinder
from workbench.fuzzing.cases.near_misses import Comparisons
from workbench.investigate.inside.branches import BranchTracer, Instruction, Span
from workbench.recording.edits.pass_lines import files_of, own_functions

Line = tuple[str, int]
Branch = tuple[str, int, int, bool]  # A function's name and first line, an offset, and the way.


class Coverage(BranchTracer):
    """The branches and lines that were reached since `reset`."""

    def __init__(self, passes: Sequence[Any]) -> None:
        self._files = [path for each in passes for path in files_of(each)]
        super().__init__(self._files)
        self.finder = ClueFinder(self.follows)
        self._known: set[CodeType] = set()
        self.comparisons = Comparisons()
        self.reset()
        for each in passes:
            self.finder.read_pass(each)

    def reset(self) -> None:
        self.branches: set[Branch] = set()
        self.lines: set[Line] = set()
        self.new_lines: set[Line] = set()  # All of the functions that were first entered.
        self.comparisons.reset()

    def entered(self, frame: FrameType) -> None:
        if (code := frame.f_code) not in self._known:
            self._known.add(code)
            self.finder.read_frame(frame)
            self.new_lines.update(lines_in(code) if code.co_filename in self._files else ())

    def entered_other(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is _FIND_NODES and self.follows(frame.f_back.f_code.co_filename):  # type: ignore[union-attr]
            self.finder.read(frame.f_locals["target"])
        elif code is _NEW_MATCHER:
            self.finder.read_pattern(frame.f_locals["pattern"])
        elif code.co_qualname == "PatternMatcherPass.apply":
            self.finder.read(frame.f_locals["self"])

    def reached(self, frame: FrameType) -> None:
        self.lines.add((frame.f_code.co_filename, frame.f_lineno))

    def branched(self, frame: FrameType, jump: Instruction, tested: Span, has_jumped: bool) -> None:
        self._add_branch(frame.f_code, jump.offset, has_jumped)
        self.comparisons.note(frame, tested)

    def returned(self, frame: FrameType, tested: Span, value: Any) -> None:
        if isinstance(value, bool):  # Its caller may test it where we do not look.
            self._add_branch(frame.f_code, frame.f_lasti, value)
            self.comparisons.note(frame, tested)

    def _add_branch(self, code: CodeType, offset: int, way: bool) -> None:
        self.branches.add((code.co_name, code.co_firstlineno, offset, way))


_FIND_NODES, _NEW_MATCHER = Graph.find_nodes.__code__, SubgraphMatcher.__init__.__code__


def lines_of(pass_: Any) -> set[Line]:
    """The lines of a pass's own functions, less its constructor. A helper's count once it runs."""
    functions = (f for f in own_functions(pass_) if f.__name__ not in ("__init__", "__repr__"))
    return {line for function in functions for line in lines_in(function.__code__)}


def lines_in(code: CodeType) -> Iterator[Line]:
    """The lines that a trace can report, which a function's first line is not among."""
    for _, _, number in code.co_lines():
        text = linecache.getline(code.co_filename, number or 0).strip()
        if number and number != code.co_firstlineno and not text.startswith(("def ", "@")):
            yield code.co_filename, number
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from lines_in(constant)
