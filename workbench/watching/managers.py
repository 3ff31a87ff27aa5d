"""`debug` for managers that build their own passes: they are run as they are, and watched."""

import copy
from collections.abc import Callable, Mapping

from torch.export import ExportedProgram

from workbench.api.objects.lowering import Lowering
from workbench.api.options import Options
from workbench.api.registry import Integration
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.conditions import working_conditions
from workbench.recording.capture.source import resolve_arguments, resolve_model
from workbench.watching.hooks import rules_of
from workbench.watching.watch import Watch


def debug_watched(
    integration: Integration, run: Callable[[ExportedProgram], object], given: Mapping[str, object]
) -> Lowering:
    """The lowering that `run` makes of a copy of the model. `given` is what `debug` was given."""
    source = resolve_model(given["model"])
    if not isinstance(source, ExportedProgram):
        raise WorkbenchError(
            "this manager builds its passes from a program in its compiler's dialect",
            "pass that, such as to_edge(torch.export.export(model, args)), "
            "or lower inside `with wb.watch():`",
        )
    for name in ("calls", "dynamic_shapes", "decompose", "settings"):
        if given.get(name):
            raise WorkbenchError(f"this manager runs itself, and takes no `{name}`", "leave it out")
    program = copy.deepcopy(source)
    program.example_inputs = resolve_arguments(source, given["args"], given["kwargs"])
    watch = Watch(Options.parse(given), is_private=True)
    with working_conditions(), watch.hooked():
        history = watch.exports.histories.history_of(program)
        assert history is not None
        history.rules = rules_of(integration)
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
