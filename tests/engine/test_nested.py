"""Models whose inputs are nested tensors."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from workbench.views import dot

aten = torch.ops.aten
LAYOUTS = pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def sentences(layout, lengths=(2, 5, 3)):
    return torch.nested.nested_tensor([torch.randn(n, 8) for n in lengths], layout=layout)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        heads = self.norm(x).unflatten(-1, (2, 4)) if x.layout == torch.jagged else None
        normed = self.norm(x) if heads is None else heads.flatten(-2)
        return x + self.down(functional.gelu(self.up(normed)) / 3)


def tanh_gelu(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.gelu.default):
        node.kwargs = {"approximate": "tanh"}


def multiply_by_reciprocal(gm):
    for node in gm.graph.nodes:
        if node.target in (aten.div.Tensor, aten.div.Scalar):
            node.target, node.args = aten.mul.Tensor, (node.args[0], 1 / node.args[1])


@LAYOUTS
@pytest.mark.parametrize("reuse", [True, False])
def test_rounding_is_told_from_a_fault(layout, reuse):
    passes = [multiply_by_reciprocal, tanh_gelu]
    lowering = wb.debug(Block(), sentences(layout), passes, reuse=reuse)
    assert [stage.status for stage in lowering][-2:] == ["close", "failed"]
    assert [(f.kind, f.stage, f.op) for f in lowering.findings] == [
        ("values", "tanh_gelu", "aten.gelu.default")
    ]
    assert not lowering[-1].notes


@LAYOUTS
def test_ragged_sizes_and_offsets_are_shown(layout, tmp_path):
    lowering = wb.debug(Block(), sentences(layout), [tanh_gelu])
    row = lowering[-1].nodes.loc["x"]
    assert str(row["shape"]) == "(3, [2, 5, 3], 8)"
    assert row["offsets"] == ((0, 2, 7, 10) if layout == torch.jagged else (0, 16, 56))
    picture = dot.to_dot(dot.around_finding(lowering[-1].diff.changes, lowering.verdict))
    assert "float32 (3, [2, 5, 3], 16)" in picture
    assert "offsets [0, " in picture
    assert lowering.to_html(tmp_path / "report.html").stat().st_size


def test_the_same_numbers_split_another_way_are_a_fault():
    def model(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, offsets + 0).relu()

    def shift_inner_offsets(gm):
        (add,) = gm.graph.find_nodes(op="call_function", target=aten.add.Tensor)
        gm.register_buffer("shift", torch.tensor([0, 1, 0]))
        with gm.graph.inserting_before(add):
            add.update_arg(1, gm.graph.get_attr("shift"))

    arguments = torch.randn(7, 4), torch.tensor([0, 2, 7])
    verdict = wb.debug(model, arguments, [shift_inner_offsets]).verdict
    assert (verdict.kind, verdict.stage) == ("shape", "shift_inner_offsets")
    assert "(2, [3, 4], 4); it " in verdict.cause


@LAYOUTS
def test_a_write_to_a_nested_input_is_found_and_undone(layout):
    def in_place(gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.relu.default):
            node.target = aten.relu_.default

    x = sentences(layout)
    before = [part.clone() for part in x.unbind()]
    verdict = wb.debug(lambda x: x.relu() * 2, x, [in_place]).verdict
    assert (verdict.kind, verdict.stage) == ("mutation", "in_place")
    assert all(map(torch.equal, x.unbind(), before))


def test_jagged_inputs_on_one_set_of_offsets_still_combine():
    x = sentences(torch.jagged)

    def model(x, values, offsets):
        return x + torch.nested.nested_tensor_from_jagged(values / 3, offsets)

    lowering = wb.debug(model, (x, torch.randn(10, 8), x.offsets()), [multiply_by_reciprocal])
    assert not lowering.findings
    assert str(lowering).splitlines()[-1].startswith("ok")
