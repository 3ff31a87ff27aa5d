"""Pairing the nodes of two graphs that share no history, by their values and their modules.

This gives the evidence that watching a pass would have. `matching` goes on from it by structure.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from workbench.graph.changes import Side
from workbench.graph.lineage import Evidence
from workbench.graph.places import Place
from workbench.graph.program import CALLS, Program, op_name
from workbench.tensors.comparison import equal, has_data
from workbench.tensors.values import aspect, is_packed, is_plain, tensors_in

_SAMPLES = 256
# Distances are relative to the sum of both norms, so unrelated tensors are about 0.7 apart.
_EQUAL, _ALIKE = 1e-6, 0.35


def evidence_between(before: Side, after: Side) -> Evidence:
    pairs = dict(_by_values(before, after))
    for key in (lambda place: (place.module, place.code), lambda place: place.module):
        for new, old in _by_place(before, after, key):
            if new not in pairs and old not in pairs.values():
                pairs[new] = old
    return Evidence(replaced={new: [("", old)] for new, old in pairs.items()})


def _samples(side: Side) -> dict[torch.Size, dict[str, Tensor]]:
    """By shape, the elements of each call's value at places that depend on that shape alone."""
    found: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)
    for name, node in side.program.nodes.items():
        value = side.value(name) if node.op in CALLS else None
        if not (isinstance(value, Tensor) and is_plain(value) and value.numel()):
            continue
        if not (value.is_meta or is_packed(value.dtype)):
            count, source = value.numel(), torch.Generator().manual_seed(0)
            few = count <= _SAMPLES
            places = (
                torch.arange(count) if few else torch.randint(count, (_SAMPLES,), generator=source)
            )
            sample = value.detach().reshape(-1)[places.to(value.device)].cpu()
            numbers = sample.real + sample.imag if sample.is_complex() else sample
            found[value.shape][name] = (
                numbers.double().nan_to_num(0, 1e30, -1e30).clamp(-1e30, 1e30)
            )
    return found


def _by_values(before: Side, after: Side) -> Iterator[tuple[str, str]]:
    """Nodes that are each the nearest to the other. Unequal ones must lie in the same module."""
    old_samples, a, b = _samples(before), before.program, after.program
    modules = {a.place(n).module for n in a.nodes} & {b.place(n).module for n in b.nodes}

    def elsewhere(new: str, old: str) -> bool:
        both = {b.place(new).module, a.place(old).module}
        return len(both) == 2 and both <= modules

    def rank(pair: tuple[str, str]) -> tuple[bool, bool, int]:
        """Of equal values, the first is where a difference comes in."""
        new, old = pair
        other_op = op_name(b.nodes[new]) != op_name(a.nodes[old])
        return elsewhere(new, old), other_op, b.order[new] + a.order[old]

    for shape, samples in _samples(after).items():
        if shape not in old_samples:
            continue
        news, olds = list(samples), list(old_samples[shape])
        apart = _distances(*(torch.stack([*s.values()]) for s in (samples, old_samples[shape])))
        nearest = torch.minimum(apart.amin(0, keepdim=True), apart.amin(1, keepdim=True))
        is_nearest = (apart <= nearest * 1.001 + _EQUAL) & (apart < _ALIKE)
        found = [
            (news[i], olds[j])
            for i, j in is_nearest.nonzero().tolist()
            if apart[i, j] < _EQUAL or not elsewhere(news[i], olds[j])
        ]
        free_news, free_olds = set(news), set(olds)
        for new, old in sorted(found, key=rank):
            if new in free_news and old in free_olds:
                free_news.remove(new)
                free_olds.remove(old)
                yield new, old


def _distances(news: Tensor, olds: Tensor) -> Tensor:
    norms = news.norm(dim=1)[:, None] + olds.norm(dim=1)
    apart = torch.cdist(news, olds, compute_mode="donot_use_mm_for_euclid_dist")
    return apart / norms.clamp(min=torch.finfo(norms.dtype).tiny)


def _by_place(
    before: Side, after: Side, key: Callable[[Place], Hashable]
) -> Iterator[tuple[str, str]]:
    """However a line or a module is decomposed, its last node gives its result."""
    old_ends = _ends(before.program, key)
    for place, news in _ends(after.program, key).items():
        olds = old_ends.get(place, [])
        for new, old in zip(news, olds, strict=True) if len(news) == len(olds) else ():
            if aspect(after.value(new), "shape") == aspect(before.value(old), "shape"):
                yield new, old


def _ends(program: Program, key: Callable[[Place], Hashable]) -> dict[Hashable, list[str]]:
    """For each place, the last node of each unbroken stretch of nodes that come from there."""
    calls = (n for n, node in program.nodes.items() if node.op in CALLS and node.users)
    found = defaultdict(list)
    for place, names in groupby(calls, lambda name: key(program.place(name))):
        last = list(names)[-1]
        if program.place(last):
            found[place].append(last)
    return found


def same_up_to_names(a: Program, b: Program) -> bool:
    """Whether two graphs make the same calls in the same order, on equal constants."""
    if len(a.nodes) != len(b.nodes):
        return False
    renamed = dict(zip(a.nodes, b.nodes, strict=True))
    for old, new in renamed.items():
        x, y, call = a.nodes[old], b.nodes[new], b.calls[new]
        inputs = tuple(map(renamed.get, a.calls[old].inputs))
        if (x.op, a.calls[old].literals, inputs) != (y.op, call.literals, call.inputs):
            return False
        if x.op in ("call_function", "call_method") and op_name(x) != op_name(y):
            return False
        if not _same_attribute(a.attributes.get(old), b.attributes.get(new)):
            return False
    return True


def _same_attribute(a: object, b: object) -> bool:
    if isinstance(a, GraphModule) and isinstance(b, GraphModule):
        return same_up_to_names(Program(a), Program(b))
    if isinstance(a, nn.Module) and isinstance(b, nn.Module):
        return type(a) is type(b) and _same_attribute(
            [*a.state_dict().values()], [*b.state_dict().values()]
        )
    if not tensors_in(a):
        return type(a) is type(b)
    alike = all(aspect(a, name) == aspect(b, name) for name in ("shape", "dtype"))
    return alike and (not (has_data(a) and has_data(b)) or equal(a, b))
