"""Fails until the pass is mended. It cannot be imported, so this is a copy: import yours in its place."""

import runpy
import sys
from pathlib import Path

import torch

import workbench as wb

aten = torch.ops.aten

def pack_without_bias(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.linear.default):
        x, weight, _ = node.args
        node.target, node.args = torch.ops.mkl._mkl_linear.default, (x, weight, weight, None, 99)


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    tensors = repro["load_tensors"]()
    wb.testing.assert_lowering(
        repro["Before"](tensors["Before"]),
        tuple(tensors["example"]),
        [pack_without_bias],
        decompose=False,
        device='cpu',
    )
