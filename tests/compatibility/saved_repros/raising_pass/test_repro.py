"""Fails until the pass is mended. It cannot be imported, so this is a copy: import yours in its place."""

import runpy
import sys
from pathlib import Path

import torch

import workbench as wb

aten = torch.ops.aten

def read_missing_argument(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.args[3]


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    tensors = repro["load_tensors"]()
    wb.testing.assert_lowering(
        repro["Before"](tensors["Before"]),
        tuple(tensors["example"]),
        [read_missing_argument],
        decompose=False,
        device='cpu',
    )
