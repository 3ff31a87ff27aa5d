"""An error inside the workbench reaches the caller. It is never a refusal, a note or a pass."""

import pytest
import torch
from torch import Tensor

import workbench as wb
from tests.rewrites import aten, retarget

X = torch.linspace(0.5, 2, 12).view(3, 4)


class Injected(RuntimeError):
    pass


@pytest.fixture
def break_at(monkeypatch):
    def patch(target):
        def broken(*args, **kwargs):
            raise Injected(target)

        monkeypatch.setattr(f"workbench.{target}", broken)

    return patch


@torch.library.custom_op("test_own_errors::twice", mutates_args=())
def twice(x: Tensor) -> Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
abs_to_relu = retarget(aten.abs.default, aten.relu.default, "abs_to_relu")


@pytest.mark.parametrize(
    "target",
    [
        "investigate.probes.candidates.value_variants",
        "investigate.probes.admission.runner_for",
        "investigate.probes.admission._non_finite",
        "investigate.probes.probe_run.runner_for",
        "recording.capture.capturer.Capturer._kept",
        "checks.values.Replay",  # Only a probe shows the fault, so only a probe gets this far.
    ],
)
def test_in_a_probe(break_at, target):
    assert wb.debug(torch.abs, X, [abs_to_relu], probe=3, decompose=False).verdict.probe
    break_at(target)
    with pytest.raises(Injected):
        wb.testing.assert_lowering(torch.abs, X, [abs_to_relu], probe=3, strict=True)


@pytest.mark.parametrize(
    "target",
    [
        "execution.region.widen_tensor",
        "execution.float64.widen_arguments",
        "execution.float64._prepared",
    ],
)
def test_in_the_float64_reference(break_at, target):
    passes = [retarget(aten.sin.default, aten.cos.default)]
    break_at(target)
    with pytest.raises(Injected):
        wb.debug(torch.sin, X, passes, decompose=False)


@pytest.mark.parametrize("name", ["map_tensors", "aspect"])
def test_in_the_check_of_a_fake_kernel(break_at, name):
    assert wb.trace(lambda x: twice(x), X, decompose=False).findings == []
    break_at(f"checks.operators.{name}")
    with pytest.raises(Injected):
        wb.trace(lambda x: twice(x), X, decompose=False)


@pytest.mark.parametrize("target", ["backward.cotangent", "comparison._links"])
def test_in_gradients(break_at, target):
    break_at(f"investigate.gradients.{target}")
    with pytest.raises(Injected):
        wb.debug(torch.abs, X, [abs_to_relu], gradients=True, decompose=False)
