"""Applying one pass to a copy of a program."""

import inspect
import time
import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from workbench import _torch
from workbench.errors import WorkbenchError
from workbench.execution.hazards import Site, guarded
from workbench.execution.randomness import seeded
from workbench.graph import codegen
from workbench.graph.inputs import Inputs
from workbench.graph.limits import require_few_nodes
from workbench.graph.lineage import Evidence
from workbench.graph.modules import copy_module
from workbench.graph.program import Program
from workbench.graph.snapshot import Loan, copy_exported, snapshot
from workbench.recording.passes.conventions import Form, Pass
from workbench.recording.passes.lift import follow_renaming, to_exported
from workbench.recording.watcher import Watcher, remove_stamps
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors

_TYPES: dict[Form, type] = {"program": ExportedProgram, "graph": Graph}
_ATEN_DIALECTS = ("ATEN", "TRAINING")


@dataclass
class Application:
    """What came of a pass. Without a program, `error` says why."""

    program: Program | None = None
    evidence: dict[str, Evidence] = field(default_factory=dict)
    error: BaseException | None = None
    called: bool = True  # False if the graph could not be put in the form that the pass wants.
    usable: bool = True  # False if it returned an ExportedProgram that has no module form.
    modified: bool | None = None  # What the pass itself reported.
    seconds: float = 0.0


@dataclass
class Spare:
    """The copy that the last pass worked on, which saves making one for the next."""

    program: Program | None = None
    module: GraphModule | None = None
    lend: Copier | None = None


def apply_pass(
    step: Pass, program: Program, inputs: Inputs, spare: Spare | None = None
) -> Application:
    """A pass whose signature is silent gets a module, unless it then asks for what that lacks."""
    first = _apply(step, step.form or "module", program, inputs, spare or Spare())
    error = first.error
    if step.form is None and isinstance(error, AttributeError) and error.name:
        for form, kind in _TYPES.items():
            if isinstance(error.obj, GraphModule) and hasattr(kind, error.name):
                return _apply(step, form, program, inputs, Spare())
    return first


def _lend(as_program: bool, program: Program, spare: Spare) -> tuple[Any, Loan]:
    is_ready = spare.program is program and not as_program
    loan, module = Loan(program, spare.lend if is_ready else None), spare.module
    spare.program = spare.module = spare.lend = None
    if as_program and program.exported is not None:
        return copy_exported(program.exported, loan.lend), loan
    if not is_ready or module is None:
        module = copy_module(program.module, loan.lend)
    codegen.copy_code(module, program.module)
    codegen.defer_recompiles(module)
    return module, loan


def _apply(step: Pass, form: Form, program: Program, inputs: Inputs, spare: Spare) -> Application:
    # A dialect's passes all work on the program's own graph, and only that keeps the dialect.
    in_dialect = program.exported is not None and program.exported.dialect not in _ATEN_DIALECTS
    as_program = form == "program" or in_dialect or step.needs_program
    held, loan = _lend(as_program, program, spare)
    with seeded():
        if as_program and isinstance(held, GraphModule):
            try:
                held = _lifted(held, map_tensors(loan.lend, inputs.values))
            except Exception as error:
                return Application(error=error, called=False)
            watcher = Watcher(held.graph_module, restamp=False)
        else:
            watcher = Watcher(_graph_module(held))
        started = time.perf_counter()
        try:
            given = held if form == "program" else _graph_module(held)
            subject = held.graph if form == "graph" else given
            call = partial(step, subject, held) if as_program else partial(step, subject)
            site = Site("whole" if step.is_builtin else "pass", step.name)
            returned = guarded(site, (), call)
        except (Exception, SystemExit) as error:
            return Application(error=error, seconds=time.perf_counter() - started)
        seconds = time.perf_counter() - started
    result, modified = _unwrap(returned, given, step, form)
    if given is not held and isinstance(result, GraphModule):
        # A graph that the pass reports as not modified is dropped, as the program's manager would.
        result = _torch.with_graph_module(held, given if modified is False else result)
    require_few_nodes(len(_graph_module(result).graph.nodes), f"the graph from `{step.name}`")
    application = Application(modified=modified, seconds=seconds)
    application.evidence = watcher.finish(_graph_module(result))
    remove_stamps(_graph_module(result))
    if isinstance(result, GraphModule):
        idle = loan.is_untouched(result, program.module)
        application.program = program if idle else snapshot(result, loan.take_back)
        if (
            result is held
            and loan.can_go_on()
            and len(result.graph.nodes) == len(application.program.nodes)
        ):
            spare.program, spare.module, spare.lend = application.program, held, loan.lend
        return application
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if given is not held:
                follow_renaming(result)
            module = _torch.unlift(result)
        application.program = snapshot(module, loan.take_back, result)
    except Exception as error:
        application.program = snapshot(result.graph_module, loan.take_back)
        application.error, application.usable = error, False
    return application


def _lifted(module: GraphModule, values: tuple[Any, ...]) -> ExportedProgram:
    Watcher(module).finish(module)  # Only the stamps are wanted: they outlast the conversion.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return to_exported(module, values)


def _graph_module(held: GraphModule | ExportedProgram) -> GraphModule:
    return held.graph_module if isinstance(held, ExportedProgram) else held


def _unwrap(returned: Any, held: Any, step: Pass, form: Form) -> tuple[Any, bool | None]:
    """The module or program that a pass means, and whether it says that it changed anything."""
    modified = getattr(returned, "modified", None)
    if not isinstance(returned, (GraphModule, ExportedProgram)):
        for name in ("exported_program", "graph_module"):
            if hasattr(returned, name):
                returned = getattr(returned, name)
                returned = returned() if inspect.ismethod(returned) else returned
                break
    if returned is _graph_module(held) or returned is held.graph:
        return held, modified
    if isinstance(returned, (GraphModule, ExportedProgram)):
        return returned, modified
    if isinstance(returned, Graph) and isinstance(held, GraphModule):
        _torch.adopt_graph(held, returned)
        return held, modified
    if isinstance(returned, bool) or (form == "graph" and isinstance(returned, int)):
        return held, bool(returned)
    if returned is None or codegen.is_code(returned):
        return held, modified
    raise WorkbenchError(
        f"`{step.name}` returned a {type(returned).__name__}, which is not a graph",
        "return the GraphModule, an ExportedProgram, a PassResult, or None after editing in place",
    )
