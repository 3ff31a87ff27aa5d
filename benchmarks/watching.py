"""What `wb.watch` says of correct architectures, and what it costs.

    python -m benchmarks.watching alarms [--compilers compile onnx aoti ...] [NAME ...]
    python -m benchmarks.watching cost [--compilers compile executorch] [NAME ...]
    python -m benchmarks.watching conform

Costs are ratios of processor time, child processes included, to the same work without a watch.
"""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as autograd_config
from torch._inductor import config
from torch.utils import _pytree as pytree

import workbench as wb
from benchmarks.architectures import ARCHITECTURES

TEN = (
    *("vit", "llama", "bert", "gpt2", "squeezenet1_1"),
    *("qwen3", "dinov2", "t5", "resnet18", "swin"),
)
Inputs = dict[str, Tensor]


def compile_and_train(model: nn.Module, inputs: Inputs) -> None:
    torch.compiler.reset()
    output = pytree.tree_leaves(torch.compile(model)(**inputs))[0]
    output.backward(torch.randn_like(output))


def executorch(model: nn.Module, inputs: Inputs) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(model, (), inputs)
    to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


def onnx(model: nn.Module, inputs: Inputs) -> None:
    torch.onnx.export(model, kwargs=inputs, verbose=False)


def aoti(model: nn.Module, inputs: Inputs) -> None:
    with torch.no_grad():
        package = torch._inductor.aoti_compile_and_package(torch.export.export(model, (), inputs))
        torch._inductor.aoti_load_package(package)(**inputs)


def openvino(model: nn.Module, inputs: Inputs) -> None:
    sys.modules["openvino_telemetry"] = None  # So that it sends no usage statistics.
    import openvino

    converted = openvino.convert_model(torch.export.export(model, (), inputs))
    openvino.compile_model(converted, "CPU")(list(inputs.values()))


COMPILERS = {"compile": compile_and_train, "executorch": executorch, "onnx": onnx, "aoti": aoti}
COMPILERS["openvino"] = openvino


def alarms(compiler: str, model: nn.Module, inputs: Inputs) -> str:
    raised, started = "", processor_time()
    with wb.watch(progress=False) as recording:
        try:
            COMPILERS[compiler](model, inputs)
        except Exception as error:
            raised = f"; the compiler raises {type(error).__name__}"
        compiled = processor_time()
    times = f"{compiled - started:.0f} s in the block, {processor_time() - compiled:.1f} s after it"
    stages = sum(map(len, recording))
    line = f"{recording.outcome}, {len(recording)} lowerings, {stages} stages, {times}{raised}"
    gaps = {note for each in recording for s in each if s.status == "unchecked" for note in s.notes}
    return "\n  ".join([line, *map(str, recording.findings), *sorted(gaps)])


def processor_time() -> float:
    return sum(os.times()[:4])


def seconds(work: Callable[[], Any]) -> float:
    before = processor_time()
    work()
    return processor_time() - before


@contextlib.contextmanager
def without_graph_caches() -> Iterator[None]:
    with config.patch(fx_graph_cache=False), autograd_config.patch(enable_autograd_cache=False):
        yield


def cost(compiler: str, model: nn.Module, inputs: Inputs) -> str:
    """The first run fills the caches, that of compiled kernels too."""

    def plain() -> None:
        COMPILERS[compiler](model, inputs)

    def watched() -> None:
        with wb.watch(progress=False):
            plain()

    plain()
    with without_graph_caches():
        base = seconds(plain)
        line = f"{base:.1f} s alone, {seconds(watched) / base:.2f}x watched"
    is_cached = compiler == "compile"
    return f"{line}, {seconds(watched) / base:.2f}x after a cache hit" if is_cached else line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["alarms", "cost", "conform"])
    parser.add_argument("names", nargs="*", default=TEN)
    parser.add_argument("--compilers", nargs="+", default=list(COMPILERS), choices=COMPILERS)
    parsed = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    config.compile_threads = 1  # So that the C++ compiler is a child of this process.
    if parsed.measure == "conform":  # The tests do this for the integrations that need no g++.
        for name in ("torch.compile", "aot_inductor"):
            wb.testing.assert_integration(name)
            print(f"{name} conforms")
        return
    for name in parsed.names:
        for compiler in parsed.compilers:
            torch.manual_seed(0)
            model, inputs = ARCHITECTURES[name]()
            measure = alarms if parsed.measure == "alarms" else cost
            print(f"{name}, {compiler}: {measure(compiler, model.eval(), inputs)}", flush=True)


if __name__ == "__main__":
    main()
