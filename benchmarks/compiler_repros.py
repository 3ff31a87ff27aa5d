"""Whether each compiler bug of the public reports saves a repro that fails in a fresh process.

    python -m benchmarks.compiler_repros [--keep FOLDER] [NAME ...]

`save` itself runs the script in a fresh process, and raises unless it fails there.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

import workbench as wb
from benchmarks.compiler_bugs import apart, compiled, observed
from benchmarks.public_reports import REPORTS, Report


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
    parser.add_argument("names", nargs="*", default=list(REPORTS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the repros")
    parsed = parser.parse_args()
    torch.set_num_threads(1)
    torch.compile(torch.relu)(torch.ones(2))  # What every process would load first.
    with tempfile.TemporaryDirectory() as temporary:
        for name in parsed.names:
            said = apart(partial(outcome, Path(parsed.keep or temporary, name)), REPORTS[name])
            print(f"{name} ({REPORTS[name].issue}): {said or 'NO REPRO: died'}", flush=True)


if __name__ == "__main__":
    main()
