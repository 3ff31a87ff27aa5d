"""Sparing the plain call of a graph the slow kernels that have run on the same bytes already."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from workbench import _torch
from workbench.graph.effects import effects_of
from workbench.graph.program import CALLS, Program, literals_of
from workbench.graph.run import NodeRun, Run
from workbench.tensors.storage import Copier, same_bytes, whole_storage
from workbench.tensors.values import identity, is_plain, leaves, map_tensors, storage_id, tensors_in

_SLOW_SECONDS = 1e-3


def results_known_from(run: Run | None, program: Program) -> contextlib.AbstractContextManager[Any]:
    """A block for the call of the program's generated code. Other code must not see the mode."""
    calls = [node for node in program.nodes.values() if node.op in CALLS]
    if run is None or any(effects_of(node).opaque for node in calls):
        return contextlib.nullcontext()
    operators = (node for node in calls if isinstance(node.target, _torch.OpOverload))
    return _KnownResults((node, run.steps[node.name]) for node in operators)


class _KnownResults(TorchFunctionMode):
    """A mode that answers a slow, pure call on the CPU with a copy of its node's value.

    It compares the arguments that the code really passes, byte for byte. So it does not rest on
    the identities by which runs reuse values, which the plain call is there to test.
    """

    def __init__(self, steps: Iterator[tuple[Node, NodeRun]]) -> None:
        super().__init__()
        self._steps = steps

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        known = next(self._steps, None) if isinstance(op, _torch.OpOverload) else None
        if known and known[0].target is op and _is_same_call(*known, args, kwargs):
            return map_tensors(Copier(Tensor.clone), known[1].value)
        return op(*args, **kwargs)


def _is_same_call(node: Node, step: NodeRun, args: Any, kwargs: dict[str, Any]) -> bool:
    if not step.reusable or step.seconds < _SLOW_SECONDS:
        return False
    if repr(step.literals) != repr(literals_of(node)):
        return False
    given = set(map(storage_id, tensors_in(step.inputs)))
    if any(storage_id(t) in given or not is_plain(t) for t in tensors_in(step.value)):
        return False
    old_args, old_kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: step.inputs[n.name])
    new, old = [*args, *kwargs.values()], [*old_args, *old_kwargs.values()]
    forms = [[len(leaves(argument)) for argument in each] for each in (new, old)]
    is_alike = list(kwargs) == list(old_kwargs) and forms[0] == forms[1]
    return is_alike and all(map(_is_same_leaf, leaves(new), leaves(old)))


def _is_same_leaf(new: Any, old: Any) -> bool:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return identity(new) == identity(old)
    needs_grad = new.requires_grad and torch.is_grad_enabled()
    if needs_grad or not all(is_plain(each) and each.is_cpu for each in (new, old)):
        return False
    forms: Any = identity(new), identity(old)
    return forms[0][1:] == forms[1][1:] and same_bytes(whole_storage(new), whole_storage(old))
