"""The difference between two stages, as tables and as code."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from html import escape

import pandas as pd

from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.graph.program import CALLS, Program, named_arguments, op_name
from workbench.investigate.cost import Cost
from workbench.lineage.changes import Change, Changes, Side, pattern_of, show_call
from workbench.lineage.lineage import Evidence, Lineage, lineage_between
from workbench.lineage.matching import match
from workbench.views.times import edit_times

_COLUMNS = ["change", "node", "op", "origin", "what", "before", "after", "edit"]
_MOST_EDITS = 30


def changes_between(stages: Sequence[JudgedStage], start: int, end: int) -> Changes:
    before, after = (Side(stages[index].program, stages[index].run) for index in (start, end))
    if end == start + 1:
        return Changes(before, after, stages[end].lineage)
    lineage = lineage_between(stages, start, end)
    if abs(end - start) > 1:
        lineage = _reunited(lineage, before.program, after.program)
    return Changes(before, after, lineage)


def _reunited(lineage: Lineage, before: Program, after: Program) -> Lineage:
    """The lineage, where a call that was taken apart and put together again is the same node."""

    def is_alike(new: str, old: str) -> bool:
        return op_name(after.nodes[new]) == op_name(before.nodes[old])

    def pair(candidates: Iterable[tuple[str, str]]) -> None:
        taken = set(same.values())
        for new, old in candidates:
            if new not in same and old not in taken:
                same[new] = old
                taken.add(old)

    same: dict[str, str] = {}
    heirs = ((new, old) for new, olds in lineage.counterparts.items() for old in olds)
    pair(each for each in (*lineage.same.items(), *heirs) if is_alike(*each))
    kept = Evidence(kept={new: ("", old) for new, old in same.items()})
    pair(each for each in match(before, after, {"": kept}).same.items() if is_alike(*each))
    pair(lineage.same.items())
    found = {new: old for new, old in same.items() if lineage.same.get(new) != old}
    counterparts = {n: (o, *lineage.counterparts.get(n, ())) for n, o in found.items()}
    bodies = {
        path: (old, _reunited(inner, before.bodies[old], after.bodies[path]))
        for path, (old, inner) in lineage.bodies.items()
    }
    origins = lineage.origins | found
    return Lineage(same, lineage.counterparts | counterparts, origins, bodies, edits=lineage.edits)


@dataclass(frozen=True)
class Rewrite:
    """The changes that one rewrite made at one place."""

    prefix: str  # Of the body that it lies in.
    changes: Changes
    parts: list[Change]

    @property
    def site(self) -> str:
        edited = [part for part in self.parts if part.is_edit] or self.parts
        return self.prefix + edited[-1].node

    def code(self) -> list[str]:
        """The rewrite as a diff. Old lines use the new names, so that renaming changes none."""
        before, after = self.changes.before.program, self.changes.after.program
        survivors = self.changes.lineage.survivors

        def renamed(old: str) -> str:
            return survivors.get(old) or (f"{old}_old" if old in after.nodes else old)

        old_lines, new_lines = [], []
        for part in self.parts:
            if part.change == "removed":
                old_lines.append(f"- {show_call(before.nodes[part.node], renamed)}")
                continue
            line = show_call(after.nodes[part.node])
            effects = [f"{f.name} {f.before} → {f.after}" for f in part.fields if not f.is_edit]
            effects += ["contents changed" for f in part.fields if f.kind == "attribute"]
            comment = f"  # {', '.join(effects)}" if effects else ""
            was = (
                show_call(before.nodes[part.origin], renamed)
                if part.fields and part.origin
                else None
            )
            if was not in (None, line) and part.is_edit:
                old_lines.append(f"- {was}")
            same_text = part.fields and (was == line or not part.is_edit)
            new_lines.append(f"{'~' if same_text else '+'} {line}{comment}")
        return old_lines + new_lines

    def steps(self) -> list["Rewrite"]:
        """The rewrite in the steps that the pass took, where it replaced several nodes in turn.

        Each time that one line of the pass takes the users of a node away, a step ends.
        """
        made = {part: found for part in self.parts if (found := self.changes.made_at(part))}
        edits, ends = self.changes.lineage.edits, defaultdict(set)
        for part, (position, line) in made.items():
            if part.change == "removed" and edits[position].kind == "rewire":
                ends[line].add(position)
        cuts = sorted(max(ends.values(), key=len, default=()))[:-1]
        if not cuts:
            return [self]
        when = {part: position for part, (position, _) in made.items()}
        removed = {part.node: part for part in self.parts if part.change == "removed"}
        for name, part in reversed(removed.items()):  # Dead code goes with the user that it lost.
            if part not in when or edits[when[part]].kind == "erase":
                users = (removed.get(u.name) for u in self.changes.before.program.nodes[name].users)
                when[part] = max((when.get(u, 0) for u in users if u), default=len(edits))
        steps: dict[int, list[Change]] = defaultdict(list)
        for part in self.parts:
            steps[bisect_left(cuts, when.get(part, len(edits)))].append(part)
        return [replace(self, parts=steps[number]) for number in sorted(steps)]

    @cached_property
    def constants(self) -> list[str]:
        """Real numbers, such as an `eps`, that are given under one name and have changed."""
        olds = [p.origin for p in self.parts if p.change != "added" and p.is_edit and p.origin]
        news = [p.node for p in self.parts if p.change != "removed" and p.is_edit]
        was = _real_arguments(self.changes.before.program, olds)
        now = _real_arguments(self.changes.after.program, news)
        return [
            f"{name} {min(old)} → {min(now[name])}"
            for name, old in was.items()
            if len(old) == len(now.get(name, ())) == 1 and old != now[name]
        ]

    def describe(self) -> str:
        counts = Counter((part.change, part.op) for part in self.parts if part.change != "changed")
        words = [
            f"{'+' if change == 'added' else '−'}{op}" + (f" ×{n}" if n > 1 else "")
            for (change, op), n in counts.items()
        ]
        for part in self.parts:
            if part.change == "changed":
                fields = [f for f in part.fields if f.is_edit] or part.fields
                swapped = [f"{f.before} → {f.after}" for f in fields if f.kind == "op"]
                words += swapped or [f"{part.op}: {', '.join(f.name for f in fields)}"]
        return "; ".join([*self.constants, *words])


def _real_arguments(program: Program, names: Iterable[str]) -> dict[str, set[float]]:
    found = defaultdict(set)
    for name in names:
        for key, value in named_arguments(program.nodes[name], defaults=True).items():
            if type(value) is float and value == value:
                found[key].add(value)
    return found


def _all_rewrites(changes: Changes, prefix: str = "") -> Iterator[Rewrite]:
    yield from (Rewrite(prefix, changes, parts) for parts in changes.rewrites)
    for path, body in changes.bodies.items():
        yield from _all_rewrites(body, f"{prefix}{path}.")


def _operator_counts(side: Side) -> Counter[str]:
    nodes = (node for _, program in side.program.walk() for node in program.nodes.values())
    return Counter(op_name(node) for node in nodes if node.op in CALLS)


class Diff:
    """What changes between two stages. A node that was only renamed has not changed."""

    def __init__(
        self, changes: Changes, before: str, after: str, costs: tuple[Cost, Cost] | None = None
    ) -> None:
        self.before, self.after = before, after
        self.changes, self._costs = changes, costs

    @cached_property
    def folded(self) -> list[list[Rewrite]]:
        """The rewrites, with those that make the same edit together. A changed number is first."""
        groups: dict[Hashable, list[Rewrite]] = defaultdict(list)
        for rewrite in _all_rewrites(self.changes):
            programs = rewrite.changes.after.program, rewrite.changes.before.program
            groups[pattern_of(rewrite.parts, *programs, with_values=True)].append(rewrite)
        return sorted(
            groups.values(),
            key=lambda g: (not any(part.is_edit for part in g[0].parts), not g[0].constants),
        )

    def _names(self, change: str) -> list[str]:
        rewrites = _all_rewrites(self.changes)
        return [r.prefix + part.node for r in rewrites for part in r.parts if part.change == change]

    @property
    def added(self) -> list[str]:
        """Nodes that only the later stage has."""
        return self._names("added")

    @property
    def removed(self) -> list[str]:
        """By their names in the earlier stage."""
        return self._names("removed")

    @property
    def changed(self) -> list[str]:
        """Nodes with another op, arguments, shape, dtype or strides."""
        return self._names("changed")

    def __len__(self) -> int:
        return sum(len(rewrite.parts) for group in self.folded for rewrite in group)

    @property
    def nodes(self) -> pd.DataFrame:
        """A row for each added, removed or changed node. `edit` is its row in `edits`."""
        rows = [
            (
                part.change,
                rewrite.prefix + part.node,
                part.op,
                part.origin and rewrite.prefix + part.origin,
                ", ".join(item.name for item in part.fields),
                "; ".join(item.before for item in part.fields),
                "; ".join(item.after for item in part.fields),
                number,
            )
            for number, group in enumerate(self.folded)
            for rewrite in group
            for part in rewrite.parts
        ]
        return pd.DataFrame(rows, columns=_COLUMNS)

    @property
    def edits(self) -> pd.DataFrame:
        """A row for each distinct edit, with how often and where it was made."""
        rows = [(g[0].describe(), len(g), [rewrite.site for rewrite in g]) for g in self.folded]
        return pd.DataFrame(rows, columns=["edit", "count", "sites"])

    @property
    def operators(self) -> pd.DataFrame:
        """A row for each operator, with its calls before and after. The largest change is first."""
        before, after = map(_operator_counts, (self.changes.before, self.changes.after))
        rows = [(op, before[op], after[op], after[op] - before[op]) for op in before | after]
        rows.sort(key=lambda row: (-abs(row[3]), -row[2], row[0]))
        return pd.DataFrame(rows, columns=["op", "before", "after", "change"]).set_index("op")

    def times(self) -> pd.DataFrame:
        """The seconds `before` and `after` for each edit, the one that loses the most first.

        Nodes that no edit touches have a row for each operator. Both stages are run to time them.
        """
        if self._costs is None:
            raise WorkbenchError("the graphs of a fix are not timed", "ask after lowering.use(fix)")
        with working_conditions():
            before, after = (cost.timed() for cost in self._costs)
        if not (before and after):
            name = self.after if before else self.before
            raise WorkbenchError(f"`{name}` has no nodes that ran", "see lowering.summary")
        return edit_times(self.changes, self.folded, before, after)

    @property
    def code(self) -> str:
        """Every edit as lines of code. `~` marks a line whose result changed and its text not."""
        return "\n".join(line for rewrite in _all_rewrites(self.changes) for line in rewrite.code())

    @property
    def counts(self) -> str:
        """How many nodes are added, removed and changed, as in `+2 −1`."""
        found = zip("+−~", (self.added, self.removed, self.changed), strict=True)
        return " ".join(f"{sign}{len(names)}" for sign, names in found if names) or "no change"

    def __repr__(self) -> str:
        lines = [f"{self.before} → {self.after}: {self.counts}"]
        for first, *others in self.folded[:_MOST_EDITS]:
            repeats = f", same edit ×{len(others) + 1}" if others else ""
            lines += [f"@@ {first.site}{repeats}", *first.code()]
        if len(self.folded) > _MOST_EDITS:
            lines.append(f"… and {len(self.folded) - _MOST_EDITS} more edits; see .edits and .code")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        shades = {"+": "#2da44e33", "-": "#cf222e33", "~": "#bf870033", "@": "#8882"}
        lines = (
            f'<div style="background:{shades.get(line[:1], "none")}">{escape(line)}</div>'
            for line in repr(self).splitlines()
        )
        return f'<pre style="white-space:pre-wrap;line-height:1.5">{"".join(lines)}</pre>'
