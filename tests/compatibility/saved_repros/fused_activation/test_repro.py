"""Fails until the pass is mended. It cannot be imported, so this is a copy: import yours in its place."""

import runpy
import sys
from pathlib import Path

import torch

import workbench as wb

aten = torch.ops.aten

class Bounds:
    def __init__(self, output_min, output_max):
        self.output_min, self.output_max = output_min, output_max


def fuse_activation(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.meta["XNN_FUSED_ACTIVATION"] = Bounds(0.0, 0.5)


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    tensors = repro["load_tensors"]()
    wb.testing.assert_lowering(
        repro["Before"](tensors["Before"]),
        tuple(tensors["example"]),
        [fuse_activation],
        decompose=False,
        device='cpu',
    )
