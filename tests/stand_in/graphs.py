"""CUDA graphs: the user's own capture, and what `mode="reduce-overhead"` does to old results."""

import contextlib

import torch

from tests.stand_in.machine import MACHINE
from tests.stand_in.memory import host_storage

OVERWRITTEN = "accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run"


class CUDAGraph:
    def __init__(self):
        self.kernels = []

    def replay(self):
        with torch.no_grad():
            for kernel in self.kernels:
                kernel()


@contextlib.contextmanager
def graph(cuda_graph):
    MACHINE.capture = cuda_graph.kernels
    try:
        yield
    finally:
        MACHINE.capture = None


def reduce_overhead(module, inputs):
    """A backend. Each step takes away the memory of the last step's outputs and gradients."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    last_step = []

    def compiler(part, _):
        def run(*values):
            given = {value.untyped_storage() for value in values if MACHINE.holds(value)}
            results = part(*values)
            made = {result.untyped_storage() for result in results if MACHINE.holds(result)}
            last_step.extend(made - given)
            return results

        return make_boxed_func(run)

    compiled = aot_autograd(fw_compiler=compiler)(module, inputs)

    def step(*values):
        while last_step:
            host_storage(storage := last_step.pop()).fill_(255)
            torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, OVERWRITTEN)
        return compiled(*values)

    return step


def install():
    vars(torch.cuda).update(CUDAGraph=CUDAGraph, graph=graph)
