"""Fails until the pass is mended."""

import runpy
import sys
from pathlib import Path

import torch

import workbench as wb

aten = torch.ops.aten

import workbench.examples.resize


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    tensors = repro["load_tensors"]()
    wb.testing.assert_lowering(
        repro["Before"](tensors["Before"]),
        tuple(tensors["example"]),
        [workbench.examples.resize.lower_resize_with_pytorch_half_pixel],
        decompose=False,
        device='cpu',
    )
