"""Saves a repro of each sort with the release that is on PYTHONPATH: `save_repros.py FOLDER`.

The passes below belong to `__main__`, so the saved files hold copies of them and no path.
"""

import sys
from pathlib import Path

import torch

import workbench as wb
from workbench import examples

aten = torch.ops.aten
X = torch.linspace(-2.1, 1.9, 12).view(3, 4)


def coarsen(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.sign.default


def read_missing_argument(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.args[3]


def abs_to_relu(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.abs.default):
        node.target = aten.relu.default


def mark_bounds(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.meta["bounds"] = (0.0, 0.5)


def clamped(bounds, op, *args):
    return op(*args).clamp(*bounds)


class Bounds:
    def __init__(self, output_min, output_max):
        self.output_min, self.output_max = output_min, output_max


def fuse_activation(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.meta["XNN_FUSED_ACTIVATION"] = Bounds(0.0, 0.5)


def pack_without_bias(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.linear.default):
        x, weight, _ = node.args
        node.target, node.args = torch.ops.mkl._mkl_linear.default, (x, weight, weight, None, 99)


def reduced(model, args, *passes, **options):
    return wb.debug(model, args, passes, **{"decompose": False} | options).reduce()


def repros():
    yield "plain_pass", reduced(*examples.tiny_transformer(1), examples.PIPELINE, decompose=True)
    yield "lossy_pass", reduced(torch.sin, X, wb.lossy(coarsen, min_snr=30))
    yield "raising_pass", reduced(torch.sin, X, read_missing_argument)
    yield "probe", reduced(torch.abs, X.abs(), abs_to_relu, probe=True)
    with wb.run_as("bounds", clamped):
        repro = reduced(torch.sin, X, mark_bounds)
    yield "metadata_override", repro
    yield "fused_activation", reduced(torch.sin, X, fuse_activation)
    fuse = examples.fuse_swish_with_hidden_write
    yield "example_operator", reduced(*examples.gated_block(), fuse)
    lower = examples.lower_resize_with_pytorch_half_pixel
    yield "library_operator", reduced(*examples.image_pyramid(), lower)
    yield "packed_linear", reduced(torch.nn.Linear(4, 2), X, pack_without_bias)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, repro in repros():
        if not (folder := Path(sys.argv[1], name)).exists():
            repro.save(folder)
