"""Nested tensors: a conversion that cuts the batch in the wrong places."""

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets
from torch.nn import functional

from workbench.examples.seeding import seeded
from workbench.ops import to_layout
from workbench.passes.support.editing import finish, rewrite
from workbench.passes.to_jagged import to_jagged


class SentenceEncoder(nn.Module):
    """A model that turns each sentence of a nested batch into one vector."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, words: Tensor) -> Tensor:
        words = self.norm(words + self.down(functional.gelu(self.up(words))))
        return torch.stack([sentence.mean(0) for sentence in words.unbind()])


def sentence_encoder(
    lengths: tuple[int, ...] = (2, 7, 3), layout: torch.layout = torch.strided
) -> tuple[SentenceEncoder, tuple[Tensor]]:
    """A small model, and a nested input with a sentence of each of these lengths."""
    with seeded():
        model = SentenceEncoder().eval()
        sentences = [torch.randn(length, 8) for length in lengths]
        return model, (torch.nested.nested_tensor(sentences, layout=layout),)


_LIBRARY = torch.library.Library("workbench_examples", "FRAGMENT")
_LIBRARY.define("as_jagged(Tensor(a) nested) -> Tensor(a)")


def _as_jagged(nested: Tensor) -> Tensor:
    """Faulty: spaces the offsets evenly, as in a padded batch."""
    values, count = to_layout(nested, torch.jagged).values(), nested.size(0)
    offsets = torch.arange(count + 1, device=values.device) * len(values) // count
    return nested_view_from_values_offsets(values, offsets)


_LIBRARY.impl("as_jagged", _as_jagged, "NestedTensorCPU")
_LIBRARY.impl("as_jagged", _as_jagged, "NestedTensorCUDA")
_LIBRARY.impl("as_jagged", torch.library.fallthrough_kernel, "Autograd")


def to_jagged_with_even_offsets(gm: GraphModule) -> GraphModule:
    """Faulty: its conversion is right only if all components have one length."""
    to_jagged(gm)
    conversion = torch.ops.workbench.to_layout.default
    for node in gm.graph.find_nodes(op="call_function", target=conversion):
        if node.args[1] == torch.jagged and not node.kwargs:
            rewrite(node, torch.ops.workbench_examples.as_jagged.default, node.args[0])
    return finish(gm)
