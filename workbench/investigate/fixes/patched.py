"""A pass and its patch as one pass."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from workbench.graph.modules import graph_modules
from workbench.investigate.fixes.observers import drop_observers, is_annotated
from workbench.investigate.fixes.surgery import Patch, nodes_named
from workbench.recording.passes.conventions import Pass
from workbench.recording.passes.returned import unwrap_result
from workbench.recording.unlift import unlifted

_PARAMETERS = {"module": "gm", "graph": "graph", "program": "ep", None: "subject"}


class _HiddenOperator:
    """A stand-in for an operator, so that no pattern matches its node."""

    def __init__(self, target: Any) -> None:
        self.target, self.__name__ = target, "hidden"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)


class PatchedPass:
    """A pass with patches. It keeps the name and convention, and works outside the workbench.

    The pass does not get to see the `hidden` nodes, and the `patches` are applied to its result.
    """

    def __init__(
        self,
        source: Pass,
        patches: Sequence[Patch],
        hidden: Sequence[str],
        program: ExportedProgram | None,
        description: str,
        code: str = "",
    ) -> None:
        self.description, self.code = description, code  # The patch, in words and as a diff.
        self.source, self.patches, self.hidden = source, tuple(patches), tuple(hidden)
        # A pass that holds a program is given the working copy in its place.
        self.program = program if source.needs_program else None
        self.__name__ = source.name
        kind = inspect.Parameter.POSITIONAL_ONLY
        self.__signature__ = inspect.Signature([inspect.Parameter(_PARAMETERS[source.form], kind)])

    def __repr__(self) -> str:
        return f"<{self.__name__}, patched>"

    def __call__(self, subject: Any) -> Any:
        hidden = nodes_named(_module_of(subject), self.hidden)
        observed = list(filter(is_annotated, hidden))  # Quantization goes by their observers.
        drop_observers(_module_of(subject), observed)
        for node in set(hidden).difference(observed):
            node.target = _HiddenOperator(node.target)
        result = _result_of(self.source(subject, self.program), subject)
        for _, graph_module in graph_modules(_module_of(result)):
            for node in graph_module.graph.nodes:
                if isinstance(node.target, _HiddenOperator):
                    node.target = node.target.target
        if isinstance(result, ExportedProgram) and self.patches:
            result = unlifted(result)  # Sites are named as in this form.
        for patch in self.patches:
            patch(_module_of(result))
        for _, graph_module in graph_modules(_module_of(result)):
            graph_module.recompile()
        return result


def _module_of(subject: Any) -> GraphModule:
    if isinstance(subject, Graph):
        assert subject.owning_module is not None
        return subject.owning_module
    return subject.graph_module if isinstance(subject, ExportedProgram) else subject


def _result_of(returned: Any, subject: Any) -> Any:
    returned = unwrap_result(returned).made
    if isinstance(returned, Graph) and returned is not _module_of(subject).graph:
        _module_of(subject).graph = returned
        return _module_of(subject)
    is_new = isinstance(returned, (GraphModule, ExportedProgram))
    return returned if is_new and returned is not _module_of(subject) else subject
