"""Kernels that really end their process, or never return."""

import ctypes
import os
import signal
import time

import torch
from torch import Tensor


def _operator(name, disaster):
    @torch.library.custom_op(f"fatal_ops::{name}", mutates_args=())
    def relu(x: Tensor) -> Tensor:
        if x.abs().max() > 1000:
            disaster()
        return x.relu()

    relu.register_fake(torch.empty_like)
    return getattr(torch.ops.fatal_ops, name).default


aborts = _operator("aborts", os.abort)
segfaults = _operator("segfaults", lambda: ctypes.string_at(0))
hangs = _operator("hangs", lambda: time.sleep(3600))
is_killed = _operator("is_killed", lambda: os.kill(os.getpid(), signal.SIGKILL))


def lower_relu(target):
    def lower(gm):
        for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = target

    return lower
