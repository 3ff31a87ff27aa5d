"""Telling the lines of a pass from those of the machinery around it."""

import dis
import functools
import inspect
import itertools
import linecache
import os
import re
from types import CodeType, FrameType, FunctionType
from typing import Any

from workbench.graph.places import PACKAGE_FOLDER, TORCH_FOLDER, is_user_file
from workbench.lineage.edits import PassLine

Stack = tuple[tuple[CodeType, int], ...]  # Functions and their lines, the innermost first.

_OWN_PASSES = tuple(PACKAGE_FOLDER + name + os.sep for name in ("passes", "examples", "puzzles"))
_RUNNERS = ("pass_base.py", "pass_manager.py", "pattern_matcher.py")
_TORCH_PASSES = re.compile(
    r"passes/(?!infra/|utils/|graph_transform_observer)|^_decomp/decomp|^_refs/"
    r"|^fx/experimental/(optimization|const_fold)|^_inductor/(constant_folding|freezing|comms)"
)


@functools.cache
def is_pass_file(path: str) -> bool:
    """Whether a file may hold a pass, as opposed to FX itself or whatever runs passes."""
    if os.path.basename(path) in _RUNNERS:
        return False
    if path.startswith(TORCH_FOLDER):
        return bool(_TORCH_PASSES.search(path.removeprefix(TORCH_FOLDER).replace(os.sep, "/")))
    return path.startswith(_OWN_PASSES) or is_user_file(path)


def own_functions(pass_: Any) -> list[FunctionType]:
    """The Python functions that a pass is: itself, or the methods of its own class."""
    while isinstance(pass_, functools.partial):
        pass_ = pass_.func
    pass_ = inspect.unwrap(pass_) if callable(pass_) else None
    if inspect.isfunction(pass_):
        return [pass_] if is_pass_file(pass_.__code__.co_filename) else []
    owner = pass_.__self__ if inspect.ismethod(pass_) else pass_
    for kind in (owner if isinstance(owner, type) else type(owner)).__mro__:
        members = (getattr(member, "__func__", member) for member in vars(kind).values())
        methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
        if own := [method for method in methods if is_pass_file(method.__code__.co_filename)]:
            return own
    return []


def files_of(pass_: Any) -> list[str]:
    return list(dict.fromkeys(function.__code__.co_filename for function in own_functions(pass_)))


class _Roles(dict[str, str]):
    """A cache of each file's role in a stack. A retrace asks for every frame of every node."""

    def __missing__(self, path: str) -> str:
        if is_pass_file(path):
            self[path] = "pass"
        elif path.startswith(PACKAGE_FOLDER) and not path.endswith("edit_log.py"):
            self[path] = "caller"
        else:
            self[path] = "other"
        return self[path]


_ROLES = _Roles()


def pass_frames(frame: FrameType | None) -> list[FrameType]:
    """The frames from this one outwards, as far as the workbench's call of the pass."""
    found = []
    while frame is not None and _ROLES[frame.f_code.co_filename] != "caller":
        found.append(frame)
        frame = frame.f_back
    return found if frame else []


def pass_stack(frame: FrameType | None) -> Stack:
    """The lines of passes among those frames."""
    own = (each for each in pass_frames(frame) if _ROLES[each.f_code.co_filename] == "pass")
    return tuple((each.f_code, each.f_lineno) for each in own)


# Not cached by `stack`: code objects of two files or notebook cells are equal if their text is.
def telling_line(stack: Stack, pass_name: str) -> PassLine:
    """The innermost line that decides something, if possible in the file of the pass itself.

    A helper such as `replace(old, new)` makes every edit of a pass, and so tells none apart.
    """
    name = pass_name.rpartition(".")[2].partition(" ")[0]
    named = (code for code, _ in stack if name in code.co_qualname.split("."))
    homes = {code.co_filename for code in named}
    deciding = [(code, number) for code, number in stack if _decides(code)]
    own = [(code, number) for code, number in deciding if code.co_filename in homes]
    return line_at(*(own or deciding or stack[-1:])[0])


def line_at(code: CodeType, number: int) -> PassLine:
    path = code.co_filename
    return PassLine(path, number, linecache.getline(path, number).strip()[:160])


@functools.lru_cache(4096)
def _decides(code: CodeType) -> bool:
    """Whether a function branches, loops or names an operator."""
    names = (instruction.opname for instruction in dis.get_instructions(code))
    # The exception handlers come last, and that of every `with` has a branch.
    before_handlers = itertools.takewhile(lambda name: name != "PUSH_EXC_INFO", names)
    branches = any(name == "FOR_ITER" or "_IF_" in name for name in before_handlers)
    return branches or not {"aten", "ops"}.isdisjoint(code.co_names)
