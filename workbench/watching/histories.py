"""The histories of a watch, and where each live graph stands in them."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from workbench import _torch
from workbench._torch import pytree
from workbench.execution.scenario import current_autocast
from workbench.recording.hooks.copies import Copies, has_own_data
from workbench.recording.hooks.exported_recorder import ExportedRecorder
from workbench.results.reasons import Reason
from workbench.tensors.values import map_tensors, tensors_in
from workbench.watching.activity import Activity
from workbench.watching.compiled_model import Arguments, CompiledModel, are_same
from workbench.watching.copied_graphs import calls_of, has_weights_of, origin_of, takes
from workbench.watching.export_history import Example, ExportHistory

_REMEDY = "outside any pass that is watched; call the code that edits it through wb.follow"


@dataclass(frozen=True)
class Place:
    """Where a graph stands in a history."""

    history: ExportHistory
    count: int  # Of the frames up to it.
    program: ExportedProgram | None
    calls: Hashable  # What the graph was then.
    name: str = ""  # The stage that it makes if it is used, and proves to differ from its frame.
    is_scratch: bool = False  # A copy that a pass has made for itself, and may edit.


class Histories:
    """Every history of one watch. It knows a graph by its `Graph` object."""

    def __init__(self, copies: Copies, activity: Activity) -> None:
        self._copies, self._activity = copies, activity
        self.all: list[ExportHistory] = []
        self.places = weakref.WeakKeyDictionary[Graph, Place]()
        self.examples = weakref.WeakKeyDictionary[Graph, Example]()  # For those without a place.
        self.preparers: list[Callable[[GraphModule, ExportedRecorder], None]] = []
        self._by_calls: dict[int, tuple[ExportHistory, int]] = {}  # By the hash of `calls_of`.
        # By graph, the stage after which it changed unseen. An entry outlives its graph.
        self._edited: dict[weakref.ref[Graph], str] = {}
        self._rebuilt: list[str] = []  # The stages after which a graph was made anew unseen.

    def example_of(self, arguments: Any) -> Example:
        values, spec = pytree.tree_flatten(arguments)
        if not all(map(has_own_data, tensors_in(values))):
            return Example(None)
        return Example(
            tuple(map_tensors(self._copies.copier(), tuple(values))),
            current_autocast(),
            _torch.current_precision(),
            spec=spec,
        )

    # Places

    def put(self, graph: Graph, place: Place, **changes: Any) -> None:
        """Give a graph, as it is now, this place."""
        calls = calls_of(graph)
        self.places[graph] = replace(place, calls=calls, is_scratch=False, **changes)
        self._by_calls[hash(calls)] = place.history, place.count
        self._edited.pop(weakref.ref(graph), None)

    def settle(self, history: ExportHistory) -> None:
        """Put a history's present graph at its end."""
        recorder = history.recorder
        recorder.close()
        self.put(recorder.root.graph, Place(history, len(recorder.frames), recorder.program, None))

    def place_of(self, subject: Any) -> Place | None:
        """The place of a graph. One that no hook has seen gets that of its original."""
        module = module_of(subject)
        if module is None:
            return None
        graph = module.graph
        if not (graph in self.places or graph in self.examples or self._activity.is_busy):
            history, count = self._by_calls.get(hash(calls_of(graph)), (None, 0))
            if history and self._is_copy(_program_of(subject) or module, history, count):
                self.put(graph, Place(history, count, _program_of(subject), None))
        return self.places.get(graph)

    def _is_copy(self, subject: Any, history: ExportHistory, count: int) -> bool:
        values, module = history.example.values, module_of(subject)
        assert module is not None
        if values is None or not takes(module, values, at_end=subject is not module):
            return False
        own = getattr(subject, "example_inputs", None)
        own_values = self.example_of(own).values if own else None
        is_same_call = own_values is None or are_same(own_values, values)
        return is_same_call and has_weights_of(subject, history.recorder.frames[count - 1].module)

    def history_at(self, subject: Any) -> ExportHistory | None:
        module = module_of(subject)
        place = None if module is None else self.places.get(module.graph)
        return place.history if place else None

    def continue_with(self, history: ExportHistory, subject: Any) -> None:
        """Take an unknown graph for the next of a history. If it differs, that makes a stage."""
        module = module_of(subject)
        if module is not None and module.graph not in self.places:
            count = len(history.recorder.frames)
            self.put(module.graph, Place(history, count, _program_of(subject), None))

    def forget(self, module: GraphModule) -> None:
        """Drop the place of a graph that becomes another model on purpose. It keeps its inputs."""
        self._edited.pop(weakref.ref(module.graph), None)
        if place := self.places.pop(module.graph, None):
            place.history.is_taken_over = True
            self.examples[module.graph] = place.history.example
        if known := self.examples.get(module.graph):
            self.examples[module.graph] = replace(known, eager=None)

    # Edits outside any pass

    def look_at(self, graph: Graph) -> None:
        """Note a graph that has changed outside any pass. Handing it to one makes that a stage."""
        place = self.places.get(graph)
        if place is None or place.is_scratch or place.history.last:
            return
        if place.calls != calls_of(graph):
            self._edited[weakref.ref(graph)] = place.history.recorder.frames[place.count - 1].name

    def close(self) -> None:
        for graph in list(self.places):
            self.look_at(graph)
        self.places.clear()

    def gaps(self) -> Iterator[Reason]:
        for name in (*self._edited.values(), *self._rebuilt):
            yield Reason("unseen", f"a graph was edited after `{name}`, {_REMEDY}")

    # Histories

    def follow(self, subject: Any, arguments: Arguments | None, name: str) -> ExportHistory | None:
        """The history of a graph. Other inputs than it had so far make a new one."""
        module = module_of(subject)
        assert module is not None
        known = self.examples.get(module.graph)
        given = None if arguments is None else self.example_of(arguments)
        is_new = self.place_of(subject) is None and (known is None or known.is_helper)
        if is_new and not (given is None and isinstance(subject, ExportedProgram)):
            return self.history_of(subject, example=given or Example(None))
        history = self.history_of(subject, name)
        if history is None or given is None or given.values is None:
            return history
        if history.example.values is None:
            history.example, history.awaits_call = given, False
        elif not are_same(given.values, history.example.values):
            history.is_taken_over = True
            return self.history_of(subject, example=given)
        return history

    def history_of(
        self, subject: Any, name: str = "", example: Example | None = None
    ) -> ExportHistory | None:
        """The history that ends with this graph. With `example`, a new one in any case."""
        program = subject if isinstance(subject, ExportedProgram) else None
        module = module_of(subject)
        if module is None:
            return None
        place = None if example else self.place_of(subject)
        if place is None:
            return self._new_history(module, program, example)
        history = place.history
        if place.count < len(history.recorder.frames) or history.last is not None:
            history = history.forked(place.count, module)
            self.all.append(history)
        recorder = history.recorder
        if place.program is None and program is None:
            recorder.holds_weights()
        recorder.adopt(module, filter(None, [program, place.program]))
        recorder.rebased(module, place.name or f"before_{name}")
        self.settle(history)
        return history

    def _new_history(
        self, module: GraphModule, program: ExportedProgram | None, example: Example | None
    ) -> ExportHistory | None:
        example = example or self.examples.get(module.graph)
        if example.is_helper if example else self._activity.makes_helpers:
            return None
        program = program or _torch.program_holding(module)
        if example is None and program is not None and program.example_inputs:
            example = self.example_of(program.example_inputs)
        history = ExportHistory(ExportedRecorder(module, program), example or Example(None))
        history.recorder.prepare = self._prepare
        first = history.recorder.last.module
        if program is not None:  # As its module form has them.
            vars(first)["range_constraints"] = program.range_constraints
        if history.example.values is None and not self._activity.is_in_partition:
            history.awaits_call = True
            if origin := origin_of(first, self.all):
                history.example, history.awaits_call = replace(origin.example, eager=None), False
                origin.is_taken_over = True
                self._rebuilt.append(origin.recorder.last.name)
        self.all.append(history)
        self.settle(history)
        return history

    def _prepare(self, module: GraphModule, recorder: ExportedRecorder) -> None:
        for prepare in self.preparers:
            prepare(module, recorder)

    def advance(self, history: ExportHistory, subject: Any, name: str) -> None:
        """Add a stage whose pass has made a new graph or program."""
        module, recorder, given = module_of(subject), history.recorder, history.recorder.root.graph
        assert module is not None
        if isinstance(subject, ExportedProgram):
            recorder.adopt(module, [subject])
        recorder.move_to(module, name)
        self.settle(history)
        self.left_by(name, given, history)

    def left_by(self, name: str, graph: Graph, history: ExportHistory) -> None:
        """Note that a pass has also edited the graph it was given. If used, that is a stage."""
        place = self.places.get(graph)
        if place and graph is not history.recorder.root.graph and place.calls != calls_of(graph):
            self.put(graph, place, name=name)

    def start_anew(self, history: ExportHistory, values: tuple[Any, ...]) -> ExportHistory:
        """Make the last frame of a history the first of another, which has these inputs."""
        later, frame = self.branch(history), history.recorder.frames.pop()
        later.recorder.frames = [replace(frame, name="trace", evidence={}, function=None)]
        later.example = replace(history.example, values=values, eager=None)
        text = f"`{frame.name}` changes what the graph takes or returns, so it was not checked"
        history.unfinished = Reason("untried", text)
        history.is_taken_over = later.is_taken_over = True
        return later

    def branch(self, history: ExportHistory) -> ExportHistory:
        """A fork at the end of a history, for a compiler that works on a copy of the graph."""
        recorder = history.recorder
        self.all.append(history.forked(len(recorder.frames), recorder.root))
        return self.all[-1]

    def end(self, history: ExportHistory, model: CompiledModel) -> ExportHistory:
        """End a history with compiled code, and return it. One that has ended is forked first."""
        graph = history.recorder.root.graph
        self.look_at(graph)
        if (name := self._edited.pop(weakref.ref(graph), None)) and not model.remark:
            model.remark = f"this includes edits of the graph after `{name}`, outside any pass"
        history = history if history.last is None else self.branch(history)
        history.last = model
        return history


def module_of(subject: Any) -> GraphModule | None:
    if isinstance(subject, ExportedProgram):
        return subject.graph_module
    return subject.owning_module if isinstance(subject, Graph) else subject


def _program_of(subject: Any) -> ExportedProgram | None:
    """The program that is this graph, or that holds it."""
    if isinstance(subject, ExportedProgram):
        return subject
    module = module_of(subject)
    return None if module is None else _torch.program_holding(module)
