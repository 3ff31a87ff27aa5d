"""Finding the few items of a list that make something fail."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def minimise(
    items: Sequence[T],
    fails: Callable[[tuple[T, ...]], bool],
    guess: Callable[[tuple[T, ...]], tuple[T, ...]] | None = None,
    most: int | None = None,
) -> tuple[T, ...]:
    """Those of some failing items that still fail, and of which no single one can go.

    The result is the last selection that `fails` accepted, or else all the items. `guess` picks
    the likely ones from the shortest failing slice. More than `most` items are not thinned out.
    """
    fails = functools.cache(fails)
    kept = _shortest_slice(tuple(items), fails)
    if guess and (likely := guess(kept)) != kept and fails(likely):
        kept = _shortest_slice(likely, fails)
    return kept if most is not None and len(kept) > most else _thinned(kept, fails)


def _shortest_slice(items: tuple[T, ...], fails: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Halve while a half fails, which keeps trials small. Then move both ends inwards."""
    while len(items) > 1:
        middle = len(items) // 2
        half = next(filter(fails, (items[:middle], items[middle:])), None)
        if half is None:
            ends, starts = range(middle + 1, len(items)), range(middle - 1, 0, -1)
            end = middle + 1 + bisect_left(ends, True, key=lambda at: fails(items[:at]))
            start = middle - 1 - bisect_left(starts, True, key=lambda at: fails(items[at:end]))
            return items[start:end]
        items = half
    return items


def _thinned(items: tuple[T, ...], fails: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Drop eighths, then sixteenths, and so on, until no single item can go."""
    size = len(items) // 8 or 1
    while size:
        had, position = len(items), 0
        while position < len(items):
            rest = items[:position] + items[position + size :]
            if fails(rest):
                items = rest
            else:
                position += size
        if size > 1 or len(items) == had:  # Single items are tried again while any goes.
            size //= 2
    return items
