"""Calling passes, and taking a snapshot after each."""

import contextlib
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.errors import Raised, WorkbenchError, raise_if_ours, summarize
from workbench.execution.hazards import OutOfMemory, Site, guarded, memory_reason
from workbench.execution.randomness import RandomState
from workbench.execution.scenario import Scenario
from workbench.graph import codegen
from workbench.graph.limits import require_few_nodes
from workbench.graph.program import Program
from workbench.graph.sharing import share_unchanged
from workbench.graph.snapshot import CopyOnWriteWeights, snapshot
from workbench.recording.edits.edit_log import edits_logged
from workbench.recording.edits.observer import PassObserver, remove_stamps
from workbench.recording.passes.binding import referents
from workbench.recording.passes.conventions import Form, Pass
from workbench.recording.passes.lift import follow_renaming, to_exported
from workbench.recording.passes.returned import unwrap_result
from workbench.recording.passes.working_copy import Subject, WorkingCopy, module_of
from workbench.recording.step import Step, StepSource, last_usable, next_step, step_without_graph
from workbench.recording.tracebacks import pass_error
from workbench.recording.unlift import unlifted
from workbench.results.reasons import Reason
from workbench.tensors.values import map_tensors

_TYPES: dict[Form, type] = {"program": ExportedProgram, "graph": Graph}
_ATEN_DIALECTS = ("ATEN", "TRAINING")


class PassCaller:
    """The caller of one pipeline's passes. It hands each the very graph that the last one left."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = replace(scenario, device=scenario.home, rehearses=False)
        self._working: WorkingCopy | None = None

    def drop_if_disturbed(self) -> None:
        """Drop the working copy if user code has edited it since the last pass."""
        if self._working and not self._working.is_intact():
            self._working = None

    def has_lost_nodes_of(self, pass_: Pass, earlier: Sequence[Step]) -> bool:
        """Whether a pass holds nodes of a working copy that is gone, as after an undo."""
        if self._working and self._working.program is earlier[last_usable(earlier)].program:
            return False
        return any(isinstance(item, Node) for item in referents(pass_.function))

    def catch_up(self, earlier: Sequence[Step], sources: Sequence[StepSource]) -> None:
        """Call the passes again, so that the nodes which they note for later ones are live."""
        steps = list(earlier[:1])
        for source in sources:
            steps.append(source.record(source.name, steps, partial(self.call, source.name, steps)))
        program = earlier[last_usable(earlier)].program
        if self._working and self._working.program.same_graph(program):
            self._working = WorkingCopy.of(program, self._working.is_program, self._working.subject)

    def call(self, name: str, earlier: Sequence[Step], pass_: Pass) -> Step:
        """Apply a pass. If its signature does not say what it takes, a module is tried first."""
        scenario = replace(self._scenario, random_start=earlier[-1].random_state)
        with scenario.entered(scenario.grad):
            try:
                step = self._call(name, earlier, pass_, pass_.form or "module")
            except (OutOfMemory, MemoryError, RuntimeError) as error:
                return step_without_graph(earlier, name, unchecked=(memory_reason(error),))
            return replace(step, random_state=RandomState.current([scenario.home]))

    def _lend(self, program: Program, as_program: bool) -> WorkingCopy:
        working, self._working = self._working, None
        wants_program = as_program and program.exported is not None
        if working and working.program is program and working.is_program == wants_program:
            return working
        return WorkingCopy.of(program, as_program)

    def _call(self, name: str, earlier: Sequence[Step], pass_: Pass, form: Form) -> Step:
        program = earlier[last_usable(earlier)].program
        # A dialect's passes all work on the program's own graph, and only that keeps the dialect.
        in_dialect = program.exported is not None and program.exported.dialect not in _ATEN_DIALECTS
        as_program = form == "program" or in_dialect or pass_.needs_program
        as_program = as_program or pass_.edits_a_program(earlier)
        working = self._lend(program, as_program)
        held: Any = working.subject
        weights = working.ready()
        if as_program and isinstance(held, GraphModule):
            try:
                held = _lifted(held, map_tensors(weights.lend, self._scenario.inputs.values))
            except Exception as error:  # Torch's, from exporting.
                raise_if_ours(error)
                text = f"the graph cannot be made into an ExportedProgram: {summarize(error)}"
                return step_without_graph(
                    earlier, name, unchecked=(Reason("not_convertible", text),)
                )
        observer = PassObserver(module_of(held), restamp=held is working.subject)
        given: Any = held if form == "program" else module_of(held)
        subject = held.graph if form == "graph" else given
        call = partial(pass_, subject, held, earlier) if as_program else partial(pass_, subject)
        known = [
            r for r in referents(pass_.function) if isinstance(r, (GraphModule, ExportedProgram))
        ]
        started = time.perf_counter()
        try:
            with contextlib.nullcontext() if pass_.policy.is_builtin else edits_logged():
                site = Site("whole" if pass_.policy.is_builtin else "pass", pass_.name)
                returned = guarded(site, (), call)
        except (Exception, SystemExit) as error:
            raise_if_ours(error)
            if other := _form_asked_for(error) if pass_.form is None and form == "module" else None:
                return self._call(name, earlier, pass_, other)
            failure = pass_error(error, earlier[-1].program, pass_.hint)
            seconds = time.perf_counter() - started
            return step_without_graph(
                earlier, name, policy=pass_.policy, error=failure, seconds=seconds
            )
        seconds = time.perf_counter() - started

        result, modified = _unwrap(returned, given, pass_, form)
        if given is not held and isinstance(result, GraphModule):
            # A graph that the pass reports as not modified is dropped, as its manager would.
            result = _torch.with_graph_module(held, given if modified is False else result)
        require_few_nodes(len(result.graph.nodes), f"the graph from `{pass_.name}`")
        evidence = observer.finish(module_of(result), pass_.name)
        remove_stamps(module_of(result))
        made, problem = _snapshot(result, program, weights, is_renamed=given is not held)
        if made is not program:
            share_unchanged(made, program)
        is_users_own = result is not held and any(result is item for item in known)
        if problem is None and not is_users_own:
            self._keep(result, made, working, weights)
        fields: dict[str, Any] = {"policy": pass_.policy, "reported_change": modified}
        fields |= {"seconds": seconds, "unchecked": _unrun_parts(returned)}
        return next_step(earlier, name, made, evidence, signature_error=problem, **fields)

    def _keep(
        self, result: Subject, made: Program, working: WorkingCopy, weights: CopyOnWriteWeights
    ) -> None:
        is_program = isinstance(result, ExportedProgram)
        if not is_program and len(result.graph.nodes) != len(made.nodes):
            return  # It has export's input checks, or two nodes of one name.
        if result is working.subject and not is_program and weights.can_go_on():
            self._working = replace(working, program=made)
        else:
            self._working = WorkingCopy.of(made, is_program, result)


def _form_asked_for(error: BaseException) -> Form | None:
    if not (isinstance(error, AttributeError) and isinstance(error.obj, GraphModule)):
        return None
    return next((form for form, kind in _TYPES.items() if hasattr(kind, error.name or "")), None)


def _snapshot(
    result: Subject, given: Program, weights: CopyOnWriteWeights, is_renamed: bool
) -> tuple[Program, Raised | None]:
    """A snapshot of a pass's result, and why it has no module form, if it has none."""
    if isinstance(result, GraphModule):
        idle = weights.is_untouched(result, given.module)
        return given if idle else snapshot(result, weights.take_back), None
    try:
        with warnings.catch_warnings(action="ignore"):
            if is_renamed:
                follow_renaming(result)
            module = unlifted(result)
    except Exception as error:
        raise_if_ours(error)
        return snapshot(result.graph_module, weights.take_back), Raised.of(error)
    return snapshot(module, weights.take_back, result), None


def _lifted(module: GraphModule, values: tuple[Any, ...]) -> ExportedProgram:
    PassObserver(module).finish(module)  # Only the stamps are wanted: they outlast the conversion.
    with warnings.catch_warnings(action="ignore"):
        return to_exported(module, values)


def _unrun_parts(returned: Any) -> tuple[Reason, ...]:
    """A gap for a result that may do more than hold a graph. A PassResult or manager does not."""
    holds_graph = unwrap_result(returned).made is not None
    is_plain = isinstance(returned, (GraphModule, ExportedProgram, Graph, tuple))
    if not holds_graph or is_plain or any(hasattr(returned, n) for n in ("modified", "transform")):
        return ()
    text = f"the pass returned a {type(returned).__name__}, of which only the graph inside was run"
    return (Reason("opaque", f"{text}; wb.backend checks the rest"),)


def _unwrap(returned: Any, held: Any, pass_: Pass, form: Form) -> tuple[Any, bool | None]:
    """The module or program that a pass means, and whether it says that it changed anything."""
    made, modified = unwrap_result(returned)
    if made is module_of(held) or made is held.graph:
        return held, modified
    if isinstance(made, (GraphModule, ExportedProgram)):
        return made, modified
    if isinstance(made, Graph) and isinstance(held, GraphModule):
        if _torch.call_specs(made) is None:  # The way to call it belongs to the module.
            made.set_codegen(_torch.codegen_of(held.graph))
        _torch.adopt_graph(held, made)
        return held, modified
    if isinstance(returned, int) and (form == "graph" or pass_.counts):
        return held, bool(returned)
    if returned is None or codegen.is_code(returned) or (made is None and modified is not None):
        return held, modified
    raise WorkbenchError(
        f"`{pass_.name}` returned a {type(returned).__name__}, which is not a graph",
        "return the GraphModule, an ExportedProgram, a PassResult, or None after editing in place",
    )
