"""Models with quantized tensor subclasses, and with activation checkpointing."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.rewrites import aten, retarget
from workbench.tensors.comparison import equal
from workbench.tensors.storage import Copier

X = torch.linspace(-1, 2, 64).view(1, 2, 4, 8)
relu_to_sigmoid = retarget(aten.relu.default, aten.sigmoid.default, "relu_to_sigmoid")


def unchanged(gm):
    return gm


def quantized(config):
    quantization = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()
    quantization.quantize_(model, getattr(quantization, config)())
    return model


@pytest.mark.parametrize(
    ("config", "decompose"),
    [("Int8WeightOnlyConfig", False), ("Int8DynamicActivationInt8WeightConfig", True)],
)
def test_a_torchao_model_is_judged(config, decompose):
    lowering = wb.debug(quantized(config), X, [unchanged, relu_to_sigmoid], decompose=decompose)
    assert [finding.stage for finding in lowering.findings] == ["relu_to_sigmoid"]
    assert wb.debug(quantized(config), X, [unchanged], decompose=decompose).outcome == "ok"


def test_a_wrapper_is_copied_and_compared_through_its_inner_tensors():
    weight = quantized("Int8WeightOnlyConfig")[0].weight
    copy = Copier()(weight)
    assert isinstance(copy, nn.Parameter)
    assert equal(copy, weight)
    copy.scale.mul_(2)
    assert not equal(copy, weight)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_step_keeps_its_dropout_mask(reentrant):
    linear = nn.Linear(8, 8)

    def attend(x):
        return scaled_dot_product_attention(x, x, x.relu(), dropout_p=0.3)

    def step(x):
        hidden = checkpoint(attend, linear(x), use_reentrant=reentrant)
        checkpoint(attend, hidden, use_reentrant=reentrant).square().sum().backward()
        return hidden.detach()

    assert wb.debug(step, X, [unchanged], decompose=not reentrant).outcome == "ok"


def test_a_graph_from_dynamo_with_a_checkpoint():
    graphs, x = [], X.clone().requires_grad_()

    def attend(x):
        return scaled_dot_product_attention(x, x, x, dropout_p=0.3)

    def model(x):
        return checkpoint(attend, x, use_reentrant=False)

    torch.compile(model, backend=lambda gm, _: graphs.append(gm) or gm)(x)
    assert wb.debug(graphs[0], x, [unchanged]).outcome == "ok"
