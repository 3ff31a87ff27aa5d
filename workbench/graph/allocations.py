"""The storages that a run's nodes would allocate in a plain call, and the peak of their sum."""

from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from workbench.graph.program import CALLS, Program
from workbench.tensors.storage import Block
from workbench.tensors.values import has_storage, storage_id, tensors_in

if TYPE_CHECKING:
    from workbench.graph.run import NodeRun


class Allocation(NamedTuple):
    """One storage, and the first node whose value lies in it."""

    node: str
    number: int
    size: int


Allocations = dict[str, set[Allocation]]  # The storages that each node's value lies in.


def _storages(value: Any) -> list[tuple[int, int]]:
    """The id and the bytes of each storage. A tensor that is not strided counts its elements."""

    def size(tensor: torch.Tensor) -> int:
        if has_storage(tensor):
            return Block(tensor).size
        return (tensor._values() if tensor.is_sparse else tensor).numel() * tensor.element_size()

    return [(storage_id(tensor), size(tensor)) for tensor in tensors_in(value)]


def allocations_of(steps: Mapping[str, "NodeRun"]) -> Allocations:
    """The storages of each node's value. A run's copy of a written one counts as the original."""
    held: dict[str, list[Allocation]] = {}
    for name, step in steps.items():
        known: dict[int, Allocation] = {}
        for source, value in step.inputs.items():
            ids = (storage_id(tensor) for tensor in tensors_in(value))
            known.update(zip(ids, held.get(source, ()), strict=False))
        written = list(dict.fromkeys(a for source in step.wrote for a in held.get(source, ())))
        for block in step.blocks[: len(written)]:
            if original := next((a for a in written if a.size == block.size), None):
                known[block.id] = original
                written.remove(original)
        held[name] = [
            known.setdefault(key, Allocation(name, number, size))
            for number, (key, size) in enumerate(_storages(step.value))
        ]
    return {name: set(found) for name, found in held.items()}


def peak_bytes(program: Program, held: Allocations, inside: Mapping[str, int]) -> int:
    """The most bytes of inputs and results that are live at once. Weights are not counted.

    A value is freed after its last use. `inside` has what a node's bodies need while it runs.
    """
    order, end = program.order, len(program.order)
    last_use = {name: order[name] for name in program.nodes}
    for name, call in program.calls.items():
        last_use.update(dict.fromkeys(call.inputs, order[name]))
    last_use.update(dict.fromkeys(program.placeholders, end - 1))  # The caller holds them.
    freed: dict[Allocation, int] = {}
    for name, allocations in held.items():
        for allocation in allocations:
            freed[allocation] = max(freed.get(allocation, 0), last_use[name])
    changes = [0] * (end + 1)
    for allocation, last in freed.items():
        if program.nodes[allocation.node].op in (*CALLS, "placeholder"):
            changes[order[allocation.node]] += allocation.size
            changes[last + 1] -= allocation.size
    live = zip(program.nodes, accumulate(changes), strict=False)
    return max((size + inside.get(name, 0) for name, size in live), default=0)
