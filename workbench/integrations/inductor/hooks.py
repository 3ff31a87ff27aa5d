"""Turning Inductor's calls to its observers and phases into the frames of a recorder."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch.fx import GraphModule

from workbench.integrations.inductor import internals, overrides
from workbench.integrations.inductor.recorder import InductorRecorder

_Original = Callable[..., Any]


@dataclass
class _Position:
    """The place of one thread in the compile of one graph."""

    recorder: InductorRecorder
    phase: str | None = None
    observer: Any = None  # The outermost one that is open. Those inside it are part of its pass.
    function: Any = None  # The pass that an observer is about to call.
    in_body: bool = False


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    owner = getattr(function, "__self__", function)
    return str(
        getattr(owner, "__name__", None)
        or getattr(owner, "pass_name", None)
        or type(owner).__name__
    )


def _stage_name(phase: str, label: str, function: Any) -> str:
    if "custom" not in label or function is None:
        return f"{phase}.{label}"
    # Inductor runs its own batch fusions under the label of the custom pre-pass.
    return f"{phase if internals.is_inductor_code(function) else label}.{_name_of(function)}"


class Hooks:
    """The patches through which Inductor's passes are seen."""

    def __init__(self, api: SimpleNamespace) -> None:
        self._api, self._local = api, threading.local()
        self.stand_ins: dict[Any, Any] = {}  # For the targets of lowering patterns.
        self.failure: Exception | None = None  # Of the recording itself, which is no pass's fault.

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        wrappers: dict[str, _Original] = {
            "enter": self._enter,
            "exit": self._exit,
            "graph_pass": self._call_pass,
            "module_pass": self._call_pass,
            "lowering_pattern": self._lower_pattern,
            **{p: functools.partial(self._phase, p) for p in ("pre_grad", "joint", "post_grad")},
        }
        with contextlib.ExitStack() as stack:
            for key, wrapper in wrappers.items():
                stack.enter_context(internals.wrapped(key, wrapper))
            yield

    @contextlib.contextmanager
    def following(self, recorder: InductorRecorder | None) -> Iterator[None]:
        outer, self._local.at = self._at, recorder and _Position(recorder)
        try:
            yield
        finally:
            self._local.at = outer
            if recorder:
                recorder.close()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Leave the compiler's fake mode, to copy real constants."""
        try:
            with self._api.without_modes():
                yield
        except Exception as error:
            self.failure = self.failure or error
            raise

    @property
    def _at(self) -> _Position | None:
        return getattr(self._local, "at", None)

    def _phase(self, phase: str, run: _Original, module: GraphModule, *args: Any, **kw: Any) -> Any:
        at = self._at
        if at is None or at.phase or not self._begin(at.recorder, phase, module):
            return run(module, *args, **kw)
        at.phase, at.recorder.doing = phase, f"{phase}.start"
        try:
            result = run(module, *args, **kw)
        finally:
            at.phase = None
        with self.recording():
            at.recorder.move_to(result or module, f"{phase}.end")
        at.recorder.phases.append(phase)
        at.recorder.doing = "aot_autograd" if phase == "pre_grad" else f"after_{phase}"
        return result

    def _begin(self, recorder: InductorRecorder, phase: str, module: GraphModule) -> bool:
        """False for a body that is compiled by itself."""
        with self.recording():
            is_traced = any("desc" in node.meta for node in module.graph.find_nodes(op="output"))
            if phase == "joint" and recorder.level == "dynamo" and is_traced:
                described = (
                    node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder")
                )
                has_backward = any(each and each.is_tangent() for each in described)
                recorder.move_to(module, "aot_autograd", "joint" if has_backward else "aten")
            elif phase not in recorder.phases and (phase == "pre_grad" or module is recorder.root):
                recorder.move_to(module, f"before_{phase}")
            else:
                return False
        return True

    def _call_pass(self, run: _Original, observer: Any, function: Any) -> Any:
        if (at := self._at) and at.observer is None:
            at.function = function
        return run(observer, function)

    def _enter(self, run: _Original, observer: Any) -> Any:
        at = self._at
        if at and at.observer is None:
            function, at.function = at.function, None
            phase, path = at.phase or "freezing", at.recorder.holds(observer.gm)
            is_copy = path is None and phase == "pre_grad" and at.recorder.is_copied_as(observer.gm)
            if is_copy or path is not None:  # Patterns are traced with passes of their own.
                name = _stage_name(phase, observer.passname, function)
                with self.recording():
                    root = observer.gm if is_copy else at.recorder.root
                    at.recorder.move_to(root, f"{phase}.before_{name.removeprefix(f'{phase}.')}")
                at.observer, at.in_body = observer, bool(path)
                at.recorder.doing = f"{name}@{path}" if path else name
        return run(observer)

    def _exit(self, run: _Original, observer: Any, kind: Any, *error: Any) -> Any:
        result, at = run(observer, kind, *error), self._at
        if at and at.observer is observer:
            at.observer = None
            if kind is None:
                name, phase = at.recorder.doing, at.phase or "freezing"
                with self.recording():
                    at.recorder.mark(name, even_if_idle=not at.in_body)
                at.recorder.doing = f"{phase}.after_{name.removeprefix(f'{phase}.')}"
        return result

    def _lower_pattern(self, run: _Original, entry: Any, match: Any, graph: Any, node: Any) -> None:
        with self.recording():
            replaced = overrides.replaced_nodes(match) if self._at else None
        users = list(node.users)
        run(entry, match, graph, node)
        for new in users[0].all_input_nodes if users else ():
            if replaced and any(bound is match for bound in getattr(new.target, "args", ())):
                self.stand_ins[new.target] = overrides.stand_in(new.target, replaced)
