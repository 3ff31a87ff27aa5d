"""Working out which node became which, from the surest evidence to the weakest."""

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

from workbench.graph.program import CALLS, Program
from workbench.graph.structure import fits, leading_only_to, match_by_structure
from workbench.lineage.changes import Side
from workbench.lineage.edits import Edit
from workbench.lineage.lineage import Evidence, Lineage
from workbench.lineage.pairing import alike
from workbench.tensors.comparison import equal
from workbench.tensors.values import identity

_ALIKE = 0.1  # Of a tensor's spread. Unrelated tensors are about 1.4 apart.


def match(before: Program, after: Program, evidence: Mapping[str, Evidence]) -> Lineage:
    """`evidence` is by graph path, as a watched pass gives it."""
    return _match(before, after, evidence, "", "")


def _match(
    before: Program, after: Program, evidence: Mapping[str, Evidence], old_path: str, new_path: str
) -> Lineage:
    own = evidence.get(new_path, Evidence())
    lineage = _Matcher(before, after, own, old_path).lineage()
    lineage.edits = tuple(e for e in own.edits if not _is_copy(e, before, after, lineage))
    for name, node in after.nodes.items():
        path = str(node.target)
        if node.op not in ("get_attr", "call_module") or path not in after.bodies:
            continue
        old = str(before.nodes[lineage.same[name]].target) if name in lineage.same else path
        if old in before.bodies:
            paths = f"{old_path}.{old}".lstrip("."), f"{new_path}.{path}".lstrip(".")
            inner = _match(before.bodies[old], after.bodies[path], evidence, *paths)
            lineage.bodies[path] = old, inner
    return lineage


def _is_copy(edit: Edit, before: Program, after: Program, lineage: Lineage) -> bool:
    """Whether an edit only made a node again, as a retrace does with most."""
    if edit.kind != "create" or edit.new not in lineage.same:
        return False
    new, old = edit.new, lineage.same[edit.new]
    is_same_operator = after.nodes[new].target == before.nodes[old].target
    return is_same_operator and after.calls[new].literals == before.calls[old].literals


class _Matcher:
    """The lineage of one graph, as it is being worked out."""

    def __init__(self, before: Program, after: Program, evidence: Evidence, path: str) -> None:
        self.before, self.after = before, after
        self.same: dict[str, str] = {}
        self.taken: dict[str, str] = {}
        self.stands_for: dict[str, list[str]] = defaultdict(list)
        self.origins: dict[str, str] = {}

        def own(found: Mapping[str, tuple[str, str]]) -> dict[str, str]:
            known = {new: old for new, (where, old) in found.items() if where == path}
            return {n: o for n, o in known.items() if n in after.nodes and o in before.nodes}

        self._kept, self._stamped = own(evidence.kept), own(evidence.stamped)
        # A retrace that edits as it goes never says which node takes another's users.
        self._hides_replacements = evidence.is_retraced and not evidence.replaced
        self._replaced = {
            new: [old for where, old in olds if where == path and old in before.nodes]
            for new, olds in evidence.replaced.items()
            if new in after.nodes
        }

    def pair(self, new: str, old: str) -> None:
        if new not in self.same and old not in self.taken:
            self.same[new], self.taken[old] = old, new

    def _stand_in(self, new: str, old: str) -> None:
        if self._same_op(new, old):
            self.pair(new, old)
        if self.same.get(new) != old and old not in self.stands_for[new]:
            self.stands_for[new].append(old)

    def _same_op(self, new: str, old: str) -> bool:
        a, b = self.after.nodes[new], self.before.nodes[old]
        return a.op == b.op and a.target == b.target

    def lineage(self) -> Lineage:
        for new, old in self._kept.items():
            if self.after.nodes[new].op in CALLS or self._same_op(new, old):
                self.pair(new, old)
        self._match_interface()
        self._match_replacements()
        self._match_stamps()
        self._match_parts()
        open_ = [n for n in self.after.nodes if n == self.after.output or not self._is_settled(n)]
        calls = [name for name, node in self.after.nodes.items() if node.op in CALLS]
        is_blind = self._hides_replacements or self._kept.keys().isdisjoint(calls)
        return replace(self._completed({}), guessed=tuple(open_ if is_blind else ()))

    def rematched(self, first: Lineage, by_value: Mapping[str, str]) -> Lineage:
        """Start again from what was more than a guess, with values as evidence."""
        for new in self.after.nodes.keys() - set(first.guessed):
            if new in first.same:
                self.pair(new, first.same[new])
            olds = first.counterparts.get(new, ())
            self.stands_for[new] = [old for old in olds if old != first.same.get(new)]
            self.origins.update({new: first.origins[new]} if new in first.origins else {})
        self._match_interface()
        for new, old in by_value.items():
            self._stand_in(new, old)
        return self._completed(by_value)

    def _is_settled(self, name: str) -> bool:
        return bool(self._values_of(name)) or name in self.origins

    def _completed(self, by_value: Mapping[str, str]) -> Lineage:
        known = {new: olds[0] for new, olds in self.stands_for.items() if olds} | self.same
        match_by_structure(self.before, self.after, known, self.origins, self.pair)
        self._match_by_users()
        self._match_insertions()
        if by_value:
            self._match_by_inputs(leading_only_to(self.after, by_value))
        counterparts = {name: self._counterparts(name) for name in self.after.nodes}
        counterparts = {name: olds for name, olds in counterparts.items() if olds}
        return Lineage(self.same, counterparts, self._origins(counterparts))

    def _match_interface(self) -> None:
        before, after = self.before, self.after
        if len(before.placeholders) == len(after.placeholders):
            for new, old in zip(after.placeholders, before.placeholders, strict=True):
                self.pair(new, old)
        if before.output and after.output:
            self.pair(after.output, before.output)
        for key in (_attribute_path, _attribute_value):
            free = {key(before, n): n for n in before.attributes if n not in self.taken}
            for new in after.attributes:
                if new not in self.same and (found := free.get(key(after, new))):
                    self.pair(new, found)

    def _match_replacements(self) -> None:
        for new, olds in self._replaced.items():
            for old in olds:
                # An old node that is still there may only have been wrapped.
                if old not in self.taken or not self.after.nodes[self.taken[old]].users:
                    self._stand_in(new, old)

    def _match_stamps(self) -> None:
        groups: dict[str, list[str]] = defaultdict(list)
        for new in self.after.nodes:
            if new in self._stamped and new not in self.same and not self.stands_for.get(new):
                groups[self._stamped[new]].append(new)
        replaced = {old for olds in self.stands_for.values() for old in olds}
        for old, members in groups.items():
            self.origins.update(dict.fromkeys(members, old))
            calls = [name for name in members if self.after.nodes[name].op in CALLS]
            if old in self.taken or not calls or self.before.nodes[old].op not in CALLS:
                continue
            alike = [name for name in calls if self._same_op(name, old)]
            if old in replaced:  # Another node gives its value, and these are steps on the way.
                for name in alike[-1:]:
                    self.pair(name, old)
                continue
            if alike or len(calls) == 1:
                self.pair((alike or calls)[-1], old)
            last = calls[-1]
            if not (alike and self.after.nodes[last].target is operator.getitem):
                self._stand_in(last, old)

    def _match_parts(self) -> None:
        """A retrace makes every `getitem` anew, with the stamp of the call that it unpacks."""
        for name, node in self.after.nodes.items():
            call = self.after.calls[name]
            if node.target is operator.getitem and call.inputs and not self._values_of(name):
                whole = self.same.get(call.inputs[0])
                is_kept = whole and self._same_op(call.inputs[0], whole)
                for old in self.before.nodes[whole].users if whole and is_kept else ():
                    if self._same_op(name, old.name) and old.args[1:] == node.args[1:]:
                        self.pair(name, old.name)

    def _argument_pairs(self, name: str) -> list[tuple[str, str]]:
        """Each input of a node beside the input that its counterpart had in that place."""
        new_inputs = self.after.calls[name].inputs
        for old in [*self.stands_for.get(name, ())[:1], self.same.get(name)][::-1]:
            if old is not None and self._same_op(name, old):
                old_inputs = self.before.calls[old].inputs
                if len(old_inputs) == len(new_inputs):
                    return self._aligned(new_inputs, old_inputs)
        return []

    def _aligned(self, news: tuple[str, ...], olds: tuple[str, ...]) -> list[tuple[str, str]]:
        """By position, unless two operands are known to have changed places."""

        def known(order: tuple[str, ...]) -> int:
            return sum(old in self._values_of(new) for new, old in zip(news, order, strict=True))

        may_be_swapped = len(olds) == 2 and tuple(map(self.same.get, news)) != olds
        order = max((olds, olds[::-1]), key=known) if may_be_swapped else olds
        return list(zip(news, order, strict=True))

    def _match_by_users(self) -> None:
        for name in reversed(self.after.nodes):
            for new, old in self._argument_pairs(name):
                if new not in self.after.nodes or old not in self.before.nodes:
                    continue
                if old in self.taken and self.after.nodes[self.taken[old]].users:
                    continue
                if new in self.same or not self.stands_for.get(new):
                    self._stand_in(new, old)

    def _match_insertions(self) -> None:
        """A node put between two unedited ones stands for the first."""
        wrapped: dict[str, set[str | None]] = defaultdict(set)
        for name, call in self.after.calls.items():
            old = self.same.get(name)
            moved = {(n, o) for n, o in self._argument_pairs(name) if o not in self._values_of(n)}
            unedited = old is not None and call.literals == self.before.calls[old].literals
            alone = unedited and len(moved) == 1 and not self.stands_for.get(name)
            for new, old_input in moved:
                wrapped[new].add(old_input if alone else None)
        for new, olds in wrapped.items():
            old = next(iter(olds))
            if len(olds) == 1 and old in self.before.nodes and not self._values_of(new):
                self.stands_for[new].append(old)

    def _match_by_inputs(self, inner: Collection[str]) -> None:
        """A node that values could not place stands for the one old node that read the same."""
        claimed = {old for name in self.after.nodes for old in self._values_of(name)}
        for name, call in self.after.calls.items():
            given = list(map(self._values_of, call.inputs))
            if name in inner or self._values_of(name) or not (given and all(given)):
                continue
            readers = {user.name for old in given[0] for user in self.before.nodes[old].users}
            found = [
                old
                for old in readers - claimed
                if len(inputs := self.before.calls[old].inputs) == len(given)
                and all(map(operator.contains, given, inputs))
                and fits(self.before, old, self.after, name)
            ]
            if len(found) == 1:
                self._stand_in(name, found[0])
                claimed.update(found)

    def _values_of(self, name: str) -> list[str]:
        return [*self.stands_for.get(name, ()), *([self.same[name]] if name in self.same else [])]

    def _counterparts(self, name: str) -> tuple[str, ...]:
        """The old nodes whose value a node stands for, first the one whose users it now has."""
        olds = self._values_of(name)
        if name in self.same and not self._same_op(name, self.same[name]):
            # Reused as one step of a longer replacement: another node now gives the old value.
            users = (user.name for user in self.after.nodes[name].users)
            if any(self.same[name] in self.stands_for.get(user, ()) for user in users):
                olds.remove(self.same[name])
        if len(olds) > 1:
            users_now = {self.same.get(user.name) for user in self.after.nodes[name].users}
            shared = {o: any(u.name in users_now for u in self.before.nodes[o].users) for o in olds}
            olds.sort(key=lambda old: (not shared[old], old != self.same.get(name)))
        return tuple(dict.fromkeys(olds))

    def _origins(self, counterparts: dict[str, tuple[str, ...]]) -> dict[str, str]:
        origins = {new: olds[0] for new, olds in counterparts.items()} | self.origins | self.same
        for name, node in reversed(self.after.nodes.items()):
            if name not in origins:
                users = [user.name for user in node.users if user.name in origins]
                if users:
                    origins[name] = origins[users[0]]
        return origins


def _attribute_path(program: Program, name: str) -> Hashable:
    return program.nodes[name].op, program.nodes[name].target


def _attribute_value(program: Program, name: str) -> Hashable:
    return identity(program.attributes[name])


def match_by_values(lineage: Lineage, before: Side, after: Side) -> Lineage:
    """Put what the nodes computed ahead of guesses, and give equal values to those left over."""
    if before.run is None or after.run is None:
        return lineage
    bodies = {
        path: (old, match_by_values(inner, before.body(old), after.body(path)))
        for path, (old, inner) in lineage.bodies.items()
    }
    guessed = set(lineage.guessed)
    sure = {new: olds for new, olds in lineage.counterparts.items() if new not in guessed}
    claimed = {old for olds in sure.values() for old in olds}
    news = _calls_besides(after.program, sure)
    olds = _calls_besides(before.program, claimed) if news else []
    found = alike(before, olds, after, news, _ALIKE if guessed else 0, lineage.same)
    if guessed:
        # A retrace also hides that a node took over another's users, as in conv-bn folding.
        taken = set(found.values())
        olds, news = [old for old in olds if old not in taken], _calls_besides(after.program, news)
        found |= alike(before, olds, after, news, _ALIKE, lineage.same)
        lineage = _Matcher(before.program, after.program, Evidence(), "").rematched(lineage, found)
    found = {
        new: old
        for new, old in found.items()
        if new not in lineage.counterparts and equal(after.value(new), before.value(old))
    }
    counterparts = lineage.counterparts | {new: (old,) for new, old in found.items()}
    return Lineage(lineage.same, counterparts, found | lineage.origins, bodies, edits=lineage.edits)


def _calls_besides(program: Program, names: Collection[str]) -> list[str]:
    known = set(names)
    return [n for n, node in program.nodes.items() if node.op in CALLS and n not in known]
