"""Reducing each fault of BERT-base, against torch's minifier with the guilty pass as its predicate.

python -m benchmarks.reduce [--rounds N] [--cpu-time]
"""

import argparse
import contextlib
import copy
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._functorch.fx_minifier import minifier
from torch.export import ExportedProgram
from torch.fx import GraphModule

import workbench as wb
from benchmarks import bert_workload as workload


def lifted_graph(program: ExportedProgram, args: tuple, passes: list) -> tuple[GraphModule, list]:
    """The graph that the guilty pass gets, with its weights as inputs, as the minifier wants it."""
    gm = copy.deepcopy(program.graph_module)
    for earlier in passes:
        earlier(gm)
    tensors = program.state_dict | program.constants
    weights = [tensors[s.target].detach() for s in program.graph_signature.input_specs if s.target]
    return gm, [*weights, *args]


def breaks(fault: Callable, gm: GraphModule, inputs: list) -> bool:
    """The predicate that a user of the minifier has to write."""
    expected, changed = gm(*inputs), fault(copy.deepcopy(gm))
    try:
        torch.testing.assert_close(changed(*inputs), expected)
    except (AssertionError, RuntimeError):
        return True
    return False


def minify(gm: GraphModule, inputs: list, fault: Callable) -> int:
    silence = io.StringIO()
    with contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence), torch.no_grad():
        small, _ = minifier(gm, inputs, partial(breaks, fault), dump_state=lambda *_: None)
    return sum(node.op == "call_function" for node in small.graph.nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    def timed(work: Callable[[], Any]) -> tuple[float, Any]:
        runs = []
        for _ in range(options.rounds):
            started, result = clock(), work()
            runs.append(clock() - started)
        return statistics.median(runs), result

    model, args = workload.bert()
    program = torch.export.export(model, args).run_decompositions()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for fault in workload.FAULTS:
        passes = workload.with_fault(fault)
        lowering = wb.debug(program, args, passes, device="cpu", progress=False)
        ours, repro = timed(lowering.reduce)
        with tempfile.TemporaryDirectory() as folder:
            size = (repro.save(folder) / "tensors.pt").stat().st_size
        gm, inputs = lifted_graph(program, args, passes[: passes.index(fault)])
        theirs, their_ops = timed(partial(minify, gm, inputs, fault))
        print(
            f"{fault.__name__:18} reduce {ours:5.2f} s, {repro.op_count} op, {size / 1000:.1f} kB; "
            f"minifier {theirs:5.2f} s, {their_ops} ops; ratio {ours / theirs:.3f}"
        )


if __name__ == "__main__":
    main()
