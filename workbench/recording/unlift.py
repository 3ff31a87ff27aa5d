"""An ExportedProgram as a module, without the work that nothing will read."""

import threading
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench import _torch
from workbench.graph import codegen
from workbench.recording.intercept import intercepted

_LOCK = threading.RLock()


def unlifted(program: ExportedProgram) -> GraphModule:
    """`program.module()`, less generating code three times and copying each node's provenance."""
    thread = threading.get_ident()

    def later(recompile: Callable[[GraphModule], Any], module: GraphModule) -> Any:
        if threading.get_ident() != thread:
            return recompile(module)
        _torch.note_call_specs(module)
        return codegen.defer(module, recompile=recompile)

    with _LOCK, intercepted(GraphModule.recompile, later), _torch.provenance_shared():
        return _torch.unlift(program)
