"""Torch-TensorRT's `(gm, settings)` convention, with passes of our own."""

import functools
from dataclasses import dataclass

import pytest
import torch

import workbench as wb

aten = torch.ops.aten


@dataclass
class Settings:
    approximate: str = "none"


def lower_gelu(gm, settings):
    for node in gm.graph.find_nodes(op="call_function", target=aten.gelu.default):
        node.kwargs = {"approximate": settings.approximate}
    return gm


class Manager:
    def __init__(self, *passes):
        self.passes = list(passes)

    def __call__(self, gm, settings):
        return functools.reduce(lambda gm, step: step(gm, settings), self.passes, gm)


def trace(**options):
    return wb.trace(torch.nn.GELU(), torch.randn(64), decompose=False, **options)


def test_settings_are_given_once_and_reach_every_pass_that_takes_them():
    settings, seen = Settings(), []

    def optional(gm, settings=None):
        seen.append(settings)

    def other_option(gm, verbose=False):
        seen.append(verbose)

    passes = [Manager(lower_gelu, optional), other_option, lambda gm: gm]
    lowering = wb.debug(torch.nn.GELU(), torch.randn(64), passes, settings=settings)
    lowering.apply(optional)
    assert lowering.verdict is None
    assert seen == [settings, False, settings]
    assert seen[0] is settings


def test_a_fault_that_the_settings_cause_is_found_and_its_fix_runs_without_them():
    lowering = trace(settings=Settings("tanh"))
    assert lowering.apply(lower_gelu).findings[0].node == "gelu"
    assert trace().apply(lowering.fixes()[0].passes).findings == []
    assert lowering.replace(1, functools.partial(lower_gelu, settings=Settings())).verdict is None


def test_without_settings_the_error_says_how_to_give_them():
    with pytest.raises(wb.WorkbenchError, match="give `settings=`"):
        trace().apply(lower_gelu)
