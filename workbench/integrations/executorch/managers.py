"""`debug` for managers that build their own passes: they are run as they are, and watched."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch.export import ExportedProgram

from workbench.api.objects.lowering import Lowering
from workbench.api.options import Options
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.conditions import working_conditions
from workbench.integrations.executorch.dialect import Edge
from workbench.recording.capture.source import resolve_arguments, resolve_model
from workbench.watching.watch import Watch

_Runner = Callable[[ExportedProgram], Any]


def _runner_of(passes: Any) -> _Runner | None:
    """For Arm's, Qualcomm's and Cortex-M's managers, the call by which their backends run them."""
    is_one = isinstance(passes, (list, tuple)) and len(passes) == 1
    given = passes[0] if is_one else passes

    def manager(**attributes: Any) -> Any:
        own = copy.copy(given)
        vars(own).update({"passes": list(given.passes), **attributes})
        return own

    if isinstance(given, type) or not hasattr(given, "passes"):
        return None
    if hasattr(given, "transform_to_backend_pipeline"):
        return lambda ep: manager().transform_to_backend_pipeline(ep, ep.graph_module)
    if hasattr(given, "transform_for_preprocess_pipeline"):
        return lambda ep: manager().transform_for_preprocess_pipeline(ep)
    if hasattr(given, "transform") and hasattr(given, "target_config"):
        return lambda ep: manager(exported_program=ep).transform()
    return None


def debug_manager(given: Mapping[str, Any]) -> Lowering | None:
    """`given` has the arguments of `debug`. None if its passes are no such manager."""
    run = _runner_of(given["passes"])
    if run is None:
        return None
    source = resolve_model(given["model"])
    if not isinstance(source, ExportedProgram):
        raise WorkbenchError(
            "this manager builds its passes from an edge program",
            "pass to_edge(torch.export.export(model, args)), or lower inside `with wb.watch():`",
        )
    for name in ("calls", "dynamic_shapes", "decompose", "settings"):
        if given.get(name):
            raise WorkbenchError(f"this manager runs itself, and takes no `{name}`", "leave it out")
    program = copy.deepcopy(source)
    program.example_inputs = resolve_arguments(source, given["args"], given["kwargs"])
    watch = Watch(Options.parse(given), is_private=True)
    with working_conditions(), watch.hooked():
        history = watch.exports.history_of(program)
        assert history is not None
        history.dialect = Edge()
        try:
            run(program)
        except Exception as error:
            raise_if_ours(error)
            if not history.has_failed:
                raise WorkbenchError(
                    f"outside any pass, the manager raises {summarize(error)}",
                    "give it the kind of program that its backend would",
                ) from error
    return watch.judged()[0]
