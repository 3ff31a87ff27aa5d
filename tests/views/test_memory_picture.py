import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb


@st.composite
def views(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    tensor = torch.arange(2 * math.prod(sizes)).view(*sizes[:-1], -1)
    tensor = tensor[..., ::2] if draw(st.booleans()) else tensor[..., : sizes[-1]]
    tensor = tensor.permute(draw(st.permutations(range(len(sizes)))))
    target = [1]
    for size in draw(st.permutations(sizes)):
        target = [*target, size] if draw(st.booleans()) else [*target[:-1], target[-1] * size]
    return tensor, target


@given(views())
def test_it_agrees_with_torch_and_draws_true_addresses(case):
    tensor, target = case
    why, addresses = wb.explain_view(tensor, target), tensor.flatten().tolist()
    if why.possible:
        assert tensor.view(target).shape == tuple(target)
    else:
        with pytest.raises(RuntimeError):
            tensor.view(target)
        dim, _ = why.uneven_step
        steps = set(tensor.reshape(target).diff(dim=dim).flatten().tolist())
        told = re.search(r"step by (-?\d+) and also by (-?\d+)", str(why)).groups()
        assert len(set(told)) == 2
        assert set(map(int, told)) <= steps
    cells = re.findall(r"<b>(\d+)</b><br><span[^>]*>@(\d+)", why._repr_html_())
    assert cells
    assert all(addresses[int(element)] == int(address) for element, address in cells)


def test_a_real_size_takes_few_cells():
    heads = torch.empty(8, 12, 512, 64, device="meta").permute(0, 2, 1, 3)
    why = wb.explain_view(heads, (8, 512, -1))
    assert "new dim 2 would have to step by 1 and also by 32705" in str(why)
    assert why._repr_html_().count("@") < 30


@pytest.mark.parametrize(
    ("tensor", "shape", "mark"),
    [
        (torch.ones(0, 3), (3, 0), "✓"),
        (torch.ones(()), (), "✓"),
        (torch.ones(3).expand(2, 3), 6, "✗"),
    ],
)
def test_empty_scalar_and_expanded_tensors(tensor, shape, mark):
    assert mark in wb.explain_view(tensor, shape)._repr_html_()


@pytest.mark.parametrize(
    ("tensor", "shape", "words"),
    [
        ([1, 2], (2,), "strided tensor"),
        (torch.eye(2).to_sparse(), (4,), "strided tensor"),
        (torch.ones(6), (4,), "cannot hold"),
        (torch.ones(6), (2.0, 3), "not a shape"),
    ],
)
def test_bad_input(tensor, shape, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.explain_view(tensor, shape)
