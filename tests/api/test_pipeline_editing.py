import pytest
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.infra.pass_manager import PassManager

import workbench as wb
from tests.views import subjects
from workbench import examples

PASSES = ["decompose", "split_addmm", "remove_clones", "fold_views"]


@pytest.fixture
def broken():
    return wb.debug(*examples.tiny_transformer(2), examples.PIPELINE)


def names(lowering):
    return [stage.name for stage in lowering][1:]


def test_loaded_passes_run_one_at_a_time_and_are_not_called_ok_before():
    lowering = subjects.loaded()
    assert (names(lowering), lowering.pending) == (PASSES[:1], PASSES[1:])
    assert str(lowering).splitlines()[-1].startswith("incomplete")
    assert lowering.step().name == "split_addmm"
    assert lowering.verdict is None
    assert lowering.step().status == "failed"
    assert lowering.undo(keep=True).pending == PASSES[2:]
    assert names(lowering.resume()) == PASSES
    with pytest.raises(wb.WorkbenchError, match="no pass is pending"):
        lowering.step()


def test_a_pass_that_is_off_keeps_its_place_and_is_reported(broken):
    verdict = broken.verdict
    broken.disable("remove_clones")
    assert (broken.verdict, broken.pipeline, broken.disabled) == (None, PASSES, ["remove_clones"])
    assert "remove_clones" not in broken
    assert "switched off, and so not checked: `remove_clones`" in str(broken)
    assert broken.enable("remove_clones").verdict == verdict
    assert names(broken) == PASSES


def test_editing_runs_no_pass_that_was_still_waiting():
    lowering = subjects.loaded()
    lowering.step()
    lowering.disable("split_addmm").disable("remove_clones")
    assert (names(lowering), lowering.pending) == (["decompose"], ["fold_views"])
    assert lowering.step().name == "fold_views"
    assert lowering.enable("remove_clones").verdict.stage == "remove_clones"


@pytest.mark.parametrize(("name", "position"), [("fold_views", 1), ("split_addmm", 3)])
def test_moving_a_pass_equals_debugging_in_that_order(broken, name, position):
    order = [each for each in PASSES if each != name]
    order.insert(position, name)
    afresh = wb.debug(*examples.tiny_transformer(2), [getattr(examples, n) for n in order[1:]])
    assert names(broken.move(name, position)) == order
    assert broken.findings == afresh.findings


def test_switching_a_repeated_pass_off_renames_no_other():
    lowering = wb.debug(*examples.tiny_transformer(1), [subjects.idle] * 2, decompose=False)
    assert names(lowering.disable("idle")) == ["idle#2"]


def test_a_pass_that_is_off_stays_off_in_a_managers_later_rounds():
    def eager(gm):
        return PassResult(gm, True)

    lowering = wb.trace(*examples.tiny_transformer(1), decompose=False)
    lowering.load(PassManager([subjects.idle, eager], steps=2)).disable("idle").resume()
    assert (names(lowering), lowering.disabled) == (["eager", "eager#2"], ["idle", "idle#2"])


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda low: low.disable("remove_clone"), "did you mean `remove_clones`"),
        (lambda low: low.disable("trace"), "not a pass"),
        (lambda low: low.move("fold_views", 4), "from 0 to 3"),
        (lambda low: low.load([]), "no pass to load"),
        (lambda low: low.select("trace", "nothing"), "no node in `trace`"),
        (lambda low: low.to_html(None), "not a path"),
    ],
)
def test_misuse_names_the_remedy_and_changes_nothing(broken, misuse, words):
    stages = broken.stages
    with pytest.raises(wb.WorkbenchError, match=words):
        misuse(broken)
    assert (broken.stages, broken.pipeline) == (stages, PASSES)


def test_the_selection_starts_on_the_verdict_and_never_names_a_stage_that_is_gone(broken):
    assert broken.selection == ("remove_clones", broken.verdict.node)
    broken.select("remove_clones", "bmm")
    assert broken.selection.node == "bmm"
    assert broken.skip("remove_clones").selection == ("fold_views", None)
