"""Trace, decompose and ATEN_LOWERING on many architectures, in float32 and bfloat16.

python -m benchmarks.sweep [NAME ...]
Prints a row for each run, and the diagnostic of each that is not clean. Exits with 1 on an error,
unless it is an exception that `run_decompositions` also raises without the workbench.
"""

import argparse
import time

import torch

import workbench as wb
from benchmarks.architectures import ARCHITECTURES, Case


def built(name: str, dtype: torch.dtype) -> Case:
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    return model.eval().to(dtype), inputs


def torch_alone_raises(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> bool:
    try:
        torch.export.export(model, (), inputs).run_decompositions()
    except Exception:
        return True
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    errors = 0
    for name in parser.parse_args().names or ARCHITECTURES:
        for dtype in (torch.float32, torch.bfloat16):
            started = time.perf_counter()
            model, inputs = built(name, dtype)
            lowering = wb.debug(model, (), wb.passes.ATEN_LOWERING, kwargs=inputs, progress=False)
            outcome, nodes = lowering.to_dict()["outcome"], list(lowering.summary.nodes)
            found = [(finding.stage, finding.kind) for finding in lowering.findings]
            if found == [("decompose", "pass_raised")] and torch_alone_raises(model, inputs):
                outcome = "confirmed"
            sizes, seconds = f"{nodes[1]} → {nodes[-1]} nodes", time.perf_counter() - started
            print(f"{name:20}{dtype!s:16}{outcome:12}{sizes:20}{seconds:5.1f} s", flush=True)
            if outcome != "ok" or lowering.findings:
                print(lowering, end="\n\n")
            errors += outcome == "error"
    return int(errors > 0)


if __name__ == "__main__":
    raise SystemExit(main())
