"""What a caller sees besides the numbers: containers, hooks, faint writes, and work not run."""

import pytest
import torch
import torch.distributed as dist
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from tests import models
from tests.checks.subjects import X, check, only_finding
from tests.rewrites import aten, bypass, calls, editing
from workbench.errors import NotTried


def moments(x):
    return {"mean": x.sin(), "std": x.cos()}


def returning(make):
    def reshape_output(gm):
        output = gm.graph.output_node()
        output.args = (make(*output.args[0].values()),)

    return reshape_output


def debug_moments(make):
    return wb.debug(fx.symbolic_trace(moments), X, [returning(make)])


def test_swapped_keys_are_wrong_and_reordered_keys_are_not():
    assert debug_moments(lambda a, b: {"std": a, "mean": b}).verdict.kind == "values"
    assert debug_moments(lambda a, b: {"std": b, "mean": a}).findings == []


@pytest.mark.parametrize(
    "make", [lambda a, b: (a, b), lambda a, b: {"mu": a, "std": b}, lambda a, b: {"mean": [a, b]}]
)
def test_other_containers_or_keys(make):
    check(debug_moments(make).verdict, "shape", "output", "it returned {'mean': _, 'std': _}")


def test_a_new_graph_loses_the_pytree_codegen():
    def rebuild(gm):
        graph = fx.Graph()
        graph.output(graph.graph_copy(gm.graph, {}))
        return fx.GraphModule(gm, graph)

    finding = only_finding(torch.sin, X, rebuild)
    check(finding, "shape", "output", "returns (_,); it returned one bare value")
    assert "set_codegen" in finding.help


def test_a_dict_of_another_class_is_a_warning():
    model, args = models.bert(layers=1)
    lowering = wb.debug(model, args, [lambda gm: make_fx(gm)(*args)], decompose=False)
    assert [(f.severity, f.kind) for f in lowering.findings] == [("warning", "shape")]
    assert type(lowering[-1].graph_module(*args)) is dict


def test_a_hook_that_a_pass_adds():
    def add_hook(factor):
        return lambda gm: gm.register_forward_hook(lambda _, args, out: out * factor) and None

    check(only_finding(torch.sin, X, add_hook(2)), "values", "output", "added the forward hook")
    assert wb.debug(torch.sin, X, [add_hook(1)]).findings == []


def test_a_hook_that_a_pass_drops():
    def negate(module, args):
        return (-args[0],)

    def hooked(gm):
        gm.register_forward_pre_hook(negate)
        editing(aten.neg.default, bypass)(gm)

    lowering = wb.debug(lambda x: (-x).exp(), X, [hooked])
    assert lowering.findings == []
    lowering.apply(lambda gm: gm._forward_pre_hooks.clear())
    check(lowering.verdict, "values", "output", "dropped the forward pre-hook `negate`")


def test_a_warning_about_the_graph_does_not_hide_a_wrong_hook():
    def fold_and_hook(gm):
        editing(aten.add.Tensor, bypass)(gm)
        gm.register_forward_hook(lambda _, args, out: out * 2)

    lowering = wb.debug(lambda x: -x + 0.0, torch.arange(3.0), [fold_and_hook])
    check(lowering.verdict, "values", "output", "added the forward hook")


def test_a_hook_that_raises_is_repaired_only_by_taking_it_off():
    def add_hook(gm):
        gm.register_forward_hook(lambda _, args, out: out.view(5))

    passes = [add_hook, editing(aten.mul.Tensor, bypass)]
    lowering = wb.debug(lambda x: x.sin() * 1, X, passes)
    check(lowering.verdict, "crash", "output", "added the forward hook")
    lowering.apply(lambda gm: gm._forward_hooks.clear())
    assert lowering.outcome == "ok"


def test_a_call_that_goes_untried_in_a_branch_blames_no_pass():
    def untried(x):
        raise NotTried("cannot be tried safely")

    def swap(gm):
        for node in gm.true_graph_0.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = untried
        gm.true_graph_0.recompile()

    def branches(x):
        return torch.ops.higher_order.cond(
            x.abs().sum() > 0, lambda y: (y.sin(),), lambda y: (y.cos(),), (x,)
        )

    lowering = wb.debug(make_fx(branches)(X), X, [swap], decompose=False)
    assert lowering.outcome == "incomplete", lowering


class Average(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.total = rate, nn.Buffer(torch.ones(4))

    def forward(self, x):
        self.total.add_(x[0] * self.rate)
        return x.sin()


@pytest.mark.parametrize("rate", [1e-7, 1e-12])
def test_a_lost_write_however_small(rate):
    def drop_write(gm):
        gm.graph.erase_node(calls(gm, aten.copy_.default)[0])

    finding = only_finding(Average(rate), X, drop_write)
    assert finding.kind == "mutation" and "`total` is no longer updated" in finding.cause
    assert wb.debug(Average(0.0), X, [drop_write]).findings == []


def test_another_program_is_not_swapped_for_the_old_one():
    def export(seed):
        torch.manual_seed(seed)
        return torch.export.export(nn.Linear(4, 4), (X,))

    other = export(1)
    assert wb.debug(export(0), X, [lambda ep: other]).verdict.kind == "values"


def test_an_object_around_a_graph_is_not_green():
    class Engine:
        def __init__(self, gm):
            self.graph_module = gm

    lowering = wb.debug(torch.sin, X, [lambda gm: Engine(gm)])
    assert lowering[-1].status == "unchecked" and "Engine" in lowering[-1].notes[0]


def test_collectives_under_a_fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def model(x):
        ops = torch.ops._c10d_functional
        return ops.wait_tensor(ops.all_reduce(x, "sum", dist.group.WORLD.group_name))

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        average = editing(
            torch.ops._c10d_functional.all_reduce.default, lambda n: n.update_arg(1, "max")
        )
        lowering = wb.debug(make_fx(model)(X), X, [average])
    finally:
        dist.destroy_process_group()
    assert lowering[-1].status == "unchecked" and "fake process group" in str(lowering)


def test_a_pass_is_told_why_it_got_a_graph():
    def by_name(graph):
        graph.recompile()

    def by_annotation(graph: fx.Graph):
        graph.recompile()

    assert "parameter is named `graph`" in only_finding(torch.sin, X, by_name).cause
    assert "is named" not in only_finding(torch.sin, X, by_annotation).cause
