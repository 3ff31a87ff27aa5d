"""Random faults among random correct rewrites. Plain torch says which faults matter."""

import functools
import random

import pytest
import torch

import workbench as wb
from tests import models
from tests.planting import (
    FAULTS,
    TUPLE_OPS,
    CrowdedTrial,
    Trial,
    exported,
    largest_move,
    outputs,
    plant,
    rewrite_lightly,
)
from tests.rewrites import append, aten, done, retracing

pytestmark = pytest.mark.slow

TRIALS = 6
EVERY_SETTING = range(18)  # Three dtypes, and six retraces inside the pass.


@pytest.mark.parametrize("seed", EVERY_SETTING[::2])
def test_correct_rewrites_raise_nothing(seed):
    said, lowering = Trial(seed).without_fault()
    assert said == "clean", lowering
    assert lowering[1].status == "close"


@pytest.mark.parametrize("first", EVERY_SETTING)
def test_faults_are_located_exactly(first):
    trials = (Trial(seed).with_fault() for seed in range(first, 1000, len(EVERY_SETTING)))
    placed, lowering = next(filter(None, trials))
    assert placed == "exact", lowering


@pytest.mark.parametrize("seed", [65, 122, 265, 280, 354, 357, 459, 503])
def test_a_retrace_that_hides_the_faults_neighbours_too(seed):
    placed, lowering = Trial(seed).with_fault()
    assert placed == "exact", lowering


@pytest.mark.parametrize("seed", [*range(0, 18, 3), 5017])  # Each retrace, and a faint fault.
def test_a_fault_between_correct_edits_of_a_pass_that_retraces(seed):
    placed, lowering = CrowdedTrial(seed).with_fault()
    assert placed == "exact", lowering


@pytest.mark.parametrize("seed", [187, 634])
def test_a_fault_that_folded_weights_blur_is_not_green(seed):
    placed, lowering = Trial(seed).with_fault()
    assert placed == "incomplete", lowering
    assert [gap["kind"] for gap in lowering.to_dict()["stages"][1]["unchecked"]] == ["blurred"]


def change_form(gm, seed):
    """Gives one node another dtype, shape or layout, which may crash far downstream."""
    rng = random.Random(seed)
    nodes = [n for n in gm.graph.nodes if n.target in FAULTS and n.target not in TUPLE_OPS]
    node = rng.choice([n for n in nodes if n.meta["val"].is_floating_point()])
    meta = node.meta["val"]
    edits = [
        (aten.to.dtype, torch.float64),
        (aten.slice.Tensor, -1, 1),
        (aten.unsqueeze.default, 0),
    ]
    append(node, *rng.choice(edits)).meta["val"] = meta
    return done(gm)


def plainly_broken(gm, args, reference):
    """Whether a float32 graph raises, or its outputs change shape or move far beyond rounding."""
    try:
        new = outputs(gm, args)
    except (RuntimeError, IndexError):
        return True
    if [leaf.shape for leaf in new] != [leaf.shape for leaf in reference]:
        return True
    return largest_move(new, reference) > 1e-3


@pytest.mark.parametrize("build", [models.bert, models.gpt2, models.resnet])
def test_later_correct_passes_are_never_blamed(build):
    gm, args = exported(build, torch.float32)
    lowering, reference, blamed = wb.trace(gm, args), outputs(gm, args), 0
    for seed in range(TRIALS):
        faults = [functools.partial(plant, seed=seed, planted=[])] if seed % 3 == 0 else []
        guilty = lowering.apply(faults or functools.partial(change_form, seed=seed))
        found, is_broken = lowering.verdict, plainly_broken(guilty.graph_module, args, reference)
        later = [functools.partial(rewrite_lightly, seed=seed + k) for k in (1, 2)]
        lowering.apply([*later, retracing])
        errors = [f for f in lowering.findings if f.severity == "error"]
        allowed = [[guilty.name]] if is_broken else [[], [guilty.name]]
        assert [finding.stage for finding in errors] in allowed, (seed, lowering)
        blamed += is_broken
        # Retracing drops all metadata, and the stale part with it.
        assert lowering.verdict == found or found.kind == "stale_meta", (seed, lowering)
        while len(lowering) > 1:
            lowering.undo()
    assert blamed >= TRIALS // 2
