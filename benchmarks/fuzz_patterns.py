"""How soon the fuzzer fires fusions of long patterns, with no seed.

python -m benchmarks.fuzz_patterns [--seconds 20] [--seeds 3] [WORD ...]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

import workbench as wb
from tests.investigate.long_patterns import FUSIONS
from workbench.fuzzing.cases.search import Search
from workbench.fuzzing.entry import plan


def until_fired(seconds: float) -> type[Search]:
    """A search that ends with the first graph that the pass changes, or after this CPU time."""
    deadline = time.process_time() + seconds

    class UntilFired(Search):
        @property
        def is_stuck(self) -> bool:
            return bool(self.fired) or time.process_time() > deadline or super().is_stuck

    return UntilFired


def first_firing(pass_: Callable[..., object], seconds: float, seed: int) -> str:
    started = time.process_time()
    campaign, clues = plan(pass_, seconds=3600, seed=seed, progress=False, isolate=False)
    result = replace(campaign, search_class=until_fired(seconds)).run([], clues)
    when = f"{time.process_time() - started:.1f} s" if result.fired else "never"
    return f"{when} ({result.trials})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the fusions whose names have one")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    own = {
        name: lambda name=name: getattr(wb.passes, name)
        for name in ("compose_bmm", "fold_batch_norm")
    }
    print("CPU time, and trials, for each seed")
    for name, make in (FUSIONS | own).items():
        if not options.words or any(word in name for word in options.words):
            times = [first_firing(make(), options.seconds, seed) for seed in range(options.seeds)]
            print(f"{name:34}", *(f"{each:16}" for each in times), flush=True)


if __name__ == "__main__":
    main()
