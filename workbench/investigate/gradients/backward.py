"""One forward and backward run of a graph, with the gradient that reaches every node."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils.hooks import RemovableHandle

from workbench.errors import summarize
from workbench.execution.calls import bound_call
from workbench.execution.float64 import widen_module, widen_tensor
from workbench.execution.interpreter import Interpreter
from workbench.execution.runner import Runner
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Slot
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_inexact, is_plain, leaves, map_tensors, tensors_in

aten = torch.ops.aten


class CannotDifferentiate(Exception):
    """A graph has no backward run. The text completes "backward cannot run:"."""


@dataclass
class Backward:
    """The values and gradients of one forward and backward run."""

    outputs: list[Any] = field(default_factory=list)
    values: dict[str, Tensor] = field(default_factory=dict)  # Of nodes that give one tensor.
    arrived: dict[str, Tensor] = field(default_factory=dict)  # The gradient of each such value.
    tracked: set[str] = field(default_factory=set)  # Those that autograd follows.
    gradients: dict[Slot, Tensor] = field(default_factory=dict)  # Of inputs and weights.


# Given a node's name and its value or gradient, these may answer with other numbers to go on with.
Steer = Callable[[str, Tensor], Tensor | None]


def cotangent(position: int, like: Tensor) -> Tensor:
    """Random weights for an output. A plain sum has no gradient through softmax or a norm."""
    drawn = torch.randn(like.shape, generator=torch.Generator().manual_seed(position))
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
) -> Backward:
    """`wide` computes in float64. Raises CannotDifferentiate."""
    placed, copier = runner.placement.program(program), Copier()
    values = runner.placement.value(runner.inputs.values)
    if not all(map(is_plain, tensors_in(values))):
        raise CannotDifferentiate("an input is not an ordinary dense tensor")
    weights = [
        p for p, t in placed.tensors.items() if isinstance(t, nn.Parameter) and t.requires_grad
    ]
    module: Any = widen_module(placed.module) if wide else copy_module(placed.module, copier)
    values = map_tensors(lambda t: copier(widen_tensor(t.detach()) if wide else t).detach(), values)
    tensors = named_tensors(module)
    sources = {Slot("input", i): value for i, value in enumerate(values) if is_inexact(value)}
    sources |= {Slot("attribute", path): tensors[path] for path in weights}
    for source in sources.values():
        source.requires_grad_()
    tape = _Tape(steer_value, steer_gradient)
    with runner.scenario.entered(grad=True), closing(tape):
        given = [_Writable.apply(v) if is_inexact(v) else v for v in values]
        result = tape.differentiate(
            leaves(_Forward(Program(module), given, tape).result()), sources
        )
    for source in sources.values():  # The module is cyclic garbage, and would hold them for long.
        source.data = source.new_empty(0)
    return result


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
            raise CannotDifferentiate(
                f"`{prefix}{node.name}` raises {summarize(error, 160)}"
            ) from None


class _Tape:
    """The record of every value in a run, and of the gradient that reaches it."""

    def __init__(self, steer_value: Steer | None, steer_gradient: Steer | None) -> None:
        self._steer_value, self._steer_gradient = steer_value, steer_gradient
        self._result = Backward()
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
        self._result.values[name] = Copier()(value.detach())
        if not value.requires_grad:
            return

        def note(gradient: Tensor | None) -> Tensor | None:
            self._failing = name
            if gradient is None:
                return None
            self._result.arrived[name] = gradient
            return self._steer_gradient(name, gradient) if self._steer_gradient else None

        self._hooks.append(value.register_hook(note))
        self._tracked.append(value)
        self._result.tracked.add(name)

    def differentiate(self, outputs: list[Any], sources: Mapping[Slot, Tensor]) -> Backward:
        result = self._result
        result.outputs = map_tensors(Tensor.detach, outputs)
        ends = [(out, i) for i, out in enumerate(outputs) if is_inexact(out) and out.requires_grad]
        if not all(is_plain(out) for out, _ in ends):
            raise CannotDifferentiate("an output is not an ordinary dense tensor")
        seeds = [(out, cotangent(position, out)) for out, position in ends]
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
            where = f"at `{self._failing}`, " if self._failing else ""
            raise CannotDifferentiate(where + summarize(error, 160)) from None
        for (slot, source), gradient in zip(sources.items(), found, strict=True):
            dense = torch.zeros_like(source) if gradient is None else gradient.to_dense()
            result.gradients[slot] = dense.detach()
        return result


def _write_backs(program: Program) -> set[str]:
    """The last nodes store new state. No output depends on them, and autograd would refuse them."""
    found, node = set(), program.nodes[program.output or ""].prev
    while node.target is aten.copy_.default and not node.users:
        found.add(node.name)
        node = node.prev
    return found
