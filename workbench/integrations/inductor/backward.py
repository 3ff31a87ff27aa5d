"""Graphs that give gradients, for the two ends of the joint graph's passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from workbench.graph.modules import attribute, copy_module, set_attribute
from workbench.graph.program import Program, op_name
from workbench.integrations.inductor.draws import give_dtypes
from workbench.integrations.inductor.overrides import as_it_runs
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors


def joined(forward: GraphModule, backward: GraphModule) -> GraphModule | None:
    """The partitioner's two graphs as one: all of the forward graph, and then the backward one.

    None if the backward graph takes something that the forward graph does not return by name.
    """
    module = copy_module(forward, lambda tensor: tensor)
    graph, output = module.graph, module.graph.output_node()
    by_name = {node.name: node for node in graph.nodes}
    copies: dict[Node, Node] = {}
    # A draw that backward repeats has its generator's state saved, under two names.
    saved = (n for n in output.all_input_nodes if n.args[1:] == (0,) and _saves_state(n.args[0]))
    for node in backward.graph.nodes:
        description = node.meta.get("desc")
        if node.op == "output":
            output.args = torch.fx.map_arg(node.args, copies.__getitem__)
            output.meta["desc"] = description
        elif node.op == "placeholder" and node.name in by_name:
            copies[node] = by_name[node.name]
        elif node.op == "placeholder" and description is None:
            if not node.name.startswith("rng_state") or (state := next(saved, None)) is None:
                return None
            copies[node] = state
        else:
            first_call = next(each for each in graph.nodes if each.op != "placeholder")
            with graph.inserting_before(first_call if node.op == "placeholder" else output):
                copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                set_attribute(module, node.target, attribute(backward, node.target))
    return module


def _saves_state(node: Any) -> bool:
    return isinstance(node, Node) and op_name(node) == "run_and_save_rng_state"


class Autograd:
    """Eager autograd over Dynamo's graph, with the inputs and outputs of the joint graph."""

    def __init__(
        self,
        program: Program,
        values: Sequence[Any],
        needs_grad: Sequence[bool],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        """`inputs` and `outputs` are AOTAutograd's descriptions. `values` go to Dynamo's graph."""
        self._program, self._values, self._needs_grad = program, values, needs_grad
        self._inputs, self._outputs = inputs, outputs

    @property
    def fits(self) -> bool:
        """Whether all of these are inputs and outputs of Dynamo's graph as they stand."""
        ends = [getattr(each, "output", each) for each in self._inputs]
        ends += [getattr(each, "grad_of", None) for each in self._outputs]
        return all(type(end).__name__ in ("PlainAOTInput", "PlainAOTOutput") for end in ends)

    def __call__(self, *given: Any) -> tuple[Any, ...]:
        values, tangents = list(self._values), {}
        for description, value in zip(self._inputs, given, strict=True):
            if description.is_tangent():
                tangents[description.output.idx] = value
            else:
                values[description.idx] = value
        with torch.enable_grad():
            for value, needs in zip(values, self._needs_grad, strict=True):
                if needs:
                    value.requires_grad_()
            outputs = torch.fx.Interpreter(as_it_runs(self._program)).run(*values)
            live = [index for index in tangents if outputs[index].requires_grad]
            return torch.autograd.grad(
                [outputs[index] for index in live],
                [values[each.grad_of.idx] for each in self._outputs],
                [tangents[index] for index in live],
                materialize_grads=True,
            )

    def traced(self, given: Sequence[Any]) -> GraphModule:
        """The operators that eager autograd calls, with none decomposed."""
        with torch.fx.traceback.preserve_node_meta():
            module = make_fx(lambda *values: self(*values))(*fresh(given))
        give_dtypes(module)
        return module


def fresh(values: Sequence[Any]) -> list[Any]:
    return list(map_tensors(Copier(Tensor.clone), tuple(values)))
