"""Fails until the pass is mended."""

import runpy
import sys
from pathlib import Path

import torch

import workbench as wb

aten = torch.ops.aten

import workbench.examples.custom_ops


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    tensors = repro["load_tensors"]()
    wb.testing.assert_lowering(
        repro["Before"](tensors["Before"]),
        tuple(tensors["example"]),
        [workbench.examples.custom_ops.fuse_swish_with_hidden_write],
        decompose=False,
        device='cpu',
    )
