import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.ops.graphs import Function, assert_meta_true, targets
from workbench.examples.nested import sentence_encoder
from workbench.passes.to_jagged import to_jagged

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
TO_LAYOUT = "workbench.to_layout.default"


def nested(lengths=(3, 1, 4), width=4, **options):
    return torch.nested.nested_tensor([torch.randn(n, width) for n in lengths], **options)


def lowered(model, *args, **options):
    """The graph after the pass, which must have no finding and true metadata."""
    lowering = wb.debug(model, args, [to_jagged], **options)
    assert not lowering.findings, str(lowering)
    assert lowering[-1].status in ("exact", "close", "unchanged"), lowering[-1].notes
    gm = lowering[-1].graph_module
    with torch.no_grad():
        assert_meta_true(gm, *args)
    return gm


def jagged_ops(gm):
    return {
        node.target.overloadpacket.__name__
        for node in gm.graph.nodes
        if hasattr(node.target, "overloadpacket")
        and any(
            getattr(n.meta["val"], "layout", None) == torch.jagged for n in node.all_input_nodes
        )
    } - {"to_layout"}


def test_a_model_runs_jagged_between_two_conversions():
    model, args = sentence_encoder()
    gm = lowered(model, *args)
    assert targets(gm).count(TO_LAYOUT) == 2
    assert jagged_ops(gm) == {"linear", "gelu", "add", "native_layer_norm"}
    other = nested((5, 1, 2), 8)
    torch.testing.assert_close(gm(other), model(other))


def test_gradients_reach_the_input():
    model, (words,) = sentence_encoder()
    gm = lowered(model, words)
    pieces = [piece.clone().requires_grad_() for piece in words.unbind()]

    def gradients(function):
        loss = function(torch.nested.as_nested_tensor(pieces)).sin().sum()
        return torch.autograd.grad(loss, pieces)

    torch.testing.assert_close(gradients(gm), gradients(model))


def test_two_inputs_share_offsets_only_where_they_meet():
    def model(a, b, c):
        return a.relu() * b.tanh(), c.neg()

    gm = lowered(Function(model), nested(), nested(), nested((2, 2, 5, 1)))
    assert jagged_ops(gm) == {"relu", "tanh", "mul", "neg"}
    args = nested((1, 2, 6)), nested((1, 2, 6)), nested((3, 3))
    for ours, theirs in zip(gm(*args), model(*args), strict=True):
        assert ours.layout == torch.strided
        torch.testing.assert_close(ours.unbind(), theirs.unbind())


def test_attention_scores_have_two_ragged_dims_and_stay_strided():
    project = nn.Linear(4, 4)

    def attend(x):
        q = project(x).view(3, -1, 2, 2).transpose(1, 2).contiguous()
        context = (q @ q.transpose(2, 3)).softmax(-1) @ q
        return project(context.transpose(1, 2).reshape(3, -1, 4))

    on_jagged = jagged_ops(lowered(Function(attend), nested()))
    assert "linear" in on_jagged
    assert not on_jagged & {"matmul", "_softmax"}


def test_token_ids():
    ids = torch.nested.nested_tensor([torch.randint(9, (n,)) for n in (2, 5)])
    assert jagged_ops(lowered(nn.Embedding(9, 4), ids)) == {"embedding"}


def test_a_write_still_reaches_the_input():
    gm, x = lowered(Function(lambda x: x.relu_().neg()), nested()), nested()
    gm(x)
    assert x.to_padded_tensor(0.0).min() == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(3, 4),
        lambda: nested(layout=torch.jagged),
        lambda: torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 5)]),
    ],
    ids=["dense", "jagged", "two ragged dims"],
)
def test_other_inputs_are_left_alone(make):
    assert TO_LAYOUT not in targets(lowered(Function(lambda x: x.relu() * 2), make()))


WEIGHT = torch.linspace(-1, 1, 16).view(4, 4)
STEPS = [
    lambda x, first: functional.linear(x, WEIGHT),
    lambda x, first: functional.layer_norm(x, [4], WEIGHT[0], WEIGHT[1]),
    lambda x, first: functional.dropout(x, 0.5),
    lambda x, first: x.softmax(-1),
    lambda x, first: x.softmax(1),
    lambda x, first: x * first,
    lambda x, first: x.clone().tanh_(),
    lambda x, first: x.transpose(1, 2).contiguous().neg().transpose(1, 2).contiguous(),
    lambda x, first: x.view(x.size(0), -1, 2, 2).transpose(2, 3).reshape(x.size(0), -1, 4),
    lambda x, first: torch.cat([part.contiguous() for part in x.chunk(2, -1)[::-1]], -1),
    lambda x, first: x.unsqueeze(2).abs().squeeze(2),
    lambda x, first: x.double().float(),
    lambda x, first: (x @ x.transpose(1, 2)) @ x,
]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
)
@example([STEPS[5], STEPS[7], STEPS[9]], [1, 1])  # `chunk` needs the strides of size-1 dims.
def test_random_graphs(steps, lengths):
    def model(first):
        x = first
        for step in steps:
            x = step(x, first)
        return x

    lowered(Function(model), nested(lengths), decompose=False)
