import pytest
import torch
from torch import nn

import workbench as wb
from tests import models
from tests.rewrites import permute_to_t

MODEL, ARGS = models.mlp()


def assert_refused(call, cause, remedy):
    with pytest.raises(wb.WorkbenchError) as caught:
        call()
    assert cause in caught.value.cause
    assert remedy in caught.value.remedy
    assert caught.value.remedy in str(caught.value)


@pytest.mark.parametrize(
    ("model", "args", "options", "cause", "remedy"),
    [
        (42, ARGS, {}, "not a model", "nn.Module"),
        (nn.ReLU, ARGS, {}, "is a class", "instance"),
        ("absent.pt2", None, {}, "no file", ".pt2"),
        (nn.LazyLinear(2), ARGS, {}, "lazy", "call it once"),
        (MODEL, None, {}, "no example inputs", "tuple"),
        (MODEL, list(ARGS), {}, "not a tuple", "(x,)"),
        (MODEL, ARGS, {"kwargs": [1]}, "`kwargs`", "dict"),
        (MODEL, torch.randn(5, 7), {}, "rejects these inputs", "work first"),
        (MODEL, ARGS * 2, {}, "rejects these inputs", "work first"),
        (nn.Embedding(3, 2), torch.tensor([7]), {}, "IndexError", "work first"),
        (MODEL, ARGS, {"device": "cuda:99"}, "not available", "cpu"),
        (MODEL, ARGS, {"device": "gpu"}, "not a device", "cuda"),
        (MODEL, ARGS, {"tolerance": -1}, "not a tolerance", "rtol"),
        (MODEL, ARGS, {"tolerance": "tight"}, "not a tolerance", "rtol"),
        (MODEL, ARGS, {"decompose": "core"}, "`decompose`", "table"),
        (MODEL, ARGS, {"dynamic_shapes": ({1: torch.export.Dim("n")},)}, "dynamic_shapes", "AUTO"),
        (MODEL, ARGS, {"probe": "all"}, "`probe`", "True"),
        (MODEL, ARGS, {"probe": -1}, "`probe`", "True"),
        (MODEL, ARGS, {"probe": [ARGS * 2]}, "`probe[0]`", "tuple"),
    ],
)
def test_tracing(model, args, options, cause, remedy):
    assert_refused(lambda: wb.trace(model, args, **options), cause, remedy)


def test_inputs_that_a_program_does_not_take():
    program = torch.export.export(MODEL, ARGS)
    assert_refused(lambda: wb.trace(program, torch.randn(6, 8)), "rejects", "work first")


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_cut_off_file(tmp_path, share):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(MODEL, ARGS), path)
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    assert_refused(lambda: wb.trace(path), "cut off", "torch.export.save")


class NeedsArguments:
    def __init__(self, threshold):
        self.threshold = threshold

    def __call__(self, gm):
        return gm


@pytest.fixture(scope="module")
def lowering():
    return wb.debug(MODEL, ARGS, [permute_to_t])


@pytest.mark.parametrize(
    ("step", "cause", "remedy"),
    [
        ("permute_to_t", "not a pass", "callable"),
        (None, "not a pass", "callable"),
        ([permute_to_t, 3], "not a pass", "callable"),
        (MODEL, "not a pass", "callable"),
        (dict, "not callable", "callable"),
        (lambda gm, settings: gm, "settings", "functools.partial"),
        (NeedsArguments, "without arguments", "instance"),
        (lambda gm: "done", "returned a str", "None"),
    ],
)
def test_something_that_is_no_pass_changes_nothing(lowering, step, cause, remedy):
    stages = lowering.stages
    assert_refused(lambda: lowering.apply(step), cause, remedy)
    assert_refused(lambda: lowering.replace("decompose", step), cause, remedy)
    assert (lowering.stages, lowering.pending) == (stages, [])


def test_unknown_names_suggest_the_nearest(lowering):
    assert_refused(lambda: lowering["permute_t"], "no stage", "`permute_to_t`")
    assert_refused(lambda: lowering.skip("decompse"), "no stage", "`decompose`")
    assert_refused(lambda: lowering.diff(0, 9), "no stage 9", "0 to 2")
    assert_refused(lambda: lowering[1].value("tahn"), "no node", "`tanh`")


def test_the_trace_cannot_be_taken_out(lowering):
    assert_refused(lambda: lowering.skip("trace"), "not a pass", "wb.trace")
    assert_refused(wb.trace(MODEL, ARGS, decompose=False).undo, "no pass to undo", "apply")
