"""Torch-TensorRT's real passes, partitioners and driver in a watch, with stand-ins for engines."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests import models
from tests.integrations import tensorrt
from tests.integrations.test_plugins import bounded_relu, kinds, place
from tests.ops.graphs import Function
from workbench.testing import assert_integration

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not tensorrt.HOME.is_dir(), reason="needs the torch-tensorrt wheel"),
]
X = torch.linspace(-1, 1, 8).reshape(2, 4)
TWO_ENGINES = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x.cumsum(1)), nn.ReLU()).eval()


@pytest.fixture(scope="module")
def lowering():
    with tensorrt.lowering_package() as package:
        yield package


@pytest.fixture(scope="module")
def converters():
    return []


@pytest.fixture
def compile_(driver, converters):
    converters.clear()
    return driver


@pytest.fixture(scope="module")
def driver(lowering, converters):
    return tensorrt.compiler(lambda gm: converters[0](gm) if converters else gm)


def test_its_own_passes_and_decompositions(lowering):
    def lowered(model, args):
        with wb.watch() as recording:
            settings = tensorrt.Settings()
            program = lowering.pre_export_lowering(torch.export.export(model, args), settings)
            program = program.run_decompositions(lowering.get_decompositions())
            lowering.post_lowering(program.module(), settings)
        return recording

    (clean,) = lowered(*models.resnet())
    assert (clean.outcome, "engine" in clean.gaps[-1].text) == ("incomplete", True)
    assert {"remove_assert_nodes", "constant_fold"} <= set(clean.pipeline)
    verdict = lowered(nn.LogSoftmax(1), (torch.tensor([[0.0, 200.0]]),)).verdict
    assert (verdict.kind, verdict.stage) == ("nonfinite", "run_decompositions")


def test_it_conforms(compile_):
    assert_integration("tensorrt", compile_)


@pytest.mark.parametrize("is_fast", [True, False])
def test_each_engine_is_held_against_its_partition(compile_, is_fast):
    with torch.no_grad(), wb.watch() as recording:
        compile_(TWO_ENGINES, (X,), use_fast_partitioner=is_fast)
    assert recording.titles == ["tensorrt 1", "TensorRT partition 1", "TensorRT partition 2"]
    assert [each[-1].name for each in recording] == ["partition", "tensorrt", "tensorrt"]
    assert [len(each.fallbacks) for each in recording] == [1, 0, 0]
    assert recording.outcome == "ok"


def test_an_engine_that_is_wrong_on_a_real_call_is_blamed(compile_, converters):
    converters.append(bounded_relu)
    with torch.no_grad(), wb.watch() as recording:
        compile_(Function(lambda x: x.cumsum(1).relu()), (X,))(X + 50)
    assert (place(recording), recording.titles[-1]) == (
        ("tensorrt", "values"),
        "TensorRT partition 1, call 1",
    )


def test_a_converter_that_raises_is_the_fault_of_its_engine(compile_, converters):
    converters.append(lambda gm: {}["converter"])
    with pytest.raises(KeyError), wb.watch() as recording:
        compile_(nn.ReLU(), (X,))
    assert [finding.stage for finding in recording.findings] == ["tensorrt"]


@pytest.mark.parametrize("setting", ["dryrun", "enable_cross_compile_for_windows"])
def test_an_engine_that_was_not_compared_is_never_ok(compile_, setting):
    with wb.watch() as recording:
        compile_(nn.ReLU(), (X,), **{setting: True})
    assert (recording.outcome, "engine" in recording.gaps[0].text) == ("incomplete", True)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        return self.total.add_(x).relu()


@pytest.mark.parametrize(("model", "x"), [(Total(), X), (Function(lambda z: z * z), X * 1j)])
def test_a_signature_that_it_changes_on_purpose_is_a_gap(compile_, model, x):
    with wb.watch() as recording:
        compile_(model, (x,))
    assert (recording.findings, "opaque" in kinds(recording)) == ([], True)
