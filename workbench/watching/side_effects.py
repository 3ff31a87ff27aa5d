"""What a captured graph does besides computing: collectives, random draws and the user's code."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from workbench import _torch
from workbench.api.isolation.sandbox import Again, CannotRun, Sandbox
from workbench.errors import listed
from workbench.execution.scenario import autocast_set
from workbench.graph.modules import copy_module, graph_modules
from workbench.graph.places import is_own_file
from workbench.graph.program import op_name
from workbench.recording.hooks.plain_call import digest
from workbench.recording.hooks.reachable import ReachableState
from workbench.results.reasons import Reason
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors

_SECONDS = 60.0
_WRITING = ("print", "write", "writelines", "send", "sendall", "put", "put_nowait")


def _function_calls(module: GraphModule) -> Iterator[Node]:
    return (
        node
        for _, each in graph_modules(module)
        for node in each.graph.nodes
        if node.op == "call_function"
    )


def has_collectives(module: GraphModule) -> bool:
    return any("c10d" in str(node.target) for node in _function_calls(module))


def users_code_in(module: GraphModule) -> list[str]:
    """The custom operators and plain functions of the user's own that a graph calls."""
    found = []
    for node in _function_calls(module):
        target = getattr(node.target, "default", node.target)
        schema, code = _torch.schema_of(target), getattr(target, "__code__", None)
        name = schema.name if schema else "aten"
        is_custom = name.partition("::")[0] not in ("aten", "prims")
        files = _torch.registering_files(name) if is_custom else [code and code.co_filename]
        if any(map(is_own_file, files)):
            found.append(op_name(node))
    return list(dict.fromkeys(found))


class _Draws(BaseException):
    """An operator is about to draw random numbers."""


class _NoDraws(_torch.TorchDispatchMode):
    """A mode that stops at the first random operator."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise _Draws
        return op(*args, **kwargs or {})


def draws_random_numbers(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether a graph draws. The generators stay untouched, as another thread may use them."""
    try:
        with torch.no_grad(), autocast_set(()), _torch.transforms_unwound(), _NoDraws():
            own = copy_module(module, Copier())
            Interpreter(own).run(*map_tensors(Copier(), tuple(inputs)), enable_io_processing=False)
    except (_Draws, Exception):  # A graph that cannot run under a mode may draw.
        return True
    return False


def side_effect_gap(module: GraphModule, inputs: Sequence[Any]) -> Reason | None:
    """The gap for a graph whose user code has side effects in a child process, or else None."""
    if not (names := users_code_in(module)):
        return None
    try:
        effect = Sandbox((module, inputs), _effect).result(_SECONDS)
    except CannotRun as obstacle:
        effect = f"may have side effects (in a child process, {obstacle})"
    text = f"a graph was not run again, since it calls {listed(names)}, which {effect}"
    return Reason("untried", text) if effect else None


def _effect(again: Again) -> str:
    return again(_Profiler().run)


class _Profiler:
    """A profile function that notes the first side effect of the user's own functions."""

    def __init__(self) -> None:
        self._outermost: FrameType | None = None
        self._before: dict[str, Any] = {}
        self._effect = ""

    def run(self, call: tuple[GraphModule, Sequence[Any]]) -> str:
        sys.setprofile(self)
        # The judge reports any other error.
        with torch.no_grad(), contextlib.suppress(Exception):
            try:
                Interpreter(call[0]).run(*call[1], enable_io_processing=False)
            except PermissionError:
                self._effect = "reaches outside its process"
        sys.setprofile(None)
        return self._effect

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._outermost is None:
            if event == "call" and is_own_file(frame.f_code.co_filename):
                self._outermost, self._before = frame, _state_of(frame)
        elif event == "c_call" and argument.__name__ in _WRITING:
            self._effect = self._effect or f"calls `{argument.__name__}`"
        elif event == "return" and frame is self._outermost:
            before, now, self._outermost = self._before, _state_of(frame), None
            changed = [path for path in before | now if before.get(path) != now.get(path)]
            self._effect = self._effect or (f"changes `{changed[0]}`" if changed else "")


def _state_of(frame: FrameType) -> dict[str, Any]:
    """All that a function can reach, but for its arguments."""
    code, local = frame.f_code, frame.f_locals
    roots = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    roots |= {name: local[name] for name in (*code.co_freevars, "self") if name in local}
    state = ReachableState(roots)
    leaves = state.leaves.items()
    return state.forms | {p: digest(v) if isinstance(v, Tensor) else repr(v) for p, v in leaves}
