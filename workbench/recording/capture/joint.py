"""The phases of a joint forward and backward program, whose metadata says nothing of them."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind

from workbench import _torch
from workbench.errors import called_by_foreign_code, raise_if_ours
from workbench.execution.calls import bound_call
from workbench.execution.interpreter import Interpreter
from workbench.execution.runner import Runner
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Run
from workbench.graph.training import set_phase
from workbench.tensors.storage import Copier
from workbench.tensors.values import epsilon, is_inexact, is_plain, map_tensors, tensors_in

_GRADIENTS = (OutputKind.GRADIENT_TO_PARAMETER, OutputKind.GRADIENT_TO_USER_INPUT)


def label_joint(program: Program, run: Run, runner: Runner) -> None:
    """Mark each node, if the program's signature has gradients. No pass may have seen it yet."""
    specs = program.exported.graph_signature.output_specs if program.exported else []
    losses = [spec.arg.name for spec in specs if spec.kind is OutputKind.LOSS_OUTPUT]
    if program.exported is None or not losses or run.crashes:
        return
    forward = _ancestors(program, {spec.arg.name for spec in specs if spec.kind not in _GRADIENTS})
    backward = _ancestors(program, {spec.arg.name for spec in specs}) - forward
    links: dict[str, int | None] = {}
    with runner.scenario.entered(grad=True):
        autograd = _Autograd(runner.placement.program(program), run)
        with contextlib.suppress(_NoDerivative):
            autograd.differentiate([name for name in program.nodes if name in forward], losses[0])
        for name in reversed([name for name in program.nodes if name in backward]):
            users = (links.get(user.name) for user in program.nodes[name].users)
            found = autograd.producer_of(run.steps[name].value), *users
            links[name] = next((link for link in found if link is not None), None)
    for graph in (program.module.graph, program.exported.graph):
        for node in (node for node in graph.nodes if node.op in CALLS):
            if node.name in backward:
                set_phase(node, "backward", links[node.name])
            else:
                set_phase(node, "forward", program.order.get(node.name))


def _ancestors(program: Program, names: set[str]) -> set[str]:
    found = set(names)
    for name, call in reversed(program.calls.items()):
        if name in found:
            found.update(call.inputs)
    return found


class _NoDerivative(Exception):
    """Autograd's refusal of an operator, after which backward nodes go without a forward one."""


def _differentiably(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except RuntimeError as error:
        raise_if_ours(error)
        raise _NoDerivative from error


class _Autograd(Interpreter):
    """The forward part run under autograd, to learn which node's backward gives which numbers."""

    def __init__(self, program: Program, run: Run) -> None:
        super().__init__(program)
        self._run, self._copier, self._values = run, Copier(), dict[str, Any]()
        self._forward: dict[int, int] = {}  # A node's position, by the number of its autograd node.
        self._seen: dict[torch.Size, list[tuple[float, int]]] = defaultdict(list)

    def evaluate(self, name: str) -> None:
        node, first = self.program.nodes[name], _torch.next_node_number()
        if node.op in CALLS:
            self._values[name] = _differentiably(bound_call(node, self._values.__getitem__))
        else:
            value = map_tensors(self._copier, self._run.steps[name].value)
            is_trained = isinstance(self.program.attributes.get(name), torch.nn.Parameter)
            if is_inexact(value) and (is_trained or node.op == "placeholder"):
                value = value.detach().requires_grad_()
            self._values[name] = value
        made = range(first, _torch.next_node_number())
        self._forward.update(dict.fromkeys(made, self.program.order[name]))

    def release(self, name: str) -> None:
        """Autograd holds on to them anyway."""

    def differentiate(self, forward: list[str], loss: str) -> None:
        self.run(names=forward)
        with _Listening(self._note):
            _differentiably(self._values[loss].sum().backward)

    def _note(self, result: Any) -> None:
        number = _torch.running_autograd_number()
        for tensor in tensors_in(result):
            if number in self._forward and (digest := _digest(tensor)):
                self._seen[tensor.shape].append((digest, self._forward[number]))

    def producer_of(self, value: Any) -> int | None:
        """The position of the first forward node whose backward gives these numbers."""
        if not isinstance(value, Tensor) or not (digest := _digest(value)):
            return None
        slack = abs(digest) * min(epsilon(value.dtype) * 256, 0.01)
        near = (at for other, at in self._seen[value.shape] if abs(other - digest) <= slack)
        return next(near, None)


class _Listening(_torch.TorchDispatchMode):
    """A mode that passes each operator's result to a function."""

    def __init__(self, note: Callable[[Any], None]) -> None:
        super().__init__()
        self._note = note

    @called_by_foreign_code
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._note(result)
        return result


def _digest(tensor: Tensor) -> float:
    """A number that rounding hardly moves, and that tells a tensor from its negative."""
    if not (tensor.is_floating_point() and is_plain(tensor)) or tensor.is_meta:
        return 0.0
    numbers = tensor.detach().flatten().float()
    weights = torch.linspace(1, 2, len(numbers), device=numbers.device)
    return float(((numbers.abs() + numbers / 2) * weights).sum())
