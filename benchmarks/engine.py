"""Checking every node of BERT-base, against a PassManager that checks outputs only.

python -m benchmarks.engine [--rounds N]
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import workbench as wb
from benchmarks import bert_workload as workload


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    model, args = workload.bert()
    program = torch.export.export(model, args).run_decompositions()
    debug = partial(wb.debug, program, args, device="cpu", progress=False)
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        gm = program.module(check_guards=False)
        seconds["baseline"].append(timed(partial(workload.baseline, gm, args, workload.CORRECT))[0])
        took, lowering = timed(partial(debug, workload.CORRECT))
        assert lowering.verdict is None, lowering
        seconds["CORRECT"].append(took)
        again = partial(lowering.replace, -1, workload.CORRECT[-1])
        seconds["replace the last pass"].append(timed(again)[0])
    seconds["CORRECT, reuse=False"].append(timed(partial(debug, workload.CORRECT, reuse=False))[0])
    for fault in workload.FAULTS:
        took, lowering = timed(partial(debug, workload.with_fault(fault)))
        assert lowering.verdict.stage == fault.__name__, lowering
        seconds[f"with {fault.__name__}"].append(took)

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    baseline = statistics.median(seconds["baseline"])
    for name, runs in seconds.items():
        median = statistics.median(runs)
        print(f"{name:28}{median:6.2f} s {median / baseline:6.2f} of baseline ({len(runs)} runs)")


if __name__ == "__main__":
    main()
