"""Fails until the pass is mended. It cannot be imported, so this is a copy: import yours in its place."""

import runpy
import sys
from pathlib import Path

import torch

import workbench as wb

aten = torch.ops.aten

import workbench.pipeline.conventions


def coarsen(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.sign.default


instance_1 = object.__new__(workbench.pipeline.conventions.Lossy)
vars(instance_1).update({'passes': coarsen, 'min_snr': 30.0})


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    tensors = repro["load_tensors"]()
    wb.testing.assert_lowering(
        repro["Before"](tensors["Before"]),
        tuple(tensors["example"]),
        [instance_1],
        decompose=False,
        device='cpu',
    )
