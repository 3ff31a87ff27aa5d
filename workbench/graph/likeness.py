"""Pairing the nodes of two runs by what they computed."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from workbench.graph.run import Run
from workbench.tensors.comparison import numbers_of
from workbench.tensors.values import is_plain, tensors_in

_SAMPLES = 48
_NEAREST = 16  # Candidates for each node. Copies and no-op views make several equally good.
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
    before: Run,
    olds: Iterable[str],
    after: Run,
    news: Iterable[str],
    limit: float,
    same_op: Callable[[str, str], bool],
) -> dict[str, str]:
    """For new nodes, an old one each whose numbers are within `limit` of their own spread."""
    old_groups = _samples(before, olds)
    candidates = []
    for kind, group in _samples(after, news if old_groups else ()).items():
        if kind not in old_groups:
            continue
        old_names, old_rows = list(old_groups[kind]), _stacked(old_groups[kind])
        spread = (old_rows - old_rows.median(1, keepdim=True).values).abs().sum(1)
        distances = (torch.cdist(_stacked(group), old_rows, p=1) / spread).nan_to_num(0)
        nearest, columns = (part[:, :_NEAREST].tolist() for part in distances.sort(stable=True))
        for row, new in enumerate(group):
            for apart, column in zip(nearest[row], columns[row], strict=True):
                if apart <= limit:
                    old = old_names[column]
                    # Of a rewrite's steps with one value, the last has the old node's users.
                    rank = (0, row, column) if same_op(new, old) else (1, -row, -column)
                    candidates.append((apart, rank, new, old))
    found: dict[str, str] = {}
    taken = set()
    for *_, new, old in sorted(candidates):
        if new not in found and old not in taken:
            found[new] = old
            taken.add(old)
    return found
