"""The live graph that passes edit, one after another, as they would in a plain loop."""

from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench.graph import codegen
from workbench.graph.modules import copy_module, graph_modules
from workbench.graph.program import Program
from workbench.graph.snapshot import CopyOnWriteWeights, copy_exported
from workbench.tensors.storage import Copier

Subject = GraphModule | ExportedProgram


def module_of(subject: Subject) -> GraphModule:
    return subject.graph_module if isinstance(subject, ExportedProgram) else subject


@dataclass(frozen=True)
class WorkingCopy:
    """A module or program that equals a snapshot, with copy-on-write weights."""

    subject: Subject
    program: Program
    lend: Copier

    @classmethod
    def of(cls, program: Program, as_program: bool, live: Subject | None = None) -> "WorkingCopy":
        """A `live` result keeps its nodes. Its weights may be the user's, so it gets ours."""
        lend, into = Copier(), None if live is None else module_of(live)
        subject: Subject
        if as_program and program.exported is not None:
            subject = copy_exported(program.exported, lend, into)
            if live is not None:
                vars(live).update(vars(subject))
        else:
            subject = copy_module(program.module, lend, into)
        return cls(subject if live is None else live, program, lend)

    @property
    def is_program(self) -> bool:
        return isinstance(self.subject, ExportedProgram)

    @property
    def _snapshot(self) -> GraphModule:
        if self.is_program:
            return module_of(self.program.exported or self.subject)
        return self.program.module

    def is_intact(self) -> bool:
        """Whether it still equals its snapshot. Whoever holds one of its nodes can edit it."""
        weights = CopyOnWriteWeights(self.program, self.lend)
        return weights.is_untouched(module_of(self.subject), self._snapshot)

    def ready(self) -> CopyOnWriteWeights:
        """Bring the generated code up to date, since a pass need not call `recompile`."""
        snapshots = dict(graph_modules(self._snapshot))
        for path, module in graph_modules(module_of(self.subject)):
            codegen.copy_code(module, snapshots[path])
        if not self.is_program:
            codegen.defer_recompiles(module_of(self.subject))
        return CopyOnWriteWeights(self.program, self.lend)
