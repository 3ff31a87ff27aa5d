"""Making a stage of each call of a pass on an exported or traced graph."""

from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench.execution.hazards import Site
from workbench.recording.hooks.pass_calls import PassCall
from workbench.recording.intercept import announced
from workbench.recording.passes.binding import referents
from workbench.recording.passes.returned import unwrap_result
from workbench.watching.activity import Activity, RunningPass
from workbench.watching.histories import Histories, module_of


def call_pass(activity: Activity, histories: Histories, call: PassCall) -> Any:
    """Call a pass and record its stage. A nested pass gets one only as part of a manager."""
    if not activity.is_on:
        return call.run()
    outer = activity.passes[-1] if activity.passes else None
    if outer and outer.name == "<lambda>":
        outer.name = call.name
    is_stage = outer is None
    if outer and outer.history:
        is_same = module_of(call.subject) is outer.history.recorder.root
        if is_stage := outer.is_manager or (call.is_manager and is_same):
            outer.history.recorder.close()
    history = histories.history_of(call.subject, call.name) if is_stage else None
    with activity.inside(running := RunningPass(call.name, history, call.is_manager)):
        if history is None:
            return call.run()
        history.recorder.open()
        try:
            with announced(Site("pass", call.name)):
                result = call.run()
        except Exception as error:
            history.fail(running.name, error)
            raise
        else:
            _finish(histories, running, call, result)
            return result
        finally:
            history.recorder.close()
            if outer:
                outer.was_split = True


def _finish(histories: Histories, running: RunningPass, call: PassCall, result: Any) -> None:
    made, modified = unwrap_result(result)
    made = made if isinstance(made, (ExportedProgram, GraphModule)) else call.subject
    module, history, name = module_of(made), running.history, running.name
    assert history is not None and module is not None
    if running.was_split and module.graph in histories.places:
        histories.history_of(made, f"the end of {name}")
        return
    recorder, given = history.recorder, history.recorder.root.graph
    # Some managers drop a new graph that is reported as not modified.
    is_dropped = modified is False and module is not recorder.root
    held = [each for each in referents(call.function) if isinstance(each, ExportedProgram)]
    programs = [made, *held] if isinstance(made, ExportedProgram) else held
    if recorder.program is not None or isinstance(made, ExportedProgram):
        recorder.adopt(recorder.root if is_dropped else module, programs)
    if is_dropped or module.graph is given:
        recorder.root = recorder.root if is_dropped else module
        recorder.mark(name, even_if_idle=not running.was_split)
    else:
        recorder.move_to(module, name)
    recorder.credit(name, call.function)
    if history.example.values is not None and recorder.last.function is call.function:
        inputs = history.rules.dialect.inputs_after(call.function, list(history.example.values))
        if inputs is not None:
            history = histories.start_anew(history, tuple(inputs))
    histories.settle(history)
    histories.left_by(name, given, history)
    if is_dropped:
        histories.put(module.graph, histories.places[recorder.root.graph], name=name)
