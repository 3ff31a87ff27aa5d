"""Torch's exported programs as records, and back."""

from typing import Any

from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature, graph_signature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec

from workbench import _torch
from workbench.files import schema
from workbench.files.graphs import GraphReader, GraphWriter
from workbench.files.values import ValueReader, ValueWriter
from workbench.graph.program import Program

_TYPES = {
    name: getattr(graph_signature, f"{name}Argument")
    for name in ("Tensor", "Token", "SymInt", "SymFloat", "SymBool", "CustomObj", "Constant")
}


def write_exported(
    program: ExportedProgram, graphs: GraphWriter, values: ValueWriter
) -> schema.Exported:
    def argument(given: Any, **role: Any) -> schema.Argument:
        return schema.Argument(
            type=type(given).__name__.removesuffix("Argument"),
            name=given.name,
            value=values.data(getattr(given, "value", None)),
            class_name=getattr(given, "class_fqn", ""),
            **role,
        )

    def call(entry: ModuleCallEntry) -> schema.ModuleCall:
        if (known := entry.signature) is None:
            return schema.ModuleCall(path=entry.fqn)
        return schema.ModuleCall(
            path=entry.fqn,
            inputs=tuple(map(argument, known.inputs)),
            outputs=tuple(map(argument, known.outputs)),
            trees=values.write([known.in_spec, known.out_spec]),
            names=None if known.forward_arg_names is None else tuple(known.forward_arg_names),
        )

    signature, tree = program.graph_signature, values.tensors.symbols.tree
    return schema.Exported(
        module=graphs.write_program(Program(program.graph_module)),
        dialect=program.dialect,
        inputs=tuple(
            argument(spec.arg, kind=spec.kind.name, target=spec.target, persistent=spec.persistent)
            for spec in signature.input_specs
        ),
        outputs=tuple(
            argument(spec.arg, kind=spec.kind.name, target=spec.target)
            for spec in signature.output_specs
        ),
        calls=tuple(map(call, program.module_call_graph)),
        state={name: values.data(item) for name, item in program.state_dict.items()},
        constants={name: values.data(item) for name, item in program.constants.items()},
        example=values.data(program.example_inputs) if values.with_data else None,
        ranges=tuple(
            (tree(size), tree(span.lower), tree(span.upper))
            for size, span in program.range_constraints.items()
        ),
    )


def read_exported(
    record: schema.Exported, graphs: GraphReader, values: ValueReader
) -> ExportedProgram:
    def argument(saved: schema.Argument) -> Any:
        more = {"Constant": [values.read(saved.value)], "CustomObj": [saved.class_name]}
        return _TYPES[saved.type](saved.name, *more.get(saved.type, ()))

    def call(saved: schema.ModuleCall) -> ModuleCallEntry:
        if saved.trees is None:
            return ModuleCallEntry(saved.path)
        inputs, outputs = list(map(argument, saved.inputs)), list(map(argument, saved.outputs))
        taken, returned = values.read(saved.trees)
        names = None if saved.names is None else list(saved.names)
        signature = ModuleCallSignature(inputs, outputs, taken, returned, names)
        return ModuleCallEntry(saved.path, signature)

    signature = graph_signature.ExportGraphSignature(
        [InputSpec(InputKind[a.kind], argument(a), a.target, a.persistent) for a in record.inputs],
        [OutputSpec(OutputKind[a.kind], argument(a), a.target) for a in record.outputs],
    )
    return _torch.exported_from(
        graphs.read(record.module),
        record.dialect,
        graph_signature=signature,
        module_call_graph=list(map(call, record.calls)),
        state_dict={name: values.read(item) for name, item in record.state.items()},
        constants={name: values.read(item) for name, item in record.constants.items()},
        example_inputs=values.read(record.example),
        range_constraints=values.tensors.symbols.ranges(record.ranges),
    )
