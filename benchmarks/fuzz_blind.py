"""The fuzzer against blind generation, on the faulty passes of tests/cases.

python -m benchmarks.fuzz_blind [--seconds 30] [--seed 0] [--only guided|blind] [CASE ...]

Both get the guilty pass alone, and share the generator, the judge and the reducer. The blind one
knows nothing of the pass and keeps no graph: it grows each from a random operator of core ATen.
A bug is found when a counterexample has the kind that its case expects.
"""

import argparse
import importlib
import pkgutil
import random
import statistics
import time
from dataclasses import replace
from typing import Any

from tests import cases
from workbench.fuzzing.cases.case import Case
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.cases.search import Search, Trial
from workbench.fuzzing.entry import plan


class Blind(Search):
    """A search with no clues and no corpus."""

    def next_case(self) -> Case | None:
        rng: random.Random = self._rng
        case = self._tester.generate(rng.getrandbits(32), Clues(), "fresh")
        for _ in range(rng.randrange(6) if case else 0):
            case = self._tester.generate(rng.getrandbits(32), Clues(), "mutated", case) or case
        return case

    def learn(self, case: Case, trial: Trial) -> None:
        pass


def time_to_find(
    search_class: type[Search], case: Any, seconds: float, seed: int
) -> tuple[float | None, float | None]:
    """The seconds until the first counterexample of any kind, and of the expected one."""
    expected, found = case.EXPECT, dict[str, float]()

    class Timed(search_class):  # type: ignore[valid-type,misc]
        def step(self, goes_on: Any) -> None:
            super().step(goes_on)
            for cause in self.causes:
                found.setdefault(cause.symptom.kind, time.monotonic() - started)
            if expected["kind"] in found:
                raise KeyboardInterrupt  # Which keeps what was found.

    [guilty] = (each for each in case.PASSES if each.__name__ == expected["guilty"])
    started = time.monotonic()
    campaign, clues = plan(guilty, seconds=seconds, seed=seed, progress=False)
    result = replace(campaign, search_class=Timed).run([], clues)
    is_confirmed = any(each.finding.kind == expected["kind"] for each in result.counterexamples)
    return min(found.values(), default=None), found[expected["kind"]] if is_confirmed else None


def main() -> None:
    searches = {"guided": Search, "blind": Blind}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=searches)
    options = parser.parse_args()
    names = options.cases or [module.name for module in pkgutil.iter_modules(cases.__path__)]
    modules = {name: importlib.import_module(f"tests.cases.{name}") for name in names}
    faulty = {name: module for name, module in modules.items() if module.EXPECT["guilty"]}
    for label in [options.only] if options.only else searches:
        rows = []
        for name, case in faulty.items():
            rows.append(time_to_find(searches[label], case, options.seconds, options.seed))
            shown = ("-" if seconds is None else f"{seconds:.1f}" for seconds in rows[-1])
            print(f"{label:8}{name:34}", *(f"{each:>6}" for each in shown), flush=True)
        for what, column in zip(
            ("any kind", "expected kind"), zip(*rows, strict=True), strict=True
        ):
            times = [seconds for seconds in column if seconds is not None]
            median = f", median {statistics.median(times):.1f} s" if times else ""
            print(f"{label}, {what}: {len(times)} of {len(rows)}{median}", flush=True)


if __name__ == "__main__":
    main()
