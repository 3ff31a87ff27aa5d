"""One run of the fuzzer, from its seeds to reduced counterexamples."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.api.entry import debug
from workbench.api.isolation import proxy
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.api.objects.transfer import in_this_process
from workbench.engine.plan import Plan
from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.fuzzing.cases.case import Case
from workbench.fuzzing.cases.causes import Cause, FindingKey
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.cases.coverage import lines_of
from workbench.fuzzing.cases.search import Search, Tally
from workbench.fuzzing.cases.seeds import cases_from
from workbench.fuzzing.corpus import Corpus, Shelf
from workbench.fuzzing.result import FuzzResult, PassCoverage
from workbench.fuzzing.tester import PassTester, flattened, silently
from workbench.investigate.repro.repro import Repro
from workbench.views.progress import Progress

_TRIALS_FOR_A_REPRO = 12
_LEAST_TIMEOUT = 0.5


@dataclass
class Campaign:
    """The limits of one run of the fuzzer, and the steps of that run."""

    tester: PassTester
    seconds: float | None
    trials: int | None
    seed: int
    isolate: Any
    timeout: float | None
    progress: bool | None
    most: int | None = None  # Counterexamples.
    search_class: type[Search] = Search
    corpus: Corpus | None = None
    repros: list[tuple[Repro, Case]] = field(default_factory=list)  # After `run`, with their cases.

    def run(self, seeds: Sequence[Any], clues: Clues) -> FuzzResult:
        self._started, self._notes = time.monotonic(), list[str]()
        sources = flattened(self.tester.items)
        self._names = list(Plan.of((), sources).names().values())
        starts = [case for seed in seeds for case in self._cases_of(seed, clues)]
        failures, starts = self._kept("failures"), [*starts, *self._kept("cases")]
        tallies = [Tally(lines=lines_of(source.code)) for source in sources]
        tester, supervisor = self.tester, None
        if self.isolate:
            options = tester.options
            needs_spawn = proxy.must_spawn(options["device"], options.get("gradients", False))
            spawn = self.isolate == "spawn" or needs_spawn
            own = self.tester  # A spawned child gets this, and not the whole campaign.
            remote: Any = proxy.in_child(lambda: own, spawn, self.timeout, False)
            tester, supervisor = remote, remote._supervisor
        search = self.search_class(tester, clues, starts, tallies, self.seed)
        search.replays = failures
        repros: list[Repro | None] = []
        interrupts = 0
        # The first interrupt ends the search, and a second the making of repros.
        while True:
            try:
                try:
                    if not interrupts:
                        self._search(search, supervisor)
                finally:
                    if supervisor:
                        supervisor.close()
                causes = list(search.causes)[: self.most]
                if self.corpus:
                    self.corpus.add("failures", [cause.case for cause in search.causes])
                    self.corpus.add("cases", search.firing_cases)
                is_risky = any(cause.symptom.is_fatal for cause in search.causes)
                while len(repros) < len(causes) and interrupts < 2:
                    repros.append(self._repro(causes[len(repros)], is_risky))
                unreduced = tuple(cause.symptom.text for cause in causes[len(repros) :])
                return self._result(search, repros, unreduced, interrupts > 0)
            except KeyboardInterrupt:
                interrupts += 1
            except BaseException as error:  # It reaches the caller, and loses nothing.
                for cause in search.causes:
                    error.add_note(f"before this, the fuzzer found {cause.symptom.text}")
                raise

    def _kept(self, shelf: Shelf) -> list[Case]:
        if self.corpus is None:
            return []
        self.corpus.add(shelf, [])  # A folder that cannot be made is refused before the search.
        cases, unusable = self.corpus.read(shelf)
        if unusable:
            why = "is damaged, or names an operator that is not loaded"
            self._notes.append(f"{len(unusable)} kept cases were left out; {unusable[0]} {why}")
        return cases

    def _search(self, search: Search, supervisor: Any) -> None:
        started, slowest = time.monotonic(), 0.0

        def has_time(reserve: float = 0.0) -> bool:
            if search.replays or not search.trials:  # These are tried, whatever the limits.
                return True
            return self.seconds is None or time.monotonic() + reserve - self._started < self.seconds

        with Progress(self.progress, self.trials or 0, self.seconds) as bar:
            while search.replays or not (
                search.is_stuck or search.trials >= (self.trials or math.inf)
            ):
                if self.most and len(search.causes) >= self.most:
                    break
                each = (time.monotonic() - started) / max(search.trials, 50)
                if not has_time(len(search.causes) * _TRIALS_FOR_A_REPRO * each):
                    break
                known, begun = search.trials, time.monotonic()
                deaths = supervisor and supervisor.deaths
                search.step(has_time)
                if supervisor and supervisor.deaths == deaths:
                    slowest = max(slowest, time.monotonic() - begun)
                elif supervisor and any(cause.symptom.hangs for cause in search.causes):
                    # That hang is known, so less patience can cause no false one.
                    supervisor.timeout = min(supervisor.timeout, max(_LEAST_TIMEOUT, slowest))
                if search.trials > known:
                    tried = f"trials {search.trials:,}, " if self.seconds else ""
                    bar.end(f"{tried}fired {search.fired:,}, causes {len(search.causes)}")

    def _cases_of(self, seed: Any, clues: Clues) -> Iterator[Case]:
        if isinstance(seed, Case):
            yield seed
            return
        if isinstance(seed, Recording):
            yield from (case for each in seed for case in self._cases_of(each, clues))
            return
        if isinstance(seed, Lowering):
            stages = in_this_process(seed)._history
        else:
            model, args = seed if isinstance(seed, tuple) else (seed, None)
            stages = debug(model, args, device="cpu", progress=False)._history
        found = 0
        for stage in (s for s in stages if not s.index or (s.changed and not s.is_compiled)):
            with working_conditions():
                cases = list(cases_from(stage, clues.operators))
            found += len(cases)
            yield from cases
        if not found:
            self._notes.append("a seed has no operator that the fuzzer can call")

    def _repro(self, cause: Cause, is_risky: bool) -> Repro | None:
        """A cause, run again and reduced. If any graph was fatal, that is done in a child."""
        symptom = cause.symptom
        isolation = {"isolate": self.isolate, "timeout": self.timeout} if is_risky else {}
        lowering = self.tester.lowering(cause.case, symptom.is_on_probe, **isolation)
        findings = [f for f in lowering.findings if f.severity == "error"] if lowering else []
        finding = next((f for f in findings if symptom.is_like(FindingKey.of(f))), None)
        if lowering and finding:
            with silently(), contextlib.suppress(WorkbenchError):
                self.repros.append((lowering.reduce(finding), cause.case))
                return self.repros[-1][0]
        self._notes.append(f"not repeated on a second run: {symptom.kind} after `{symptom.stage}`")
        return None

    def _result(
        self,
        search: Search,
        repros: list[Repro | None],
        unreduced: tuple[str, ...],
        interrupted: bool,
    ) -> FuzzResult:
        if not search.trials and not interrupted and search.refusals:
            raise WorkbenchError(
                f"no graph got as far as the passes: {search.refusals.most_common(1)[0][0]}",
                "try `prepare` and the passes on a small model with wb.debug",
            )
        passes, pruned = [], 0
        for name, tally in zip(self._names, search.tallies, strict=True):
            unreached = tuple(sorted(tally.lines - tally.reached))
            # Most passes end by removing dead code. That is firing only if they have no other job.
            only_prunes = not tally.fired and not unreached and not search.clues.operators
            fired = tally.pruned if only_prunes else tally.fired
            if only_prunes:
                pruned = max(pruned, tally.pruned)
            passes.append(PassCoverage(name, fired, unreached, tally.unchecked))
        for reason, count in search.unchecked.most_common(1):
            self._notes.append(
                f"{search.unchecked.total()} graphs were not compared; {count}: {reason}"
            )
        if search.refusals.total() > search.trials:
            reason = search.refusals.most_common(1)[0][0]
            self._notes.append(f"most graphs did not reach the passes, mainly because {reason}")
        return FuzzResult(
            counterexamples=list(filter(None, repros)),
            trials=search.trials,
            fired=min(search.fired + pruned, search.trials),
            passes=tuple(passes),
            unchecked=search.unchecked.total(),
            notes=tuple(dict.fromkeys(self._notes)),
            interrupted=interrupted,
            seconds=time.monotonic() - self._started,
            unreduced=unreduced,
            unconfirmed=repros.count(None),
        )
