"""Turning Inductor's calls to its observers and phases into the frames of a recorder."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch.fx import Graph, GraphModule

from workbench import _torch
from workbench.execution.hazards import Site
from workbench.integrations.inductor import internals, overrides
from workbench.integrations.inductor.recorder import InductorRecorder, pattern_name
from workbench.recording.hooks.pass_calls import PassCall, PassCalls, pass_name
from workbench.recording.intercept import announced, intercepted, shielded
from workbench.recording.passes.returned import unwrap_result

_Original = Callable[..., Any]


@dataclass
class _Position:
    """The place of one thread in the compile of one graph."""

    recorder: InductorRecorder
    phase: str | None = None
    observer: Any = None  # The outermost one that is open. Those inside it are part of its pass.
    function: Any = None  # The pass that an observer is about to call.
    in_body: bool = False
    in_listed: bool = False  # Inside one pass of a manager.
    was_split: bool = False  # The open observer's pass has proved to be a manager.


def _stage_name(phase: str, label: str, function: Any) -> str:
    if "custom" not in label or function is None:
        return f"{phase}.{label}"
    # Inductor runs its own batch fusions under the label of the custom pre-pass.
    return f"{phase if internals.is_inductor_code(function) else label}.{pass_name(function)}"


class Hooks:
    """The interceptions through which Inductor's passes are seen."""

    def __init__(self, api: SimpleNamespace) -> None:
        self._api, self._local = api, threading.local()
        self.stand_ins: dict[Any, Any] = {}  # For the targets of lowering patterns.

    def install(self, stack: contextlib.ExitStack, pass_calls: PassCalls) -> None:
        self._pass_calls = pass_calls
        wrappers: dict[str, _Original] = {
            "enter": self._enter,
            "exit": self._exit,
            "graph_pass": self._call_pass,
            "module_pass": self._call_pass,
            "lowering_pattern": self._lower_pattern,
            "graph_pattern": self._apply_pattern,
            "replacement_pattern": self._apply_pattern,
            **{p: functools.partial(self._phase, p) for p in ("pre_grad", "joint", "post_grad")},
        }
        for key, wrapper in wrappers.items():
            stack.enter_context(intercepted(getattr(self._api, key), shielded(wrapper)))

    @contextlib.contextmanager
    def following(self, recorder: InductorRecorder | None) -> Iterator[None]:
        outer, self._local.at = self._at, recorder and _Position(recorder)
        try:
            yield
        finally:
            self._local.at = outer
            if recorder:
                recorder.close()

    @property
    def _at(self) -> _Position | None:
        return getattr(self._local, "at", None)

    @property
    def recorder(self) -> InductorRecorder | None:
        return self._at.recorder if self._at else None

    def _phase(self, phase: str, run: _Original, module: GraphModule, *args: Any, **kw: Any) -> Any:
        at = self._at
        if at is None or at.phase or not self._begin(at.recorder, phase, module):
            return run(module, *args, **kw)
        at.phase, at.recorder.doing = phase, f"{phase}.start"
        try:
            result = run(module, *args, **kw)
        finally:
            at.phase = None
        at.recorder.move_to(result or module, f"{phase}.end")
        at.recorder.phases.append(phase)
        is_joint = phase == "joint" and at.recorder.level == "joint"
        after = "aot_autograd" if phase == "pre_grad" else f"after_{phase}"
        at.recorder.doing = "partition" if is_joint else after
        return result

    def _begin(self, recorder: InductorRecorder, phase: str, module: GraphModule) -> bool:
        """Start recording a phase. False for a body that is compiled by itself."""
        if phase == "joint" and recorder.follow_tracing(module):
            return True
        if phase not in recorder.phases and (phase == "pre_grad" or module is recorder.root):
            recorder.move_to(module, f"before_{phase}")
            return True
        return False

    def _call_pass(self, run: _Original, observer: Any, function: Any) -> Any:
        at = self._at
        if at is None or at.observer is not None:
            return run(observer, function)
        at.function = function
        name = _stage_name(at.phase or "freezing", observer.passname, function)

        def call(subject: Any) -> Any:
            with self._pass_calls.split(function), announced(Site("pass", name)):
                return function(subject)

        result = run(observer, call)
        at.recorder.credit(name, function)
        return result

    def _enter(self, run: _Original, observer: Any) -> Any:
        at = self._at
        if at and at.observer is None:
            function, at.function = at.function, None
            phase, path = at.phase or "freezing", at.recorder.holds(observer.gm)
            is_copy = path is None and phase == "pre_grad" and at.recorder.is_copied_as(observer.gm)
            if is_copy or path is not None:  # Patterns are traced with passes of their own.
                name = _stage_name(phase, observer.passname, function)
                root = observer.gm if is_copy else at.recorder.root
                at.recorder.move_to(root, f"{phase}.before_{name.removeprefix(f'{phase}.')}")
                at.observer, at.in_body, at.was_split = observer, bool(path), False
                at.recorder.doing = f"{name}@{path}" if path else name
        return run(observer)

    def _exit(self, run: _Original, observer: Any, kind: Any, *error: Any) -> Any:
        result, at = run(observer, kind, *error), self._at
        if at and at.observer is observer:
            at.observer = None
            if kind is None:
                name, phase = at.recorder.doing, at.phase or "freezing"
                at.recorder.mark(name, even_if_idle=not (at.in_body or at.was_split))
                at.recorder.doing = f"{phase}.after_{name.removeprefix(f'{phase}.')}"
        return result

    def call_pass(self, call: PassCall) -> Any:
        """Make a stage of a manager's pass, inside a custom pass or the user's own backend."""
        at, subject = self._at, call.subject
        module = subject.owning_module if isinstance(subject, Graph) else subject
        if at is None or at.in_listed or call.is_manager or not isinstance(module, GraphModule):
            return call.run()
        recorder = at.recorder
        if at.phase is None and at.observer is None:
            recorder.follow_tracing(module)
        if (path := recorder.holds(module)) is None:
            return call.run()
        outer = recorder.doing
        name = f"{outer.partition('.')[0]}.{call.name}" if at.observer else call.name
        recorder.mark(outer)
        recorder.doing, at.in_listed = f"{name}@{path}" if path else name, True
        try:
            with announced(Site("pass", name)):
                result = call.run()
        finally:
            at.in_listed = False
        made = unwrap_result(result).made
        if isinstance(made, GraphModule) and made is not module and not (path or at.observer):
            recorder.move_to(made, name)
        else:
            recorder.mark(recorder.doing, even_if_idle=not path)
        recorder.credit(name, call.function)
        recorder.doing, at.was_split = outer, True
        return result

    def _apply_pattern(self, run: _Original, entry: Any, match: Any, graph: Any, node: Any) -> None:
        if self._at is None or self._at.recorder.holds(graph.owning_module) is None:
            return run(entry, match, graph, node)
        recorder, before = self._at.recorder, set(graph.nodes)
        touched = [each.name for each in (*match.nodes, *node.users)]
        run(entry, match, graph, node)
        made = [each.name for each in graph.nodes if each not in before]
        recorder.matches.append((len(recorder.frames), pattern_name(entry), made or touched))
        return None

    def _lower_pattern(self, run: _Original, entry: Any, match: Any, graph: Any, node: Any) -> None:
        with _torch.modes_off():
            replaced = overrides.replaced_nodes(match) if self._at else None
        users = list(node.users)
        self._apply_pattern(run, entry, match, graph, node)
        for new in users[0].all_input_nodes if users else ():
            if replaced and any(bound is match for bound in getattr(new.target, "args", ())):
                self.stand_ins[new.target] = overrides.stand_in(new.target, replaced)
