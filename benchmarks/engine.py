"""Checking every node of BERT-base, against a PassManager that checks outputs only.

python -m benchmarks.engine [--rounds N] [--device cuda]
"""

import argparse
import gc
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
    gc.collect()
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def exported(model: torch.nn.Module, args: tuple[Any, ...], device: str) -> Any:
    args = tuple(arg.to(device) for arg in args)
    return torch.export.export(model.to(device), args).run_decompositions()


def against_the_baseline(device: str, rounds: int) -> None:
    program = exported(*workload.bert(), device)
    args = program.example_inputs[0]
    debug = partial(wb.debug, program, args, device=device, progress=False)
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        gm = program.module(check_guards=False)
        seconds["baseline"].append(timed(partial(workload.baseline, gm, args, workload.CORRECT))[0])
        took, lowering = timed(partial(debug, workload.CORRECT))
        assert lowering.verdict is None, lowering
        seconds["CORRECT"].append(took)
        again = partial(lowering.replace, -1, workload.CORRECT[-1])
        seconds["replace the last pass"].append(timed(again)[0])
        del lowering, again
    seconds["CORRECT, reuse=False"].append(timed(partial(debug, workload.CORRECT, reuse=False))[0])
    for fault in workload.FAULTS:
        took, lowering = timed(partial(debug, workload.with_fault(fault)))
        assert lowering.verdict.stage == fault.__name__, lowering
        assert lowering.findings == debug(workload.with_fault(fault), reuse=False).findings
        seconds[f"with {fault.__name__}"].append(took)
    baseline = statistics.median(seconds["baseline"])
    for name, runs in seconds.items():
        median = statistics.median(runs)
        print(f"{name:28}{median:6.2f} s {median / baseline:6.2f} of baseline ({len(runs)} runs)")


def narrow_bert(layers: int, device: str) -> Any:
    """Narrow, so that the workbench's own work is what grows."""
    config = workload.BertConfig(
        num_hidden_layers=layers,
        hidden_size=48,
        intermediate_size=96,
        attn_implementation="eager",
        return_dict=False,
    )
    return exported(workload.BertModel(config).eval(), (torch.randint(0, 999, (1, 16)),), device)


def flip_softmax_dim(gm: torch.fx.GraphModule) -> None:
    """Edits every layer each time that it runs."""
    for node in workload.calls(gm, workload.aten._softmax.default):
        node.update_arg(1, 3 if node.args[1] == -1 else -1)


def scaling(device: str, rounds: int) -> None:
    small, large = narrow_bert(6, device), narrow_bert(64, device)
    round_of_passes = [flip_softmax_dim, *workload.IDLE[:1]] * 10
    pairs = {
        "nodes": ((small, workload.CORRECT), (large, workload.CORRECT)),
        "passes": ((small, round_of_passes), (small, round_of_passes * 10)),
    }
    for name, cases in pairs.items():
        runs = [
            partial(wb.debug, p, None, steps, device=device, progress=False) for p, steps in cases
        ]
        few, many = (statistics.median(timed(run)[0] for _ in range(rounds)) for run in runs)
        sizes = [len(p.graph.nodes) if name == "nodes" else len(steps) for p, steps in cases]
        print(f"{sizes[0]} → {sizes[1]} {name}: {few:.2f} s → {many:.2f} s, {many / few:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    on_gpu = options.device.startswith("cuda")
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}")
    against_the_baseline(options.device, options.rounds)
    scaling(options.device, min(options.rounds, 3))


if __name__ == "__main__":
    main()
