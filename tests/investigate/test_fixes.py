import pytest
import torch
from torch.export import ExportedProgram
from torch.fx import Graph

import workbench as wb
from tests import models
from tests.investigate.subjects import X, debug, merge
from tests.rewrites import aten, editing, remove_clones, retarget
from workbench import examples


def descriptions(lowering):
    return [fix.description for fix in lowering.fixes()]


def test_the_smallest_comes_first_and_each_is_a_pipeline_that_plain_torch_can_run():
    model, args = examples.tiny_transformer(2)
    program = torch.export.export(model, args).run_decompositions()
    lowering = wb.debug(program, args, examples.PIPELINE)
    before = repr(lowering)
    fixes = lowering.fixes()
    assert repr(lowering) == before
    assert fixes[0].description == "use reshape at `view_9` and `view_25`"
    assert "+ view_9 = aten.reshape.default" in fixes[0].diff.code
    assert "restore the removed `clone` and `clone_1`" in [fix.description for fix in fixes]
    assert fixes[-1].passes == [examples.split_addmm, examples.fold_views]
    for fix in fixes:
        gm = program.module()
        for step in fix.passes:
            step(gm)
        gm.recompile()
        torch.testing.assert_close(gm(*args), model(*args))


def test_a_candidate_that_does_not_hold_is_not_offered():
    resize = editing(aten.view.default, lambda n: n.update_arg(1, [5]), "resize")
    fixes = debug(merge, X, resize).fixes()
    assert [fix.description for fix in fixes] == ["restore `size=[-1]` at `view`", "skip `resize`"]
    assert fixes.rejected == [("use reshape at `view`", "the finding stays")]


def test_only_the_faulty_site_is_undone():
    to_abs = retarget(aten.relu.default, aten.abs.default)
    lowering = debug(lambda x: x.exp().relu() + x.relu(), X, to_abs)
    lowering.use(lowering.fixes()[0])
    assert list(lowering[-1].nodes.op[["relu", "relu_1"]]) == [
        "aten.abs.default",
        "aten.relu.default",
    ]


def test_a_fix_must_hold_on_the_probes_too():
    to_abs = retarget(aten.relu.default, aten.abs.default)

    def model(x):
        return x.relu() + (x - 9).relu()

    assert descriptions(debug(model, X.abs(), to_abs))[0] == "undo the rewrite at `relu_1` only"
    fixes = debug(model, X.abs(), to_abs, probe=1).fixes()
    assert fixes[0].description == "undo the rewrite at `relu` and `relu_1` only"
    assert ("undo the rewrite at `relu_1` only", "the finding stays") in fixes.rejected


def test_a_pass_that_came_too_early_is_moved():
    lowering = debug(
        merge, X, remove_clones, retarget(aten.view.default, aten.reshape.default, "mend")
    )
    [move] = [fix for fix in lowering.fixes() if fix.scope == "move"]
    assert lowering.use(move).pipeline == ["mend", "remove_clones"]
    assert lowering.findings == []


def test_a_pass_that_runs_twice():
    lowering = debug(merge, X, remove_clones, remove_clones)
    assert "skip `remove_clones`, each time it runs" in descriptions(lowering)


def test_other_conventions_are_kept():
    def on_graph(graph: Graph):
        graph.find_nodes(op="call_function", target=aten.tanh.default)[0].target = aten.sin.default

    def on_program(program: ExportedProgram):
        on_graph(program.graph)

    model, args = models.mlp()
    for step in (on_graph, on_program):
        fix = debug(model, args, step).fixes()[0]
        assert fix.description == "undo the rewrite at `tanh` only"
        assert debug(model, args, *fix.passes).findings == []


def test_a_changed_weight_is_put_back():
    def scale(gm):
        gm.get_parameter("2.weight").data.mul_(2)

    assert descriptions(debug(*models.mlp(), scale))[0] == "restore the contents of `_2_weight`"


def test_an_error_of_another_pass_is_said_to_remain():
    wrong = retarget(aten.tanh.default, aten.cos.default, "wrong")
    lowering = debug(merge, X, remove_clones, wrong)
    fix = lowering.fixes()[0]
    assert [finding.stage for finding in fix.remaining] == ["wrong"]
    assert "the errors of `wrong` remain" in repr(fix)
    lowering.use(fix)
    with pytest.raises(wb.WorkbenchError, match="another pipeline"):
        lowering.use(fix)
    assert lowering.use(lowering.fixes()[0]).findings == []
    assert repr(lowering.fixes()) == "there is nothing to fix"


def test_a_limit_of_the_check_that_a_crash_hid_is_named_and_rejects_no_fix():
    in_place = retarget(aten.mul.Tensor, aten.mul_.Tensor, "in_place")
    lowering = debug(lambda x: merge(x) * 2.0, X, remove_clones, in_place, gradients=True)
    assert lowering.fixes()[0].proof.endswith("`in_place` could not be fully checked")


def test_using_a_fix_keeps_passes_that_are_off_or_pending():
    def off(gm):
        raise AssertionError

    lowering = debug(merge, X, remove_clones, off).disable("off").load(examples.fold_views)
    skip = lowering.fixes()[-1]
    assert skip.passes == [examples.fold_views]
    lowering.use(skip)
    assert lowering.disabled == ["remove_clones", "off"]
    assert (lowering.pending, len(lowering)) == (["fold_views"], 1)


def test_a_fix_on_another_model_says_what_it_was_made_for():
    fix = debug(merge, X, remove_clones).fixes()[0]
    assert "made for a graph with a node `view`" in debug(torch.sin, X, *fix.passes).verdict.cause


def test_misuse():
    lowering = debug(merge, X, remove_clones)
    foreign = debug(torch.sin, X, retarget(aten.sin.default, aten.cos.default)).verdict
    for call in (lowering.fixes, lowering.reduce):
        for finding in (foreign, "view"):
            with pytest.raises(wb.WorkbenchError, match="not a finding of this lowering"):
                call(finding)
    with pytest.raises(wb.WorkbenchError, match="not a fix"):
        lowering.use(remove_clones)
