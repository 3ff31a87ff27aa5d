"""Reading what a pass returned."""

import inspect
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule


class Returned(NamedTuple):
    """What a pass returned, less its wrapping."""

    made: GraphModule | ExportedProgram | Graph | None  # None if it holds no graph.
    modified: bool | None  # None if the pass does not say.


def unwrap_result(returned: Any) -> Returned:
    """Look inside a `PassResult` or a manager of programs. It changes nothing."""
    modified = returned if isinstance(returned, bool) else getattr(returned, "modified", None)
    for name in ("exported_program", "graph_module"):
        if not isinstance(returned, (GraphModule, ExportedProgram)) and hasattr(returned, name):
            inner = getattr(returned, name)
            returned = inner() if inspect.ismethod(inner) else inner
    is_graph = isinstance(returned, (GraphModule, ExportedProgram, Graph))
    return Returned(returned if is_graph else None, modified)
