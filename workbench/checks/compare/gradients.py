"""The gradients of two stages side by side."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from workbench.checks.compare.comparison import Comparison, compare
from workbench.checks.compare.pair import Pair
from workbench.execution.backward import Steer, run_backward
from workbench.graph.program import CALLS
from workbench.graph.run import Run, Slot
from workbench.lineage.changes import Changes
from workbench.tensors import rounding
from workbench.tensors.comparison import equal
from workbench.tensors.rounding import GradientBound
from workbench.tensors.values import epsilon, is_inexact, storage_id, tensors_in


@dataclass(frozen=True)
class _PairedNode:
    """A node of the later stage, under its full name, and the old nodes that it stands for."""

    olds: tuple[str, ...]
    makes_storage: bool


class GradientPair:
    """The gradients of two stages, which run backward from the same forward numbers.

    A node that agrees with its counterpart up to rounding takes its numbers. Otherwise
    a value that rounds across the kink of a later `relu` would pass for a wrong gradient.
    """

    def __init__(self, pair: Pair, old: Run, wide: bool = False) -> None:
        self.pair, self.old, self._wide = pair, old, wide
        tensors = tensors_in([step.value for step in pair.before_run.steps.values()])
        epsilons = (epsilon(tensor.dtype) for tensor in tensors if is_inexact(tensor))
        self._epsilon = max(epsilons, default=epsilon(torch.float32))
        self.bound = GradientBound.of(old.gradients.values(), self._epsilon)
        self.links = dict(_links(pair.changes))
        self.matched: dict[str, list[str]] = {}  # The counterparts with the same forward value.
        self.new = self.run_again()

    def run_again(self, steer_gradient: Steer | None = None) -> Run:
        pair = self.pair
        return run_backward(pair.after, pair.runner, self._wide, self._old_numbers, steer_gradient)

    def _old_numbers(self, name: str, value: Tensor) -> Tensor | None:
        link = self.links.get(name)
        olds = [old for old in link.olds if old in self.old.steps] if link else []
        self.matched[name] = [
            old for old in olds if self.is_close(value, self.old.steps[old].value)
        ]
        if link and link.makes_storage and self.matched[name]:
            numbers = self.old.steps[self.matched[name][0]].value
            return None if equal(value, numbers) else numbers
        return None

    def is_close(self, new: Tensor, old: Tensor, slack: float = 1) -> bool:
        if new.shape != old.shape:
            return False
        if equal(new, old):
            return True
        return rounding.is_within("gradient", rounding.distance(new, old) / slack, self._epsilon)

    def differ(self, new: Tensor, old: Tensor) -> bool:
        return not (equal(new, old) or self.bound.accepts(new, old))

    @cached_property
    def slots(self) -> dict[Slot, Slot]:
        """The old slot of each input and weight that both stages use in the same way."""
        pair, found = self.pair, {}
        for slot in self.new.gradients:
            if slot.kind == "input" and slot in self.old.gradients:
                found[slot] = slot
        for name in pair.after.attributes:
            old = pair.lineage.same.get(name)
            if old is not None and old not in self._folded and not pair.changes.is_edited(name):
                new_slot = Slot("attribute", str(pair.after.nodes[name].target))
                old_slot = Slot("attribute", str(pair.before.nodes[old].target))
                if new_slot in self.new.gradients and old_slot in self.old.gradients:
                    found[new_slot] = old_slot
        return found

    @cached_property
    def _folded(self) -> set[str]:
        """Old attributes that may live on, in part, inside a tensor that the pass made."""
        pair = self.pair
        if not any(map(pair.changes.is_edited, pair.after.attributes)):
            return set()
        return {
            old
            for old in pair.before.attributes
            if any(user.name in pair.changes.removed for user in pair.before.nodes[old].users)
            and not _still_read_as_often(pair, old)
        }

    @property
    def left_out(self) -> list[str]:
        """Weights with a gradient that the later stage has no equal of."""
        compared = {id(self.pair.before.tensors.get(str(slot.key))) for slot in self.slots.values()}
        return [
            str(slot.key)
            for slot, gradient in self.old.gradients.items()
            if slot.kind == "attribute" and gradient.any()
            if id(self.pair.before.tensors[str(slot.key)]) not in compared
        ]

    @cached_property
    def comparison(self) -> Comparison:
        moved: dict[Slot, Slot | None] = dict.fromkeys(self.old.gradients)
        moved |= {old: new for new, old in self.slots.items()}
        return compare(self.old, self.new, self.bound, aspects=["gradients"], moved=moved)

    @property
    def outputs_agree(self) -> bool:
        return self.gives_outputs_of(self.old)

    def gives_outputs_of(self, run: Run, slack: float = 1) -> bool:
        news, olds = ([r.value for r in each.outputs.values()] for each in (self.new, run))
        return len(news) == len(olds) and all(
            self.is_close(a, b, slack) if is_inexact(a) and is_inexact(b) else equal(a, b)
            for a, b in zip(news, olds, strict=True)
        )


def _still_read_as_often(pair: Pair, old: str) -> bool:
    new = pair.lineage.survivors.get(old)
    return new is not None and len(pair.after.nodes[new].users) >= len(pair.before.nodes[old].users)


def _links(
    changes: Changes, prefix: str = "", old_prefix: str = ""
) -> Iterator[tuple[str, _PairedNode]]:
    program, run = changes.after.program, changes.after.run
    for name, olds in changes.lineage.counterparts.items():
        step = run.steps[name] if run else None
        fresh = step is not None and program.nodes[name].op in CALLS
        if step is not None and isinstance(step.value, Tensor):
            # The part of a tuple is as much its own as a lone result is.
            given = [value for value in step.inputs.values() if isinstance(value, Tensor)]
            fresh &= storage_id(step.value) not in map(storage_id, given) and not step.wrote
            fresh &= not step.value.is_nested and 0 not in step.value.stride()
        yield prefix + name, _PairedNode(tuple(old_prefix + old for old in olds), fresh)
    for path, body in changes.bodies.items():
        old_path = changes.lineage.bodies[path][0]
        yield from _links(body, f"{prefix}{path}.", f"{old_prefix}{old_path}.")
