import copy
import dataclasses
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from tests import models
from tests.rewrites import aten, div_to_mul, retarget
from workbench.recording.capture.source import FunctionModule

wrong_tanh = retarget(aten.tanh.default, aten.sin.default, "wrong_tanh")


def names(lowering):
    return [stage.name for stage in lowering.stages]


def assert_sound(lowering):
    """The graph matches the model, and a fault in it is found."""
    assert lowering.findings == []
    assert set(lowering.summary.status) <= {"exact", "close", "unchanged"}
    lowering.apply(wrong_tanh)
    assert (lowering.verdict.stage, lowering.verdict.op) == ("wrong_tanh", "aten.sin.default")


def test_every_source(tmp_path):
    model, args = models.mlp()
    program = torch.export.export(model, args)
    torch.export.save(program, tmp_path / "model.pt2")
    graphs = [
        wb.trace(program),
        wb.trace(tmp_path / "model.pt2"),
        wb.trace(str(tmp_path / "model.pt2"), args),
        wb.trace(program.module(), args),
        wb.trace(make_fx(model)(*args), args),
    ]
    modules = [wb.trace(model, args), wb.trace(model, args[0]), wb.trace(lambda x: model(x), args)]
    modules += [wb.trace(model.forward, args), wb.trace(program, decompose=True)]
    assert all(names(lowering) == ["trace"] for lowering in graphs)
    assert all(names(lowering) == ["trace", "decompose"] for lowering in modules)
    for lowering in graphs + modules:
        assert "_guards_fn" not in lowering[0].graph_module.code
        assert_sound(lowering)


def test_a_builtin_function():
    assert_sound(wb.trace(torch.tanh, torch.randn(3)))


@pytest.mark.slow
def test_a_symbolic_trace_is_taken_as_it_is():
    model, args = models.resnet()
    gm = torch.fx.symbolic_trace(model.train())

    def flip_filter(gm):
        gm.layer1.get_submodule("0").conv1.weight.data[0] *= -1

    lowering = wb.debug(gm, args, [lambda gm: gm, flip_filter])
    assert list(lowering.summary.status) == ["exact", "unchanged", "failed"]
    assert lowering.verdict.op == "layer1.0.conv1"
    assert wb.trace(gm, args, decompose=True).findings == []


def test_a_decomposition_table():
    model, args = models.mlp()
    ops = set(wb.trace(model, args, decompose={})["decompose"].nodes.op)
    assert "aten.linear.default" in ops
    table = torch.export.default_decompositions()
    assert "aten.addmm.default" in set(wb.trace(model, args, decompose=table)[1].nodes.op)
    assert names(wb.trace(model, args, decompose=False)) == ["trace"]


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")


def test_keywords_and_pytrees():
    def model(input, pair, times, *, extra, flag=False):
        hidden = (input["a"] + input["b"][0] + pair.left).tanh() * times
        return {"y": hidden + extra, "rest": (None, 3, Pair(pair.right * 2, -hidden))}

    a, b, c, d, e = torch.randn(5, 3).unbind()
    args = ({"a": a, "b": [b]}, Pair(c, d), 2)
    lowering = wb.trace(model, args, kwargs={"flag": True, "extra": e})
    assert_sound(lowering)
    assert lowering.verdict.cause.startswith("output['y'] differs")
    assert "test_capture.py:" in lowering.verdict.source
    assert lowering.verdict.source_code.startswith("hidden = ")


def test_dynamic_shapes_and_other_sizes_than_the_example():
    def model(x):
        return x.tanh().reshape(x.shape[0] * 2, -1) / 2.0

    shapes = {"x": {0: torch.export.Dim("batch")}}
    lowering = wb.debug(model, (torch.randn(3, 4),), [div_to_mul], dynamic_shapes=shapes)
    program = torch.export.export(
        FunctionModule(model), (torch.randn(3, 4),), dynamic_shapes=shapes
    )
    assert lowering[-1].graph_module(torch.randn(7, 4)).shape == (14, 2)
    assert_sound(lowering)
    assert_sound(wb.debug(program, (torch.randn(5, 4),), [div_to_mul]))


@pytest.mark.parametrize("decompose", [False, True])
def test_the_model_inputs_and_generators_are_left_alone(decompose):
    model, args = models.stateful()
    twin, saved = copy.deepcopy((model, args))
    pending_loss = (model.fc.weight * model.total).sum()
    states = torch.get_rng_state(), random.getstate()

    def vandal(gm):
        gm.fc.weight.data.mul_(torch.rand(()) + random.random())
        gm.total.zero_()

    lowering = wb.trace(model, args, decompose=decompose)
    assert_sound(lowering)
    lowering.apply(vandal)

    torch.testing.assert_close(
        (model.state_dict(), args), (twin.state_dict(), saved), rtol=0, atol=0
    )
    assert (model.calls, model.seen, model.training) == (0, [], True)
    assert not model._forward_hooks
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    pending_loss.backward()


def test_a_closure_that_writes_to_its_tensor_is_left_alone():
    total = torch.zeros(3)

    def model(x):
        total.add_(x)
        return total.tanh()

    assert_sound(wb.trace(model, torch.ones(3)))
    assert not total.any()


@pytest.mark.parametrize("exportable", [True, False])
def test_a_generator_of_the_users_own_is_left_alone(exportable):
    def model(x):
        noise = torch.rand(3, generator=generator) + torch.rand(3, generator=generator)
        return (x + noise).tanh() if exportable or x.sum() > 0 else x

    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    assert_sound(wb.trace(model, torch.ones(3)))
    assert torch.equal(generator.get_state(), state)


def test_weights_loaded_in_inference_mode_are_exported():
    with torch.inference_mode():
        model, args = models.mlp()
    lowering = wb.trace(model, args)
    assert lowering[0].notes == ()
    assert_sound(lowering)
    assert "activation.py:" in lowering.verdict.source


def test_later_changes_to_the_model_do_not_reach_the_lowering():
    model, (x,) = models.mlp()
    lowering, expected = wb.trace(model, x), model(x)
    model[0].weight.data.zero_()
    example = x.clone()
    x.zero_()
    assert lowering.apply(retarget(aten.relu.default, aten.relu.default)).status == "unchanged"
    torch.testing.assert_close(lowering[-1].graph_module(example), expected)


def test_memory_mapped_weights(tmp_path):
    model, args = models.mlp()
    save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    assert_sound(wb.trace(model, args))


def test_strided_and_aliased_inputs():
    base = torch.randn(6, 6)
    lowering = wb.trace(
        lambda a, b, c: (a.tanh() + b + c, a[1:]),
        (base[::2, 1:4], base[:3, :3].t(), base[0, :3].expand(3, 3)),
    )
    assert lowering[0].nodes.strides["a"] == (12, 1)
    assert_sound(lowering)


def test_control_flow_and_contexts():
    def model(x):
        with torch.no_grad():
            y = x * 2
        with torch.autocast("cpu", torch.bfloat16):
            y = y @ y.t()
        return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (y.float(),)).tanh()

    lowering = wb.trace(model, torch.rand(3, 3))
    torch.testing.assert_close(
        lowering[1].value("true_graph_0.sin").tanh(), lowering[1].value("tanh")
    )
    with pytest.raises(wb.WorkbenchError, match="did not run"):
        lowering[1].value("false_graph_0.cos")
    assert_sound(lowering)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, scale=1.0):
        self.seen = self.seen + 1
        hidden = self.fc(x) * torch.tensor([1.0, 2, 3, 4]).mul_(scale)
        if hidden.abs().sum() > 0:
            hidden = hidden.tanh()
        kept = hidden[hidden > 0]
        return {"kept": kept.view(len(kept), 1), "count": len(kept), "max": hidden.max(0).values}


def test_source_lines_survive_a_no_grad_forward():
    class Frozen(nn.Module):
        @torch.no_grad()
        def forward(self, x):
            return x.tanh()

    lowering = wb.trace(Frozen(), torch.ones(3))
    assert_sound(lowering)
    assert lowering.verdict.source_code == "return x.tanh()"


def test_data_dependent_python_is_recorded():
    model = Branching()
    lowering = wb.trace(model, torch.randn(3, 4), kwargs={"scale": 0.5})
    assert "holds for these inputs only" in str(lowering)
    assert "holds for these inputs only" in lowering[0].notes[0]
    assert lowering[-1].nodes.set_index("op").module["aten.addmm.default"] == "fc"
    assert model.seen == 0
    assert_sound(lowering)
    assert lowering.verdict.source_code == "hidden = hidden.tanh()"


@pytest.mark.slow
def test_a_cache_object_is_opened_and_checked():
    lowering = wb.trace(*models.gpt2(layers=1))
    assert "DynamicCache" in lowering[0].notes[0]
    assert len(lowering[0].value("output")) == 3
    assert_sound(lowering)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_modes(mode):
    with mode():
        assert_sound(wb.trace(*models.stateful()))
        assert not torch.is_grad_enabled()


def test_a_difference_from_tracing_is_not_laid_on_a_pass():
    def model(x):
        return x * (3 if torch.compiler.is_exporting() else 2) / 2.0

    lowering = wb.debug(model, torch.ones(3), [div_to_mul])
    assert [(f.stage, f.kind) for f in lowering.findings] == [("trace", "values")]
    assert lowering.summary.drift.tolist() == [0.5] * 3


def test_a_failing_decomposition_is_a_result():
    def explode(*args):
        raise ValueError("no rule")

    lowering = wb.debug(*models.mlp(), [wrong_tanh], decompose={aten.relu.default: explode})
    found = [(f.stage, f.kind) for f in lowering.findings]
    assert found == [("decompose", "pass_raised"), ("wrong_tanh", "values")]


@pytest.mark.parametrize("pair", [lambda x: (x, x), lambda x: (x[:3], x[1:])])
def test_a_write_to_inputs_that_share_memory_is_named_as_what_stops_decomposition(pair):
    def model(a, b):
        return (a.add_(1) * b).tanh()

    verdict = wb.trace(model, pair(torch.arange(4.0))).verdict
    assert verdict.stage == "decompose"
    assert "inputs `a`, `b` share memory" in verdict.cause
    assert_sound(wb.trace(model, pair(torch.arange(4.0)), decompose=False))


def test_a_model_that_never_repeats_is_unchecked():
    source = random.SystemRandom()
    lowering = wb.trace(lambda x: x * source.random(), torch.ones(3))
    assert lowering.verdict is None
    assert lowering[0].status == "unchecked"
    assert "incomplete" in str(lowering)


def _graph_module(**options):
    program = torch.export.export(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), (torch.ones(2, 3),))
    return program.module(**options)


@pytest.mark.parametrize("check_guards", [False, True])
def test_a_graph_module_of_pure_operators_stands_for_itself(check_guards):
    module = _graph_module(check_guards=check_guards)
    assert "eager" not in set(wb.trace(module, torch.ones(2, 3))[0].compared.against)
    with pytest.raises(wb.WorkbenchError, match="rejects these inputs"):
        wb.trace(module, torch.ones(5, 3))


def _stale_code(module):
    [node] = module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
    node.target = torch.ops.aten.sin.default


def _own_forward(module):
    generated = type(module).forward
    type(module).forward = lambda self, input: generated(self, input) + 1


def _generated_extra(module):
    module.graph.on_generate_code(lambda _: lambda body: ["input = input * 2\n", *body])
    module.recompile()


@pytest.mark.parametrize("change", [_stale_code, _own_forward, _generated_extra])
def test_a_graph_module_that_does_more_than_its_graph_is_called(change):
    change(module := _graph_module(check_guards=False))
    assert wb.trace(module, torch.ones(2, 3)).verdict.stage == "trace"


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.round()

    @staticmethod
    def backward(_, gradient):
        return gradient


@pytest.mark.parametrize("gradients", [False, True])
def test_a_backward_that_tracing_drops_is_a_gap_of_the_gradients(gradients):
    rounded = _StraightThrough.apply
    lowering = wb.debug(lambda x: rounded(x) * x, torch.randn(3), gradients=gradients)
    assert [gap.kind for gap in lowering.gaps] == ["gradients"] * gradients
    assert ("`_StraightThrough`" in str(lowering)) == gradients
