"""What a watch costs a long program: copies of the weights, time for each call, and many graphs.

python -m benchmarks.watch_overhead [--steps 1000]
"""

import argparse
import contextlib
import gc
import statistics
import time
from functools import partial
from typing import Any

import torch
from torch import nn

import workbench as wb
from benchmarks.watching import processor_time

WIDTH = 251  # No other tensor has this size, so copies can be counted.


def weights_alive() -> int:
    gc.collect()
    tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter))
    alike = (t for t in tensors if t.shape == (WIDTH, WIDTH) and not t.is_meta)
    return len({tensor.untyped_storage().data_ptr() for tensor in alike})


def most_weights_in_training(block: Any, steps: int) -> int:
    """The most storages of the weight's size between two steps, looked at every 50 steps."""
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    compiled, optimizer = torch.compile(model), torch.optim.SGD(model.parameters(), 0.01)
    most = 0
    with block:
        for step in range(steps):
            compiled(torch.randn(8, WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            most = max(most, weights_alive()) if step % 50 == 49 else most
    return most


def microseconds_per_call(block: Any) -> float:
    """The median of late calls, of which a watch checks next to none."""
    torch.compiler.reset()
    compiled, x = torch.compile(lambda x: x.sin() + 1), torch.randn(8)
    times = []
    with block:
        for _ in range(20_000):
            started = time.perf_counter()
            compiled(x)
            times.append(time.perf_counter() - started)
    return statistics.median(times[10_000:]) * 1e6


def seconds_for_graphs(block: Any, functions: int, graphs_each: int) -> float:
    """Processor time, with that of child processes, to compile and call each function once."""
    torch.compiler.reset()
    steps = ["    x = (x.sin() @ x).relu()\n"] * graphs_each
    source = "def function(x):\n" + "    graph_break()\n".join(steps) + "    return x\n"
    started = processor_time()
    with block:
        for _ in range(functions):
            scope: dict[str, Any] = {"graph_break": torch._dynamo.graph_break}
            exec(source, scope)
            torch.compile(scope["function"], backend="aot_eager")(torch.randn(8, 8))
    return processor_time() - started


def print_scaling(words: str, few: tuple[int, int], many: tuple[int, int]) -> None:
    ratios = []
    for block in (contextlib.nullcontext, partial(wb.watch, progress=False)):
        seconds_for_graphs(block(), *few)
        rounds = [[seconds_for_graphs(block(), *size) for size in (many, few)] for _ in range(3)]
        ratios.append(statistics.median(large / small for large, small in rounds))
    print("ten times the {} take {:.1f}x alone, and {:.1f}x watched".format(words, *ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    print_scaling("functions", (4, 1), (40, 1))
    print_scaling("graphs in one function", (1, 4), (1, 40))
    plain, watched = (
        most_weights_in_training(block, steps) for block in (contextlib.nullcontext(), wb.watch())
    )
    print(f"{steps} training steps hold {watched - plain} more tensors of the weight's size")
    alone, beside = map(microseconds_per_call, (contextlib.nullcontext(), wb.watch()))
    print(f"an unchecked call takes {beside:.0f} µs, against {alone:.0f} µs: {beside / alone:.1f}x")


if __name__ == "__main__":
    main()
