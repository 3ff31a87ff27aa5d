"""The course, and a teacher's own puzzle."""

import pytest
import torch

import workbench as wb
from workbench.puzzles import COURSE, Job, Puzzle, arguments, calls, emit, replace

aten = torch.ops.aten


@pytest.mark.parametrize("name", COURSE)
def test_each_solution_solves_its_puzzle_and_doing_nothing_does_not(name):
    puzzle = COURSE[name]
    grade = puzzle.grade(puzzle.solution, trials=80)
    assert grade, grade
    assert "the job is not done" in repr(puzzle.grade(lambda gm: None))
    assert puzzle.hints


def test_the_obvious_pass_gets_the_smallest_graph_that_breaks_it():
    def obvious(gm):
        for node in calls(gm, aten.sub.Tensor):
            if isinstance(node.args[1], (int, float)):
                replace(node, emit(node, aten.add.Tensor, node.args[0], -node.args[1]))

    grade = COURSE["sub_to_add"].grade(obvious)
    assert not grade
    assert grade.counterexample.op_count == 1
    assert "alpha=" in repr(grade)


def test_a_pass_that_knows_only_the_example_dodges_the_job():
    def dodges(gm):
        for node in calls(gm, aten.pow.Tensor_Scalar):
            if node.meta["val"].shape == (3, 4):
                replace(node, emit(node, aten.mul.Tensor, node.args[0], node.args[0]))

    assert "the job is not done" in repr(COURSE["square"].grade(dodges))


def test_a_teacher_defines_a_puzzle(capsys):
    job = Job(lambda x: x.neg().neg().sin(), torch.sin, (2, 3))
    puzzle = Puzzle("Cancel two negations.", [job], ["Who reads the result?"])

    def obvious(gm):
        for node in calls(gm, aten.neg.default):
            if (inner := arguments(node)["self"]).target is aten.neg.default:
                replace(node, inner.args[0])

    assert puzzle.grade(obvious).counterexample.finding.kind in ("aliasing", "layout")
    puzzle.hint()
    assert "Who reads" in capsys.readouterr().out
    with pytest.raises(wb.WorkbenchError, match="do not agree"):
        Puzzle("Wrong.", [Job(torch.sin, torch.cos, (2,))]).grade(obvious)
