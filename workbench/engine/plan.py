"""The order of a lowering's passes: which have run, which wait, and which are switched off."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from workbench.errors import WorkbenchError, unknown_name
from workbench.recording.passes.conventions import Pass, Repeat


@dataclass(frozen=True, eq=False)
class Entry:
    step: Pass
    enabled: bool = True


Item = Entry | Repeat


def items_of(steps: Iterable[Pass | Repeat]) -> list[Item]:
    return [Entry(step) if isinstance(step, Pass) else step for step in steps]


@dataclass
class Plan:
    """Each enabled entry of `done` made one stage."""

    done: list[Entry] = field(default_factory=list)
    waiting: list[Item] = field(default_factory=list)

    def copy(self) -> "Plan":
        return Plan(list(self.done), list(self.waiting))

    @property
    def entries(self) -> list[Entry]:
        return [*self.done, *(item for item in self.waiting if isinstance(item, Entry))]

    @property
    def pending(self) -> list[Entry]:
        return [item for item in self.waiting if isinstance(item, Entry) and item.enabled]

    @property
    def stage_count(self) -> int:
        return 1 + sum(entry.enabled for entry in self.done)

    def named(self) -> Iterator[tuple[str, Entry]]:
        """A pass that is off keeps its name, so that switching it renames no other."""
        taken, counts = {"trace"}, dict[str, int]()
        for entry in self.entries:
            name = base = entry.step.name
            while name in taken:
                counts[base] = counts.get(base, 1) + 1
                name = f"{base}#{counts[base]}"
            taken.add(name)
            yield name, entry

    def name_of(self, entry: Entry) -> str:
        return next(name for name, other in self.named() if other is entry)

    def find(self, name: str) -> Entry:
        if name == "trace":
            raise WorkbenchError("`trace` is not a pass", "call wb.trace again for another graph")
        entries = dict(self.named())
        if not isinstance(name, str) or name not in entries:
            raise unknown_name("pass", name, entries, "lowering.pipeline")
        return entries[name]

    def rewind(self, position: int) -> None:
        """Make the entries from this position on wait again."""
        self.waiting[:0] = self.done[position:]
        del self.done[position:]

    def switch(self, entry: Entry, enabled: bool) -> None:
        self.rewind(self.entries.index(entry))
        self.waiting[self.waiting.index(entry)] = replace(entry, enabled=enabled)

    def move(self, entry: Entry, position: int) -> None:
        current, displaced = self.entries.index(entry), self.entries[position]
        self.rewind(min(current, position))
        self.waiting.remove(entry)
        self.waiting.insert(self.waiting.index(displaced) + (position > current), entry)

    def adopt(self, steps: Sequence[Pass]) -> None:
        """Put these in place of the passes that have run. Those that are off stay put."""
        coming = iter(steps)
        places = [(next(coming, None) if old.enabled else old.step, old) for old in self.done]
        same = [*(step is old.step for step, old in places), False].index(False)
        del self.done[same:]
        self.waiting[:0] = [Entry(step, old.enabled) for step, old in places[same:] if step]

    def unroll(self, repeat: Repeat, modified: list[bool]) -> None:
        """Replace the waiting `repeat` by another round, if its last one changed anything."""
        last_round = self.done[-repeat.stages :]
        ran = sum(entry.enabled for entry in last_round)
        again: list[Item] = []
        if repeat.rounds_left and ran and any(modified[-ran:]):
            off = {id(entry.step) for entry in last_round if not entry.enabled}
            again = [
                Entry(step, id(step) not in off) if isinstance(step, Pass) else step
                for step in repeat.passes
            ]
            again.append(replace(repeat, rounds_left=repeat.rounds_left - 1))
        self.waiting[:1] = again
