"""Each trap of the course catches a wrong answer: the solution, with one condition taken out."""

import inspect

import pytest

from workbench.puzzles import COURSE, solutions

RETURNED = "escapes(node)", "any(user.op == 'output' for user in node.users)"
SAME_DTYPE = "alike(x, node)", "val(x).dtype == val(node).dtype"


def without(*conditions):
    return tuple(part for condition in conditions for part in (condition, "True"))


# By puzzle and trap, pieces of the solution's text, each followed by what replaces it.
MISTAKES = {
    "times_one": {
        "the product is returned": without("not escapes(node)"),
        "a view of it is returned": RETURNED,
        "it casts": ("alike(x, node)", "val(x).stride() == val(node).stride()"),
        "it makes a slice dense": SAME_DTYPE,
    },
    "sub_to_add": {
        "alpha": (", alpha=alpha", ""),
        "a tensor is subtracted": without("not isinstance(other, Node)"),
    },
    "square": {"another exponent": without("exponent == 2"), "it casts": without("alike(x, node)")},
    "div_to_mul": {
        "it rounds": ("aten.div.Tensor", "aten.div", "arguments(node).values()", "node.args"),
        "zero": without("divisor != 0"),
        "a tensor divides": without("not isinstance(divisor, Node)"),
    },
    "transposes": {
        "other dims of equal size": ("dim % rank", "val(x).size(dim)"),
        "rank 0": ("max(val(x).dim(), 1)", "val(x).dim()"),
    },
    "clones": {
        "the clone is returned": without("not escapes(node)"),
        "a view of it is returned": RETURNED,
        "it makes a slice dense": SAME_DTYPE,
    },
    "clamps": {
        "the ranges do not meet": without("a <= b"),
        "a bound casts": without("alike(x, node)"),
    },
    "cats": {
        "another dim": without('(arguments(part)["dim"] - dim) % rank == 0'),
        "the inner cat rounds": without("val(part).dtype == val(node).dtype"),
    },
    "silu": {
        "another's sigmoid": without("gate.args[0] is x"),
        "integers": without("alike(x, node)"),
        "the sigmoid has another reader": ("break", "gm.graph.erase_node(gate); break"),
    },
    "addmm": {
        "alpha": (", **scale", ""),
        "a number is added": without("isinstance(bias, Node)"),
        "a bias of integers": without("val(bias).dtype == val(node).dtype"),
        "the product is broadcast": without("alike(product, node)"),
        "zero times NaN": without("alpha != 0"),
    },
    "subexpressions": {
        "both are returned": without("not escapes(node)"),
        "1 and 1.0": ("repr(node.args)", "node.args"),
        "random numbers": (" or torch.Tag.nondeterministic_seeded in tags", ""),
    },
    "attention": {
        "a softmax over the queries": without("dim % rank == rank - 1"),
        "a transpose of other dims": without("{d % rank for d in dims} == {rank - 2, rank - 1}"),
        "the values are a vector": (" or {val(k).dim(), val(v).dim()} != {rank}", ""),
        "a tensor scales": without("not isinstance(scale, Node) and 0 < scale <= 1"),
        "the softmax casts": without("dtype is None and val(q).dtype == val(node).dtype"),
    },
}


def wrong_answer(name, trap):
    solution, edits = COURSE[name].solution, MISTAKES[name][trap]
    source, scope = inspect.getsource(solution), dict(vars(solutions))
    for right, wrong in zip(edits[::2], edits[1::2], strict=True):
        assert right in source
        source = source.replace(right, wrong)
    exec(source, scope)
    return scope[solution.__name__]


@pytest.mark.parametrize(
    ("name", "trap"), [(name, trap) for name, puzzle in COURSE.items() for trap in puzzle.traps]
)
def test_each_trap_catches_its_wrong_answer(name, trap):
    assert COURSE[name].traps[trap].counterexample(wrong_answer(name, trap))


def test_traps_are_tried_however_few_graphs_the_fuzzer_gets():
    grade = COURSE["times_one"].grade(wrong_answer("times_one", "it makes a slice dense"), trials=1)
    assert grade.counterexample.finding.kind == "crash"
    assert not grade.counterexample.args[0].is_contiguous()


def test_a_refusal_gives_the_inputs_and_a_changed_dtype():
    grade = COURSE["square"].grade(wrong_answer("square", "it casts"))
    assert f"x = {grade.counterexample.args[0]!r}" in repr(grade)
    assert "was float32, and is now int64" in repr(grade)


def test_a_refusal_shows_the_graph_that_was_missed():
    def one_order(gm):
        if solutions.calls(gm, solutions.aten.mul.Tensor)[0].args[0].op == "placeholder":
            solutions.fuse_silu(gm)

    left = repr(COURSE["silu"].grade(one_order)).partition("# your pass left")[2]
    assert "mul = aten.mul.Tensor(sigmoid, x_0)" in left
    assert "aten.silu" in left.partition("# wanted")[2]
