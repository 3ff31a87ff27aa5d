import torch

import workbench as wb
from tests import models

aten = torch.ops.aten


def edits_tanh_and_the_first_bias(gm):
    [node] = gm.graph.find_nodes(op="call_function", target=aten.tanh.default)
    node.meta["nn_module_stack"]["seen"] = ("seen", "Module")
    gm.get_parameter("0.bias").data += 1


def test_a_stage_shares_what_its_pass_left_alone_and_nothing_else():
    lowering = wb.debug(*models.mlp(), [edits_tanh_and_the_first_bias])
    old, new = (stage.program for stage in lowering._history[-2:])
    assert [name for name in new.nodes if new.nodes[name].meta is not old.nodes[name].meta] == [
        "tanh"
    ]
    assert "seen" not in old.nodes["tanh"].meta["nn_module_stack"]
    shared = [new.module.get_submodule(name) is old.module.get_submodule(name) for name in "024"]
    assert shared == [False, True, True]
    assert lowering.verdict.kind == "values"


def test_a_copy_for_the_user_shares_nothing_that_can_be_edited():
    lowering = wb.debug(*models.mlp(), [edits_tanh_and_the_first_bias])
    copy = lowering[-1].graph_module
    copy.get_submodule("2").register_buffer("extra", torch.ones(1))
    for node in copy.graph.nodes:
        node.meta.clear()
    earlier = lowering[-2].graph_module
    assert list(earlier.buffers()) == []
    assert all("val" in node.meta for node in earlier.graph.nodes if node.op == "call_function")
