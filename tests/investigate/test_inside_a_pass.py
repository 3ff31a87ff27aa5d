"""The line of a pass that made an edit, and the test that turned a node down."""

import linecache
import sys

import pytest
import torch
from torch._inductor import pattern_matcher as inductor
from torch.fx import Transformer, replace_pattern
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.subgraph_rewriter import replace_pattern_with_filters

import workbench as wb
from workbench import examples
from workbench import passes as library

aten = torch.ops.aten


def text_at(source):
    path, _, number = source.rpartition(":")
    return linecache.getline(path, int(number)).strip()


def calls(gm, op):
    return gm.graph.find_nodes(op="call_function", target=op)


def swap(old, new):
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def model(x, y):
    h = torch.add(x.t().contiguous(), y, alpha=2).relu()
    return h.view(-1), x.t().contiguous().view(-1).softmax(0)


def debug(pass_, function=model, **options):
    torch.manual_seed(0)
    return wb.debug(function, (torch.randn(3, 3), torch.randn(3, 3)), [pass_], **options)


def drops_alpha(gm):
    for node in calls(gm, aten._softmax.default):
        node.update_arg(1, -1)
    for node in calls(gm, aten.add.Tensor):
        node.kwargs = {}  # guilty


def makes_a_wrong_node(gm):
    for node in calls(gm, aten.relu.default):
        with gm.graph.inserting_before(node):
            new = gm.graph.call_function(aten.abs.default, node.args)  # guilty
        swap(node, new)


def bypasses_clones(gm):
    for node in calls(gm, aten.clone.default):
        node.replace_all_uses_with(node.args[0])  # guilty
    gm.graph.eliminate_dead_code()


def uses_a_plain_helper(gm):
    for node in calls(gm, aten.clone.default):
        swap(node, node.args[0])  # guilty


def rewrite_one(node):
    if node.target is aten.relu.default:
        node.target = aten.abs.default  # guilty


def decides_in_a_helper(gm):
    for node in gm.graph.nodes:
        rewrite_one(node)


def retraces_afterwards(gm):
    for node in calls(gm, aten.relu.default):
        node.target = aten.abs.default  # guilty
    gm.recompile()
    return make_fx(gm)(torch.randn(3, 3), torch.randn(3, 3))


class Absolute(Transformer):
    def call_function(self, target, args, kwargs):
        if target is aten.relu.default:
            return super().call_function(aten.abs.default, args, kwargs)  # guilty
        return super().call_function(target, args, kwargs)


def transforms(gm):
    return Absolute(gm).transform()


def raises(gm):
    for node in calls(gm, aten.relu.default):
        node.meta["absent"]  # guilty


def replaces_a_pattern(gm):
    replace_pattern(gm, lambda x: aten.relu.default(x), lambda x: aten.abs.default(x))  # guilty


@pytest.mark.parametrize(
    "pass_",
    [
        *(drops_alpha, makes_a_wrong_node, bypasses_clones, uses_a_plain_helper),
        *(decides_in_a_helper, retraces_afterwards, transforms, raises, replaces_a_pattern),
    ],
)
def test_a_finding_names_the_line_of_the_faulty_edit(pass_):
    verdict = debug(pass_).verdict
    assert text_at(verdict.pass_source).endswith("# guilty")
    assert text_at(verdict.pass_source) in str(verdict)


def test_the_line_is_found_inside_a_branch_and_survives_saving(tmp_path):
    def in_bodies(gm):
        for body in (module for module in gm.modules() if hasattr(module, "graph")):
            for node in calls(body, aten.sin.default):
                node.target = aten.cos.default  # guilty

    def branching(x, y):
        return torch.cond(x.abs().sum() > 0, lambda a: a.sin(), lambda a: a.exp(), (y,))

    lowering = debug(in_bodies, branching)
    assert text_at(lowering.verdict.pass_source).endswith("# guilty")
    loaded = wb.load(lowering.save(tmp_path / "bug.wb"))
    assert loaded.verdict.pass_source == lowering.to_dict()["verdict"]["pass_source"]


def test_an_edit_that_was_not_seen_gets_no_line():
    def scales_a_weight(gm):
        for node in calls(gm, aten.permute.default):
            node.target, node.args = aten.t.default, node.args[:1]
        gm.bias.data.add_(1)

    verdict = wb.debug(torch.nn.Linear(3, 3), torch.randn(2, 3), [scales_a_weight]).verdict
    assert (verdict.kind, verdict.pass_source) == ("values", None)


def test_the_main_job_calls_a_pass_once_untraced_and_leaves_fx_as_it_was():
    tracers, code = [], torch.fx.Node.__setattr__.__code__

    def counted(gm):
        tracers.append(sys.gettrace())
        drops_alpha(gm)

    assert "guilty" in str(debug(counted))
    assert tracers == [sys.gettrace()]
    assert torch.fx.Node.__setattr__.__code__ is code


def test_rewrites_are_listed_with_their_order_and_lines():
    def backwards(gm):
        for node in reversed(calls(gm, aten.view.default)):
            node.target = aten.reshape.default

    [edit] = debug(backwards)._controller().ask("edits", {"stage": 2})["edits"]
    assert [site["order"] for site in edit["sites"]] == [1, 0]
    assert edit["sites"][0]["lines"][0]["code"] == "node.target = aten.reshape.default"


def shared(x, y):
    product = x @ y
    return product.relu(), product + 1, (y @ x).sigmoid()


def has_one_reader(node):
    return node.op == "call_function" and len(node.users) == 1


def with_guards(gm):
    for node in gm.graph.nodes:
        if node.target is not aten.relu.default:
            continue
        source = node.args[0]
        if source.target is aten.mm.default and len(source.users) == 1:
            node.target = aten.abs.default


def with_a_helper(gm):
    for node in calls(gm, aten.relu.default):
        if not has_one_reader(node.args[0]):
            continue
        node.target = aten.abs.default


def with_other_cases(gm):
    for node in gm.graph.nodes:
        if node.target == aten.relu.default and len(node.args[0].users) == 1:
            node.target = aten.abs.default
        elif node.target == aten.tanh.default:
            node.target = aten.sin.default


def with_a_comprehension(gm):
    for node in [n for n in calls(gm, aten.relu.default) if len(n.args[0].users) == 1]:
        node.target = aten.abs.default


@pytest.mark.parametrize(
    "pass_", [with_guards, with_a_helper, with_other_cases, with_a_comprehension]
)
def test_why_not_gives_the_test_and_its_values(pass_):
    why = debug(pass_, shared)[-1].why_not("relu")
    assert "users) == 1" in text_at(why.source)
    assert "users) == 1` is false" in why.cause
    assert list(why.values.values()) == ["2"]


def test_why_not_of_a_neighbour_and_of_other_operators():
    stage = debug(with_guards, shared)[-1]
    assert "at `relu`, `len(source.users) == 1` is false" in stage.why_not("mm").cause
    other = stage.why_not("sigmoid")
    assert other.values == {"node.target": "aten.sigmoid.default"}
    assert text_at(other.source) == "if node.target is not aten.relu.default:"
    unseen = debug(with_a_helper, shared)[-1].why_not("sigmoid")
    assert "asks the graph for aten.relu.default" in unseen.cause


def test_why_not_of_a_node_that_was_not_left_alone():
    lowering = debug(drops_alpha)
    assert text_at(lowering[-1].why_not("add").source).endswith("# guilty")
    with pytest.raises(wb.WorkbenchError, match="did you mean `relu`"):
        lowering[-1].why_not("relux")
    with pytest.raises(wb.WorkbenchError, match="removed `clone`"):
        debug(uses_a_plain_helper)[-1].why_not("clone")
    for stage in lowering.stages[:2]:
        with pytest.raises(wb.WorkbenchError, match="not a pass"):
            stage.why_not("add")


def product_then_relu(a, b):
    return aten.relu.default(aten.mm.default(a, b))


def test_why_not_of_replace_pattern():
    def fuse(gm):
        replace_pattern(gm, product_then_relu, product_then_relu)

    stage = debug(fuse, shared)[-1]
    assert "`mm` is also read by `add`" in stage.why_not("relu").cause
    assert "replace_pattern(" in text_at(stage.why_not("relu").source)
    assert "goes on to aten.relu.default, and the graph to `sigmoid`" in stage.why_not("mm_1").cause
    why = debug(fuse, lambda x, y: (x * y).relu())[-1].why_not("relu")
    assert "`mul` (aten.mul.Tensor) is not aten.mm.default" in why.cause


def test_why_not_of_a_literal_and_of_a_filter():
    def doubling(gm):
        replace_pattern(gm, lambda x: aten.mul.Tensor(x, 2), lambda x: aten.add.Tensor(x, x))

    why = debug(doubling, lambda x, y: x * 3 + y)[-1].why_not("mul")
    assert "`mul` has 3 where it has 2" in why.cause

    def is_large(match, *_):
        return match.returning_nodes[0].meta["val"].numel() > 100

    def filtered(gm):
        replace_pattern_with_filters(gm, product_then_relu, product_then_relu, [is_large])

    why = debug(filtered, lambda x, y: (x @ y).relu())[-1].why_not("relu")
    assert "> 100` is false" in why.cause
    assert list(why.values.values()) == ["9"]


def test_why_not_of_inductors_patterns():
    patterns = inductor.PatternMatcherPass()
    product = inductor.CallFunction(aten.mm.default, inductor.Arg(), inductor.Arg())

    def is_half(match):
        return match.output_node().meta["val"].dtype == torch.float16

    @inductor.register_graph_pattern(
        inductor.CallFunction(aten.relu.default, product), pass_dict=patterns, extra_check=is_half
    )
    def fuse_relu(match, a, b):
        match.output_node().target = aten.abs.default

    why = debug(patterns.apply, shared)[-1].why_not("relu")
    assert "`fuse_relu`" in why.cause
    assert "`mm` is read by `relu` (aten.relu.default), `add` (aten.add.Tensor)" in why.cause
    why = debug(patterns.apply, lambda x, y: (x @ y).relu())[-1].why_not("relu")
    assert "torch.float16" in text_at(why.source)
    assert "torch.float32" in why.cause


def test_a_pass_that_edits_other_nodes_on_its_second_call_is_not_explained():
    turns = iter(range(9))

    def wanders(gm):
        calls(gm, aten.mm.default)[next(turns) % 2].target = aten.matmul.default

    with pytest.raises(wb.WorkbenchError, match="something else when it is called again"):
        debug(wanders, shared)[-1].why_not("relu")


def test_a_pass_without_source_is_not_explained():
    scope = {}
    exec("def blind(gm):\n for n in gm.graph.nodes:\n  if n.name == '': n.args = ()", scope)
    with pytest.raises(wb.WorkbenchError, match="cannot be read"):
        debug(scope["blind"], shared)[-1].why_not("relu")


def test_why_not_leaves_the_lowering_alone_and_works_in_a_child():
    lowering = wb.debug(*examples.tiny_transformer(), [library.compose_chunk], isolate=True)
    before = repr(lowering)
    assert lowering[-1].why_not("view_9").cause
    assert repr(lowering) == before


def test_a_pass_that_keeps_state_is_not_explained():
    seen = []

    def once(gm):
        if not seen:
            seen.append(drops_alpha(gm))

    with pytest.raises(wb.WorkbenchError, match="something else when it is called again"):
        debug(once)[-1].why_not("relu")


@pytest.mark.slow
def test_a_custom_pass_inside_torch_compile_has_lines_and_reasons():
    def custom(graph):
        for node in graph.nodes:
            if node.target is aten.relu.default and len(node.args[0].users) == 1:
                node.target = aten.abs.default  # guilty

    def function(x):
        shifted = x + 1
        return shifted.relu() * shifted + x.sin().relu()

    with torch._inductor.config.patch(post_grad_custom_post_pass=custom), wb.watch() as recording:
        torch.compile(function)(torch.randn(4, 4))
    assert text_at(recording.verdict.pass_source).endswith("# guilty")
    assert "users) == 1` is false" in recording[0][recording.verdict.stage].why_not("relu").cause
