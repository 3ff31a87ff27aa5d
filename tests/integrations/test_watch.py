"""`wb.watch` around torch.compile. Backends without code generation keep most of these quick."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.integrations.test_inductor import wave, wrong_tanh
from tests.integrations.titles import short_titles
from workbench.api.isolation.process import fork_can_run_backward
from workbench.integrations.inductor import calls

real_bug = pytest.mark.skipif(
    not torch.__version__.startswith("2.14."), reason="a bug of torch 2.14, which 2.16 has fixed"
)

aten = torch.ops.aten
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("afresh")]


@pytest.fixture
def x():
    return torch.randn(4, 8)


def watched(function, *args, backend="aot_eager", **options):
    with wb.watch() as recording:
        torch.compile(function, backend=backend, **options)(*args)
    return recording


def test_a_block_without_a_compiler_is_not_ok(x):
    with wb.watch() as recording:
        torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))  # It compiles a helper graph.
        wb.debug(torch.sin, x)
    assert (list(recording), recording.verdict, recording.outcome) == ([], None, "incomplete")
    assert "no compiler ran" in str(recording)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.seen = []

    def forward(self, x, state):
        self.seen.append(1)
        state.add_(1)
        return self.layers(x) * state


def train(model, x):
    torch.manual_seed(1)
    compiled, state = torch.compile(model, backend="aot_eager"), torch.zeros(8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        penalty = sum(weight.square().sum() for weight in model.parameters())
        (compiled(x, state).square().mean() + penalty).backward()
        optimizer.step()
    gradients = [weight.grad for weight in model.parameters()]
    return model.state_dict(), gradients, state, len(model.seen), torch.get_rng_state()


def test_training_gives_the_same_bits_and_no_alarm(x):
    model = Counting()
    expected = train(copy.deepcopy(model), x)
    torch.compiler.reset()
    with wb.watch() as recording:
        got = train(model, x)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert recording.outcome == "ok"


def test_globals_and_closures_are_changed_once_and_nothing_is_printed_twice(x, capsys):
    log, count = [], 0

    def noting(x):
        nonlocal count
        count += 1
        log.append(count)
        print("called")
        return x + count

    recording = watched(noting, x, backend="eager")
    assert (log, count, capsys.readouterr().out) == ([1], 1, "called\n")
    assert recording.outcome == "ok"


def test_a_call_that_uses_up_an_iterator_is_made_once_and_is_checked(x):
    numbers = iter([1, 2])
    recording = watched(lambda x: x + next(numbers), x, backend="eager")
    assert list(numbers) == [2]
    assert recording.outcome == "ok"


def code_of_hooks(compiled):
    from torch._inductor import compile_fx

    hooked = (compiled, compile_fx.compile_fx, torch.export.export, torch.fx.Graph.__deepcopy__)
    return [function.__code__ for function in hooked], list(sys.meta_path)


def test_hooks_come_off_after_an_exception_and_the_block_is_still_judged(x):
    def sloppy(module, inputs):
        return lambda *values: [value + 1 for value in module(*values)]

    compiled = torch.compile(wave, backend=sloppy)
    before = code_of_hooks(compiled)
    with pytest.raises(KeyError), wb.watch() as recording:
        compiled(x)
        raise KeyError
    assert code_of_hooks(compiled) == before
    assert recording.verdict.stage == "sloppy"


def test_a_long_loop_checks_ever_fewer_calls_and_each_recompile(x, monkeypatch):
    monkeypatch.setattr(calls, "_SECONDS_FOR_GRAPHS", 0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.0))
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad(), wb.watch() as recording:
        for step in range(200):
            model.train(step < 150)
            compiled(x)
    assert short_titles(recording) == ["graph 1", "graph 2, call 151"]
    assert "11 of 200 calls" in str(recording).splitlines()[-1]
    assert recording.outcome == "ok"


def test_what_was_compiled_before_the_block_is_compiled_again_privately(x):
    with torch.no_grad():
        compiled = torch.compile(wave, options={"post_grad_custom_post_pass": wrong_tanh})
        expected = compiled(x)
        with wb.watch() as recording:
            assert torch.equal(compiled(x), expected)
        assert wb.debug_compile(compiled, x).verdict.id == recording.verdict.id
    assert (recording.verdict.stage, recording.verdict.node) == (
        "post_grad_custom_post_pass.swap",
        "tanh",
    )
    (fix,) = recording[0].fixes()
    assert fix.options == {"post_grad_custom_post_pass": None}


@real_bug
def test_a_fault_of_dynamo_is_placed_at_its_node(x):
    verdict = watched(lambda x: torch.Tensor(x.size()).fill_(1) * x.sum(), x).verdict
    assert (verdict.kind, verdict.stage, verdict.op) == ("shape", "trace", "Tensor")


def test_a_graph_that_is_wrongly_reused_names_the_call(x):
    settings = {"scale": 2}

    @torch.compiler.assume_constant_result
    def scale():
        return settings["scale"]

    compiled = torch.compile(lambda x: x * scale(), backend="eager")
    with wb.watch() as recording:
        compiled(x)
        settings["scale"] = 3
        compiled(x)
    assert (recording.verdict.stage, recording.verdict.op) == ("trace", "mul")
    assert "call 2" in recording.verdict.cause
    assert "earlier call" in recording.verdict.cause


@pytest.mark.parametrize("later_scale", [2, 3])
def test_dynamos_gradients_are_compared_where_a_fork_has_no_autograd(x, later_scale):
    settings = {"scale": 2}

    @torch.compiler.assume_constant_result
    def scale():
        return settings["scale"]

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.sin()

        @staticmethod
        def backward(_, gradient):
            return gradient * scale()

    x.requires_grad_()
    torch.compile(torch.cos, backend="aot_eager")(x).sum().backward()  # Autograd's threads start.
    compiled = torch.compile(lambda x: Scaled.apply(x), backend="eager")
    with wb.watch() as recording:
        compiled(x)
        settings["scale"] = later_scale
        compiled(x)
    found = [(finding.kind, finding.stage) for finding in recording.findings]
    assert (found, recording.gaps) == ([("gradient", "trace")] if later_scale == 3 else [], [])


@pytest.mark.parametrize("trains", [False, True])
def test_gradients_that_a_child_cannot_get_are_a_gap_only_in_training(x, trains):
    def function(x):
        return checkpoint(torch.sin, x, use_reentrant=True)  # It refuses `autograd.grad`.

    with wb.watch() as recording:
        output = torch.compile(function, backend="aot_eager")(x.requires_grad_())
        if trains:
            output.sum().backward()
    assert [gap.kind for gap in recording.gaps] == (["gradients"] if trains else [])


def test_a_function_that_asks_whether_it_is_compiled_is_not_blamed(x):
    recording = watched(lambda x: x + torch.compiler.is_compiling(), x)
    assert (recording.verdict, recording.outcome) == (None, "incomplete")


@real_bug
def test_an_error_that_only_eager_raises_is_a_finding():
    verdict = wb.debug_compile(
        F.binary_cross_entropy, (torch.rand(3), torch.full([3], 2.0))
    ).verdict
    assert (verdict.kind, verdict.stage) == ("crash", "aot_autograd")
    assert "between 0 and 1" in verdict.cause


def test_an_error_that_both_raise_is_the_users(x):
    with pytest.raises(IndexError), wb.watch() as recording:
        torch.compile(lambda x, i: x[i], backend="eager")(x, torch.tensor([9]))
    assert (recording.verdict, recording.outcome) == (None, "incomplete")


def test_the_wrappers_for_overlapping_inputs_are_checked(x):
    def tail_of(whole, tail):
        whole.mul_(2)
        return tail[1]

    verdict = wb.debug_compile(tail_of, (x, x[2:])).verdict
    assert (verdict.kind, verdict.stage) == ("values", "aot_autograd")


def test_the_partitioner_is_judged_by_the_users_own_backward_pass(x):
    def rescaling(x, scale):
        result = (x * (scale + 1)).sin()
        scale.mul_(0.5)
        return result

    with wb.watch() as recording:
        torch.compile(rescaling)(x.requires_grad_(), torch.randn(8)).sum().backward()
    verdict = recording.verdict
    assert (verdict.kind, verdict.stage, verdict.op) == ("gradient", "partition", "aten.add.Tensor")


def test_a_wrong_derivative_is_placed_in_aot_autograd(x, monkeypatch):
    from torch._inductor import compile_fx

    table = compile_fx.select_decomp_table() | {aten.tanh_backward.default: lambda g, y: g * y}
    monkeypatch.setattr(compile_fx, "select_decomp_table", lambda: table)
    verdict = wb.debug_compile(torch.tanh, x.requires_grad_(), gradients=True).verdict
    assert (verdict.kind, verdict.stage) == ("gradient", "aot_autograd")


def test_a_stale_cache_is_named_with_its_call(x):
    def scaled_norm(x, s):
        return F.layer_norm(x * s, (8,), eps=s / 2)

    compiled = torch.compile(scaled_norm)
    with wb.watch() as recording:
        for s in (0.2, 0.4, 0.8):
            compiled(x, s)
    assert recording.verdict.stage == "cache"
    assert "call 3" in recording.verdict.cause


def test_a_private_compile_keeps_symbolic_sizes(x):
    """Or a fault that needs them would vanish, and the cache that served it would be blamed."""

    def only_if_dynamic(graph):
        if any(isinstance(node.meta.get("val"), torch.SymInt) for node in graph.nodes):
            wrong_tanh(graph)

    compiled = torch.compile(
        wave, dynamic=True, options={"post_grad_custom_post_pass": only_if_dynamic}
    )
    with torch.no_grad():
        compiled(x)
        with wb.watch() as recording:
            compiled(x)
    assert recording.verdict.stage in ("inductor", "post_grad_custom_post_pass.only_if_dynamic")


@real_bug
def test_the_pattern_that_matched_is_named():
    def over_heads(q, k, v):
        return ((q @ k.transpose(-2, -1)) / 4.0).softmax(1) @ v

    with torch.no_grad():
        verdict = wb.debug_compile(over_heads, tuple(torch.randn(3, 2, 3, 5, 8))).verdict
    assert verdict.stage.startswith("joint.")
    assert "the pattern that matched is `_sfdp_pattern_" in verdict.cause


@real_bug
def test_a_wrong_kernel_shows_its_source_and_a_setting_that_avoids_it(x):
    def mirrored(x):
        torch._foreach_add_([x], [x.flip(0)])

    (lowering,) = wb.debug_compile(mirrored, x)
    assert (lowering.verdict.stage, lowering.verdict.op) == ("inductor", "aten._foreach_add_.List")
    kernel = lowering[-1].nodes.kernel[lowering.verdict.node]
    assert f"its kernel `{kernel}`" in lowering.verdict.cause
    assert "void" in lowering[-1].generated[kernel]
    (fix,) = lowering.fixes()
    eager, compiled = x.clone(), x.clone()
    mirrored(eager)
    torch.compile(mirrored, options=fix.options)(compiled)
    assert torch.equal(eager, compiled)


def test_a_manager_is_split_and_stale_metadata_is_reported(x):
    def forget_shape(graph):
        for node in graph.find_nodes(op="call_function", target=aten.cos.default):
            node.meta["val"] = node.meta["val"].t()

    def restore_shape(graph):
        for node in graph.find_nodes(op="call_function", target=aten.cos.default):
            node.meta["val"] = node.meta["val"].t()

    class Manager(torch._inductor.custom_graph_pass.CustomGraphPass):
        passes = (forget_shape, restore_shape, wrong_tanh)

        def __call__(self, graph):
            for each in self.passes:
                each(graph)

        def uuid(self):
            return None

    with torch.no_grad():
        recording = wb.debug_compile(wave, x, options={"post_grad_custom_post_pass": Manager()})
    found = [(f.kind, f.stage.partition(".")[2]) for f in recording.findings]
    assert found == [("stale_meta", "forget_shape"), ("values", "swap")]


def test_transforms_and_foreach_updates_are_no_alarm(x):
    def update(weight, step):
        torch._foreach_add_([weight], [torch.vmap(torch.func.grad(lambda r: r.sum()))(step)])

    recording = wb.debug_compile(update, (x, x.clone()))
    assert recording.findings == []
    # After earlier tests, autograd may refuse to work in a fork, as `grad` needs it to.
    assert [gap.kind for gap in recording.gaps] == ([] if fork_can_run_backward() else ["untried"])


def test_calls_are_made_in_order(x):
    recording = wb.debug_compile(lambda x: x.t(), calls=[(x,), wb.Call(x=x[:3])])
    assert short_titles(recording) == ["graph 1", "graph 2, call 2"]
    assert recording.outcome == "ok"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"isolate": True}, "workbench run"),
        ({"tolerence": 1}, "tolerance"),
        ({"kwargs": {}}, "inside"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(options, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.watch(**options)
