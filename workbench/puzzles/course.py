"""Twelve puzzles, from `x * 1` to attention. In each, the obvious pass is wrong."""

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from workbench.puzzles import solutions, traps
from workbench.puzzles.puzzle import Job, Puzzle

_MATRIX, _HEADS = (3, 4), (2, 3, 4)

COURSE = {
    "times_one": Puzzle(
        "Drop `x * 1`.",
        [Job(lambda x: (x * 1).sin(), torch.sin, _MATRIX)],
        [
            "A product is new memory. What can a caller do with it? See `escapes`.",
            "`1 == 1.0`, but only one of them keeps integers whole. See `alike`.",
            "A product is dense, and `x` may be a slice. What if a view reads it?",
        ],
        solutions.drop_times_one,
        traps=traps.TIMES_ONE,
    ),
    "sub_to_add": Puzzle(
        "Turn `x - c`, where `c` is a number, into an addition.",
        [Job(lambda x: x - 0.5, lambda x: x + -0.5, _MATRIX)],
        ["Print `arguments(node)`. There are three.", "`alpha` scales the second operand."],
        solutions.sub_to_add,
        traps=traps.SUB_TO_ADD,
    ),
    "square": Puzzle(
        "Turn `x ** 2` into `x * x`.",
        [Job(lambda x: x**2, lambda x: x * x, _MATRIX)],
        ["Try `torch.arange(3) ** 2.0`.", "Compare the dtype of the result with that of `x`."],
        solutions.square_to_mul,
        traps=traps.SQUARE,
    ),
    "div_to_mul": Puzzle(
        "Turn `x / c`, where `c` is a number, into a multiplication.",
        [Job(lambda x: x / 4, lambda x: x * 0.25, _MATRIX)],
        ["`aten.div` has several overloads. Do all of them only divide?", "`x / 0` is legal."],
        solutions.div_to_mul,
        traps=traps.DIV_TO_MUL,
    ),
    "transposes": Puzzle(
        "Remove two transposes that cancel.",
        [
            Job(lambda x: x.transpose(0, 1).transpose(0, 1).sin(), torch.sin, _HEADS),
            Job(lambda x: x.transpose(1, 2).transpose(-1, -2).sin(), torch.sin, _HEADS),
        ],
        [
            "Equal shapes prove nothing where sizes are equal. Compare the dims.",
            "A dim has two names, and a tensor of rank 0 accepts both 0 and -1.",
        ],
        solutions.cancel_transposes,
        traps=traps.TRANSPOSES,
    ),
    "clones": Puzzle(
        "Remove clones that nothing needs.",
        [Job(lambda x: x.sin().clone().cos(), lambda x: x.sin().cos(), _MATRIX)],
        ["A clone may have other strides than its input. Who cares?", "It is also new memory."],
        solutions.drop_clones,
        traps=traps.CLONES,
    ),
    "clamps": Puzzle(
        "Merge two clamps of a float tensor into one.",
        [
            Job(lambda x: x.clamp(-1, 2).clamp(0, 3), lambda x: x.clamp(0, 2), _MATRIX),
            Job(lambda x: x.clamp(min=0).clamp(max=1), lambda x: x.clamp(0, 1), _MATRIX),
        ],
        ["What is `x.clamp(0, 1).clamp(2, 3)`?", "A float bound makes floats of integers."],
        solutions.merge_clamps,
        traps=traps.CLAMPS,
    ),
    "cats": Puzzle(
        "Turn a cat of cats into one cat.",
        [
            Job(
                lambda a, b, c: torch.cat([torch.cat([a, b], 1), c], -1),
                lambda a, b, c: torch.cat([a, b, c], 1),
                *[_MATRIX] * 3,
            )
        ],
        ["Each cat has a dim.", "Each cat also promotes its parts to one dtype."],
        solutions.flatten_cats,
        traps=traps.CATS,
    ),
    "silu": Puzzle(
        "Fuse `x * sigmoid(x)` into `silu(x)`.",
        [
            Job(lambda x: x * x.sigmoid(), silu, _MATRIX),
            Job(lambda x: x.sigmoid() * x, silu, _MATRIX),
        ],
        ["Whose sigmoid is it?", "`sigmoid` takes integers, and `silu` does not."],
        solutions.fuse_silu,
        traps=traps.SILU,
    ),
    "addmm": Puzzle(
        "Fuse `mm(a, b) + bias` into `addmm`.",
        [
            Job(
                lambda a, b, bias: a.mm(b) + bias,
                lambda a, b, bias: torch.addmm(bias, a, b),
                *(_MATRIX, (4, 2), (2,)),
            )
        ],
        [
            "`add` takes a number, an `alpha`, and an operand of another dtype.",
            "`add` may also broadcast the product. `addmm` only broadcasts the bias.",
        ],
        solutions.fuse_addmm,
        traps=traps.ADDMM,
    ),
    "subexpressions": Puzzle(
        "Compute equal calls once.",
        [
            Job(lambda x: x.sin() + x.sin(), lambda x: (y := x.sin()) + y, _MATRIX),
            Job(lambda x: (x + 1) * (x + 1), lambda x: (y := x + 1) * y, _MATRIX),
        ],
        [
            "Two results that are returned must not become one tensor.",
            "In Python, `(x, 1) == (x, 1.0)`.",
            "Some operators give a new result each time. Look at `node.target.tags`.",
        ],
        solutions.share_subexpressions,
        traps=traps.SUBEXPRESSIONS,
    ),
    "attention": Puzzle(
        "Fuse `softmax(q @ k.transpose(-2, -1) * scale, -1) @ v` into one call. "
        "You may assume that no value is infinite or NaN.",
        [
            Job(
                lambda q, k, v: (q @ k.transpose(-2, -1) * 0.5).softmax(-1) @ v,
                lambda q, k, v: scaled_dot_product_attention(q, k, v, scale=0.5),
                *[_HEADS] * 3,
            )
        ],
        [
            "The softmax must be over the keys, and the transpose over the last two dims.",
            "The scale may be a tensor, and the softmax may change the dtype.",
            "`matmul` takes vectors and broadcasts batches. Keep to the plain case.",
        ],
        solutions.fuse_attention,
        traps=traps.ATTENTION,
        finite=True,  # The kernel gives numbers for some rows that plain softmax makes NaN.
    ),
}
