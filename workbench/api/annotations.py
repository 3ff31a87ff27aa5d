"""The types in public signatures. Each is a named alias, so that `help` shows its short name."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.export import ExportedProgram
from typing_extensions import TypeAliasType

from workbench.recording.capture.sequence import Call


class ProgramManager(Protocol):
    """What holds a program, as ExecuTorch's `EdgeProgramManager` does."""

    def exported_program(self) -> ExportedProgram: ...


Model = TypeAliasType(
    "Model", Callable[..., object] | ExportedProgram | ProgramManager | str | os.PathLike[str]
)
Args = TypeAliasType("Args", tuple[object, ...] | Tensor)
Kwargs = TypeAliasType("Kwargs", Mapping[str, object])
Calls = TypeAliasType("Calls", Iterable[Args | Call] | Callable[..., object])
Probes = TypeAliasType("Probes", bool | int | Sequence[Args | Call])
DynamicShapes = TypeAliasType("DynamicShapes", Mapping[str, object] | Sequence[object])
Device = TypeAliasType("Device", torch.device | str)
Decompositions = TypeAliasType(
    "Decompositions", Mapping[Callable[..., object], Callable[..., object]]
)
Checks = TypeAliasType("Checks", Callable[..., object] | Iterable[Callable[..., object]])
