"""Real architectures with random weights. Those from transformers are narrow and shallow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

Case = tuple[nn.Module, dict[str, Tensor]]
_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
_DECODER = _SMALL | {"num_key_value_heads": 2, "vocab_size": 1000, "use_cache": False}
_SEQ2SEQ = {
    "d_model": 64,
    "use_cache": False,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
}


def _built(kind: str, **settings: Any) -> nn.Module:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))


def _tokens(length: int = 16) -> Tensor:
    return torch.randint(5, 900, (2, length))


def _text(kind: str, **settings: Any) -> Case:
    mask = torch.ones(2, 16, dtype=torch.long)
    mask[1, 12:] = 0
    return _built(kind, **settings), {"input_ids": _tokens(), "attention_mask": mask}


def _translation(kind: str, **settings: Any) -> Case:
    return _built(kind, **settings), {"input_ids": _tokens(), "decoder_input_ids": _tokens(8)}


def _pixels(kind: str, **settings: Any) -> Case:
    return _built(kind, **settings), {"pixel_values": torch.randn(2, 3, 64, 64)}


def _waveform(kind: str) -> Case:
    model = _built(kind, **_SMALL, conv_dim=(32,) * 7, num_conv_pos_embedding_groups=4)
    return model, {"input_values": torch.randn(2, 4000)}


def _whisper() -> Case:
    model = _built("whisper", **_SEQ2SEQ, max_source_positions=50)
    return model, {"input_features": torch.randn(2, 80, 100), "decoder_input_ids": _tokens(8)}


class _OneStep(nn.Module):
    """A decoding step that takes its key-value cache as tensors, and returns the longer one."""

    def __init__(self) -> None:
        super().__init__()
        self.model = _built("llama", **_DECODER)

    def forward(self, token: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(keys, values, strict=True)):
            cache.update(key, value, layer)
        hidden = self.model(token, past_key_values=cache, use_cache=True).last_hidden_state
        return hidden, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def _with_cache() -> Case:
    keys, values = torch.randn(2, 2, 2, 2, 12, 16)
    return _OneStep(), {"token": _tokens(1), "keys": keys.clone(), "values": values.clone()}


def _images(make: Callable[[], nn.Module], size: int = 64) -> Case:
    """Batch norms get real statistics first, since fresh ones do nothing."""
    model = make()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(8, 3, size, size))
    return model, {"x": torch.randn(1, 3, size, size)}


def _torchvision(name: str, **settings: Any) -> Callable[[], Case]:
    return partial(_images, partial(torchvision.models.get_model, name, **settings))


def _timm(name: str, **settings: Any) -> Callable[[], Case]:
    return partial(_images, partial(timm.create_model, name, **settings))


ARCHITECTURES: dict[str, Callable[[], Case]] = {
    "bert": partial(_text, "bert", **_SMALL),
    "roberta": partial(_text, "roberta", **_SMALL),
    "deberta-v2": partial(_text, "deberta-v2", **_SMALL, vocab_size=1000, relative_attention=True),
    "gpt2": partial(_text, "gpt2", n_embd=64, n_layer=2, n_head=4, use_cache=False),
    "llama": partial(_text, "llama", **_DECODER),
    "llama with a cache": _with_cache,
    "qwen3": partial(_text, "qwen3", **_DECODER, head_dim=16),
    "gemma2": partial(_text, "gemma2", **_DECODER, head_dim=16, sliding_window=8),
    "mixtral": partial(_text, "mixtral", **_DECODER, num_local_experts=4),
    "mamba": partial(
        _text, "mamba", hidden_size=32, num_hidden_layers=1, vocab_size=1000, use_cache=False
    ),
    "t5": partial(_translation, "t5", d_model=64, d_ff=128, d_kv=16, num_layers=2, use_cache=False),
    "bart": partial(_translation, "bart", **_SEQ2SEQ),
    "whisper": _whisper,
    "wav2vec2": partial(_waveform, "wav2vec2"),
    "vit": partial(_pixels, "vit", **_SMALL, image_size=64),
    "dinov2": partial(_pixels, "dinov2", **_SMALL),
    "swin": partial(_pixels, "swin", embed_dim=16, depths=[2, 2], num_heads=[2, 2], window_size=4),
    "segformer": partial(_pixels, "segformer", depths=[1] * 4, hidden_sizes=[8, 16, 40, 64]),
    "resnet18": _torchvision("resnet18"),
    "mobilenet_v3_small": _torchvision("mobilenet_v3_small"),
    "shufflenet_v2_x0_5": _torchvision("shufflenet_v2_x0_5"),
    "squeezenet1_1": _torchvision("squeezenet1_1"),
    "regnet_y_400mf": _torchvision("regnet_y_400mf"),
    "convnext_atto": _timm("convnext_atto"),
    "efficientnet_lite0": _timm("efficientnet_lite0"),
    "mobilevit_xxs": _timm("mobilevit_xxs"),
    "mixer_s32": _timm("mixer_s32_224", img_size=64),
    "levit_128s": _timm("levit_128s", img_size=64),
}
