"""Models, operators and passes that several of these tests use."""

import torch
import transformers
from torch import Tensor

from tests import models
from tests.rewrites import append, aten, editing, retarget

sin_to_cos = retarget(aten.sin.default, aten.cos.default, "sin_to_cos")
detach_after_tanh = editing(
    aten.tanh.default, lambda node: append(node, aten.detach.default), "detach_after_tanh"
)


@torch.library.custom_op("gpu_tests::skewed_mul", mutates_args=())
def skewed_mul(x: Tensor, factor: Tensor) -> Tensor:
    """A kernel that is right on the CPU alone."""
    return x * factor + (0 if x.is_cpu else 1)


skewed_mul.register_fake(lambda x, factor: torch.empty_like(x))
skew = retarget(aten.mul.Tensor, torch.ops.gpu_tests.skewed_mul.default, "skew")


def moved(job, device, dtype=None):
    """The model and its inputs on a device, with their floats in a dtype."""
    model, args = job
    args = tuple(arg.to(device, dtype if arg.is_floating_point() else None) for arg in args)
    return model.to(device, dtype), args


def outcome(lowering):
    return lowering.to_dict()["outcome"]


def bert():
    return models.bert(layers=1, attention="sdpa")


def llama():
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=64,
        initializer_range=0.15,
        use_cache=False,
    )
    return transformers.LlamaModel(config).eval(), (torch.randint(100, (2, 9)),)


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    model = transformers.ResNetModel(config).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 2)
    return model, (torch.randn(2, 3, 32, 32),)
