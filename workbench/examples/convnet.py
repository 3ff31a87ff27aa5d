"""A convolutional network that hands its feature map on in channels-last order."""

import torch
from torch import Tensor, nn

from workbench.examples.seeding import seeded


def _block(inputs: int, outputs: int) -> nn.Sequential:
    norm = nn.BatchNorm2d(outputs)
    assert norm.running_mean is not None and norm.running_var is not None
    norm.running_mean.normal_(0, 0.2)  # As if trained. A fresh batch norm does nothing.
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.ReLU(inplace=True))


class TinyConvNet(nn.Module):
    """A small network of convolutions and batch norms, with a channels-last feature map."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.pool, self.body = _block(3, 8), nn.MaxPool2d(2), _block(8, 16)
        self.head = nn.Linear(16, 10)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(self.pool(self.stem(images)))
        scores = self.head(features.mean((2, 3)))
        return scores, features.contiguous(memory_format=torch.channels_last).tanh()


def tiny_convnet() -> tuple[TinyConvNet, tuple[Tensor]]:
    """A model and its inputs, the same on every call."""
    with seeded():
        return TinyConvNet().eval(), (torch.randn(2, 3, 8, 12),)
