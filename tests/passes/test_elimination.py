import pytest
import torch
from torch.nn import functional as F

from tests.passes.oracle import checked, exported, leaves_alone, ops, rewritten, traced
from workbench.passes import eliminate_common_subexpressions, eliminate_dead_code

R = torch.randn


@torch.library.custom_op("passes_tests::noise", mutates_args=[])
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


class TestCommonSubexpressions:
    @pytest.mark.parametrize(
        ("function", "left"),
        [
            (lambda x: x.sin().cos() + x.sin().cos(), ["sin", "cos", "add"]),
            (lambda x: x.max(0)[0] + x.max(0)[0], ["max", "add"]),
            (lambda x: (x.sin(), x.sin().cos()), ["sin", "cos"]),
            (lambda x: (x + torch.nan) * (x + torch.nan), ["add", "mul"]),
            (lambda x: x.add_(x.sin() * x.sin()), ["sin", "mul", "add_"]),
        ],
    )
    def test_a_repeat_goes(self, function, left):
        assert rewritten(eliminate_common_subexpressions, function, R(3, 4)) == left

    def test_a_default_that_is_spelled_out(self):
        gm = traced(lambda x: (x + 2) * (x + 2), R(3))
        gm.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)[0].kwargs = {
            "alpha": 1
        }
        assert ops(eliminate_common_subexpressions(gm)) == ["add", "mul"]

    def test_numbers_that_python_calls_equal(self):
        def function(flags):
            return (
                [(flags * n).clone() for n in (1, 1.0, True)],
                1 / (flags * 0.0),
                1 / (flags * -0.0),
            )

        assert leaves_alone(eliminate_common_subexpressions, function, R(3) > 0)

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: torch.rand_like(x) - torch.rand_like(x),
            lambda x: noise(x) - noise(x),
            lambda x: torch.empty(4) + torch.empty(4),
            lambda x: (x.sin(), x.sin().t()),
            lambda x: x.sin() + x.sin().mul_(2),
            lambda x: x.sin().mul_(2) + x.sin(),
            lambda x: x.sin() + x[0].zero_() + x.sin(),
        ],
        ids=["random", "custom", "empty", "returned", "second", "first", "input written"],
    )
    def test_a_repeat_stays(self, function):
        assert leaves_alone(eliminate_common_subexpressions, function, R(3, 4))

    @pytest.mark.parametrize(("rate", "left"), [(0.0, 1), (0.5, 2)])
    def test_attention_is_random_only_with_dropout(self, rate, left):
        def twice(x):
            return sum(F.scaled_dot_product_attention(x, x, x, dropout_p=rate) for _ in "ab")

        x = R(1, 2, 3, 4)
        gm = checked(eliminate_common_subexpressions, exported(twice, x, decompose=False), (x,))
        assert ops(gm).count("scaled_dot_product_attention") == left

    def test_an_autocast_block_changes_what_a_call_means(self):
        def both(x):
            with torch.autocast("cpu", torch.bfloat16):
                rough = x @ x
            return rough - x @ x

        assert leaves_alone(eliminate_common_subexpressions, both, R(3, 3), whole_ops=True)

    def test_each_size_that_depends_on_data_keeps_its_source(self):
        gm = exported(lambda x: (x > 0).nonzero().sum() + (x > 0).nonzero().sum(), R(5))
        assert ops(eliminate_common_subexpressions(gm)).count("nonzero") == 2
        assert gm(torch.ones(5)) == 20


class TestDeadCode:
    def test_unread_chains_and_attributes_go(self):
        w = R(3)
        gm = traced(lambda x: ((x * w).sin().max(0), x.cos())[1], R(3))
        assert ops(checked(eliminate_dead_code, gm, (R(3),))) == ["cos"]
        assert not gm.graph.find_nodes(op="get_attr")

    @pytest.mark.parametrize(
        "unread",
        [
            lambda x: x[0].add_(1),
            lambda x: torch.rand(2),
            noise,
            lambda x: torch._assert_async(x.sum() > 0),
            lambda x: torch.native_batch_norm(x, None, None, x[0], x[1], True, 0.1, 1e-5)[0].sum(),
        ],
        ids=["write", "random", "custom", "assertion", "statistics"],
    )
    def test_an_effect_stays(self, unread):
        gm = traced(lambda x: (unread(x), x + torch.rand(4))[1], R(3, 4))
        before = [name for name in ops(gm) if name != "sum"]
        checked(eliminate_dead_code, gm, (torch.rand(3, 4),))
        assert [name for name in ops(gm) if name != "sum"] == before
        assert ("noise" in gm.code) == (unread is noise)
