"""A call that a pass moves across another is one fault."""

import torch

import workbench as wb

aten = torch.ops.aten


def model(x, bias):
    return (x.sin().cumsum(0).neg() + bias).tanh()


def add_first(gm, op=aten.add.Tensor):
    [scan] = gm.graph.find_nodes(op="call_function", target=aten.cumsum.default)
    [negated] = scan.users
    [add] = negated.users
    with gm.graph.inserting_before(scan):
        early = gm.graph.call_function(op, (scan.args[0], add.args[1]))
    early.meta["val"] = add.meta["val"]
    scan.update_arg(0, early)
    add.replace_all_uses_with(negated)
    gm.graph.erase_node(add)


def test_a_moved_call_is_one_finding_that_does_not_ask_for_both():
    [finding] = wb.debug(model, (torch.randn(4), torch.randn(4)), [add_first]).findings
    assert finding.node == "add_tensor"
    assert "stands in for `add`" in finding.cause
    assert "keep" not in finding.help


def test_an_insertion_and_an_unrelated_removal_stay_two():
    passes = [lambda gm: add_first(gm, aten.mul.Tensor)]
    assert len(wb.debug(model, (torch.randn(4), torch.randn(4)), passes).findings) == 2
