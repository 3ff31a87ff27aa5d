"""A graph that is copied, saved, rebuilt, quantized or exported again keeps its real inputs."""

import copy
import io

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import workbench as wb
from tests.integrations.test_plugins import bounded_relu, kinds, lower_relu, place
from tests.integrations.test_real_calls import linear_quantizer

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.full((2, 4), 50.0)  # Random inputs would hide a bound of 6.


class Lower(PassBase):
    def __init__(self, edit):
        self.edit = edit

    def call(self, module):
        return PassResult(self.edit(module), True)


def exported(seed=0):
    torch.manual_seed(seed)
    return torch.export.export(nn.Sequential(nn.ReLU(), nn.Linear(4, 4)), (X,))


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


def rebuilt(program):
    module, graph = program.module(check_guards=False), fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)


@pytest.mark.parametrize(
    "derive",
    [
        lambda program: copy.deepcopy(program).module(),
        lambda program: torch.export.export(program.module(), (X,)).module(),
        lambda program: fx.Transformer(program.module(check_guards=False)).transform(),
        reloaded,
        rebuilt,
    ],
)
@pytest.mark.parametrize("edit", [lower_relu, bounded_relu])
def test_a_derived_graph_is_judged_on_the_exports_inputs(derive, edit):
    with wb.watch() as recording:
        Lower(edit)(derive(exported()))
    assert place(recording) == (("Lower", "values") if edit is bounded_relu else None)
    assert recording.gaps == []


def test_a_graph_that_was_rebuilt_with_changes_has_the_inputs_and_a_gap():
    with wb.watch() as recording:
        Lower(bounded_relu)(_with_a_dead_node())
    assert (place(recording), kinds(recording)) == (("Lower", "values"), {"unseen"})


def _with_a_dead_node():
    module = rebuilt(exported())
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(torch.ops.aten.ones.default, ([1],))
    return module


def test_the_same_graph_with_other_weights_is_no_copy():
    other = exported(seed=1)
    with wb.watch() as recording:
        Lower(lower_relu)(exported().module())
        Lower(lower_relu)(other.module())
    assert (recording.outcome, len(recording)) == ("ok", 2)


def test_a_pass_may_spoil_the_graph_that_it_was_given():
    with wb.watch() as dropped:
        Lower(lambda module: copy.deepcopy(lower_relu(module)))(exported().module())

    def spoil(module):
        made = copy.deepcopy(module)
        bounded_relu(module)
        return made

    with wb.watch() as used:
        Lower(spoil)(module := exported().module())
        wb.follow(module).compiled("npu", module)(X)
    assert (dropped.outcome, place(used)) == ("ok", ("Lower", "values"))


def test_a_graph_that_is_switched_to_eval_keeps_its_inputs():
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e  # noqa: F401

    with wb.watch() as recording:
        module = torch.export.export(nn.Sequential(nn.Dropout(), nn.ReLU()), (X,)).module()
        Lower(bounded_relu)(move_exported_model_to_eval(module))
    assert (place(recording), recording.gaps) == (("Lower", "values"), [])


@pytest.mark.parametrize("is_trained", [False, True])
def test_passes_after_quantizing_a_copy_run_on_real_inputs(is_trained):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

    with wb.watch() as recording:
        prepare = prepare_qat_pt2e if is_trained else prepare_pt2e
        prepared = copy.deepcopy(prepare(exported().module(), linear_quantizer()))
        prepared(X)
        Lower(bounded_relu)(convert_pt2e(prepared))
    assert (place(recording), "no_data" in kinds(recording)) == (("Lower", "values"), False)
    assert ("convert_pt2e" in recording[-1]) != is_trained
