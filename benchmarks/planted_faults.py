"""How many planted faults are located, and how many correct rewrites raise an alarm.

python -m benchmarks.planted_faults [--faults 1000] [--correct 500] [--first SEED] [--crowded]
Prints each trial that went wrong, then the counts. tests/planting.py has the faults and the oracle.
"""

import argparse
import itertools
from collections import Counter

import pandas as pd

from tests.planting import CrowdedTrial, Trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--correct", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--crowded", action="store_true", help=CrowdedTrial.__doc__)
    options = parser.parse_args()
    kind = CrowdedTrial if options.crowded else Trial
    counts = Counter[tuple[str, str]]()

    def count(trial: Trial, result: str, lowering: object) -> None:
        counts[result, str(trial.dtype)] += 1
        if result not in ("exact", "clean"):
            print(f"{result.upper()} {trial}\n{lowering}\n", flush=True)

    trials = map(kind, itertools.count(options.first))
    faulty = ((trial, *found) for trial in trials if (found := trial.with_fault()))
    for row in itertools.islice(faulty, options.faults):
        count(*row)
    for trial in map(kind, range(options.first, options.first + options.correct)):
        count(trial, *trial.without_fault())
    table = pd.Series(counts).unstack(fill_value=0)
    print(table.assign(all=table.sum(axis=1)))


if __name__ == "__main__":
    main()
