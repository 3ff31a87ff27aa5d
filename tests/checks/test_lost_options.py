import pytest
import torch

import workbench as wb

aten = torch.ops.aten


def verdict(model, edit, *shapes):
    torch.manual_seed(0)
    args = tuple(map(torch.randn, shapes))
    return wb.debug(model, args, [edit], decompose=False).verdict


def fused(gm, op, *args):
    last = gm.graph.output_node().args[0][0]
    with gm.graph.inserting_before(last):
        last.replace_all_uses_with(gm.graph.call_function(op, args))
    gm.graph.eliminate_dead_code()


def inputs(gm):
    return gm.graph.find_nodes(op="placeholder")


def test_an_option_of_the_last_node_is_named():
    def to_addmm(gm):
        a, b, bias = inputs(gm)
        fused(gm, aten.addmm.default, bias, a, b)

    found = verdict(lambda a, b, c: torch.add(c, a.mm(b), alpha=3), to_addmm, (2, 4), (4, 5), (5,))
    assert found.help.startswith("carry alpha=3 over")


def test_an_option_of_an_inner_node_is_named():
    def to_softplus(gm):
        fused(gm, aten.softplus.default, *inputs(gm))

    found = verdict(lambda x: torch.nn.functional.softplus(x, beta=2).relu(), to_softplus, (8,))
    assert found.help.startswith("carry beta=2 over")


@pytest.mark.parametrize("dim", [0, 1])
def test_an_option_that_the_fusion_absorbs_is_not_blamed(dim):
    def to_softmax(gm):
        fused(gm, aten.softmax.int, *inputs(gm), 1 - dim)

    found = verdict(lambda x: x.exp() / x.exp().sum(dim, keepdim=True), to_softmax, (3, 4))
    assert found.kind == "values"
    assert "keepdim" not in found.help + found.cause.replace("True)", "")
