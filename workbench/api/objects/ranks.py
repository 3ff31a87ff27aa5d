"""One recording from those that the ranks of a program have saved."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.execution.peers import show_ranks
from workbench.files import reader
from workbench.files.trust import Trust
from workbench.results.finding import Finding
from workbench.results.reasons import Reason

T = TypeVar("T", bound=Hashable)


def _identity(finding: Finding) -> Hashable:
    return finding.id, finding.source


def _ranks_of(having: Mapping[int, Iterable[T]]) -> dict[T, list[int]]:
    found = defaultdict[T, list[int]](list)
    for rank, items in sorted(having.items()):
        for item in dict.fromkeys(items):
            found[item].append(rank)
    return found


def read_rank(path: Path, retold: Callable[[Finding], Finding] = lambda f: f) -> Recording:
    return Recording._from_parts(reader.read(path, Trust(), retold=retold))


def _keyed(recording: Recording) -> Iterator[tuple[Hashable, tuple[str, Lowering]]]:
    """Each titled lowering under a key that is equal on ranks that say the same.

    Ranks check different calls, so a lowering with an error is known by its findings alone.
    """
    counts = Counter[Hashable]()
    for title, lowering in zip(recording.titles, recording, strict=True):
        findings = frozenset((_identity(f), f.severity) for f in lowering.findings)
        key = findings if lowering.verdict else (title, findings, tuple(lowering.gaps))
        counts[key] += 1
        yield (key, counts[key]), (title, lowering)


def of_all_ranks(
    ranks: Iterable[int], read: Callable[[int, Callable[[Finding], Finding]], Recording]
) -> Recording:
    """Merge the recordings of all ranks.

    Of the lowerings that say the same, the lowest rank's is kept, and its title names them all.
    `read` gives a rank's recording, with a function applied to each finding.
    """
    recordings = {rank: read(rank, lambda finding: finding) for rank in ranks}
    showing = _ranks_of({n: map(_identity, each.findings) for n, each in recordings.items()})

    def retold(finding: Finding) -> Finding:
        having = showing.get(_identity(finding))
        if finding.ranks or not having:  # Ranks that judged a graph together have said it.
            return finding
        cause = f"{finding.cause}\nthis shows on {show_ranks(having)}"
        return replace(finding, cause=cause, ranks=tuple(having))

    recordings |= {rank: read(rank, retold) for rank, each in recordings.items() if each.findings}
    keyed = {rank: dict(_keyed(each)) for rank, each in recordings.items()}
    titled, gaps = [], {rank: list(each.unchecked) for rank, each in recordings.items()}
    for key, having in _ranks_of(keyed).items():
        title, kept = keyed[having[0]][key]
        titled.append((f"{title}, on {show_ranks(having)}", kept))
        for rank in having[1:]:
            gaps[rank] += [gap for gap in keyed[rank][key][1].gaps if gap not in kept.gaps]
    notes = _ranks_of({rank: each.notes for rank, each in recordings.items()})
    checked, made = map(sum, zip(*(each.calls for each in recordings.values()), strict=True))
    lowest, shown = recordings[min(recordings)], [id(lowering) for _, lowering in titled]
    positions = {at: shown.index(id(each)) for at, each in enumerate(lowest) if id(each) in shown}
    return Recording(
        titled,
        (f"on {show_ranks(having)}, {note}" for note, having in notes.items()),
        (Reason(g.kind, f"on {show_ranks(having)}, {g}") for g, having in _ranks_of(gaps).items()),
        (checked, made),
        lowest._frames.moved(positions),
    )
