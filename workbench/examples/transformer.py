"""A transformer encoder that merges its heads the way BERT and GPT-2 do."""

import torch
from torch import Tensor, nn


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        parts = self.qkv(x).view(batch, tokens, 3, self.heads, -1)
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind()
        scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
        context = scores.softmax(-1) @ value
        merged = context.permute(0, 2, 1, 3).contiguous().view(batch, tokens, width)
        return self.out(merged)


class Block(nn.Module):
    """One encoder layer."""

    def __init__(self, width: int, heads: int, copies_input: bool = False) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.copies_input = copies_input
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        residual = x.clone() if self.copies_input else x
        x = self.norm_1(residual + self.attention(x))
        return self.norm_2(x + self.feed_forward(x))


class TinyTransformer(nn.Module):
    """An embedding and a stack of encoder layers."""

    def __init__(
        self,
        layers: int = 12,
        width: int = 32,
        heads: int = 4,
        words: int = 100,
        copies_input: bool = False,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.layers = nn.Sequential(*(Block(width, heads, copies_input) for _ in range(layers)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.embedding(tokens))


def tiny_transformer(
    layers: int = 12, copies_input: bool = False
) -> tuple[TinyTransformer, tuple[Tensor]]:
    """A model and its inputs, the same on every call.

    With `copies_input`, each layer makes a needless copy of its input, for a pass to remove.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return TinyTransformer(layers, copies_input=copies_input).eval(), (
            torch.randint(0, 100, (1, 6)),
        )
