import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.ops.graphs import targets
from workbench import ops

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
LAYOUTS = [torch.strided, torch.jagged]


def nested(lengths=(3, 1, 4), rest=(8,), **options):
    return torch.nested.nested_tensor([torch.randn(n, *rest) for n in lengths], **options)


def assert_same_memory(a, b):
    for x, y in zip(a.detach().unbind(), b.detach().unbind(), strict=True):
        assert torch.equal(x, y)
        assert not x.numel() or x.data_ptr() == y.data_ptr()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(any),
    st.lists(st.integers(1, 3), max_size=3),
    st.sampled_from(LAYOUTS),
    st.integers(1, 4),
)
def test_round_trips_copy_nothing(lengths, rest, layout, ragged_dim):
    source = nested(lengths, rest, layout=layout)
    if 1 < ragged_dim <= len(rest) + 1:
        source = source.transpose(1, ragged_dim)
    other = torch.jagged if layout == torch.strided else torch.strided
    there = ops.to_layout(source, other)
    back = ops.to_layout(there, layout)
    assert (there.layout, back.layout) == (other, layout)
    assert_same_memory(there, source)
    assert_same_memory(back, source)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("target", LAYOUTS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_tracer_sees_one_call(layout, target, requires_grad):
    source = nested(layout=layout, requires_grad=requires_grad)
    with Calls() as calls:
        result = ops.to_layout(source, target)
    assert calls.seen == [torch.ops.workbench.to_layout.default]
    assert (result.layout, result.requires_grad) == (target, requires_grad)


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.transpose(1, 2),
    "inner dims swapped": lambda x: x.transpose(2, 3),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("target", LAYOUTS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_gradients(layout, target, view):
    pieces = [torch.randn(n, 4, 6, requires_grad=True) for n in (3, 1, 4)]
    source = view(torch.nested.as_nested_tensor(pieces, layout=layout))
    converted = ops.to_layout(source, target).unbind()
    plain = [view(piece[None])[0] for piece in pieces]
    weights = [torch.randn(piece.shape) for piece in plain]

    def gradients(parts):
        loss = sum((part.sin() * w).sum() for part, w in zip(parts, weights, strict=True))
        return torch.autograd.grad(loss, pieces)

    torch.testing.assert_close(gradients(converted), gradients(plain))


def test_a_gradient_that_arrives_transposed():
    values = torch.randn(8, 2, 3, requires_grad=True)
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 4, 8]))
    result = ops.to_layout(jagged, torch.strided).transpose(2, 3)
    grad = nested(rest=(3, 2))
    result.backward(grad)
    assert torch.equal(values.grad, torch.cat(grad.unbind()).transpose(1, 2))


def test_a_jagged_tensor_with_gaps_becomes_strided():
    values = torch.randn(12, 2, requires_grad=True)
    gappy = torch.nested.nested_tensor_from_jagged(
        values[2:], torch.tensor([1, 5, 10]), torch.tensor([2, 3])
    )
    result = ops.to_layout(gappy, torch.strided)
    assert_same_memory(result, gappy)
    torch.cat(result.unbind()).sum().backward()
    assert values.grad[:, 0].nonzero().flatten().tolist() == [3, 4, 7, 8, 9]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_write_shows_in_both_and_autograd_notices(layout):
    source = nested(layout=layout)
    version = source._version
    other = torch.jagged if layout == torch.strided else torch.strided
    ops.to_layout(source, other).zero_()
    assert not source.to_padded_tensor(0.0).any()
    assert source._version > version


def test_a_run_of_components_inside_a_larger_buffer():
    source = nested((3, 1, 4, 2)).narrow(0, 1, 2)
    result = ops.to_layout(source, torch.jagged)
    assert result.offsets().tolist() == [0, 1, 5]
    assert_same_memory(result, source)


def test_the_result_pads_to_its_longest_component():
    assert ops.to_layout(nested(), torch.jagged).to_padded_tensor(0.0).shape == (3, 4, 8)


def test_inference_mode():
    with torch.inference_mode():
        source = nested()
        there = ops.to_layout(source, torch.jagged)
        assert_same_memory(ops.to_layout(there, torch.strided), source)


def test_like_lets_two_results_combine():
    a, b = nested(), nested()
    first = ops.to_layout(a, torch.jagged)
    total = first + ops.to_layout(b, torch.jagged, like=first)
    assert torch.equal(total.to_padded_tensor(0.0), (a + b).to_padded_tensor(0.0))


def with_a_gap():
    tables = torch.tensor([[2, 2], [1, 2]]), torch.tensor([[2, 1], [2, 1]]), torch.tensor([0, 6])
    return torch._nested_view_from_buffer(torch.randn(8), *tables)


def of_shapes(*shapes):
    return torch.nested.nested_tensor([torch.randn(shape) for shape in shapes])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: of_shapes((2, 3), (4, 5)), "dims 1 and 2 are ragged.*pad it"),
        (with_a_gap, "component 1 starts at element 6, not at 4.*no gaps.*contiguous"),
        (lambda: of_shapes((2, 3), (2, 5)), r"strides.*transpose\(1, 2\).contiguous\(\)"),
        (lambda: of_shapes((), ()), "at least one dim"),
        (lambda: torch.randn(2, 3), "no nested tensor"),
    ],
)
def test_what_needs_a_copy_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        ops.to_layout(make(), torch.jagged)


def test_the_remedies_work():
    assert ops.to_layout(with_a_gap().contiguous(), torch.jagged).offsets().tolist() == [0, 2, 3]
    source = of_shapes((2, 3), (2, 5))
    result = ops.to_layout(source.transpose(1, 2).contiguous(), torch.jagged).transpose(1, 2)
    assert all(map(torch.equal, result.unbind(), source.unbind()))


def test_other_bad_input():
    with pytest.raises(ValueError, match=r"use torch\.strided or torch\.jagged"):
        ops.to_layout(nested(), "jagged")
    with pytest.raises(ValueError, match=r"\[3, 1, 4\], and those of `like` are \[4, 1, 3\]"):
        ops.to_layout(nested(), torch.jagged, like=nested((4, 1, 3), layout=torch.jagged))
    with pytest.raises(ValueError, match="give a jagged tensor"):
        ops.to_layout(nested(), torch.jagged, like=nested())
    too_long = torch.nested.nested_tensor_from_jagged(torch.randn(4, 2), torch.tensor([0, 2, 9]))
    with pytest.raises(ValueError, match="rows 2 to 9 of 4"):
        ops.to_layout(too_long, torch.strided)


def test_opcheck():
    """Strided nested tensors cannot be fake, and opcheck cannot take one as an argument."""
    op, jagged = torch.ops.workbench.to_layout.default, nested(layout=torch.jagged)
    torch.library.opcheck(op, (jagged, torch.strided), test_utils="test_schema")
    torch.library.opcheck(op, (jagged.requires_grad_(), torch.jagged))


@pytest.mark.parametrize(("layout", "other"), [LAYOUTS, LAYOUTS[::-1]], ids=str)
def test_a_model_that_converts_shows_one_node_for_each_call(layout, other):
    def model(x):
        return ops.to_layout(ops.to_layout(x, other).relu(), layout)

    lowering = wb.debug(model, nested(layout=layout), [])
    assert not lowering.findings
    conversion = "workbench.to_layout.default"
    assert targets(lowering[-1].graph_module) == [conversion, "aten.relu.default", conversion]
