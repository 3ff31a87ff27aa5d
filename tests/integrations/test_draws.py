"""Under Inductor's own generator, every stage draws the numbers that the real call drew."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import workbench as wb

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _own_generator():
    with config.patch({"fallback_random": False}):
        yield


@pytest.fixture
def x():
    return torch.randn(2, 2, 8, 8, requires_grad=True)


def dropped(x):
    return F.dropout(x.exp(), 0.3).sin()


def attention(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


def every_kind(x):
    torch.rand(7)  # Nothing reads it, so the compiled code does not draw it.
    y = checkpoint(attention, x, use_reentrant=False)
    y = F.dropout(y.transpose(1, 3).sin(), 0.1).transpose(1, 3)
    y = y * torch.bernoulli(torch.ones(8), 0.5)  # This one stays with torch's generator.
    y = checkpoint(attention, y, use_reentrant=False)
    return y + torch.randn_like(x) + torch.randint(3, 9, (8,)) + torch.rand(8)


def debug(function, args, gradients=False, **options):
    options = {"fallback_random": False} | options
    return wb.debug_compile(function, args, options=options, gradients=gradients)


def assert_ok(recording):
    assert (recording.outcome, list(recording.findings)) == ("ok", []), str(recording)


def test_every_kind_of_draw_is_checked_with_its_gradients(x):
    assert_ok(debug(every_kind, (x,), gradients=True))


def test_a_dropout_with_no_line_of_the_users_is_followed(x):
    model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Tanh())
    assert_ok(debug(model, (x,), gradients=True))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="there, this mask is a gap")
def test_a_half_precision_mask_is_that_of_the_generated_code():
    """One number in some thousands lies on the other side of the bound once it is rounded."""
    x = torch.ones(50_000, dtype=torch.bfloat16)
    assert_ok(debug(lambda x: F.dropout(x, 0.1), (x,)))


def test_a_watch_leaves_the_draws_as_they_were(x):
    compiled = torch.compile(dropped)
    torch.manual_seed(1)
    with wb.watch() as recording:
        watched = compiled(x)
        watched.sum().backward()
    following = torch.rand(3)
    assert_ok(recording)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), watched)
    assert torch.equal(torch.rand(3), following)


def wrong_sine(graph):
    for node in graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.tanh.default


def wrong_scale(graph):
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if isinstance(node.args[1], float):
            node.update_arg(1, node.args[1] * 1.001)


def test_code_from_before_the_block_is_no_false_alarm_however_often_it_is_called(x):
    torch.compiler.reset()
    compiled = torch.compile(dropped)
    compiled(x).sum().backward()
    with wb.watch() as recording:
        for _ in range(6):
            compiled(x).sum().backward()
    assert recording.verdict is None
    torch.compiler.reset()
    with wb.watch() as from_the_cache:
        for _ in range(6):
            torch.compile(dropped)(x).sum().backward()
    assert_ok(from_the_cache)


@pytest.mark.parametrize(
    ("hook", "fault"),
    [("joint_custom_pre_pass", wrong_scale), ("post_grad_custom_post_pass", wrong_sine)],
)
def test_a_fault_at_or_behind_a_dropout_is_found(x, hook, fault):
    recording = debug(dropped, (x.detach(),), **{hook: fault})
    assert recording.verdict.stage == f"{hook}.{fault.__name__}"


def test_a_draw_that_cannot_be_followed_is_a_gap():
    recording = debug(lambda x: x + torch.empty_like(x).exponential_(), (torch.ones(64),))
    assert (recording.outcome, list(recording.findings)) == ("incomplete", [])


def test_a_mask_that_backward_draws_again_is_found(x):
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        recording = debug(dropped, (x,), gradients=True)
    assert recording.verdict.stage == "partition"
    assert recording.verdict.op == "prims.inductor_seeds.default"


@pytest.mark.parametrize("falls_back", [False, True])
def test_a_draw_that_backward_repeats_from_a_saved_state_is_checked(x, falls_back):
    def nested(x):
        return checkpoint(lambda y: checkpoint(dropped, y, **plain) + 1, x, **plain)

    plain = {"use_reentrant": False}
    assert_ok(debug(nested, (x,), gradients=True, fallback_random=falls_back))
