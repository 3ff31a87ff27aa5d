"""The faults that the notebooks teach, on small models. Each function gives a list of lowerings."""

import operator

import pytest
import torch
from torch import nn

import workbench as wb
from tests.views import subjects
from workbench import examples

aten = torch.ops.aten


def calls(gm, op):
    return gm.graph.find_nodes(op="call_function", target=op)


def which_pass_broke_it():
    return [subjects.clone_bug(), subjects.wrong_numbers()]


def exploring_a_graph():
    def softmax_over_queries(gm):
        for node in calls(gm, aten._softmax.default):
            node.update_arg(1, -2)

    return [wb.debug(*examples.tiny_transformer(2), [softmax_over_queries])]


def your_first_pass():
    return [subjects.one_case_too_many()]


def aten_lowering():
    return [wb.debug(*examples.tiny_transformer(1), [examples.compose_bmm])]


def dim_order():
    return [
        wb.debug(*examples.tiny_convnet(), [examples.remove_dim_order_clones]),
        wb.debug(*examples.shielded_program(), [examples.remove_same_order_clones]),
    ]


def resize():
    pyramid = examples.image_pyramid(sizes=(4, 2, 1))
    return [
        wb.debug(*pyramid, [examples.lower_resize_with_pytorch_half_pixel]),
        wb.debug(*examples.resampler("nearest"), [examples.fold_ratio]),
    ]


def nested_tensors():
    encoder = examples.sentence_encoder(lengths=(2, 7, 3))
    return [wb.debug(*encoder, [examples.to_jagged_with_even_offsets])]


def custom_operators():
    fusions = (
        examples.fuse_swish_without_kernel,
        examples.fuse_swish_with_wrong_fake,
        examples.fuse_swish_with_hidden_write,
    )
    return [wb.debug(*examples.gated_block(), [fusion]) for fusion in fusions]


def from_bug_to_report():
    def split_log_softmax(gm):
        for node in calls(gm, aten._log_softmax.default):
            with gm.graph.inserting_before(node):
                softmax = gm.graph.call_function(aten._softmax.default, node.args)
            softmax.meta["val"] = node.meta["val"]
            node.target, node.args = aten.log.default, (softmax,)

    def copies_to_detach(gm):
        for node in calls(gm, aten.clone.default):
            node.target, node.kwargs = aten.detach.default, {}

    def head(x):
        return (x + x.clone()).log_softmax(-1)

    passes = [split_log_softmax, copies_to_detach]
    return [wb.debug(head, torch.randn(2, 5), passes, probe=True, gradients=True)]


def executorch():
    pytest.importorskip("executorch")
    from executorch.backends.xnnpack._passes import XNNPACKPassManager
    from executorch.exir import to_edge

    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU6(), nn.ReLU())
    args = (torch.randn(4, 8) * 30,)
    program = to_edge(torch.export.export(model, args)).exported_program()
    return [wb.debug(program, args, XNNPACKPassManager(program))]


def watching_a_compiler():
    def attention(q, k, v):
        return (q @ k.transpose(-2, -1) / 4).softmax(1) @ v

    with wb.watch() as recording:
        torch.compile(attention)(*torch.randn(3, 2, 3, 5, 8))
    return recording


class Window:
    def __init__(self):
        self.keys, self.position = torch.zeros(4, 8), torch.zeros(1, dtype=torch.long)


class Attend(nn.Module):
    def forward(self, x, cache):
        cache.keys.index_copy_(0, cache.position % 4, x)
        cache.position += 1
        return (x @ cache.keys.T).softmax(-1) @ cache.keys


def decoding():
    def remainder_to_clamp(gm):
        for node in calls(gm, aten.remainder.Scalar):
            node.target, node.args = aten.clamp_max.default, (node.args[0], node.args[1] - 1)

    cache = Window()
    steps = [(torch.randn(1, 8), cache) for _ in range(6)]
    return [wb.debug(Attend(), passes=[remainder_to_clamp], calls=steps)]


def training():
    layer, x = nn.Linear(4, 2), torch.randn(8, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = layer(x).tanh().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def expand_tanh_backward(gm):
        for node in calls(gm, aten.tanh_backward.default):
            node.target = aten.mul.Tensor

    def amax_to_max(gm):
        for node in calls(gm, aten.amax.default):
            with gm.graph.inserting_before(node):
                both = gm.graph.call_function(aten.max.dim, (node.args[0], 1))
            both.meta["val"] = node.meta["val"], node.meta["val"].long()
            node.target, node.args = operator.getitem, (both, 0)

    return [
        wb.debug(step, x, [expand_tanh_backward], decompose=False),
        wb.debug(lambda x: x.amax(1), x, [amax_to_max], gradients=True, probe=8),
    ]


def ranks():
    from workbench.examples import tensor_parallel as tp

    return wb.debug_ranks(tp.parallel_block, [tp.add_bias_before_sum], world_size=2)


LESSONS = [
    ranks,  # They start far sooner in a process that has run no backward.
    which_pass_broke_it,
    exploring_a_graph,
    your_first_pass,
    aten_lowering,
    dim_order,
    resize,
    nested_tensors,
    custom_operators,
    from_bug_to_report,
    executorch,
    watching_a_compiler,
    decoding,
    training,
]
