"""From the node where a difference first shows to the edit that causes it."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from workbench.checks.locate.pair import Pair, roots_of
from workbench.checks.locate.replay import Replay
from workbench.graph.run import Run
from workbench.tensors import rounding
from workbench.tensors.comparison import equal, numbers_of
from workbench.tensors.values import is_inexact, is_plain, leaves, tensors_in

_MOST_DIMS = 6


def behind_getitem(pair: Pair, name: str) -> str:
    """The new operator that a `getitem` unpacks, unless it only picks the wrong result."""
    node = pair.after.nodes[name]
    if node.target is not operator.getitem or not pair.after.calls[name].inputs:
        return name
    source = pair.after.calls[name].inputs[0]
    results, old = pair.after_run.steps[source].value, pair.old_value(name)
    if not isinstance(results, (tuple, list)) or not pair.changes.is_edited(source):
        return name
    picks_wrongly = any(_agree(result, old) for result in leaves(results))
    return name if picks_wrongly else behind_getitem(pair, source)


def past_relayout(pair: Pair, replay: Replay, root: str, starts: list[str]) -> str:
    """Where the numbers first differ, if `root` has the old ones in another order.

    If only an untouched node differs, and the pass never puts the order back, it is `root`'s fault.
    """

    def is_reordered(name: str) -> bool:
        value = replay.run.steps[name].value
        olds = (pair.before_run.steps[old].value for old in pair.counterparts(name))
        return any(_is_reordering(value, old) for old in olds)

    def differs(name: str) -> bool | None:
        if name in replay.diverged:
            return not is_reordered(name)
        return False if name in replay.matched else None

    def moves_elements(name: str) -> bool:
        step = replay.run.steps[name]
        given = tensors_in(list(step.inputs.values()))[:1]
        return pair.changes.is_edited(name) and any(_is_reordering(step.value, t) for t in given)

    if root not in replay.diverged or not is_reordered(root):
        return root
    for name in roots_of(pair.after, replay.run, starts, differs)[:1]:
        later = pair.after.downstream({name}) - {name}
        if pair.changes.is_edited(name) or any(map(moves_elements, later)):
            return name
    return root


def overlooked_edit(pair: Pair, run: Run, name: str) -> str | None:
    """The edit ahead of an untouched node, to something that `equal` ignores."""

    def differs(source: str) -> bool | None:
        olds = (pair.before_run.steps[old].value for old in pair.counterparts(source))
        alike = [_is_identical(run.steps[source].value, old) for old in olds]
        return not any(alike) if alike else None

    inputs = pair.after.calls[name].inputs
    roots = roots_of(pair.after, run, inputs, differs)
    return next(filter(pair.changes.is_edited, [*roots, *inputs]), None)


def _agree(new: Any, old: Any) -> bool:
    return equal(new, old) or rounding.is_near("loose", new, old)


def _is_reordering(new: Any, old: Any) -> bool:
    """Whether a reshape or some permutation of dims makes one value the other."""
    news, olds = tensors_in(new), tensors_in(old)
    return 0 < len(news) == len(olds) and all(map(_has_same_elements, news, olds))


def _has_same_elements(new: Tensor, old: Tensor) -> bool:
    if not (is_plain(new) and is_plain(old)) or new.numel() != old.numel():
        return False
    orders = itertools.permutations(range(new.dim())) if new.dim() <= _MOST_DIMS else ()
    permuted = (new.permute(order) for order in orders)
    forms = itertools.chain([new.reshape(old.shape)], (t for t in permuted if t.shape == old.shape))
    return any(_agree(form, old) for form in forms)


def _is_identical(new: Any, old: Any) -> bool:
    def same(a: Tensor, b: Tensor) -> bool:
        if not (is_plain(a) and is_plain(b)) or a.is_meta:
            return True
        if (a.dtype, a.storage_offset(), a.stride()) != (b.dtype, b.storage_offset(), b.stride()):
            return False
        signs = (numbers_of(t).double().signbit() for t in (a, b))
        return not is_inexact(a) or torch.equal(*signs)

    return equal(new, old) and all(map(same, tensors_in(new), tensors_in(old)))
