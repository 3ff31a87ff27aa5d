"""`to_dtype`, against the same model in plain half precision."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from tests.passes.oracle import exported, traced
from tests.passes.random_programs import RandomProgram
from workbench import examples
from workbench.passes import to_dtype

R, HALF = torch.randn, torch.float16


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)), R(6, 8)


@pytest.mark.parametrize(("dtype", "decompose"), [(HALF, True), (torch.bfloat16, False)])
def test_it_computes_what_the_cast_model_does_and_keeps_the_types_at_the_ends(dtype, decompose):
    model, x = mlp()
    gm = to_dtype(dtype)(exported(model, x, decompose=decompose))
    assert torch.equal(gm(x), copy.deepcopy(model).to(dtype)(x.to(dtype)).float())
    assert {p.dtype for p in gm.parameters()} == {dtype}
    assert {p.dtype for p in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("keep", ["3", "addmm_1"])
def test_a_kept_module_or_node_has_its_weights_in_float32(keep):
    model, x = mlp()
    gm = to_dtype(HALF, [keep])(exported(model, x))
    assert torch.equal(gm(x), model[3](copy.deepcopy(model[:3]).half()(x.half()).float()))


def test_a_mask_keeps_its_meaning_and_an_operator_without_a_kernel_stays():
    def function(x, hidden):
        weights = x.masked_fill(hidden, torch.finfo(torch.float32).min).softmax(-1)
        return weights, torch.linalg.inv(x @ x.t() + torch.eye(4)), torch.fft.rfft(x).abs()

    hidden = torch.tensor([True, True, False, False])[:, None].expand(4, 4)
    lowering = wb.debug(function, (R(4, 4), hidden), [to_dtype(HALF)])
    assert (lowering.findings, lowering[-1].status) == ([], "lossy")
    assert lowering[-1].nodes.dtype["_softmax"] == "float16"


def test_a_network_with_writes_in_place_stays_within_the_default_bound():
    lowering = wb.debug(*examples.tiny_convnet(), [to_dtype(HALF)], decompose=False)
    assert (lowering.findings, lowering[-1].status) == ([], "lossy")
    assert 40 < lowering[-1].snr < 90


def test_views_of_one_result_stay_views_of_one_result():
    lowering = wb.debug(lambda x: x.sin().t().split(2), R(3, 4), [to_dtype(HALF)])
    assert (lowering.findings, lowering[-1].status) == ([], "lossy")


def test_branches_whose_constants_have_one_name_keep_their_own():
    def times(factor):
        return lambda y: (y * torch.tensor([factor] * 4),)

    def branches(x):
        return torch.ops.higher_order.cond(x.sum() > 0, times(2.0), times(30.0), (x,))

    x = torch.ones(4)
    gm = to_dtype(HALF)(make_fx(branches)(x))
    assert (gm(x)[0].mean(), gm(-x)[0].mean()) == (2, -30)


def test_branches_and_dynamic_sizes():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos(), (x.view(-1),))

    gm = exported(function, R(3, 4), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    x = torch.rand(5, 4)
    assert torch.equal(to_dtype(HALF)(gm)(x), (x.half().view(-1).sin() * 2).float())


def test_random_graphs_keep_their_strides_aliases_writes_and_metadata():
    for seed in range(8):
        program = RandomProgram(seed)
        gm = traced(program, *program.inputs[0], whole_ops=seed % 2)
        lowering = wb.debug(gm, program.inputs[0], [wb.lossy(to_dtype(HALF), -20)])
        assert [f for f in lowering.findings if f.stage_index] == [], seed


def test_bad_input():
    with pytest.raises(ValueError, match=r"give torch\.float16 or"):
        to_dtype(torch.int8)
    with pytest.raises(ValueError, match="keep holds a Linear"):
        to_dtype(HALF, [nn.Linear(1, 1)])
    with pytest.raises(ValueError, match="no node or module 'fc'"):
        to_dtype(HALF, "fc")(exported(*mlp()))
