"""The built-in pass that lowers a graph to core ATen."""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench import _torch
from workbench.errors import WorkbenchError, deliberate, raise_if_ours
from workbench.graph.inputs import Inputs, call_arguments
from workbench.operator_facts import declared_writes, undeclared_writes
from workbench.recording.capture.dispatch_trace import record
from workbench.recording.capture.export import export, quiet
from workbench.recording.capture.saved_state import SavedState
from workbench.recording.passes.conventions import Form, Pass
from workbench.recording.passes.lift import to_exported
from workbench.recording.step import PassStep, Policy, Step
from workbench.results.finding import Finding
from workbench.tensors.storage import Copier
from workbench.tensors.values import has_storage, map_tensors, storage_id

Table = Mapping[Any, Any] | None


def wants_decomposition(option: object, is_graph: bool) -> bool:
    if option is None:
        return not is_graph
    if isinstance(option, bool):
        return option
    if not isinstance(option, Mapping) or not all(callable(key) for key in option.keys()):  # noqa: SIM118
        raise WorkbenchError(
            f"`decompose` is a {type(option).__name__} that maps no operators to functions",
            "pass True, False or a table such as torch.export.default_decompositions()",
        )
    return True


@dataclass(frozen=True, eq=False, kw_only=True)
class Decomposition(Pass):
    """The pass `decompose`, for one traced graph."""

    table: Table
    inputs: Inputs
    kept: tuple[Any, ...] = ()  # Operators that are taken out of torch's default table.
    fault: Finding | None = None  # What comes of leaving them in.
    # A sequence of calls can need several graphs, which all get the same passes.
    of_other_graphs: Mapping[Step, "Decomposition"] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, inputs: Inputs, recorded: bool) -> "Decomposition":
        form: Form = "module" if recorded else "program"
        function, policy = _decomposer(table, inputs, recorded), Policy(is_builtin=True)
        return cls("decompose", function, form, policy=policy, table=table, inputs=inputs)

    def keeping(self, operators: tuple[Any, ...], fault: Finding) -> "Decomposition":
        table = torch.export.default_decompositions()
        for op in operators:
            del table[op]
        function = _decomposer(table, self.inputs, self.form == "module")
        return replace(self, function=function, kept=operators, fault=fault)

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        if other := self.of_other_graphs.get(earlier[0]):
            return other.record(name, earlier, call)
        step = call(self)
        if self.fault is None or not isinstance(step, PassStep):
            return step
        node = next((n for n in step.program.nodes.values() if n.target in self.kept), None)
        kept = ", ".join(map(str, self.kept))
        warning = Finding(
            self.fault.kind,
            f"the fault is torch's: with its default table, {self.fault.cause.splitlines()[0]}",
            "warning",
            node=node.name if node else None,
            op=str(node.target) if node else None,
            help="your passes get this operator whole; to lower it, give `decompose` a table",
            title=f"`{name}` keeps {kept} whole",
        )
        return replace(step, warnings=(warning,))


def _decomposer(table: Table, inputs: Inputs, recorded: bool) -> Callable[[Any], Any]:
    def run(program: ExportedProgram) -> ExportedProgram:
        with _torch.operators_listed_once():
            return program.run_decompositions(copy.copy(table))

    def works_on_separate_inputs(program: ExportedProgram) -> bool:
        """It exports again, because the metadata of `program` still ties the inputs together."""
        module = _torch.unlift(program)
        try:
            args, kwargs = call_arguments(module, map_tensors(Tensor.clone, inputs.values))
            run(export(module, args, kwargs, dynamic_shapes=None))
        except Exception as error:
            raise_if_ours(error)
            return False
        return True

    @quiet()
    def of_export(program: ExportedProgram) -> ExportedProgram:
        try:
            return run(program)
        except Exception as error:
            raise_if_ours(error)
            if (shared := _sharing_memory(inputs)) and works_on_separate_inputs(program):
                raise deliberate(
                    ValueError(
                        f"inputs {shared} share memory, and torch decomposes this model only when "
                        "they do not, as happens if it writes to one: pass separate tensors"
                    )
                ) from error
            if not program.constants:
                raise
        return run(_with_buffers(program, inputs))

    @quiet()
    def of_recording(module: GraphModule) -> ExportedProgram | GraphModule:
        try:
            return run(to_exported(module, map_tensors(Copier(), inputs.values)))
        except Exception as error:
            raise_if_ours(error)
            return _record_decomposed(module, table, inputs)

    return of_recording if recorded else of_export


def may_decompose(program: ExportedProgram, table: Container[object]) -> bool:
    """False if decomposing would only retrace, which for a small graph is nearly all its cost."""
    for node in program.graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        op: Any = _torch.operator_of(node.target)
        if op is None or not (node.users and _torch.is_dispatched(op)) or op in table:
            return True
        if declared_writes(op) or undeclared_writes(op) or _torch.is_composite(op):
            return True
    return False


def _sharing_memory(inputs: Inputs) -> str:
    storages = {
        name: storage_id(value)
        for name, value in zip(inputs.names, inputs.values, strict=True)
        if isinstance(value, Tensor) and has_storage(value)
    }
    counts = Counter(storages.values())
    return ", ".join(f"`{name}`" for name, storage in storages.items() if counts[storage] > 1)


def _with_buffers(program: ExportedProgram, inputs: Inputs) -> ExportedProgram:
    """Torch refuses to decompose a write to a tensor that is not a registered buffer."""
    module = _torch.unlift(program)
    for path, value in program.constants.items():
        owner, _, name = path.rpartition(".")
        holder = module.get_submodule(owner)
        if isinstance(value, Tensor) and name in vars(holder):
            holder.register_buffer(name, vars(holder).pop(name))
    return to_exported(module, map_tensors(Copier(), inputs.values))


def _record_decomposed(module: GraphModule, table: Table, inputs: Inputs) -> GraphModule:
    """A recording can hold sizes that depend on data, which only a real run gets through."""
    table = torch.export.default_decompositions() if table is None else table
    args, kwargs = call_arguments(module, map_tensors(Copier(Tensor.clone), inputs.values))
    with torch.no_grad():
        return record(module, args, kwargs, SavedState(module).keep_any, dict(table.items()))
