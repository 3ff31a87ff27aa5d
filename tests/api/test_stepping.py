import copy
import functools
import pickle

import pytest
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager, this_before_that_pass_constraint

import workbench as wb
from tests import models
from tests.rewrites import aten, bypass, calls, editing, permute_to_t, retarget
from workbench.tensors.values import storage_id


def break_graph(graph):
    for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
        node.target = aten.sin.default


def returns_module(gm):
    break_graph(gm.graph)
    return gm


def returns_nothing(gm):
    break_graph(gm.graph)


def returns_result(gm):
    return PassResult(returns_module(copy.deepcopy(gm)), False)


def returns_graph(gm):
    graph = Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    break_graph(graph)
    return graph


def annotated_graph(subject: Graph) -> None:
    assert isinstance(subject, Graph)
    break_graph(subject)


def silent_graph(subject):
    break_graph(subject)


def annotated_program(subject: "torch.export.ExportedProgram"):
    assert isinstance(subject, ExportedProgram)
    break_graph(subject.graph)
    return subject


def named_program(ep):
    assert isinstance(ep, ExportedProgram)
    break_graph(ep.graph)


def silent_program(subject):
    return subject.run_decompositions({aten.tanh.default: torch.sin})


class AsClass(PassBase):
    def call(self, graph_module):
        return PassResult(returns_module(graph_module), True)


def with_settings(gm, settings):
    return returns_module(gm) if settings else gm


@pytest.fixture
def lowering():
    return wb.trace(*models.mlp())


def names(lowering):
    return [stage.name for stage in lowering.stages]


@pytest.mark.parametrize(
    ("step", "name"),
    [
        *(
            (function, function.__name__)
            for function in (
                *(returns_module, returns_nothing, returns_result, returns_graph, break_graph),
                *(annotated_graph, silent_graph, annotated_program, named_program, silent_program),
            )
        ),
        (AsClass, "AsClass"),
        (AsClass(), "AsClass"),
        (functools.partial(with_settings, settings=True), "with_settings"),
        (PassManager([AsClass()]), "AsClass"),
    ],
)
@pytest.mark.parametrize("before", [[], [permute_to_t]], ids=["first", "second"])
def test_conventions(before, step, name):
    lowering = wb.debug(*models.mlp(), [*before, step])
    [finding] = lowering.findings
    assert (finding.stage, finding.kind, finding.op) == (name, "values", "aten.sin.default")
    assert finding.module == "1"
    assert lowering[-1].diff.changed == [finding.node]
    assert not (lowering[-1].diff.added or lowering[-1].diff.removed)


def test_a_program_pass_after_module_passes_sees_a_true_signature():
    seen = []

    def look(ep):
        seen.append(ep.graph_signature)

    drop_division = editing(aten.div.Tensor, lambda node: node.meta.clear())
    lowering = wb.debug(*models.stateful(), [permute_to_t, drop_division, look, permute_to_t])
    assert lowering.verdict is None
    assert len(lowering["look"].diff) == 0
    assert "fc.weight" in seen[0].parameters
    assert {"total", "norm.running_mean"} <= set(seen[0].buffers_to_mutate.values())
    assert list(seen[0].user_inputs_to_mutate.values()) == ["state"]


def test_a_program_pass_may_write_to_its_weights_or_ruin_its_signature(lowering):
    def scale(ep):
        ep.state_dict["2.weight"].data.mul_(2)

    def ruin(ep):
        ep.graph_signature.input_specs.pop(0)

    assert "`2.weight`, which the pass changed" in lowering.apply(scale).findings[0].cause
    lowering.undo()
    assert lowering.apply(ruin).findings[0].kind == "malformed"
    assert lowering.apply(permute_to_t).status == "inherits"
    assert [finding.stage for finding in lowering.findings] == ["ruin"]


def test_a_pass_gets_a_module_that_runs(lowering):
    x = torch.randn(5, 8)

    def check(gm: GraphModule):
        assert gm.eval()(x).shape == (5, 4)
        assert "aten.t." in gm.code
        assert {node.op for node in gm.graph.nodes} == {
            "placeholder",
            "get_attr",
            "call_function",
            "output",
        }

    lowering.apply([retarget(aten.relu.default, aten.relu.default), permute_to_t, check])
    assert lowering.findings == []


def test_what_a_pass_notes_reaches_the_next_one_and_no_earlier_stage(lowering):
    def tag(gm):
        gm.meta["tagged"] = True
        calls(gm, aten.tanh.default)[0].meta["custom"]["mine"] = [1]

    def read(gm):
        assert gm.meta["tagged"]
        calls(gm, aten.tanh.default)[0].meta["custom"]["mine"].append(2)

    lowering.apply([tag, read])
    assert lowering.findings == []
    notes = [calls(s.graph_module, aten.tanh.default)[0].meta.get("custom") for s in lowering]
    assert notes[1:] == [None, {"mine": [1]}, {"mine": [1, 2]}]


def test_a_manager_keeps_its_order_and_repeats_until_nothing_changes():
    def first(gm):
        found = calls(gm, aten.clone.default)[:1]
        for node in found:
            bypass(node)
        return PassResult(gm, bool(found))

    def second(gm):
        return PassResult(gm, False)

    manager = PassManager([second, first], [this_before_that_pass_constraint(first, second)], 9)
    lowering = wb.debug(lambda x: x.clone().clone().tanh(), torch.randn(3), manager)
    assert names(lowering)[2:] == ["first", "second", "first#2", "second#2", "first#3", "second#3"]
    assert manager.passes == [second, first]


def test_replace_and_skip_redo_only_later_stages(lowering):
    ran = []

    def note(name):
        return editing(aten.relu.default, lambda node: ran.append(name), name)

    lowering.apply([note("early"), returns_module, note("late")])
    early = lowering["early"]
    assert lowering.verdict.stage == "returns_module"

    assert lowering.replace("returns_module", permute_to_t).verdict is None
    assert names(lowering)[2:] == ["early", "permute_to_t", "late"]
    lowering.skip("permute_to_t")
    assert names(lowering)[2:] == ["early", "late"]
    assert ran == ["early", "late", "late", "late"]
    assert lowering["early"] is early


def test_undo_takes_back_a_finding_and_a_repair(lowering):
    broken = lowering.apply(returns_module)
    lowering.apply(retarget(aten.sin.default, aten.tanh.default, "mend"))
    assert (lowering.verdict, broken.status) == (None, "repaired")
    assert (lowering.undo().verdict.stage, broken.status) == ("returns_module", "failed")
    assert lowering.undo().findings == []


@pytest.mark.parametrize("write", ["data", "no_grad", "numpy", "assign"])
def test_snapshots_survive_a_write_and_share_the_other_weights(lowering, write):
    def scale(gm):
        layer = gm.get_submodule("2")
        if write == "numpy":
            layer.weight.detach().numpy()[...] *= 2
        elif write == "assign":
            layer.weight.data = layer.weight * 2
        else:
            with torch.no_grad():
                (layer.weight.data if write == "data" else layer.weight).mul_(2)

    original = lowering[1].graph_module.get_parameter("2.weight").clone()
    lowering.apply([scale, copy.deepcopy, permute_to_t])
    assert [finding.stage for finding in lowering.findings] == ["scale"]
    weights = [record.program.tensors for record in lowering._history]
    assert [torch.equal(w["2.weight"], original) for w in weights] == [
        True,
        True,
        False,
        False,
        False,
    ]
    assert len({storage_id(w["0.weight"]) for w in weights}) == 1
    assert len({storage_id(w["2.weight"]) for w in weights}) == 2


def test_what_users_and_passes_hold_on_to_is_their_own(lowering):
    held = []
    stage = lowering.apply(lambda gm: held.append(permute_to_t(gm)))
    expected = stage.value("tanh")
    for gm in (held[0], stage.graph_module):
        gm.get_parameter("0.weight").data.zero_()
        break_graph(gm.graph)
    stage.value("tanh").zero_()
    assert torch.equal(stage.value("tanh"), expected.clone())
    assert expected.any()
    assert lowering.apply(retarget(aten.tanh.default, aten.tanh.default)).status == "unchanged"


def test_an_interrupt_leaves_the_finished_stages_usable():
    presses = [KeyboardInterrupt]

    def slow(gm):
        if presses:
            raise presses.pop()

    state = torch.get_rng_state
    model, args = models.mlp()
    before = state()
    with pytest.raises(KeyboardInterrupt):
        wb.debug(model, args, [permute_to_t, slow, returns_module])
    lowering = wb.unfinished()
    assert torch.equal(state(), before)
    assert names(lowering) == ["trace", "decompose", "permute_to_t"]
    assert lowering.pending == ["slow", "returns_module"]
    assert "incomplete" in str(lowering)
    assert lowering.resume().verdict.stage == "returns_module"

    presses.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        lowering.apply(slow)
    assert lowering.apply(slow).name == "slow#2"


def test_a_function_that_mentions_a_program_still_gets_the_module():
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))

    def compare_weights(gm):
        assert torch.equal(gm.weight, program.state_dict["weight"])

    assert wb.debug(program, passes=[compare_weights])[-1].status == "unchanged"


@pytest.mark.parametrize("form", ["object", "program"])
def test_a_pass_that_reaches_the_program_through_a_helper_edits_only_a_copy(form):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    bias, context = program.state_dict["bias"], {"programs": [program], "calls": 0}

    def shift_bias(context):
        context["calls"] += 1
        context["programs"][0].state_dict["bias"] = torch.nn.Parameter(bias + 1)
        return context["programs"][0]

    class Shift:
        def __init__(self):
            self.context = context

        def __call__(self, gm):
            shift_bias(self.context)

    pass_ = Shift() if form == "object" else lambda ep: shift_bias(context)
    assert wb.debug(program, passes=[pass_]).verdict.kind == "values"
    assert program.state_dict["bias"] is bias
    assert context["calls"] == 1


def test_code_that_is_generated_late_is_the_code_that_a_pass_expects():
    x, seen = torch.linspace(-1, 1, 5), []

    def to_cos(gm):
        gm.graph.find_nodes(op="call_function", target=aten.sin.default)[
            0
        ].target = aten.cos.default
        seen.append(torch.equal(gm(x), x.sin()))  # Not recompiled yet.
        seen.append("aten.cos" in gm.recompile().src)

    def use_in_every_way(gm):
        gm.recompile()
        seen.extend("aten.cos" in text for text in (gm.code, str(gm)))
        for make in (copy.deepcopy, lambda gm: torch.export.export(gm, (x,)).module()):
            gm.recompile()
            seen.append(torch.equal(make(gm)(x), x.cos()))

    lowering = wb.debug(lambda x: x.sin(), x, [to_cos, use_in_every_way], decompose=False)
    assert seen == [True] * 6
    assert [stage.status for stage in lowering] == ["exact", "failed", "inherits"]
    assert "aten.sin" in lowering[0].graph_module.code


def test_a_pass_may_pickle_its_module():
    def through_a_file(gm):
        next(n for n in gm.graph.nodes if n.op == "call_function").target = torch.cos
        gm.recompile()
        return pickle.loads(pickle.dumps(gm))

    module = torch.fx.symbolic_trace(lambda x: torch.sin(x))
    lowering = wb.debug(module, torch.ones(2), [through_a_file])
    assert (lowering.verdict.kind, lowering.verdict.node) == ("values", "cos")
