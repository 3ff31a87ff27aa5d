"""From the node where a difference first shows to the edit that causes it."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import map_arg

from workbench.checks.compare.neighbours import Neighbours
from workbench.checks.compare.pair import Pair, roots_of
from workbench.checks.locate.replay import Replay
from workbench.graph.program import op_name
from workbench.graph.run import Run
from workbench.tensors import rounding
from workbench.tensors.comparison import equal, numbers_of
from workbench.tensors.values import is_inexact, is_packed, is_plain, leaves, tensors_in

_MOST_DIMS = 6
_CUTS = {"select", "slice", "narrow", "split", "split_with_sizes", "chunk", "unbind"}


def behind_unpacking(pair: Pair, name: str, has_wrong_numbers: bool = True) -> str:
    """The new operator that a node takes its part from, unless it only picks the wrong part.

    Or the node that was put in front of it, if its own rewrite is right.
    """
    if has_wrong_numbers and (inserted := Neighbours(pair, name).inserted()):
        return inserted
    picked, old = pair.after_run.steps[name].value, pair.old_value(name)

    def is_right(part: Any) -> bool:
        return _agree(part, old) and not (has_wrong_numbers and equal(part, picked))

    return _behind(pair, name, old, is_right)


def _behind(pair: Pair, name: str, old: Any, is_right: Callable[[Any], bool]) -> str:
    target, inputs = pair.after.nodes[name].target, pair.after.calls[name].inputs
    if not inputs or not pair.changes.is_edited(source := inputs[0]):
        return name
    whole = pair.after_run.steps[source].value
    parts: Iterable[Any]
    if target is operator.getitem and isinstance(whole, (tuple, list)):
        parts = leaves(whole)
    elif _is_cut(pair, name) and _is_cut_like(pair, name, whole, old):
        parts = _windows_like(whole, old)
    else:
        return name
    return name if any(map(is_right, parts)) else _behind(pair, source, old, is_right)


def _is_cut(pair: Pair, name: str) -> bool:
    """Whether a new node is a plain cut of a new result, as after a horizontal fusion."""
    source = pair.after.calls[name].inputs[0]
    is_new = not pair.counterparts(source) and pair.changes.is_edited(name)
    return is_new and not _CUTS.isdisjoint(op_name(pair.after.nodes[name]).split("."))


def _is_cut_like(pair: Pair, name: str, whole: Any, old: Any) -> bool:
    """Whether the cut has the right size and step, so that only its place can be wrong."""
    if not all(is_plain(each) and each.numel() and not each.is_meta for each in (whole, old)):
        return False
    if is_packed(whole.dtype) or is_packed(old.dtype):
        return False
    parts = tensors_in(pair.after_run.steps[name].value)
    return any(t.shape == old.shape and set(t.stride()) <= set(whole.stride()) for t in parts)


def _windows_like(whole: Tensor, old: Tensor) -> Iterator[Tensor]:
    """The runs of `whole` along one dim that have the shape of `old`, and about its peak."""
    for dim in range(whole.dim() if whole.dim() - old.dim() in (0, 1) else 0):
        like = old if old.dim() == whole.dim() else old.unsqueeze(dim)
        if like.shape[dim] > whole.shape[dim]:
            continue
        windows = whole.unfold(dim, like.shape[dim], 1).movedim(dim, 0).movedim(-1, dim + 1)
        if windows.shape[1:] == like.shape:
            sizes = _magnitudes(like)
            peak = torch.unravel_index(sizes.argmax(), like.shape)
            at_peak = _magnitudes(windows.movedim(0, -1)[peak])
            is_near = (at_peak - sizes.max()).abs() <= sizes.max() / 8
            yield from (windows[start].reshape(old.shape) for start in is_near.nonzero()[:, 0])


def _magnitudes(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.complex128).abs().nan_to_num(0, 0)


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


def has_moved_to(pair: Pair, old: str, new: str) -> bool:
    """Whether a new call is a removed one, but for one operand that it takes from further up."""
    if old not in pair.before.nodes or new not in pair.after.nodes or new in pair.lineage.same:
        return False
    was, now = pair.before.nodes[old], pair.after.nodes[new]
    if (was.target, len(was.args), was.kwargs) != (now.target, len(now.args), now.kwargs):
        return False
    olds = map_arg(was.args, lambda node: node.name)
    news = map_arg(now.args, lambda node: pair.lineage.same.get(node.name))
    others = [(a, b) for a, b in zip(olds, news, strict=True) if a != b]
    if len(others) != 1 or not all(isinstance(name, str) for name in others[0]):
        return False
    later, earlier = map(str, others[0])
    return earlier in pair.before.nodes and later in pair.before.downstream({earlier})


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
