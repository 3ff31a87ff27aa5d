"""The fuzzer's loop: keep the graphs that get further into a pass, mutate them, reduce failures."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from workbench.fuzzing.cases.case import Case, sketch_of
from workbench.fuzzing.cases.causes import Causes, FindingKey
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.cases.coverage import Branch, Line
from workbench.fuzzing.cases.near_misses import NearMiss
from workbench.fuzzing.cases.traits import Trait, circumstances, needs_of, traits_of
from workbench.graph.minimise import minimise

Way = Literal["fresh", "block", "mutated", "mended"]
PRUNED = ("dead code",)  # The edits of a pass that only removed what nothing reads.
_MOST_ALIKE = 4
_PATIENCE = 12  # Trials.
_MOST_MISSES = 300  # Cases in a row that no pass was given, before the search gives up.


class Trial(NamedTuple):
    """What came of giving the passes one case."""

    edits: tuple[tuple[str, ...], ...] = ()  # For each pass, the kinds of change that it made.
    symptoms: tuple[FindingKey, ...] = ()
    branches: frozenset[Branch] = frozenset()
    reached: tuple[frozenset[Line], ...] = ()  # For each pass.
    lines: tuple[frozenset[Line], ...] = ()  # Likewise, all of the helpers that it first called.
    clues: Clues | None = None
    met: frozenset[Hashable] = frozenset()  # The tests that found what they seek.
    misses: tuple[NearMiss, ...] = ()
    unchecked: str = ""  # Why the judge could not compare what a pass made.
    refusal: str = ""  # Why the case did not get as far as the passes.
    prepared: Case | None = None  # The case as the passes got it, if that is of use.

    @property
    def has_fired(self) -> bool:
        return any(self.edits)


class Tester(Protocol):
    """Whoever runs torch and the passes for the search, perhaps in another process."""

    def generate(self, seed: int, clues: Clues, way: Way, *given: Any) -> Case | None: ...
    def simplify(self, case: Case, traits: Sequence[Trait]) -> Case | None: ...
    def test(self, case: Case, probes: bool) -> Trial: ...


@dataclass
class _Entry:
    """A case of the corpus."""

    case: Case
    worth: float
    has_fired: bool
    uses: int = 0

    @property
    def weight(self) -> float:
        return self.worth / (1 + self.uses / 12) / len(self.case.calls) ** 1.5


@dataclass
class _NearCase:
    """A case with the tests that turned it down."""

    case: Case
    misses: tuple[NearMiss, ...]
    met: frozenset[Hashable]
    uses: int = 0

    @property
    def weight(self) -> float:
        return 2.5 ** min(len(self.met), 40) / (1 + self.uses / 10) ** 2


@dataclass
class Tally:
    """The counts of one pass."""

    fired: int = 0
    pruned: int = 0  # Trials in which it removed dead code, and did nothing else.
    unchecked: int = 0  # Of those in which it fired, the trials that could not be compared.
    lines: set[Line] = field(default_factory=set)
    reached: set[Line] = field(default_factory=set)


class Search:
    """The state of one run of the fuzzer. It outlasts the death of its tester's process."""

    def __init__(
        self, tester: Tester, clues: Clues, starts: Sequence[Case], tallies: list[Tally], seed: int
    ) -> None:
        self._tester, self.clues, self.tallies = tester, clues, tallies
        self._rng, self._starts = random.Random(seed), list(starts)
        self.replays: list[Case] = []  # Old failures, which come first.
        self._corpus: list[_Entry] = []
        self._near: list[_NearCase] = []
        self._seen: set[Hashable] = set()  # Cases, branches and features.
        self._sketch_uses = Counter[int]()
        self.causes, self.trials, self.fired = Causes(), 0, 0
        self.unchecked, self.refusals = Counter[str](), Counter[str]()
        self._misses = self._reducing = 0

    @property
    def is_stuck(self) -> bool:
        return self._misses >= _MOST_MISSES

    @property
    def firing_cases(self) -> list[Case]:
        """Those of the corpus on which a pass fired, the most telling first."""
        entries = sorted(self._corpus, key=lambda entry: -entry.worth)
        return [entry.case for entry in entries if entry.has_fired]

    def step(self, goes_on: Callable[[], bool]) -> None:
        """Try one case. `goes_on` may cut a reduction short."""
        self._misses += 1
        is_replay = bool(self.replays)
        case = self.replays.pop(0) if is_replay else self.next_case()
        if case is None or not self._has_new([repr(case)]):
            return
        probes = is_replay or case.dynamic is not None or self._rng.random() < 0.08
        trial = self._tester.test(case, probes)
        if trial.refusal:
            self.refusals[trial.refusal] += 1
            return
        self._misses = 0
        traits = traits_of(case) if trial.symptoms else []
        try:
            self._count(trial)
            self.learn(case, trial)
            for symptom in trial.symptoms:
                is_affordable = self._reducing < self.trials / 2
                if self.causes.is_worth_reducing(symptom, needs_of(traits), is_affordable):
                    self._reduce(case, traits, symptom, goes_on)
        except KeyboardInterrupt:
            for symptom in trial.symptoms:
                if not any(cause.symptom.is_like(symptom) for cause in self.causes):
                    self.causes.add(symptom, case, needs_of(traits))
            raise

    def next_case(self) -> Case | None:
        rng, clues = self._rng, self.clues
        seed, fired = rng.getrandbits(32), [entry for entry in self._corpus if entry.has_fired]
        starts = [*clues.sketches, *map(sketch_of, clues.operators)]
        untried = len(self._sketch_uses) < len(starts)
        if self._starts and rng.random() < (0.3 if fired else 0.8):
            return self._tester.generate(seed, clues, "fresh", self._starts.pop(0))
        # A pass that has not fired by now matches a pattern too long to come about by chance.
        is_idle = self.trials > _PATIENCE and not all(tally.fired for tally in self.tallies)
        if rng.random() < (0.3 if is_idle else 0.02):
            return self._tester.generate(seed, clues, "block")
        if self._near and rng.random() < (0.7 if is_idle else 0.15 if untried else 0.08):
            return self._mended(seed)
        if not self._corpus or rng.random() < (0.6 if untried else 0.06 if fired else 0.15):
            if not starts or (not untried and rng.random() < 0.2):
                return self._tester.generate(seed, clues, "fresh")
            # Patterns are worth more tries than single operators, as fewer of theirs are valid.
            uses, patterns = self._sketch_uses, len(clues.sketches)
            position = min(range(len(starts)), key=lambda i: uses[i] / (3 if i < patterns else 1))
            uses[position] += 1
            return self._tester.generate(seed, clues, "fresh", starts[position])
        entries = fired if fired and rng.random() < 0.75 else self._corpus
        # Until the pass fires, the few cases that got further into it are all there is to go by.
        [entry] = rng.choices(entries, [e.weight * (1 if fired else e.worth) for e in entries])
        entry.uses += 1
        return self._tester.generate(seed, clues, "mutated", entry.case)

    def _mended(self, seed: int) -> Case | None:
        """Mostly of the case that passed the most tests, and a test that no case has passed."""
        [near] = self._rng.choices(self._near, [each.weight for each in self._near])
        near.uses += 1
        weights = [1 if miss.test in self._seen else 12 for miss in near.misses]
        [miss] = self._rng.choices(near.misses, weights)
        case = self._tester.generate(seed, self.clues, "mended", near.case, miss)
        if case is None:  # As when a graph of integers needs a softmax.
            near.misses = tuple(each for each in near.misses if each is not miss)
            self._near = [each for each in self._near if each.misses]
        return case

    def _count(self, trial: Trial) -> None:
        self.trials += 1
        self.fired += any(edits not in ((), PRUNED) for edits in trial.edits)
        self.unchecked.update(filter(None, [trial.unchecked]))
        for tally, edits in zip(self.tallies, trial.edits, strict=False):
            if edits == PRUNED:
                tally.pruned += 1
            elif edits:
                tally.fired += 1
                tally.unchecked += bool(trial.unchecked)
        for tally, reached, lines in zip(self.tallies, trial.reached, trial.lines, strict=False):
            tally.reached |= reached
            tally.lines |= lines

    def learn(self, case: Case, trial: Trial) -> None:
        """Keep a case that reaches a new branch, or makes a pass fire in a new situation."""
        self.clues = self.clues | trial.clues if trial.clues else self.clues
        is_nearer = self._has_new(trial.met)
        given = trial.prepared or case
        if trial.prepared and trial.has_fired and len(trial.prepared.calls) > len(case.calls):
            case = trial.prepared
        ops = {key: call.op for key, call in case.calls.items()}
        named = set(self.clues.operators)
        links = {(ops.get(r.node), c.op) for c in case.calls.values() for r in c.reads}
        edits = {edit for each in trial.edits for edit in each if each != PRUNED}
        is_deeper = self._has_new([*trial.branches, *edits])
        alike = sum(each.met == trial.met for each in self._near)
        is_open = any(miss.test not in self._seen for miss in trial.misses)
        if trial.misses and (is_nearer or is_deeper or (is_open and alike < _MOST_ALIKE)):
            self._near.append(_NearCase(given, trial.misses, trial.met))
        is_deeper |= is_nearer
        situations = {*circumstances(case), *links} if edits else set()
        situations |= {link for link in links if named.issuperset(filter(None, link))}
        is_varied = self._has_new((bool(edits), each) for each in situations)
        if is_deeper or is_varied:
            # Mutants of a failing case mostly fail in the same way, which hides all else.
            worth = (6 if is_deeper else 1) * (0.3 if trial.symptoms else 1)
            worth *= 0.2 if case.dynamic is not None or case.in_cond else 1
            self._corpus.append(_Entry(case, worth, bool(edits)))
        elif edits and not trial.symptoms and len(case.calls) <= 3 and self._rng.random() < 0.1:
            self._corpus.append(_Entry(case, 1, True))

    def _has_new(self, things: Iterable[Hashable]) -> bool:
        """Whether any of these is seen for the first time. All count as seen afterwards."""
        known = len(self._seen)
        self._seen.update(things)
        return len(self._seen) > known

    def _reduce(
        self, case: Case, traits: list[Trait], symptom: FindingKey, goes_on: Callable[[], bool]
    ) -> None:
        smallest = [(case, symptom)]

        def fails(kept: Sequence[Trait]) -> bool:
            gone = [trait for trait in traits if trait not in kept]
            simpler = self._tester.simplify(case, gone) if goes_on() else None
            if simpler is None:
                return False
            self._reducing += 1
            trial = self._tester.test(simpler, symptom.is_on_probe)
            if not (alike := [other for other in trial.symptoms if symptom.is_like(other)]):
                return False
            smallest.append((simpler, symptom._replace(text=alike[0].text)))
            return True

        calls = tuple(trait for trait in traits if trait.kind == "call")
        try:
            if not symptom.hangs:  # Each try would take the whole timeout.
                minimise(calls if len(calls) < len(traits) and fails(calls) else traits, fails)
        finally:  # An interrupt keeps what was found.
            reduced, shown = smallest[-1]
            self.causes.add(shown, reduced, needs_of(traits_of(reduced)))
        if not symptom.is_fatal and self._has_new([symptom.site]):
            # One more reader often makes a mild symptom a grave one.
            self._corpus.append(_Entry(reduced, 6, True))
