"""The order of a lowering's passes: which have run, which wait, and which are switched off."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from workbench.errors import WorkbenchError, unknown_name
from workbench.recording.passes.conventions import Item, Manager
from workbench.recording.step import StepSource


@dataclass(frozen=True, eq=False)
class Entry:
    """One place of a pass in the order."""

    source: StepSource
    enabled: bool = True


@dataclass(eq=False)
class Loop:
    """A manager's passes, with a list of entries for each round that has begun."""

    manager: Manager
    rounds: list["Block"]
    least: int = 1  # Rounds that run in any case, because the user has put passes into them.


Block = list[Entry | Loop]


def _block(items: Iterable[Item], off: Collection[int] = ()) -> Block:
    return [
        Loop(item, [_block(item.items, off)])
        if isinstance(item, Manager)
        else Entry(item, id(item) not in off)
        for item in items
    ]


def _copied(block: Block) -> Block:
    return [
        replace(x, rounds=list(map(_copied, x.rounds))) if isinstance(x, Loop) else x for x in block
    ]


@dataclass
class Plan:
    """The passes of a lowering. Each enabled entry of `done` made one stage."""

    _top: Block = field(default_factory=list)
    done: dict[Entry, bool] = field(default_factory=dict)  # In order, and whether it modified.

    @classmethod
    def of(cls, done: Iterable[StepSource], waiting: Iterable[Item]) -> "Plan":
        entries = list(map(Entry, done))
        return cls([*entries, *_block(waiting)], dict.fromkeys(entries, False))

    def copy(self) -> "Plan":
        return Plan(_copied(self._top), dict(self.done))

    def _unrolled(self, block: Block) -> Iterator[Entry]:
        """The entries in order. As in torch's manager, a round follows one that modified."""
        for item in block:
            if isinstance(item, Entry):
                yield item
                continue
            off: set[int] = set()
            for number in range(item.manager.rounds):
                if number == len(item.rounds):
                    item.rounds.append(_block(item.manager.items, off))
                entries = list(self._unrolled(item.rounds[number]))
                yield from entries
                if number + 1 >= item.least and not any(map(self.done.get, entries)):
                    break
                off = {id(entry.source) for entry in entries if not entry.enabled}

    @property
    def entries(self) -> list[Entry]:
        return list(self._unrolled(self._top))

    @property
    def waiting(self) -> list[Entry]:
        return self.entries[len(self.done) :]

    @property
    def pending(self) -> list[Entry]:
        return [entry for entry in self.waiting if entry.enabled]

    @property
    def stage_count(self) -> int:
        return 1 + sum(entry.enabled for entry in self.done)

    def names(self) -> dict[Entry, str]:
        """Each entry's name. One that is off keeps its name, so that switching renames no other."""
        taken, counts, names = {"trace"}, dict[str, int](), {}
        for entry in self.entries:
            name = base = entry.source.name
            while name in taken:
                counts[base] = counts.get(base, 1) + 1
                name = f"{base}#{counts[base]}"
            taken.add(name)
            names[entry] = name
        return names

    def find(self, name: str) -> Entry:
        if name == "trace":
            raise WorkbenchError("`trace` is not a pass", "call wb.trace again for another graph")
        entries = {text: entry for entry, text in self.names().items()}
        if not isinstance(name, str) or name not in entries:
            raise unknown_name("pass", name, entries, "lowering.pipeline")
        return entries[name]

    def rewind(self, position: int) -> None:
        """Make the entries from this position on wait again."""
        self.done = dict(islice(self.done.items(), position))

    def add(self, items: Iterable[Item], before: Entry | None = None) -> Block:
        """Put passes at the end, or ahead of an entry that waits."""
        block = _block(items)
        self._insert(block, before)
        return block

    def remove(self, item: Entry | Loop) -> None:
        block = self._block_of(item)
        assert block is not None
        block.remove(item)

    def put(self, entry: Entry, instead: Iterable[Item]) -> None:
        """Replace an entry, which makes those after it wait."""
        position = self.entries.index(entry)
        self._insert(_block(instead), entry)
        self.remove(entry)
        self.rewind(position)

    def switch(self, entry: Entry, enabled: bool) -> None:
        position, block = self.entries.index(entry), self._block_of(entry) or []
        block[block.index(entry)] = replace(entry, enabled=enabled)
        self.rewind(position)

    def move(self, entry: Entry, position: int) -> None:
        entries = self.entries
        current = entries.index(entry)
        self.remove(entry)
        self._insert([entry], entries[position], after=position > current)
        self.rewind(min(current, position))

    def adopt(self, sources: Sequence[StepSource]) -> None:
        """Put these in place of the passes that have run. Those that are off stay put."""
        coming, done = iter(sources), list(self.done)
        places = [(next(coming, None) if old.enabled else old.source, old) for old in done]
        same = [*(source is old.source for source, old in places), False].index(False)
        fresh = [Entry(source, old.enabled) for source, old in places[same:] if source]
        rest = [
            part
            for item in self._top
            for entries in [list(self._unrolled([item]))]
            for part in (entries if any(e in self.done for e in entries) else [item])
            if part not in self.done
        ]
        self._top = [*done[:same], *fresh, *rest]
        self.rewind(same)

    def _insert(self, items: Block, beside: Entry | None, after: bool = False) -> None:
        block = self._top if beside is None else self._block_of(beside, pins=bool(items)) or []
        position = len(block) if beside is None else block.index(beside) + after
        block[position:position] = items

    def _block_of(
        self, item: Entry | Loop, within: Block | None = None, pins: bool = False
    ) -> Block | None:
        """The block that holds an item. With `pins`, the rounds up to that one always run."""
        within = self._top if within is None else within
        if item in within:
            return within
        for loop in (each for each in within if isinstance(each, Loop)):
            for number, block in enumerate(loop.rounds, 1):
                if found := self._block_of(item, block, pins):
                    if pins:
                        loop.least = max(loop.least, number)
                    return found
        return None
