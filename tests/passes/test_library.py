"""What holds for every pass: random graphs, real architectures, control flow and bad input."""

import ast
import importlib
import pkgutil
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests import cases, models
from tests.passes.oracle import checked, counts, exported, ops, traced
from tests.passes.random_programs import RandomProgram
from workbench import examples, passes
from workbench.passes.support.relayout import ALWAYS_CONTIGUOUS

R = torch.randn
DIM_ORDER = passes.to_channels_last, passes.remove_noop_dim_order_clones
LIBRARY = [*passes.ATEN_LOWERING, *DIM_ORDER]


def random_graph(seed):
    """One in six has a dynamic dim, and every other one of those comes from export."""
    program, dynamic, whole_ops = (
        RandomProgram(seed),
        seed % 6 == 0,
        random.Random(seed).random() < 0.4,
    )
    inputs = program.inputs if dynamic else program.inputs[:1]
    if seed % 12:
        return traced(program, *inputs[0], dynamic=dynamic, whole_ops=whole_ops), inputs
    shapes = [{2: torch.export.Dim.AUTO}] * 2
    gm = exported(program, *inputs[0], decompose=not whole_ops, dynamic_shapes=shapes)
    return gm, inputs


def test_random_graphs_behave_as_before():
    fired = set()

    def noting_changes(step, gm):
        before = str(gm.graph)
        if str(step(gm).graph) != before:
            fired.add(step)
        return gm

    for seed in range(36):
        gm, inputs = random_graph(seed)
        order = random.Random(seed).sample(LIBRARY, len(LIBRARY)) if seed % 5 else LIBRARY
        try:
            checked([partial(noting_changes, step) for step in order], gm, *inputs)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert fired == set(LIBRARY)


@pytest.mark.parametrize("faulty", [examples.remove_clones, examples.remove_same_order_clones])
def test_random_graphs_catch_a_careless_pass(faulty):
    def step(gm):
        faulty(gm)
        gm.recompile()
        return gm

    with pytest.raises(AssertionError, match=r"not close|=="):
        for seed in range(1, 64, 2):
            gm, inputs = random_graph(seed)
            checked([passes.view_to_reshape, step], gm, *inputs)


def vit():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    return transformers.ViTModel(config).eval(), (R(2, 3, 16, 16),)


def mobilenet():
    blocks = [[1, 8, 1, 1], [4, 8, 2, 2]]
    model = torchvision.models.MobileNetV2(10, 0.25, inverted_residual_setting=blocks)
    return model.eval(), (R(2, 3, 16, 16),)


ARCHITECTURES = {
    "bert": lambda: models.bert(1, "sdpa"),
    "gpt2": lambda: models.gpt2(1),
    "vit": vit,
    "resnet": models.resnet,
    "mobilenet": mobilenet,
}


@pytest.mark.parametrize(
    ("name", "decompose"),
    [*((name, True) for name in ARCHITECTURES), ("gpt2", False), ("resnet", False)],
)
def test_real_architectures(name, decompose):
    lowering = wb.debug(*ARCHITECTURES[name](), LIBRARY, decompose=decompose)
    assert lowering.findings == []
    assert set(lowering.summary.status) <= {"exact", "close", "unchanged"}
    left = counts(lowering["eliminate_dead_code"].graph_module)
    lowered = {"addmm", "bmm", "view", "clone", "native_layer_norm", "split_with_sizes"}
    assert not left.keys() & {*lowered, "relu_", "add_", "hardtanh_"}
    assert not [name for name in left if "batch_norm" in name]


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(cases.__path__)])
def test_the_known_cases_models(name):
    case = importlib.import_module(f"tests.cases.{name}")
    shapes = getattr(case, "DYNAMIC_SHAPES", None)
    assert wb.debug(*case.build(), passes.ATEN_LOWERING, dynamic_shapes=shapes).findings == []


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(4, 4), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        def busy(t):
            return self.linear(self.conv(t.clone()).sin() * self.conv(t).sin())

        return torch.cond(x.sum() > 0, busy, lambda t: t.clone(), (x.tanh(),)).view(-1)


@pytest.mark.parametrize("decompose", [True, False])
def test_bodies_are_lowered_and_never_return_their_operands(decompose):
    x = torch.rand(2, 3, 5, 4)
    gm = checked(passes.ATEN_LOWERING, exported(Branching(), x, decompose=decompose), (x,), (-x,))
    assert ops(gm.true_graph_0)[1:] == ["sin", "mul", "linear"]
    assert ops(gm.false_graph_0) == ["clone"]
    checked(DIM_ORDER, gm, (x,), (-x,))
    assert ops(gm.true_graph_0).count("clone") == 2
    torch.testing.assert_close(torch.export.export(gm, (x,)).module()(x), gm(x))


def test_a_write_in_a_no_grad_block_is_seen_from_outside():
    def function(x):
        y = x.sin()
        old, before = y.clone(), y.cos()
        with torch.no_grad():
            y.mul_(2)
        return old + y.cos() + before

    gm = exported(function, R(3), decompose=False)
    assert "wrap_with_set_grad_enabled" in gm.code
    left = counts(checked(passes.ATEN_LOWERING, gm, (R(3),)))
    assert (left["clone"], left["cos"], left["mul_"]) == (1, 2, 1)


def test_an_autocast_block_is_left_alone():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x.t() + x[0]

    gm = exported(function, R(4, 4), decompose=False)
    assert "matmul" in ops(checked(LIBRARY, gm, (R(4, 4),)).submod_1)


def test_weights_as_placeholders():
    model, args = examples.tiny_convnet()
    program = torch.export.export(model, args).run_decompositions()
    names = [spec.target for spec in program.graph_signature.input_specs[:-1]]
    inputs = (*(program.state_dict[name].detach() for name in names), *args)
    assert "linear" in ops(checked(LIBRARY, program.graph_module, inputs))


def test_a_graph_traced_on_real_tensors():
    model, args = examples.tiny_convnet()
    gm = torch.fx.experimental.proxy_tensor.make_fx(model)(*args)
    assert not {"relu_", "native_batch_norm", "addmm"} & set(ops(checked(LIBRARY, gm, args)))


def test_a_node_without_metadata_is_left_alone():
    model, args = examples.tiny_convnet()
    gm = traced(model, *args)
    for node in list(gm.graph.nodes)[1::3]:
        node.meta.pop("val", None)
    for step in LIBRARY:
        step(gm)
    torch.testing.assert_close(gm(*args), model(*args))


@pytest.mark.parametrize("step", [p for p in LIBRARY if not p.__name__.startswith("eliminate")])
def test_a_graph_without_metadata_is_refused(step):
    with pytest.raises(ValueError, match=r'meta\["val"\].*torch.export'):
        step(torch.fx.symbolic_trace(nn.ReLU()))


def test_the_operators_listed_as_always_contiguous_are():
    x, m = R(2, 3, 4, 4).to(memory_format=torch.channels_last), R(4, 4).t()
    aten, batch = torch.ops.aten, x[0]
    results = {
        "mm": m @ m,
        "addmm": m.addmm(m, m),
        "bmm": batch.bmm(batch),
        "baddbmm": batch.baddbmm(batch, batch),
        "matmul": m @ batch,
        "linear": F.linear(x, m, m[0]),
        "embedding": F.embedding((x > 0).long(), m),
        "layer_norm": F.layer_norm(x, [4]),
        "native_layer_norm": aten.native_layer_norm(x, [4], None, None, 1e-5)[0],
        **{name: getattr(aten, name)(x, 1, False) for name in ("_softmax", "_log_softmax")},
        **{name: getattr(x, name)(1) for name in ("softmax", "log_softmax", "cumsum")},
        **{n: getattr(x, n)(2, True) for n in ("sum", "mean", "amax", "amin", "argmax", "argmin")},
    }
    assert {name for name, result in results.items() if result.is_contiguous()} == ALWAYS_CONTIGUOUS


def test_passes_import_nothing_of_the_engine():
    for path in Path(passes.__file__).parent.rglob("*.py"):
        imported = [
            n.module for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        ]
        own = [name for name in imported if name.startswith("workbench.")]
        assert all(name.split(".")[1] in ("passes", "ops") for name in own), path
