import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.passes.oracle import checked, exported, leaves_alone, ops, rewritten, traced
from workbench import examples
from workbench.examples.dim_order_bugs import centre_
from workbench.passes import remove_noop_dim_order_clones as remove_noops
from workbench.passes import to_channels_last

R = torch.randn
LAST, FIRST = {"memory_format": torch.channels_last}, {"memory_format": torch.contiguous_format}
W = R(3, 3, 1, 1)


def conv(x):
    return F.conv2d(x, W)


def convolution_inputs(gm):
    found = [node for node in gm.graph.nodes if "conv" in str(node.target) and node.args]
    return [node.args[0] for node in found]


class TestToChannelsLast:
    def test_a_convolution_gets_a_clone_on_each_side(self):
        gm = checked(to_channels_last, traced(conv, R(2, 3, 4, 5)), (R(2, 3, 4, 5),))
        assert ops(gm) == ["clone", "convolution", "clone"]
        assert convolution_inputs(gm)[0].meta["val"].dim_order() == (0, 2, 3, 1)
        code = gm.code
        assert to_channels_last(gm).code == code

    @pytest.mark.parametrize("decompose", [False, True])
    def test_the_order_flows_between_convolutions(self, decompose):
        model, args = examples.tiny_convnet()
        free = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
        gm = exported(model, *args, decompose=decompose, dynamic_shapes=(free,))
        checked([to_channels_last, remove_noops], gm, args, (R(3, 3, 10, 6),))
        assert [node.meta["val"].stride(1) for node in convolution_inputs(gm)] == [1, 1]
        # Without decomposition, the in-place ReLUs each need the old order back.
        assert ops(gm).count("clone") == (2 if decompose else 4)

    @pytest.mark.parametrize(
        "reader",
        [
            lambda y: y.view(2, -1),
            lambda y: y.as_strided((2, 2), (7, 3)),
            lambda y: torch.rand_like(y.relu()),
            lambda y: (y, y.relu(), y[0]),
            lambda y: (z := y.relu(), y.mul_(2), y.relu() + z, conv(y))[2:],
            lambda y: y.sin() + torch.ones(2, 3, 4, 5),
            lambda y: F.max_pool2d(y, 2, return_indices=True),
            lambda y: conv(F.avg_pool2d(y, (4, 5))),
        ],
    )
    def test_readers_see_the_old_order(self, reader):
        x = R(2, 3, 4, 5)
        gm = checked([to_channels_last, remove_noops], traced(lambda x: reader(conv(x)), x), (x,))
        assert convolution_inputs(gm)[0].meta["val"].dim_order() == (0, 2, 3, 1)

    @pytest.mark.parametrize(
        ("layer", "shape"),
        [
            (nn.ConvTranspose2d(4, 2, 3), (2, 4, 3, 5)),
            (nn.Conv2d(4, 4, 3, groups=4), (1, 4, 5, 5)),
            (nn.Conv2d(1, 4, 3), (2, 1, 5, 5)),
            (nn.Conv3d(4, 2, 3), (2, 4, 5, 5, 5)),
        ],
    )
    def test_other_convolutions(self, layer, shape):
        assert rewritten([to_channels_last, remove_noops], layer, R(shape))[0] == "clone"

    def test_an_input_whose_order_only_the_real_kernel_knows(self):
        def function(x):
            y = x.clone(**LAST)
            return F.conv2d(y * y.mean(2, keepdim=True), W[:, :1], padding=1)

        assert "convolution" in rewritten(to_channels_last, function, R(1, 1, 1, 2))

    def test_one_dimensional_and_unbatched_convolutions_stay(self):
        assert leaves_alone(to_channels_last, nn.Conv1d(3, 3, 1), R(2, 3, 4))
        assert ops(to_channels_last(exported(conv, R(3, 4, 5), decompose=False))) == ["conv2d"]


class TestRemoveNoops:
    @pytest.mark.parametrize(
        ("function", "x"),
        [
            (lambda x: x.clone(**FIRST).sin(), R(2, 3, 4, 5)),
            (lambda x: conv(x.clone(**LAST)), R(2, 3, 4, 5).to(**LAST)),
            (lambda x: x.clone().sin(), R(2, 3, 4, 5).to(**LAST)),
            (lambda x: x.to(**FIRST, copy=True).sin(), R(2, 3, 4, 5)),
            (lambda x: x.clone(**LAST).sin(), R(2, 1, 4, 5)),
            (lambda x: x.clone(**LAST).sin().view(2, 3), R(2, 3, 1, 1)),
            (lambda x: conv(x.clone(**LAST)), R(2, 3, 1, 1)),
        ],
    )
    def test_a_clone_that_moves_nothing_goes(self, function, x):
        assert not {"clone", "_to_copy"} & set(rewritten(remove_noops, function, x))

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x.clone(**LAST).sum(),
            lambda x: x.clone(**LAST).clone(**FIRST).sin(),
            lambda x: x[:, 1:].clone().sin(),
            lambda x: x.clone(**FIRST),
            lambda x: x.double().sin(),
        ],
        ids=["changes order", "there and back", "closes gaps", "returned", "cast"],
    )
    def test_a_clone_stays(self, function):
        assert leaves_alone(remove_noops, function, R(2, 3, 4, 5))

    def test_size_one_strides_can_choose_a_convolutions_order(self):
        layer = nn.Conv2d(1, 3, 1)
        x = R(2, 1, 4, 5)
        assert layer(x).stride() != layer(x.clone(**LAST)).stride()
        assert leaves_alone(remove_noops, lambda x: layer(x.clone(**LAST)), x)

    @pytest.mark.parametrize("decompose", [False, True])
    def test_a_clone_that_shields_from_a_custom_write_stays(self, decompose):
        def shielded(x):
            y = x.sin()
            centred = y.clone(**FIRST)
            centre_(centred)
            return y * centred

        x = R(2, 3, 4, 5)
        assert "clone" in ops(
            checked(remove_noops, exported(shielded, x, decompose=decompose), (x,))
        )

    def test_executorch_edge_graphs(self):
        exir = pytest.importorskip("executorch.exir")

        class Model(nn.Module):
            def forward(self, x):
                return x.clone(**FIRST).sin().clone(**LAST).cos().clone(**LAST).exp()

        x = R(2, 3, 4, 5)
        gm = exir.to_edge(torch.export.export(Model(), (x,))).exported_program().module()
        assert gm.code.count("_clone_dim_order_default(") == 3
        checked(remove_noops, gm, (x,))
        assert gm.code.count("_clone_dim_order_default(") == 1
        assert gm(x).dim_order() == (0, 2, 3, 1)
