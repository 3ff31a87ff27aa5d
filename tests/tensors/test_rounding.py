import torch

from workbench.tensors import rounding


def test_two_finite_masks_of_opposite_sign_are_far_apart():
    mask = torch.tensor([0.0, torch.finfo(torch.float32).min] * 8)
    assert rounding.distance(-mask, mask) > 0.1
