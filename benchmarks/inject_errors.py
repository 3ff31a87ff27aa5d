"""Inject an error into each function under each broad handler above it, in every scenario.

The test suite injects once for each function. Run this as `python -m benchmarks.inject_errors`.
"""

from tests.injection import SCENARIOS, sweep


def main() -> int:
    tried, lost = set[object](), []
    for name, scenario in SCENARIOS.items():
        lost += (found := sweep(scenario, tried, under_each_handler=True))
        print(f"{name}: {len(tried)} injections so far", *found, sep="\n  ", flush=True)
    return 1 if lost else 0


if __name__ == "__main__":
    raise SystemExit(main())
