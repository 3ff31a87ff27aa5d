"""Bringing a lowering over from one of the workbench's own child processes, by way of a file."""

import tempfile
from pathlib import Path

from workbench.api.objects.lowering import Lowering
from workbench.files import reader
from workbench.files.trust import Trust


def from_child(path: Path) -> Lowering:
    """Load what a child saved. It is the user's own program, so all its operators may run."""
    [parts] = reader.read(path, Trust(is_own_file=True)).lowerings
    return Lowering._from_parts(parts)


def in_this_process(lowering: Lowering) -> Lowering:
    """The lowering itself, or for an isolated one a copy whose graphs are in this process."""
    if issubclass(type(lowering), Lowering):  # A proxy only claims to be one.
        return lowering
    with tempfile.TemporaryDirectory() as folder:
        return from_child(lowering.save(Path(folder, "isolated.wb")))
