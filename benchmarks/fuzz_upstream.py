"""The fuzzer on other projects' passes, with no hint.

python -m benchmarks.fuzz_upstream [--seconds 30] [--show] PROJECT [PASS ...]
"""

import argparse
import logging

import workbench as wb
from benchmarks.upstream_passes import PROJECTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", choices=PROJECTS)
    parser.add_argument("passes", nargs="*")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--show", action="store_true", help="print every counterexample")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name, pass_, given in PROJECTS[options.project]():
        if options.passes and name not in options.passes:
            continue
        try:
            result = wb.fuzz(pass_, seconds=options.seconds, progress=False, **given)
        except wb.WorkbenchError as error:
            print(f"== {name}: {error.cause}", flush=True)
            continue
        kinds = " ".join(repro.finding.kind for repro in result.counterexamples)
        print(f"== {name}: {result.headline}  {kinds}", flush=True)
        for text in [*result.counterexamples, *result.notes] if options.show else ():
            print(f"{text}\n", flush=True)


if __name__ == "__main__":
    main()
