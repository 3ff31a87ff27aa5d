"""Pairing the nodes of two runs by what they computed, and by where in the model they lie."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import groupby

import torch
from torch import Tensor

from workbench.graph.places import Place
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Run
from workbench.lineage.changes import Side
from workbench.lineage.lineage import Evidence
from workbench.tensors.comparison import numbers_of
from workbench.tensors.values import aspect, is_plain, tensors_in

_SAMPLES = 48
_NEAREST = 16  # Candidates for each node. Copies and no-op views make several equally good.
_CLOSE = 0.01  # Nearer than this, values alone are proof.
_RELATED = 0.7  # Unrelated tensors are about 1.4 apart.
_TIED = 1e-4  # Nearer than this, the operator counts for more than the distance.
_MASK = 1e4  # Larger magnitudes are left out, or all that holds one mask would look alike.


@functools.lru_cache(256)
def _positions(shape: torch.Size) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(
        torch.randint(size, (_SAMPLES,), generator=generator, device="cpu") for size in shape
    )


def _samples(run: Run, names: Iterable[str]) -> dict[Hashable, dict[str, Tensor]]:
    """The same few elements of each node's first tensor, grouped by shape."""
    groups: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)
    for name in names:
        value = run.steps[name].value
        for tensor in tensors_in(value)[:1]:
            if is_plain(tensor) and tensor.numel() and not tensor.is_meta:
                numbers = torch.atleast_1d(numbers_of(tensor))
                places = _positions(numbers.shape)
                kind = numbers.shape, tensor is value, tensor.is_floating_point()
                groups[kind][name] = numbers[places].cpu().double()
    return groups


def _stacked(samples: dict[str, Tensor]) -> Tensor:
    rows = torch.stack(list(samples.values()))
    return rows.where(rows.abs() < _MASK, 0)


def alike(
    before: Side,
    olds: Iterable[str],
    after: Side,
    news: Iterable[str],
    limit: float,
    same: Mapping[str, str],
) -> dict[str, str]:
    """For new nodes, an old one each whose numbers are within `limit` of their own spread."""
    assert before.run is not None and after.run is not None
    old_groups, candidates = _samples(before.run, olds), []
    ranking = _Ranking(before.program, after.program, same)
    for kind, group in _samples(after.run, news if old_groups else ()).items():
        if kind not in old_groups:
            continue
        old_names, old_rows = list(old_groups[kind]), _stacked(old_groups[kind])
        spread = (old_rows - old_rows.median(1, keepdim=True).values).abs().sum(1)
        distances = (torch.cdist(_stacked(group), old_rows, p=1) / spread).nan_to_num(0)
        nearest, columns = (part[:, :_NEAREST].tolist() for part in distances.sort(stable=True))
        for row, new in enumerate(group):
            for apart, column in zip(nearest[row], columns[row], strict=True):
                old = old_names[column]
                if apart <= limit and (apart <= _CLOSE or ranking.reads_no_more(new, old)):
                    candidates.append((ranking.rank(new, old, apart), new, old))
    found: dict[str, str] = {}
    taken = set()
    for _, new, old in sorted(candidates):
        if new not in found and old not in taken:
            found[new] = old
            taken.add(old)
    return found


class _Ranking:
    """What the two graphs say of a pair of nodes whose values are alike."""

    def __init__(self, before: Program, after: Program, same: Mapping[str, str]) -> None:
        self._before, self._after, self._same = before, after, same

    def rank(self, new: str, old: str, apart: float) -> tuple[float, ...]:
        """A sort key, best first. Of equal values, the last with as many readers wins."""
        a, b = self._after.nodes[new], self._before.nodes[old]
        row, column = self._after.order[new], self._before.order[old]
        if (a.op, a.target) == (b.op, b.target):
            return max(apart / 2, _TIED), 0, apart, row, column
        return max(apart, _TIED), 1, apart, abs(len(a.users) - len(b.users)), -row, -column

    def reads_no_more(self, new: str, old: str) -> bool:
        """Whether `new` depends on no input or weight that `old` does not.

        A residual stream looks alike from layer to layer, but each layer has other weights.
        """
        news, olds = self._sources
        return not news[new] & ~olds[old]

    @functools.cached_property
    def _sources(self) -> tuple[dict[str, int], dict[str, int]]:
        """For each node, as bits, the inputs and weights of the old graph that it depends on."""
        known = (*self._before.placeholders, *self._before.attributes)
        bits = {name: 1 << index for index, name in enumerate(known)}
        own = {new: bits[old] for new, old in self._same.items() if old in bits}
        return _spread(self._after, own), _spread(self._before, bits)


def _spread(program: Program, bits: Mapping[str, int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, call in program.calls.items():
        given = (found.get(source, 0) for source in call.inputs)
        found[name] = functools.reduce(operator.or_, given, bits.get(name, 0))
    return found


def evidence_between(before: Side, after: Side, same: Mapping[str, str]) -> Evidence:
    """For graphs with no shared history, the evidence that watching a pass would have given.

    `same` pairs their inputs and weights.
    """
    olds, news = (
        [name for name, node in side.program.nodes.items() if node.op in CALLS]
        for side in (before, after)
    )
    pairs = alike(before, olds, after, news, _RELATED, same) if before.run and after.run else {}
    taken = set(pairs.values())
    for key in (lambda place: (place.module, place.code), lambda place: place.module):
        for new, old in _by_place(before, after, key):
            if new not in pairs and old not in taken:
                pairs[new] = old
                taken.add(old)
    return Evidence(replaced={new: [("", old)] for new, old in pairs.items()})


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
