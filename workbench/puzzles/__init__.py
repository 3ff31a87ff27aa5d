"""Exercises in writing passes, which the fuzzer grades."""

from workbench.puzzles.course import COURSE
from workbench.puzzles.puzzle import Grade, Job, Puzzle, Trap
from workbench.puzzles.tools import alike, arguments, calls, emit, escapes, is_call, replace, val

__all__ = [
    "COURSE",
    "Grade",
    "Job",
    "Puzzle",
    "Trap",
    "alike",
    "arguments",
    "calls",
    "emit",
    "escapes",
    "is_call",
    "replace",
    "val",
]
