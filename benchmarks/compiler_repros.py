"""Whether each compiler bug of the public reports saves a repro that fails in a fresh process.

    python -m benchmarks.compiler_repros [--keep FOLDER] [NAME ...]

A name is that of a report, or of a set: first, second or third.
`save` itself runs the script in a fresh process, and raises unless it fails there.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import workbench as wb
from benchmarks.compiler_bugs import apart, chosen, compiled, observed, warm_up
from benchmarks.public_reports import Report


def outcome(folder: Path, report: Report) -> str:
    with wb.watch(progress=False) as recording:
        observed(report, compiled(report))
    if recording.verdict is None:
        return "no verdict"
    lowering = next(each for each in recording if each.verdict == recording.verdict)
    try:
        script = (lowering.reduce().save(folder, overwrite=True) / "repro.py").read_text()
    except wb.WorkbenchError as error:
        return f"NO REPRO of {lowering.verdict.stage}: {error.cause}"
    if "class Before" in script:
        return "replays the graphs"
    return f"calls the compiler on {'a graph' if 'class Reduced' in script else 'the function'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the repros")
    parsed = parser.parse_args()
    reports = chosen(parser, parsed.names)
    warm_up()
    with tempfile.TemporaryDirectory() as temporary:
        for name, report in reports.items():
            said = apart(partial(outcome, Path(parsed.keep or temporary, name)), report)
            print(f"{name} ({report.issue}): {said or 'NO REPRO: died'}", flush=True)


if __name__ == "__main__":
    main()
