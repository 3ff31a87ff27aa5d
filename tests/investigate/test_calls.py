"""Sequences of calls."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.rewrites import append, aten, calls, div_to_mul, editing, emit, swap


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 2))
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.keys.index_copy_(0, self.position % 4, x / 3.0)
        self.position += 1
        return self.keys.sum(0)


class Cache:
    keys = None


class Decoder(nn.Module):
    def forward(self, x, cache):
        cache.keys = x.sin() if cache.keys is None else torch.cat([cache.keys, x.cos()])
        return cache.keys.mean(0)


def _saturate(node):
    node.target, node.args = aten.clamp_max.default, (node.args[0], 3)


saturate = editing(aten.remainder.Scalar, _saturate, "saturate")


def steps(count=6):
    return [(torch.randn(1, 2),) for _ in range(count)]


def decode(model):
    cache = Cache()
    model(torch.randn(3, 2), cache)
    for _ in range(4):
        model(torch.randn(1, 2), cache=cache)


def outcome(lowering):
    return lowering.to_dict()["outcome"]


@pytest.fixture(scope="module")
def ring():
    torch.manual_seed(0)
    return wb.debug(Ring(), None, [div_to_mul, saturate], calls=steps())


def test_a_finding_names_the_first_call_that_shows_it(ring):
    (finding,) = ring.findings
    assert (finding.stage, finding.node, finding.call) == ("saturate", "remainder", 4)
    assert "call 5 of 6" in finding.cause
    assert list(ring.calls.outcome) == ["agrees"] * 4 + ["differs"] * 2


def test_each_call_can_be_looked_at(ring):
    shown = ring.on(ring.verdict.probe)
    assert [shown[name].value("remainder").item() for name in ("div_to_mul", "saturate")] == [0, 3]
    assert ring.on(ring.calls.probe[3]).verdict is None


def test_a_fix_is_proven_on_every_call():
    lowering = wb.debug(Ring(), None, saturate, calls=steps(5), decompose=False)
    assert list(lowering.use(lowering.fixes()[0]).calls.outcome) == ["agrees"] * 5


def test_editing_the_pipeline():
    model, sequence = Ring(), steps()
    lowering = wb.trace(model, sequence[0], calls=sequence, decompose=False)
    assert outcome(lowering) == "ok"
    assert lowering.apply(saturate).findings[0].call == 4
    assert outcome(lowering.undo()) == "ok"
    assert model.position.item() == 0


def test_an_exported_program_carries_its_buffers():
    sequence = steps()
    program = torch.export.export(Ring(), sequence[0])
    assert wb.debug(program, None, saturate, calls=sequence).verdict.call == 4
    with pytest.raises(wb.WorkbenchError, match="on call 2"):
        wb.trace(program, calls=[*steps(1), torch.ones(2, 2)])


def test_state_that_a_pass_adds_is_carried():
    def fades(gm):
        """Counts its calls, and is wrong from the fourth."""
        gm.register_buffer("count", torch.zeros(()))
        (sin,) = calls(gm, aten.sin.default)
        with gm.graph.inserting_before(sin):
            count = gm.graph.call_function(aten.add_.Tensor, (gm.graph.get_attr("count"), 1))
            early = gm.graph.call_function(aten.le.Scalar, (count, 3))
            sin.args = (gm.graph.call_function(aten.mul.Tensor, (sin.args[0], early)),)

    lowering = wb.debug(torch.sin, None, fades, calls=steps(), decompose=False)
    assert (lowering.verdict.stage, lowering.verdict.call) == ("fades", 3)


def test_a_renamed_buffer_is_the_same_state():
    def rename(gm):
        gm.register_buffer("renamed", gm.keys)
        for node in gm.graph.find_nodes(op="get_attr", target="keys"):
            node.target = "renamed"
        del gm.keys

    def with_reset(model):
        for number, args in enumerate(steps()):
            model(*args)
            model.keys.mul_(number != 2)

    assert outcome(wb.debug(Ring(), None, rename, calls=with_reset, decompose=False)) == "ok"


def test_a_shared_input_is_one_state_and_each_stage_carries_its_own():
    def model(total):
        return total.add_(1.0) * 1

    total, creep = torch.zeros(2), editing(aten.add_.Tensor, lambda n: n.update_arg(1, 1.03))
    lowering = wb.debug(model, None, creep, calls=[total] * 6, tolerance=(0, 0.1), decompose=False)
    assert lowering.verdict.call == 3
    assert not total.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_does_not_pile_up(dtype):
    def chaotic(x):
        return (x * (1 - x) / 0.251).clamp(0, 1)

    def iterate(model):
        x = torch.rand(64).to(dtype)
        for _ in range(24):
            x = model(x)

    assert wb.debug(chaotic, None, div_to_mul, calls=iterate, decompose=False).findings == []


def test_prefill_gets_a_graph_of_its_own():
    lowering = wb.trace(Decoder(), calls=decode, decompose=False)
    assert outcome(lowering) == "ok"
    assert list(lowering.calls.detail) == ["graph 1"] + ["graph 2"] * 4
    assert "cos" in lowering[0].nodes.index

    def breaks(op):
        def edit(gm):
            for node in calls(gm, op):
                swap(node, emit(node, aten.tanh.default, node.args[0]))

        return edit

    lowering.apply([breaks(aten.sin.default), breaks(aten.cos.default)])
    prefill, later = lowering.findings
    assert (prefill.call, prefill.node in lowering[1].nodes.index) == (0, True)
    assert (later.call, later.node) == (1, None)
    assert lowering.on(later.probe).verdict.stage == later.stage
    assert "call 2 of 5" in str(lowering.findings[1])


def test_a_number_that_the_trace_bakes_in():
    class Counting(nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x * self.count

    verdict = wb.trace(Counting(), calls=steps(3), decompose=False).verdict
    assert (verdict.stage, verdict.call) == ("trace", 1)


def test_what_the_caller_changes_between_calls():
    def switching(model):
        model(torch.ones(8))
        model.eval()(torch.ones(8))

    model = nn.Dropout()
    assert outcome(wb.trace(model, calls=switching, decompose=False)) == "ok"
    assert model.training


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        ([], "`calls` is"),
        ([[torch.ones(1, 2)]], r"`calls\[0\]` is a list"),
        ([torch.ones(1, 2), torch.ones(3)], "on call 2, the model itself raises"),
        (lambda model: None, "never called"),
        (lambda model: 1 / 0, "the function in `calls` raises ZeroDivisionError"),
        (iter(lambda: (), None), "more than 256 calls"),
    ],
)
def test_bad_calls(sequence, message):
    model = Ring()
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.trace(model, calls=sequence)
    assert model.position.item() == 0
    assert not model._forward_pre_hooks


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_language_model_generates(cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[1, 5, 7]])

    def short_positions(gm):
        (positions,) = (node for node in gm.graph.nodes if node.name == "position_ids")
        append(positions, aten.clamp_max.default, 5)

    def generate(m):
        m.generate(ids, min_new_tokens=5, max_new_tokens=5, cache_implementation=cache)

    lowering = wb.debug(model, None, wb.passes.remove_clones, calls=generate)
    assert outcome(lowering) == "ok"
    (finding,) = lowering.apply(short_positions).findings
    assert (finding.call, finding.op) == (4, "aten.clamp_max.default")
