"""Trace, decompose and ATEN_LOWERING on many architectures, in float32 and bfloat16.

python -m benchmarks.sweep [NAME ...]
Prints a row for each run, and the diagnostic of each that is not clean. Exits with 1 on an error.
"""

import argparse
import time

import torch

import workbench as wb
from benchmarks.architectures import ARCHITECTURES


def run(name: str, dtype: torch.dtype) -> wb.Lowering:
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    passes = wb.passes.ATEN_LOWERING
    return wb.debug(model.eval().to(dtype), (), passes, kwargs=inputs, progress=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    errors = 0
    for name in parser.parse_args().names or ARCHITECTURES:
        for dtype in (torch.float32, torch.bfloat16):
            started = time.perf_counter()
            lowering = run(name, dtype)
            outcome, nodes = lowering.to_dict()["outcome"], list(lowering.summary.nodes)
            sizes, seconds = f"{nodes[1]} → {nodes[-1]} nodes", time.perf_counter() - started
            print(f"{name:20}{dtype!s:16}{outcome:12}{sizes:20}{seconds:5.1f} s", flush=True)
            if outcome != "ok" or lowering.findings:
                print(lowering, end="\n\n")
            errors += outcome == "error"
    return int(errors > 0)


if __name__ == "__main__":
    raise SystemExit(main())
