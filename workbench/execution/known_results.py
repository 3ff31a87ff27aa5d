"""Sparing the plain call of a graph the slow kernels that have run on the same bytes already."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench import _torch
from workbench.graph.effects import effects_of
from workbench.graph.program import CALLS, Program
from workbench.graph.run import NodeRun, Run
from workbench.operator_facts import is_uninitialised
from workbench.tensors.storage import Copier, same_bytes, whole_storage
from workbench.tensors.values import (
    identity,
    is_plain,
    map_tensors,
    storage_id,
    tensors_in,
    view_form,
)

_SLOW_SECONDS = 1e-3


def results_known_from(run: Run | None, program: Program) -> contextlib.AbstractContextManager[Any]:
    """A block for the call of the program's generated code. Other code must not see the mode."""
    calls = [node for node in program.nodes.values() if node.op in CALLS]
    if run is None or any(effects_of(node).opaque for node in calls):
        return contextlib.nullcontext()
    operators = (node for node in calls if isinstance(node.target, _torch.OpOverload))
    return _KnownResults(run.steps[node.name] for node in operators)


class _KnownResults(TorchFunctionMode):
    """A mode that answers a slow, pure call on the CPU with a copy of its node's value.

    It compares the call that the code makes with the one that computed that value, in whichever
    stage, byte for byte. So it does not rest on reuse, which the plain call is there to test.
    """

    def __init__(self, steps: Iterator[NodeRun]) -> None:
        super().__init__()
        self._steps = steps

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        step = next(self._steps, None) if isinstance(op, _torch.OpOverload) else None
        if step and _is_worth_taking(step) and _is_same_call(step, op, args, kwargs):
            return map_tensors(Copier(), step.value)
        return op(*args, **kwargs)


def _is_worth_taking(step: NodeRun) -> bool:
    """A copy of a view would lose its aliasing."""
    if not step.reusable or step.seconds < _SLOW_SECONDS:
        return False
    given = set(map(storage_id, tensors_in(step.inputs)))
    return all(is_plain(t) and storage_id(t) not in given for t in tensors_in(step.value))


def _is_same_call(step: NodeRun, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    old_op, old_args, old_kwargs = step.computed_by
    # A run fills the result of `empty` with NaN, which a real call does not.
    if op is not old_op or is_uninitialised(op) or list(kwargs) != list(old_kwargs):
        return False
    return _is_same([*args, *kwargs.values()], [*old_args, *old_kwargs.values()])


def _is_same(new: Any, old: Any) -> bool:
    if isinstance(new, (tuple, list)) and isinstance(old, (tuple, list)):
        return len(new) == len(old) and all(map(_is_same, new, old))
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return identity(new) == identity(old)
    needs_grad = new.requires_grad and torch.is_grad_enabled()
    if needs_grad or not (is_plain(new) and is_plain(old) and new.is_cpu):
        return False
    return view_form(new) == view_form(old) and same_bytes(whole_storage(new), whole_storage(old))
