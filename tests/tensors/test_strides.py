import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.tensors.strides import Obstacle, resolve_shape, view_obstacles


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 4, 6, 6]), max_size=5))
    if draw(st.booleans()):
        strides = [draw(st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12, 24])) for _ in shape]
        return torch.empty_strided(shape, strides)
    tensor = torch.empty(shape).permute(draw(st.permutations(range(len(shape)))))
    return tensor[tuple(slice(None, None, draw(st.sampled_from([1, 1, 1, 2]))) for _ in shape)]


@st.composite
def shapes_holding(draw, elements):
    if not elements:
        return draw(st.permutations([0, draw(st.integers(0, 4))]))
    shape = []
    for _ in range(draw(st.integers(0, 4))):
        left = elements // math.prod(shape)
        shape.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
    return [*shape, elements // math.prod(shape)]


def can_view(tensor, shape):
    try:
        tensor.view(shape)
    except RuntimeError:
        return False
    return True


@settings(max_examples=2000)
@given(st.data())
def test_the_rule_agrees_with_torch(data):
    tensor = data.draw(tensors())
    target = data.draw(shapes_holding(tensor.numel()))
    obstacles = view_obstacles(tensor.shape, tensor.stride(), target)
    assert (not obstacles) == can_view(tensor, target)
    for obstacle in obstacles:
        merged = [*tensor.shape[: obstacle.outer], -1, *tensor.shape[obstacle.inner + 1 :]]
        assert not can_view(tensor, merged)


@given(st.lists(st.integers(-2, 4), min_size=1, max_size=3), st.integers(0, 12))
def test_shapes_resolve_as_in_torch(requested, elements):
    tensor = torch.empty(elements)
    expected = tuple(tensor.view(requested).shape) if can_view(tensor, requested) else None
    assert resolve_shape(requested, elements) == expected


@pytest.mark.parametrize("target", [(1, 32, 768), (32, 768)])
def test_merged_heads(target):
    found = view_obstacles((1, 32, 12, 64), (24576, 64, 2048, 1), target)
    assert found == [Obstacle(outer=2, inner=3, needed=64, actual=2048)]
