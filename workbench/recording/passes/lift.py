"""Turning a module back into an ExportedProgram, for passes that ask for one.

Exporting it again would retrace it. That prunes dead nodes, refreshes metadata and fails on a graph
that crashes, and all of it would be blamed on the next pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.fx import GraphModule, Node

from workbench import _torch
from workbench._torch import pytree
from workbench.errors import deliberate, raise_if_ours
from workbench.graph.inputs import call_arguments
from workbench.graph.modules import attribute, copy_module
from workbench.tensors.values import leaves, map_tensors, tensors_in


def to_exported(module: GraphModule, values: tuple[Any, ...]) -> ExportedProgram:
    args, kwargs = call_arguments(module, values)
    try:
        return _lift(copy_module(module, lambda tensor: tensor), args, kwargs)
    except Exception as error:  # Not an ATen graph, such as one from symbolic_trace.
        raise_if_ours(error)
        with _torch.global_hooks_restored():
            return torch.export.export(module, args, kwargs, strict=False)


def _value_of(node: Node) -> Any:
    if "val" not in node.meta:
        raise deliberate(ValueError(f"`{node.name}` has no metadata"))
    return node.meta["val"]


def _argument_spec(argument: Any) -> Any:
    if not isinstance(argument, Node):
        return specs.ConstantArgument("", argument)
    value = _value_of(argument)
    if isinstance(value, Tensor):
        return specs.TensorArgument(argument.name)
    if isinstance(value, torch.SymInt):
        return specs.SymIntArgument(argument.name)
    return specs.ConstantArgument(argument.name, value)


def _fill_missing_values(module: GraphModule) -> None:
    known = [t for node in module.graph.nodes for t in tensors_in(node.meta.get("val"))]
    mode = next((t.fake_mode for t in known if isinstance(t, _torch.FakeTensor)), None)
    if mode is None:
        raise deliberate(ValueError("the graph has no fake tensors"))
    for node in module.graph.nodes:
        if "val" in node.meta:
            continue
        if node.op == "get_attr":
            value = attribute(module, node.target)
            if isinstance(value, Tensor):
                node.meta["val"] = mode.from_tensor(value, static_shapes=True)
        elif node.op == "call_function":
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), _value_of)
            with mode:
                node.meta["val"] = map_tensors(Tensor.detach, node.target(*args, **kwargs))


def _lift(module: GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
    graph = module.graph
    _fill_missing_values(module)
    user_inputs = graph.find_nodes(op="placeholder")
    inputs, state, constants = _lift_tensors(module)
    inputs += [
        specs.InputSpec(specs.InputKind.USER_INPUT, _argument_spec(n), None) for n in user_inputs
    ]
    output = graph.output_node()
    call_specs = _torch.call_specs(graph)
    out_spec = call_specs[1] if call_specs else pytree.tree_structure(output.args[0])
    output.args = (tuple(leaves(output.args[0])),)
    writes = _lift_writes(output, inputs)
    returned: Any = output.args[0]
    outputs = [
        specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _argument_spec(value), None)
        for value in returned
    ]
    output.args = ((*(value for value, _ in writes), *returned),)
    in_spec = pytree.tree_structure((args, kwargs))
    names = _torch.argument_names(graph) or [node.name for node in user_inputs]
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=specs.ExportGraphSignature(inputs, [*(s for _, s in writes), *outputs]),
        state_dict=state,
        range_constraints=dict(getattr(module, "range_constraints", None) or {}),
        module_call_graph=[
            ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec, names))
        ],
        example_inputs=(args, kwargs),
        constants=constants,
        verifiers=[_torch.lenient_verifier(module)],
    )


def _lift_tensors(
    module: GraphModule,
) -> tuple[list[specs.InputSpec], dict[str, Any], dict[str, Any]]:
    """Make a placeholder of every tensor attribute that the graph reads."""
    graph, kinds = module.graph, specs.InputKind
    buffers = dict(module.named_buffers(remove_duplicate=False))
    readers: dict[str, list[Node]] = {}
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(attribute(module, node.target), Tensor):
            readers.setdefault(node.target, []).append(node)

    def kind_of(path: str) -> specs.InputKind:
        if isinstance(attribute(module, path), torch.nn.Parameter):
            return kinds.PARAMETER
        return kinds.BUFFER if path in buffers else kinds.CONSTANT_TENSOR

    inputs, state, constants = [], {}, {}  # type: ignore[var-annotated]
    if not (placeholders := graph.find_nodes(op="placeholder")):
        raise deliberate(ValueError("the graph has no inputs"))
    for path in sorted(readers, key=lambda path: kind_of(path).value):
        kind = kind_of(path)
        with graph.inserting_before(placeholders[0]):
            placeholder = graph.placeholder(f"{kind.name[0].lower()}_{path.replace('.', '_')}")
        placeholder.target, placeholder.meta = placeholder.name, dict(readers[path][0].meta)
        for node in readers[path]:
            node.replace_all_uses_with(placeholder)
            graph.erase_node(node)
        persistent = True if kind is kinds.BUFFER else None
        inputs.append(specs.InputSpec(kind, _argument_spec(placeholder), path, persistent))
        (constants if kind is kinds.CONSTANT_TENSOR else state)[path] = attribute(module, path)
    return inputs, state, constants


def _lift_writes(
    output: Node, inputs: list[specs.InputSpec]
) -> list[tuple[Node, specs.OutputSpec]]:
    """Turn the trailing `copy_` nodes back into the outputs that they came from."""
    by_name = {spec.arg.name: spec for spec in inputs}
    writes: list[tuple[Node, specs.OutputSpec]] = []
    while (node := output.prev).target is torch.ops.aten.copy_.default and not node.users:
        target, value = node.args[:2]
        spec = by_name.pop(target.name, None) if isinstance(target, Node) else None
        if spec is None or not isinstance(value, Node):
            break
        if spec.kind is specs.InputKind.BUFFER:
            kind, name = specs.OutputKind.BUFFER_MUTATION, spec.target
        elif spec.kind is specs.InputKind.USER_INPUT:
            kind, name = specs.OutputKind.USER_INPUT_MUTATION, spec.arg.name
        else:
            break
        writes.insert(0, (value, specs.OutputSpec(kind, _argument_spec(value), name)))
        output.graph.erase_node(node)
    return writes


def follow_renaming(program: ExportedProgram) -> None:
    """Bring the signature's names up to date with a retraced graph, whose order is the same."""
    signature, graph = program.graph_signature, program.graph
    sides = {
        "inputs": (signature.input_specs, graph.find_nodes(op="placeholder")),
        "outputs": (signature.output_specs, leaves(graph.output_node().args[0])),
    }
    renamed = {}
    for word, (declared, nodes) in sides.items():
        if len(declared) != len(nodes):
            raise deliberate(
                ValueError(f"the graph has {len(nodes)} {word}, the signature {len(declared)}")
            )
        for spec, node in zip(declared, nodes, strict=True):
            if isinstance(node, Node) and not isinstance(spec.arg, specs.ConstantArgument):
                if word == "inputs":
                    renamed[spec.arg.name] = node.name
                elif spec.kind is specs.OutputKind.USER_INPUT_MUTATION:
                    spec.target = renamed.get(spec.target, spec.target)
                spec.arg = type(spec.arg)(**{**vars(spec.arg), "name": node.name})
