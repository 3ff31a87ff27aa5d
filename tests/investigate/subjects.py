"""Small graphs that are quick to trace, and a factory for the command line."""

import torch

import workbench as wb
from tests.rewrites import aten, editing, remove_clones

X = torch.linspace(-2.1, 1.9, 12).view(3, 4)
PASSES = [remove_clones]


def debug(model, args, *passes, **options):
    return wb.debug(model, args, passes, **{"decompose": False} | options)


def rewrite(op, new, name="rewrite", which=slice(None), arguments=lambda node: node.args):
    def edit(node):
        node.target, node.args, node.kwargs = new, tuple(arguments(node)), {}

    return editing(op, edit, name, which)


def merge(x):
    return x.sin().t().clone(memory_format=torch.contiguous_format).view(-1).tanh()


def merging():
    return merge, (X,), {"decompose": False}


def positive():
    return torch.abs, (X.abs(),), {"decompose": False}


abs_to_relu = rewrite(aten.abs.default, aten.relu.default, "abs_to_relu")
