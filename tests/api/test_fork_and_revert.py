import json

import pytest
import torch

import workbench as wb
from tests.investigate.subjects import X, debug, merge
from tests.rewrites import aten, remove_clones, retarget
from workbench.views.model.queries import Queries


def idle(gm):
    pass


def test_a_fork_runs_nothing_and_each_goes_its_own_way():
    calls = []
    lowering = debug(merge, X, lambda gm: calls.append(1), remove_clones, idle).disable("idle")
    lowering.load(idle)
    before, fork = repr(lowering), lowering.fork()
    assert (repr(fork), calls) == (before, [1])
    assert (fork.pending, fork.disabled) == (["idle#2"], ["idle"])

    assert fork.skip("remove_clones").resume().verdict is None
    assert repr(lowering) == before
    assert lowering["remove_clones"].status == "failed"


def test_a_pass_in_a_fork_does_not_edit_the_graph_of_the_original():
    lowering = debug(merge, X, idle)
    assert lowering.fork().apply(remove_clones).status == "failed"
    assert lowering.apply(idle).status == "unchanged"


def test_a_patched_pass_is_marked_everywhere_and_can_be_reverted():
    lowering = debug(merge, X, remove_clones)
    before = repr(lowering)
    fix = lowering.fixes()[0]
    stage = lowering.use(fix)["remove_clones"]
    assert stage.patched == lowering.summary.patched[1] == "use reshape at `view`"
    assert json.loads(json.dumps(lowering.to_dict()))["stages"][1]["patched"] == stage.patched
    assert "with `remove_clones` patched" in repr(lowering).splitlines()[-1]
    assert "exact, patched" in repr(stage)
    assert ">patched<" in lowering._repr_html_()
    assert debug(merge, X, *fix.passes)[1].patched == stage.patched

    source = Queries(lowering._snapshot()).source(1)
    assert "".join(words for _, words in source["tokens"]).startswith("def remove_clones(")
    assert any(line.startswith("+ view = aten.reshape") for line in source["patch"]["code"])

    assert repr(lowering.revert()) == before
    assert lowering["remove_clones"].patched is None
    for arguments in ((), ("remove_clones",)):
        with pytest.raises(wb.WorkbenchError, match="patched"):
            lowering.revert(*arguments)


def test_a_patched_pass_that_is_off_stays_off_when_it_is_reverted():
    lowering = debug(merge, X, remove_clones)
    lowering.use(lowering.fixes()[0]).disable("remove_clones").revert("remove_clones")
    assert lowering.disabled == ["remove_clones"]
    assert lowering.enable("remove_clones").verdict.kind == "crash"


def test_a_skip_switches_the_pass_off_each_time_it_runs():
    lowering = debug(merge, X, remove_clones, idle, remove_clones)
    assert lowering.use(lowering.fixes()[-1]).verdict is None
    assert lowering.disabled == ["remove_clones", "remove_clones#2"]
    assert lowering.enable("remove_clones").verdict.stage == "remove_clones"


def test_the_selection_goes_with_each_step_and_keeps_its_node():
    lowering = debug(merge, X).load([idle, remove_clones, idle])
    lowering.select("trace", "tanh")
    lowering.step()
    assert lowering.selection == ("idle", "tanh")
    lowering.step()
    assert lowering.selection == ("remove_clones", "view")
    lowering.step()
    assert lowering.selection == ("idle#2", "view")
    assert lowering.undo().selection == ("remove_clones", "view")


def test_on_refuses_the_probe_of_another_lowering_and_keeps_the_settings():
    def sees(gm, settings):
        seen.append(settings)

    seen, to_relu = [], retarget(aten.abs.default, aten.relu.default)
    mine, other = (debug(torch.abs, X.abs(), to_relu, probe=1, settings=7) for _ in range(2))
    with pytest.raises(wb.WorkbenchError, match="another lowering"):
        mine.on(other.verdict.probe)
    mine.fork().on(mine.verdict.probe).apply(sees)
    assert seen == [7]
