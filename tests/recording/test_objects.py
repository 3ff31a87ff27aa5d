"""Objects as inputs, and what tracing must leave as it was."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim

import workbench as wb
from tests.rewrites import aten, editing, retarget


class Cache:
    def __init__(self, length=3):
        self.layers = [{"keys": torch.randn(length, 2)}]


@dataclasses.dataclass(slots=True)
class Slotted:
    total: torch.Tensor
    scale: float = 2.0


def grows(x, cache):
    layer = cache.layers[0]
    layer["keys"] = torch.cat([layer["keys"], x.sin()])
    return x * 2


def is_clean(lowering):
    return not lowering.findings and lowering.to_dict()["outcome"] == "ok"


@pytest.mark.parametrize("decompose", [False, True])
def test_a_write_to_an_objects_tensor_is_compared(decompose):
    def model(x, state):
        state.total.add_(x.sin() * state.scale)
        return x.cos()

    state = Slotted(torch.zeros(3))
    lowering = wb.trace(model, (torch.randn(3), state), decompose=decompose)
    assert is_clean(lowering)
    lowering.apply(retarget(aten.sin.default, aten.tanh.default))
    assert (lowering.verdict.kind, lowering.verdict.node) == ("mutation", "sin")
    assert "state_total" in lowering.verdict.cause
    assert not state.total.any()


def test_growth_is_compared_though_the_model_does_not_return_it():
    cache = Cache()
    lowering = wb.trace(grows, torch.randn(1, 2), kwargs={"cache": cache})
    assert is_clean(lowering)
    lowering.apply(retarget(aten.sin.default, aten.tanh.default))
    assert "cache.layers.0.keys" in lowering.verdict.cause
    assert len(cache.layers[0]["keys"]) == 3


def test_a_list_that_the_model_appends_to():
    def model(x, seen):
        seen.append(x.sin())
        return x.cos()

    lowering = wb.debug(model, (torch.randn(3), []), retarget(aten.sin.default, aten.tanh.default))
    assert lowering.verdict.node == "sin"


def test_tensors_that_share_memory_inside_an_object_still_do():
    def model(x, state):
        state.whole.add_(x)
        return state.half * 1

    state = Cache()
    state.whole = torch.zeros(4)
    state.half = state.whole[2:]
    lowering = wb.trace(model, (torch.ones(4), state), decompose=False)
    assert is_clean(lowering)
    assert lowering[0].value("mul").tolist() == [1, 1]


def mean_of(x, cache):
    return torch.cat([cache.layers[0]["keys"], x]).mean(0)


def _bake(node):
    with node.graph.inserting_before(node):
        total = node.graph.call_function(aten.sum.dim_IntList, node.args)
    total.meta.update(node.meta)
    node.target, node.args = aten.div.Tensor, (total, 7)


@pytest.mark.parametrize("form", ["other input", "by path", "all tensors", "collection"])
def test_dynamic_shapes_reach_the_probes(form):
    x, cache, dim = torch.randn(4, 2), Cache(), {0: Dim("length")}
    collection = torch.export.ShapesCollection()
    collection[cache.layers[0]["keys"]] = dim
    shapes = {
        "other input": (dim, None),
        "by path": {"x": None, "cache": {"layers.0.keys": dim}},
        "all tensors": (None, dim),
        "collection": collection,
    }[form]
    bake = editing(aten.mean.dim, _bake, "bake")
    lowering = wb.debug(mean_of, (x, cache), bake, dynamic_shapes=shapes, probe=2, decompose=False)
    probe = lowering.verdict.probe
    assert (lowering.verdict.stage, probe.family) == ("bake", "size")
    assert mean_of(*probe.args, **probe.kwargs).shape == (2,)


def test_dynamic_shapes_that_cannot_be_honoured_are_refused():
    with pytest.raises(wb.WorkbenchError, match=r"layers\.0\.keys"):
        wb.trace(mean_of, (torch.ones(4, 2), Cache()), dynamic_shapes=(None, {"k": {0: Dim.AUTO}}))
    with pytest.raises(wb.WorkbenchError, match="which refuses the model"):
        wb.trace(lambda x: x if x.sum() > 0 else -x, torch.ones(4), dynamic_shapes=[{0: Dim.AUTO}])


def test_own_probes_vary_keywords():
    def model(x, *, bias):
        return x + bias.abs()

    x, passes = torch.ones(3), retarget(aten.abs.default, aten.relu.default)
    options = {"kwargs": {"bias": x * 2}, "decompose": False}
    assert wb.debug(model, x, passes, probe=[(-x,)], **options).verdict is None
    lowering = wb.debug(model, x, passes, probe=[wb.Call(x, bias=-x)], **options)
    assert lowering.verdict.probe.kwargs["bias"].tolist() == [-1, -1, -1]
    with pytest.raises(wb.WorkbenchError, match="no keyword `bais`"):
        wb.debug(model, x, passes, probe=[wb.Call(x, bais=x)], **options)


def test_state_in_a_python_number_is_not_green():
    class Counting(nn.Module):
        def __init__(self, notices):
            super().__init__()
            self.count, self.notices = 0, notices

        def forward(self, x):
            self.count += 1
            return x * self.count if self.notices else x.sin()

    model = Counting(notices=True)
    lowering = wb.trace(model, torch.ones(2), decompose=False)
    assert lowering[0].status == "unchecked"
    assert "`count`" in lowering[0].notes[-1]
    assert model.count == 0
    assert is_clean(wb.trace(Counting(notices=False), torch.ones(2), decompose=False))


def test_a_numpy_result_is_refused():
    with pytest.raises(wb.WorkbenchError, match="NumPy"):
        wb.trace(lambda x: {"y": x.sin().numpy()}, torch.randn(3))


def test_strict_export():
    model = nn.Linear(2, 2)
    assert is_clean(wb.trace(model, torch.ones(2), strict=True, decompose=False))
    with pytest.raises(wb.WorkbenchError, match="refuses the model"):
        wb.trace(lambda x: x if x.sum() > 0 else -x, torch.ones(2), strict=True)


def test_functorch():
    def branches(x):
        return torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x) if x.sum() > 0 else x

    def fails_inside(x):
        return torch.vmap(lambda row: row * (1 if x.sum() > 0 else 2))(x)

    for model in (branches, fails_inside):
        assert wb.trace(model, torch.ones(2, 3), probe=2, gradients=True).verdict is None
        assert torch._C._functorch.peek_interpreter_stack() is None
    with pytest.raises(wb.WorkbenchError, match="vmap"):
        torch.vmap(lambda row: wb.trace(torch.sin, row))(torch.ones(2, 3))


@pytest.mark.parametrize("kind", ["float4_e2m1fn_x2", "bits8", "float8_e4m3fn", "uint16", "mkldnn"])
def test_unusual_inputs(kind):
    data = torch.arange(8, dtype=torch.uint8).view(2, 4)
    odd = data.float().to_mkldnn() if kind == "mkldnn" else data.view(getattr(torch, kind))

    def model(x, odd):
        numbers = odd.to_dense() if odd.is_mkldnn else odd.view(torch.uint8)
        return x.sin() * numbers, odd

    wrong = retarget(aten.sin.default, aten.cos.default)
    lowering = wb.trace(model, (torch.randn(2, 4), odd), probe=6, gradients=True, decompose=False)
    assert lowering.verdict is None
    assert lowering.apply(wrong).findings[0].op == "aten.cos.default"
