"""`load`: from a file to a lowering or a recording. Nothing runs until a value is asked for."""

import os
from collections.abc import Iterable
from types import ModuleType

from workbench.api.annotations import Device
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import RankLowerings, Recording
from workbench.execution.cache import parse_budget
from workbench.files import reader
from workbench.files.trust import Trust


def load(
    path: str | os.PathLike[str],
    *,
    device: Device | None = None,
    memory_budget: int | str | None = None,
    imports: Iterable[str | ModuleType] = (),
) -> Lowering | Recording:
    """Open a file that `save` wrote, as the `Lowering` or `Recording` that it was.

    The findings are the saved ones. Values are computed again when they are read.

    Args:
        path: The `.wb` file. No code in it is run, and no module that it names is imported.
        device: Where stages run. By default as when they were saved, or else on the CPU.
        memory_budget: Bytes of activations to keep, or text such as "2GB", as in `debug`.
        imports: Modules, or their names, whose custom operators the file's graphs may run.
            Those of torch and ExecuTorch need no mention.
    """
    parts = reader.read(path, Trust.of(imports), device, parse_budget(memory_budget))
    if parts.kind == "lowering":
        return Lowering._from_parts(parts.lowerings[0])
    return (RankLowerings if parts.kind == "ranks" else Recording)._from_parts(parts)
