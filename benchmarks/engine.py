"""What checking every node costs, each piece of work against a peer in the same round.

python -m benchmarks.engine [--rounds N] [--device cuda] [PART ...]

On the CPU, times are CPU time on one thread, with that of child processes. On a GPU they are
wall time. A ratio is the median of the rounds' ratios.
"""

import argparse
import copy
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from benchmarks import bert_workload as workload
from workbench.integrations.executorch.dialect import to_edge
from workbench.views.model.geometry import _laid_out

Row = tuple[str, float, float]  # The work, its seconds, and those of its peer.
WORKING = [each for each in workload.CORRECT if each not in workload.IDLE]
FIRST_CALLS = {
    "working": WORKING,
    "CORRECT": workload.CORRECT,
    "approximate_gelu": workload.with_fault(workload.approximate_gelu),
}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time() + sum(os.times()[2:4])


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()
    started = _now()
    result = work()
    return _now() - started, result


def exported(
    model: torch.nn.Module, args: tuple[Any, ...], device: str, decomposed: bool = True
) -> Any:
    args = tuple(arg.to(device) for arg in args)
    program = torch.export.export(model.to(device), args)
    return program.run_decompositions() if decomposed else program


def bert(device: str, rounds: int) -> Iterator[Row]:
    program = exported(*workload.bert(), device)
    args = program.example_inputs[0]
    debug = partial(wb.debug, program, args, device=device, progress=False)

    def baseline(passes: list[Any]) -> float:
        gm = program.module(check_guards=False)
        return timed(partial(workload.baseline, gm, args, passes))[0]

    for _ in range(rounds):
        for name, passes in (("its 8 working passes", WORKING), ("CORRECT", workload.CORRECT)):
            peer, (took, lowering) = baseline(passes), timed(partial(debug, passes))
            assert lowering.outcome == "ok", lowering
            yield f"{name} / baseline on the same", took, peer
            took = timed(partial(lowering.replace, -1, passes[-1]))[0]
            del lowering
        yield "replace the last pass / baseline", took, peer
        for fault in workload.FAULTS:
            took, lowering = timed(partial(debug, workload.with_fault(fault)))
            assert lowering.verdict.stage == fault.__name__, lowering
            yield f"with {fault.__name__} / baseline", took, peer
            del lowering
    took = timed(partial(debug, workload.CORRECT, reuse=False))[0]
    yield "CORRECT, reuse=False / baseline", took, peer
    for passes in map(workload.with_fault, workload.FAULTS):
        assert debug(passes).findings == debug(passes, reuse=False).findings


def _first_call(path: Path, passes: str, is_ours: bool) -> tuple[float, float]:
    """The seconds, with and without system time. That goes to page faults, and varies a lot."""
    torch.set_num_threads(1)
    program = torch.export.load(path)
    gm, args = program.module(check_guards=False), program.example_inputs[0]
    with torch.no_grad():
        gm(*args)  # Neither side pays for loading the weights or starting the kernels.
    work = partial(wb.debug, progress=False) if is_ours else workload.baseline
    system = os.times().system
    seconds = timed(partial(work, gm, args, FIRST_CALLS[passes]))[0]
    return seconds, seconds - (os.times().system - system)


def first_call(device: str, rounds: int) -> Iterator[Row]:
    """From a GraphModule, with each side in a process of its own, as a user's first call is."""
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(exported(*workload.bert(), device), path := Path(folder, "bert.pt2"))

        def seconds(passes: str, is_ours: bool) -> tuple[float, float]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                return process.submit(_first_call, path, passes, is_ours).result()

        for _ in range(min(rounds, 3)):
            few, every = seconds("working", False), seconds("CORRECT", False)
            for passes, peer in zip(FIRST_CALLS, (few, every, every), strict=True):
                own = seconds(passes, True)
                yield f"first call, {passes} / baseline", own[0], peer[0]
                yield f"first call, {passes}, no system time", own[1], peer[1]


def follow_up(device: str, rounds: int) -> Iterator[Row]:
    model, args = workload.bert()
    passes = workload.with_fault(workload.approximate_gelu)
    for _ in range(min(rounds, 3)):
        peer, lowering = timed(partial(wb.debug, model, args, passes, device=device))
        _laid_out.cache_clear()
        with tempfile.TemporaryDirectory() as folder:
            took = timed(partial(lowering.to_html, Path(folder, "report.html")))[0]
        yield "to_html / wb.debug", took, peer
        took, fixes = timed(lowering.fixes)
        assert fixes[0].scope == "sites", fixes
        yield "fixes() / wb.debug", took, peer
        del lowering, fixes


def xnnpack(device: str, rounds: int) -> Iterator[Row]:
    from executorch.backends.xnnpack._passes import XNNPACKPassManager
    from torchvision.models import mobilenet_v2

    torch.manual_seed(0)
    args = (torch.randn(1, 3, 224, 224),)
    program = to_edge(torch.export.export(mobilenet_v2().eval(), args))
    for _ in range(rounds):
        peer = timed(XNNPACKPassManager(copy.deepcopy(program)).transform)[0]
        debug = partial(wb.debug, program, args, XNNPACKPassManager(program), device=device)
        took, lowering = timed(debug)
        assert lowering.verdict is None, lowering
        yield "XNNPACK on MobileNetV2 / transform()", took, peer
        del lowering


def narrow_bert(layers: int, device: str, decomposed: bool = True) -> Any:
    """Narrow, so that the workbench's own work is what grows."""
    config = workload.BertConfig(
        num_hidden_layers=layers,
        hidden_size=48,
        intermediate_size=96,
        attn_implementation="eager",
        return_dict=False,
    )
    return exported(
        workload.BertModel(config).eval(), (torch.randint(0, 999, (1, 16)),), device, decomposed
    )


def flip_softmax_dim(gm: torch.fx.GraphModule) -> None:
    """Edits every layer each time that it runs."""
    for node in workload.calls(gm, workload.aten._softmax.default):
        node.update_arg(1, 3 if node.args[1] == -1 else -1)


def scaling(device: str, rounds: int) -> Iterator[Row]:
    small, large = narrow_bert(6, device), narrow_bert(64, device)
    few = [flip_softmax_dim, *workload.IDLE[:1]] * 10

    def seconds(program: Any, passes: list[Any]) -> float:
        return timed(partial(wb.debug, program, None, passes, device=device, progress=False))[0]

    nodes = f"{len(large.graph.nodes)} nodes / {len(small.graph.nodes)}"
    for _ in range(min(rounds, 3)):
        yield nodes, seconds(large, workload.CORRECT), seconds(small, workload.CORRECT)
        yield "200 passes / 20", seconds(small, few * 10), seconds(small, few)


def comparing(device: str, rounds: int) -> Iterator[Row]:
    """Each program against its own decomposition, so that nodes must be paired by value."""
    exports = [narrow_bert(layers, device, decomposed=False) for layers in (40, 4)]
    pairs = [(program, program.run_decompositions()) for program in exports]
    wb.compare(*pairs[1])
    for _ in range(min(rounds, 3)):
        large, small = (timed(partial(wb.compare, *pair))[0] for pair in pairs)
        yield "compare, 40 layers / 4", large, small


PARTS = {part.__name__: part for part in (bert, first_call, follow_up, xnnpack, scaling, comparing)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    on_gpu = options.device.startswith("cuda")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if on_gpu else 'one thread'}")
    needs = {"follow_up": "graphviz", "xnnpack": "executorch"}  # A GPU box may lack them.
    for part in options.parts or [part for part in PARTS if find_spec(needs.get(part, "torch"))]:
        pairs = defaultdict(list)
        for name, *pair in PARTS[part](options.device, options.rounds):
            pairs[name].append(pair)
        for name, runs in pairs.items():
            own, peer = map(statistics.median, zip(*runs, strict=True))
            ratio = statistics.median(a / b for a, b in runs)
            print(f"{name:46}{own:6.2f} s /{peer:6.2f} s {ratio:6.2f}  ({len(runs)})", flush=True)


if __name__ == "__main__":
    main()
