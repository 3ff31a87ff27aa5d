"""A compiler's exception gets a node, the model's line, its whole message and a reason."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config, lowering

import workbench as wb

aten = torch.ops.aten
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("afresh")]


def refusing(is_refused):
    """A backend that runs graphs eagerly, and raises at run time for some calls."""

    class Runtime(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if is_refused(target, *args, **kwargs):
                raise RuntimeError("no kernel")
            return super().call_function(target, args, kwargs)

    return wb.backend(lambda module, _: Runtime(module).run, "npu")


def verdict_of(function, *args, backend):
    return wb.debug(function, args, [backend]).verdict


def watched(function, *args, **options):
    with wb.watch() as recording, contextlib.suppress(Exception):
        torch.compile(function, **options)(*args)
    return recording


def test_every_missing_operator_and_the_whole_message_are_given_once(capfd):
    def npu(module, _):
        lacks = {aten.lgamma.default, aten.erfinv.default, aten.i0.default}
        for node in [node for node in module.graph.nodes if node.target in lacks][:1]:
            os.write(2, b"E npu.cpp:12 table miss\n")
            message = f"Check failed.\nSee the manual.\nNo rule for {node.name}"
            raise NotImplementedError(message)
        return module

    def model(x):
        return x.exp().lgamma().tanh().erfinv().lgamma().sin().i0()

    found = verdict_of(model, torch.rand(4), backend=wb.backend(npu))
    assert (found.node, found.sites) == ("lgamma", ("lgamma", "lgamma_1"))
    assert "aten.erfinv.default, at erfinv" in found.cause and "aten.i0.default" in found.cause
    assert "aten.tanh" not in found.cause
    for words in ("Check failed", "See the manual", "npu.cpp:12"):
        assert found.cause.count(words) == 1
    assert capfd.readouterr().err.count("npu.cpp") == 1


LAST = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("x", "needs", "reason"),
    [
        (LAST, lambda x: not x.is_contiguous(), "only when the input is channels-last"),
        (LAST.double(), lambda x: x.dtype == torch.float64, "only for float64"),
        (torch.randn(3, dtype=torch.cfloat), torch.is_complex, "only for complex64"),
        (torch.ones(2, 0), lambda x: not x.numel(), "only with an empty tensor"),
        (torch.tensor([1, torch.nan]), lambda x: x.isnan().any(), "NaN or infinity"),
        (LAST.double(), lambda x: True, None),
    ],
)
def test_the_reason_is_the_one_trait_that_the_fault_needs(x, needs, reason):
    backend = refusing(lambda op, x, *_: op is aten.flip.default and needs(x))
    found = verdict_of(lambda x: x.sin().flip(0).cos(), x, backend=backend)
    assert (found.node, found.related) == ("flip", ())
    lines = [line for line in found.cause.splitlines() if line.startswith("this happens")]
    assert [line.endswith(reason) and line.count("only") for line in lines] == [1] * bool(reason)
    assert "check how" not in found.help


def test_a_backend_that_goes_by_metadata_gets_the_same_reason():
    def npu(module, _):
        for node in module.graph.find_nodes(op="call_function", target=aten.flip.default):
            if not node.args[0].meta["val"].is_contiguous():
                raise NotImplementedError
        return module

    found = verdict_of(lambda x: x.sin().flip(1).cos(), LAST, backend=wb.backend(npu))
    assert (found.node, found.related) == ("flip", ())
    assert "only when the input is channels-last" in found.cause


def test_an_argument_is_a_reason():
    backend = refusing(lambda op, *_, alpha=1: alpha != 1)
    found = verdict_of(lambda x: x.add(x.sin(), alpha=2), torch.randn(3), backend=backend)
    assert "this happens only with `alpha=2`" in found.cause


@pytest.mark.parametrize("sign", [1, -1])
def test_a_fault_in_a_branch_names_the_node_inside_also_if_it_is_not_taken(sign):
    def npu(module, _):
        graphs = [each.graph for each in module.modules() if hasattr(each, "graph")]
        if any(node.target is aten.erf.default for graph in graphs for node in graph.nodes):
            raise NotImplementedError
        return module

    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin().erf().cos(), torch.tanh, (x,))

    found = verdict_of(model, torch.rand(3) * sign, backend=wb.backend(npu))
    assert (found.node, found.source_code[:17]) == ("true_graph_0.erf", "return torch.cond")


def test_a_dead_node_is_kept():
    def npu(module, _):
        if any(n.op == "call_function" and not n.users for n in module.graph.nodes):
            raise KeyError("buffer")
        return module

    def add_dead_node(module):
        with module.graph.inserting_before(module.graph.output_node()):
            module.graph.call_function(aten.erf.default, (next(iter(module.graph.nodes)),))

    found = wb.debug(torch.sin, torch.randn(3), [add_dead_node, wb.backend(npu)]).verdict
    assert found.op == "aten.erf.default" and "only while a result is unused" in found.cause


def test_a_lowering_that_fails_for_dynamic_sizes_says_so(monkeypatch):
    real = lowering.lowerings[aten.erf.default]

    def static_only(x):
        if not all(size.is_number for size in x.get_size()):
            raise NotImplementedError("sizes")
        return real(x)

    monkeypatch.setitem(lowering.lowerings, aten.erf.default, static_only)
    with config.patch(fx_graph_cache=False):
        found = watched(lambda x: x.view(x.shape[0] * 2, -1).erf(), torch.randn(5, 6), dynamic=True)
    assert (found.verdict.stage, found.verdict.op) == ("inductor", "aten.erf.default")
    assert "only with a dynamic size" in found.verdict.cause


def test_a_pattern_that_raises_is_shown_in_its_own_frame():
    def attention(q, k, v, mask, temperature):
        return (q @ k.transpose(-2, -1) / temperature + mask).softmax(-1) @ v

    args = *torch.randn(3, 1, 2, 8, 8), torch.randn(8, 8), torch.tensor(2.0)
    try:
        with wb.watch() as recording:
            torch.compile(attention)(*args)
        pytest.skip("torch has fixed pytorch#191203")
    except torch._dynamo.exc.BackendCompilerFailed:
        found = recording.verdict
    assert found.stage.startswith("joint.") and "softmax" in found.source_code
    assert "in _sfdp_replacement" in found.cause and "`_sfdp_pattern" in found.cause


def test_a_pass_that_raises_with_no_node_at_hand_is_narrowed(monkeypatch):
    from torch._inductor.fx_passes import post_grad

    def check(graph):
        if graph.find_nodes(op="call_function", target=aten.erf.default):
            raise ValueError("bad graph")

    monkeypatch.setattr(post_grad, "remove_assert_ops", check)
    with config.patch(fx_graph_cache=False):
        found = watched(lambda x: x.sin().erf().cos(), torch.randn(3)).verdict
    assert (found.stage, found.op) == ("post_grad.remove_assert_ops", "aten.erf.default")


@torch.library.custom_op("crashes::shifted", mutates_args=())
def shifted(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@shifted.register_fake
def _(x):
    raise RuntimeError("no fake for this\nand a second line")


class Shifted(nn.Module):
    def forward(self, x):
        return shifted(F.relu(x)).sin()


def test_an_exception_of_dynamo_names_the_call_and_its_line():
    found = watched(Shifted(), torch.randn(3), backend="eager").verdict
    assert (found.stage, found.kind) == ("trace", "pass_raised") and "shifted" in found.op
    assert found.source_code == "return shifted(F.relu(x)).sin()"
    assert "a second line" in found.cause


def test_a_rule_that_dynamo_drops_is_placed_inside_the_transform():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = staticmethod(lambda ctx, tangent: tangent * 1)

    def model(x):
        return torch.func.jvp(Rounded.apply, (x.sin(),), (x + 1,))[1]

    x = torch.rand(4)
    if torch.equal(torch.compile(model, backend="eager")(x), model(x)):
        pytest.skip("torch has fixed pytorch#192985")
    torch.compiler.reset()
    found = watched(model, x, backend="eager").verdict
    assert (found.stage, found.op) == ("trace", "round") and found.source


def test_a_value_that_was_baked_in_is_given():
    scales = [0.25]

    @torch.compiler.assume_constant_result
    def scale():
        return scales[-1]

    compiled = torch.compile(lambda x: x.sin() * scale(), backend="eager")
    with wb.watch() as recording:
        compiled(torch.randn(3))
        scales.append(0.75)
        compiled(torch.randn(3))
    assert "`mul` has 0.25 baked in, where eager has 0.75" in recording.verdict.cause


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if x.sum().item() > 0 else x


def test_an_exception_of_export_names_the_line_unless_the_model_raises_too():
    with wb.watch() as recording, contextlib.suppress(Exception):
        torch.export.export(Shifted(), (torch.randn(3),))
    assert "shifted" in recording.verdict.op and "shifted(" in recording.verdict.source_code
    with wb.watch() as recording, contextlib.suppress(Exception):
        torch.export.export(Branching(), (torch.randn(3),))
    assert (recording.verdict.stage, recording.verdict.kind) == ("trace", "pass_raised")
    assert ".item() > 0" in recording.verdict.source_code
    with wb.watch() as recording, contextlib.suppress(Exception):
        torch.export.export(nn.Linear(2, 2), (torch.randn(3),))
    assert recording.outcome == "incomplete"


def test_a_partitioner_that_raises_is_blamed_at_its_node():
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    support = create_op_support(lambda _, node: node.target is aten.relu.default and node.args[1])
    with wb.watch() as recording, contextlib.suppress(IndexError):
        module = torch.export.export(nn.ReLU(), (torch.randn(3),)).module()
        CapabilityBasedPartitioner(module, support).partition_and_fuse()
    assert (recording.verdict.stage, recording.verdict.node) == ("propose_partitions", "relu")


class Special(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(torch.special.airy_ai(x.sin()) + 1)


def test_a_verifier_gets_every_operator_that_it_refuses():
    exir = pytest.importorskip("executorch.exir")

    with wb.watch() as recording, contextlib.suppress(Exception):
        exir.to_edge(torch.export.export(Special(), (torch.randn(3),)))
    found = recording.verdict
    assert found, recording
    assert (found.stage, found.op) == ("to_edge", "aten.special_airy_ai.default")
    assert "aten.special_bessel_j0.default, at" in found.cause


def test_a_write_to_a_tensor_outside_the_model_is_no_fault_of_export():
    mean, variance = torch.zeros(2), torch.ones(2)

    class Normed(nn.Module):
        def forward(self, x):
            return F.instance_norm(x, mean, variance)

    with wb.watch() as recording:
        torch.export.export(Normed(), (torch.randn(2, 2, 4),))
    assert recording.verdict is None and "which the model does not hold" in str(recording)


def test_a_subclass_is_kept():
    class Tagged(torch.Tensor):
        pass

    def backend(module, _):
        def call(*values):
            if any(node.target is torch.erf for node in module.graph.nodes):
                assert Tagged not in map(type, values), "no subclasses"
            return module(*values)

        return call

    x = torch.randn(3).as_subclass(Tagged)
    assert watched(lambda x: x.sin().cos(), x, backend=backend).outcome == "ok"
    found = watched(lambda x: torch.erf(x).cos(), x, backend=backend).verdict
    assert found.op == "erf" and "only for the subclass `Tagged`" in found.cause


def test_the_kernels_that_a_runtime_lacks_are_named():
    exir = pytest.importorskip("executorch.exir")
    from executorch.runtime import Runtime

    def lowered():
        program = torch.export.export(Special(), (torch.randn(3),))
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.to_edge(program, compile_config=config).to_executorch().buffer

    with wb.watch() as recording:
        lowered()
    assert recording.verdict is None and "airy_ai.out, aten::special_bessel_j0" in str(recording)
    with wb.watch() as recording, contextlib.suppress(RuntimeError):
        Runtime.get().load_program(lowered()).load_method("forward")
    found = recording.verdict
    assert (found.stage, "airy_ai" in found.op) == ("runtime", True)
    assert "special_bessel_j0.default, at" in found.cause
    assert "Missing operator" in found.cause.partition("it writes to stderr")[2]


class Stepping(nn.Module):
    step = 0

    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x):
        self.step += 1
        return self.work(x.sin() * 2, self.step).cos()


@pytest.mark.parametrize(
    ("work", "node", "words"),
    [
        (lambda x, step: x + 0.9**step, "add", "has 0.9 baked in as `other`; with 0.81 there"),
        (lambda x, step: x[step], "select", "has 1 baked in as `index`; with 2 there"),
        (lambda x, step: x if step == 1 else x.tanh(), "cos", "against the eager model"),
    ],
)
def test_a_number_that_export_baked_in_is_found_by_fitting_it(work, node, words):
    calls = [(torch.randn(4, 5),), (torch.randn(4, 5),)]
    found = wb.debug(Stepping(work), calls=calls).verdict
    assert (found.stage, found.node) == ("trace", node) and words in found.cause


def test_a_search_that_runs_out_of_time_names_no_node(monkeypatch):
    from workbench.engine.backends import narrowing

    sizes = []

    def npu(module, _):
        sizes.append(len(module.graph.nodes))
        if len(sizes) == 3:  # After the whole graph, a `relu`, and the whole graph again.
            monkeypatch.setattr(narrowing, "MOST_SECONDS", 0)
        if module.graph.find_nodes(op="call_function", target=aten.erf.default):
            raise NotImplementedError
        return module

    found = verdict_of(lambda x: x.erf().sin().cos(), torch.randn(3), backend=wb.backend(npu))
    assert found.node is None and "3 nodes, from `erf` to `cos`" in found.cause


@pytest.mark.skipif(torch.__version__ < "2.14", reason="a loop may not write to a tensor")
def test_a_subgraph_with_a_loop_goes_through_inductor():
    def model(count, x):
        def more(i, total):
            count.add_(1)
            return i < 1

        count.mul_(3)
        start = torch.zeros((), dtype=torch.long), x
        return torch.while_loop(more, lambda i, total: (i + 1, total * 2), start)[1]

    eager, compiled = torch.ones(2), torch.ones(2)
    with torch.no_grad():
        model(eager, torch.ones(2))
        found = watched(model, compiled, torch.ones(2)).verdict
    if torch.equal(eager, compiled):
        pytest.skip("torch has fixed pytorch#195327")
    assert (found.stage, found.op) == ("inductor", "aten.copy_.default")
