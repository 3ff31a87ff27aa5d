"""One forward and backward run of a graph, with the gradient that reaches every node."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils.hooks import RemovableHandle

from workbench.errors import Raised, called_by_foreign_code, raise_if_ours, summarize
from workbench.execution.calls import bound_call
from workbench.execution.float64 import widen_module, widen_tensor
from workbench.execution.interpreter import Interpreter
from workbench.execution.runner import Runner
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import CALLS, Program
from workbench.graph.run import NodeRun, Result, Run, Slot, output_labels
from workbench.tensors.storage import Copier
from workbench.tensors.values import (
    has_grad_fn,
    is_inexact,
    is_plain,
    leaves,
    map_tensors,
    tensors_in,
)

aten = torch.ops.aten


class CannotDifferentiate(Exception):
    """A graph has no backward run. The text completes "backward cannot run:"."""

    def __init__(self, text: str, in_backward: Raised | None = None) -> None:
        super().__init__(text)
        self.in_backward = in_backward  # What autograd raised, if the forward run went well.


# Given a node's name and its value or gradient, these may answer with other numbers to go on with.
Steer = Callable[[str, Tensor], Tensor | None]
# Not a user's seed: weights that equal an input send no gradient through a norm of that input.
_SEED = 19_700_101


def cotangent(position: int, like: Tensor) -> Tensor:
    """Random weights for an output. A plain sum has no gradient through softmax or a norm."""
    generator = torch.Generator().manual_seed(_SEED + position)
    drawn = torch.randn(like.shape, generator=generator)
    if like.is_complex():  # Real weights would send no gradient through the imaginary part.
        drawn = drawn + 1j * torch.randn(like.shape, generator=generator)
    return drawn.to(like.device, like.dtype)


class _Writable(torch.autograd.Function):
    """A copy with the same strides, which a graph may write to as it may not to a leaf."""

    @staticmethod
    def forward(_: Any, leaf: Tensor) -> Tensor:
        return Copier()(leaf.detach())

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


def run_backward(
    program: Program,
    runner: Runner,
    wide: bool = False,
    steer_value: Steer | None = None,
    steer_gradient: Steer | None = None,
    like: Run | None = None,
    through: Callable[[GraphModule, list[Any]], list[Any]] | None = None,
) -> Run:
    """Run a graph under autograd, and then backward. Raises CannotDifferentiate.

    Only nodes that give one real tensor have a step.
    `wide` computes in float64. `like` is a real call, whose backward pass is then the one to make.
    `through` gives the outputs in place of the nodes, as compiled code does.
    """
    placed, copier = runner.placement.program(program), Copier()
    start = runner.placed(runner.start_of(program))
    if not all(map(is_plain, tensors_in(start.values))):
        raise CannotDifferentiate("an input is not an ordinary dense tensor")

    def own(tensor: Tensor) -> Tensor:
        return copier(widen_tensor(tensor.detach()) if wide else tensor).detach()

    module: Any = widen_module(placed.module) if wide else copy_module(placed.module, copier)
    values, tensors = map_tensors(own, start.values), named_tensors(module)
    for path, carried in start.state.items():
        tensors[path].data = own(carried)
    inputs = {Slot("input", i): value for i, value in enumerate(values) if is_inexact(value)}
    sources = {
        slot: value for slot, value in inputs.items() if not like or like.results[slot].needs_grad
    }
    labels = {slot: f"input `{start.names[int(slot.key)]}`" for slot in sources}
    for path, tensor in placed.tensors.items():
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            slot = Slot("attribute", path)
            sources[slot], labels[slot] = tensors[path], f"`{path}`"
    for source in sources.values():
        source.requires_grad_()
    tape = _Tape(steer_value, steer_gradient, like.cotangents if like else None)
    with runner.scenario.entered(grad=True), closing(tape):
        given = [_Writable.apply(v) if is_inexact(v) else v for v in values]
        outputs = (
            through(module, given) if through else _Forward(Program(module), given, tape).result()
        )
        run = tape.differentiate(leaves(outputs), sources)
    run.results |= {slot: Result(label, None) for slot, label in labels.items()}
    for source in sources.values():  # The module is cyclic garbage, and would hold them for long.
        source.data = source.new_empty(0)
    return run


class _Forward(Interpreter):
    """A plain run under autograd, in which a tape sees every value."""

    def __init__(
        self, program: Program, inputs: list[Any], tape: "_Tape", prefix: str = ""
    ) -> None:
        super().__init__(program)
        self._values = dict(zip(program.placeholders, inputs, strict=True))
        self._tape, self._prefix, self._skipped = tape, prefix, _write_backs(program)

    def result(self) -> Any:
        return self.run(_Forward._watch)._values[self.program.output or ""]

    def evaluate(self, name: str) -> None:
        node, values = self.program.nodes[name], self._values
        if node.op == "output":
            values[name] = torch.fx.map_arg(node.args[0], lambda source: values[source.name])
        elif node.op == "get_attr":
            values[name] = self.program.attributes[name]
        elif node.op in CALLS and name not in self._skipped:
            values[name] = self._call(node)

    def release(self, name: str) -> None:
        self._values.pop(name, None)

    def _watch(self, name: str) -> None:
        value = self._values.get(name)
        if (
            name != self.program.output
            and isinstance(value, Tensor)
            and is_inexact(value)
            and is_plain(value)
        ):
            self._tape.watch(self._prefix + name, value)

    def _call(self, node: Node) -> Any:
        program, values, prefix = self.program, self._values, self._prefix
        if node.target is torch.ops.higher_order.cond:  # Inlined, so that its nodes are seen.
            given: Any = torch.fx.map_arg(node.args, lambda n: values[n.name])
            branch: Any = node.args[1 if given[0] else 2]
            body = program.bodies[branch.target]
            return _Forward(body, list(given[3]), self._tape, f"{prefix}{branch.target}.").result()
        call = bound_call(node, values.__getitem__, program.attributes.get(node.name))
        try:
            return call()
        except Exception as error:
            raise_if_ours(error)
            raise CannotDifferentiate(
                f"`{prefix}{node.name}` raises {summarize(error, 160)}"
            ) from None


class _Tape:
    """The record of every value in a run, and of the gradient that reaches it."""

    def __init__(
        self,
        steer_value: Steer | None,
        steer_gradient: Steer | None,
        cotangents: Mapping[Slot, Tensor] | None,
    ) -> None:
        self._steer_value, self._steer_gradient = steer_value, steer_gradient
        self._cotangents, self._steps = cotangents, dict[str, NodeRun]()
        self._tracked: list[Tensor] = []
        self._hooks: list[RemovableHandle] = []
        self._failing = ""

    def close(self) -> None:
        """Hooks tie the results to autograd's graph, in a cycle that Python cannot collect."""
        for hook in self._hooks:
            hook.remove()
        self._tracked.clear()

    def watch(self, name: str, value: Tensor) -> None:
        if self._steer_value and (numbers := self._steer_value(name, value.detach())) is not None:
            value.data.copy_(numbers)
        step = self._steps[name] = NodeRun(Copier()(value.detach()), has_value=True)
        step.needs_grad = value.requires_grad
        if not value.requires_grad:
            return

        @called_by_foreign_code
        def note(gradient: Tensor | None) -> Tensor | None:
            self._failing = name
            if gradient is None:
                return None
            step.gradient = gradient
            return self._steer_gradient(name, gradient) if self._steer_gradient else None

        self._hooks.append(value.register_hook(note))
        self._tracked.append(value)

    def differentiate(self, outputs: list[Any], sources: Mapping[Slot, Tensor]) -> Run:
        run, seeds = Run(self._steps, {}), []
        labels = output_labels(outputs[0] if len(outputs) == 1 else outputs)
        for index, (label, output) in enumerate(zip(labels, outputs, strict=True)):
            slot, is_live = Slot("output", index), is_inexact(output) and output.requires_grad
            run.results[slot] = Result(
                label, map_tensors(Tensor.detach, output), needs_grad=has_grad_fn(output)
            )
            if is_live and not is_plain(output):
                raise CannotDifferentiate("an output is not an ordinary dense tensor")
            if is_live and (self._cotangents is None or slot in self._cotangents):
                given = self._cotangents[slot] if self._cotangents else cotangent(index, output)
                run.cotangents[slot] = given.to(output.device, output.dtype)
                seeds.append((output, run.cotangents[slot]))
        if self._steer_gradient:  # Every node is asked, also behind one that cuts the gradient.
            seeds += [(value, torch.zeros_like(value)) for value in self._tracked]
        found: Any = [None] * len(sources)
        try:
            if seeds and sources:
                roots, weights = zip(*seeds, strict=True)
                found = torch.autograd.grad(
                    roots, list(sources.values()), weights, allow_unused=True
                )
        except Exception as error:
            raise_if_ours(error)
            where = f"at `{self._failing}`, " if self._failing else ""
            raise CannotDifferentiate(where + summarize(error, 160), Raised.of(error)) from None
        for (slot, source), gradient in zip(sources.items(), found, strict=True):
            dense = torch.zeros_like(source) if gradient is None else gradient.to_dense()
            run.gradients[slot] = dense.detach()
        return run


def _write_backs(program: Program) -> set[str]:
    """The last nodes store new state. No output depends on them, and autograd would refuse them."""
    found, node = set(), program.nodes[program.output or ""].prev
    while node.target is aten.copy_.default and not node.users:
        found.add(node.name)
        node = node.prev
    return found
