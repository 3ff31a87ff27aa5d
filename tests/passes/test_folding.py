import copy

import pytest
import torch
from torch import nn

from tests.passes.oracle import checked, exported, leaves_alone, ops, rewritten, traced
from workbench.passes import fold_batch_norm, fold_constants

R = torch.randn


def trained(norm):
    with torch.no_grad():
        for tensor in (*norm.parameters(), *norm.buffers()):
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2)
    return norm


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, (nn.Module, nn.Parameter)):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def lowered(step, model, x, decompose=False):
    return checked(step, exported(model, x, decompose=decompose), (x,))


class TestBatchNorm:
    @pytest.mark.parametrize(
        ("layer", "norm", "shape", "decompose"),
        [
            (nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6, eps=0.1), (2, 4, 5, 5), True),
            (nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6), (2, 4, 5, 5), False),
            (nn.Conv2d(4, 6, 3, padding="same"), nn.BatchNorm2d(6), (2, 4, 5, 5), False),
            (nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6, affine=False), (2, 4, 5), False),
            (nn.Conv3d(4, 6, 1), nn.BatchNorm3d(6), (2, 4, 2, 2, 2), False),
            (nn.ConvTranspose2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), (2, 4, 5, 5), True),
            (nn.ConvTranspose1d(4, 4, 3, stride=2), nn.BatchNorm1d(4), (2, 4, 5), False),
            (nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), (2, 4), False),
        ],
    )
    def test_one_layer_is_left(self, layer, norm, shape, decompose):
        model = nn.Sequential(layer, trained(norm)).eval()
        state = copy.deepcopy(model.state_dict())
        gm = lowered(fold_batch_norm, model, R(shape), decompose)
        assert len(ops(gm)) == 1
        assert [name for name, _ in gm.named_parameters()] == ["folded_0_weight", "folded_0_bias"]
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    def test_channels_last_weights_keep_their_order(self):
        model = nn.Sequential(nn.Conv2d(4, 6, 3), trained(nn.BatchNorm2d(6))).eval()
        gm = lowered(fold_batch_norm, model.to(memory_format=torch.channels_last), R(2, 4, 5, 5))
        assert ops(gm) == ["conv2d"]

    def test_a_shared_layer_keeps_its_weights(self):
        parts = {"conv": nn.Conv1d(4, 4, 1), "norm": trained(nn.BatchNorm1d(4))}
        model = Calling(lambda m, x: m.conv(m.norm(m.conv(x))), **parts)
        assert ops(lowered(fold_batch_norm, model, R(2, 4, 4))) == ["conv1d", "conv1d"]

    @pytest.mark.parametrize(
        "function",
        [
            lambda m, x: m.norm(y := m.conv(x)) + y,
            lambda m, x: m.norm(m.conv(x).relu()),
            lambda m, x: m.norm(m.conv(x[0])),
            lambda m, x: m.norm(m.linear(x)),
            lambda m, x: m.norm.train()(m.conv(x)),
            lambda m, x: (m.norm(m.conv(x)), m.norm.running_mean.add_(1))[0],
            lambda m, x: m.norm(torch.conv1d(x, m.conv.weight * x.sum())),
        ],
        ids=["two readers", "relu", "no batch", "rank 3", "training", "written", "computed"],
    )
    def test_a_norm_stays(self, function):
        parts = {"conv": nn.Conv1d(4, 4, 1), "linear": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
        assert "batch_norm" in ops(lowered(fold_batch_norm, Calling(function, **parts), R(2, 4, 4)))

    def test_statistics_that_are_not_one_per_channel_stay(self):
        def function(m, x):
            norm = torch.ops.aten._native_batch_norm_legit_no_training
            return norm(m.linear(x), None, None, m.norm.running_mean, m.norm.running_var, 0, 0.1)[0]

        model = Calling(function, linear=nn.Linear(4, 1), norm=nn.BatchNorm1d(1)).eval()
        gm = exported(model, R(2, 4), decompose=False)
        gm.norm.running_var = torch.ones(1, 1)
        assert "_native_batch_norm_legit_no_training" in ops(fold_batch_norm(gm))

    def test_weights_that_would_overflow_stay(self):
        model = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2)).eval()
        model[0].weight.data.fill_(1000)
        model[1].running_var.fill_(1e-5)
        gm = exported(model.half(), torch.zeros(2, 1).half(), decompose=False)
        assert "batch_norm" in ops(fold_batch_norm(gm))


class TestConstants:
    def test_weights_and_factories_fold(self):
        def function(m, x):
            mask = torch.ones(4, 4).tril().bool()
            return (x @ m.w.exp().t().double().float()).masked_fill(mask, 0) + m.w.max(0)[1]

        for decompose in (False, True):
            gm = lowered(
                fold_constants, Calling(function, w=nn.Parameter(R(4, 4))), R(4, 4), decompose
            )
            assert len(ops(gm)) == 3 and "assert" not in gm.code
            assert not list(gm.parameters())

    def test_a_folded_view_is_stored_without_its_base(self):
        w = R(4, 6)
        gm = checked(fold_constants, traced(lambda x: x @ w[1:].t(), R(2, 6)), (R(2, 6),))
        [stored] = gm.buffers()
        assert stored.is_contiguous() and stored.untyped_storage().nbytes() == stored.nbytes

    def test_a_folded_view_keeps_strides_that_show_in_an_output(self):
        w = R(4, 6)
        assert rewritten(fold_constants, lambda x: w[1:].t() * x, R(6, 3)) == ["mul"]

    def test_as_strided_reads_the_real_storage(self):
        w = R(4, 6)
        found = rewritten(fold_constants, lambda x: w[1:].t().as_strided((2,), (1,)) * x, R(2))
        assert found == ["mul"]

    def test_a_size_that_is_dynamic_does_not_fold(self):
        gm = traced(lambda x: x + torch.arange(x.shape[0]) * torch.ones(1), R(5), dynamic=True)
        assert ops(checked(fold_constants, gm, (R(5),), (R(8),))) == ["arange", "mul", "add"]

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x + torch.rand(4),
            lambda x: x + torch.empty(4),
            lambda x: torch.zeros(4).add_(x).sin(),
            lambda x: (y := torch.zeros(4), y[:2].copy_(x[:2]), y.sin() + x)[2],
            lambda x: torch.zeros(4)[1:],
        ],
        ids=["random", "uninitialised", "written", "written through a view", "returned"],
    )
    def test_a_call_stays(self, function):
        assert leaves_alone(fold_constants, function, R(4))

    def test_what_feeds_a_returned_constant_folds(self):
        assert rewritten(fold_constants, lambda x: torch.ones(4).exp().sin(), R(4)) == ["sin"]

    def test_a_buffer_that_is_written_under_another_name_stays(self):
        state = R(4)
        model = Calling(lambda m, x: (x + m.b.exp(), m.a.add_(1))[0], a=state, b=state[:])
        graph = traced(model, R(4))
        assert "exp" in ops(fold_constants(graph))

    def test_a_parameter_is_frozen_everywhere_or_nowhere(self):
        model = Calling(lambda m, x: x * m.w + m.w.exp(), w=nn.Parameter(R(4)))
        assert "exp" in ops(lowered(fold_constants, model, R(4)))

    def test_a_constant_does_not_swell(self):
        def function(x):
            return x + torch.arange(8.0).repeat(100, 1) + torch.ones(8).expand(100, 8)

        gm = checked(lambda gm: fold_constants(gm, max_growth=100), traced(function, R(8)), (R(8),))
        assert ops(gm) == ["repeat", "add", "expand", "add"]
        with pytest.raises(ValueError, match="max_growth is -1"):
            fold_constants(gm, max_growth=-1)

    def test_a_call_that_raises_is_left_to_raise(self):
        gm = fold_constants(traced(lambda x: x + torch.ones(2)[torch.arange(4)], R(4)))
        with pytest.raises(IndexError):
            gm(R(4))
