"""A puzzle, and its grading: the pass must do the job, and the fuzzer must not break it."""

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench import _torch
from workbench.api.entry import debug
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.fuzzing.entry import fuzz
from workbench.fuzzing.result import FuzzResult
from workbench.investigate.repro.repro import Repro
from workbench.operator_facts import declared_writes

Function = Callable[..., Any]


class Job:
    """A rewrite that a pass must make: the operators of `before` become those of `after`."""

    def __init__(self, before: Function, after: Function, *inputs: Sequence[int] | Tensor) -> None:
        """Each input is a tensor, or the shape of one."""
        self.before, self.after, self._inputs = before, after, inputs

    def _args(self, factor: int) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(factor)
        return tuple(
            each.clone()
            if isinstance(each, Tensor)
            else torch.randn([size * factor for size in each], generator=generator)
            for each in self._inputs
        )

    @cached_property
    def example(self) -> tuple[Function, tuple[Tensor, ...]]:
        args = self._args(1)
        try:
            torch.testing.assert_close(self.after(*args), self.before(*args), rtol=1e-4, atol=1e-4)
        except Exception as error:
            raise_if_ours(error)
            raise WorkbenchError(
                f"a job's `before` and `after` do not agree on its inputs: {summarize(error)}",
                "give Job(before, after, *shapes), with two functions that compute the same",
            ) from error
        return self.before, args

    def shortfall(self, pass_: Any) -> str | Repro | None:
        """What the pass leaves undone, or the graph that it breaks.

        The job stands twice in one graph, at two sizes, so knowing the example does not help.
        """
        first = second = self.example[1]
        try:
            self.before(*self._args(2)), self.after(*self._args(2))
            second = self._args(2)
        except Exception as error:  # The functions may name sizes.
            raise_if_ours(error)
        args = (*first, *(tensor.clone() for tensor in second))

        def twice(function: Function) -> Function:
            return lambda *x: (function(*x[: len(first)]), function(*x[len(first) :]))

        options: dict[str, Any] = {"decompose": False, "device": "cpu", "progress": False}
        lowering = debug(twice(self.before), args, [pass_], **options)
        if lowering.verdict:
            return lowering.reduce()
        if lowering[-1].status in ("unchecked", "not run"):
            return f"the result of the pass cannot be checked\n{lowering}"
        given, got = (_operators(stage.graph_module) for stage in (lowering[0], lowering[-1]))
        wanted = _operators(debug(twice(self.after), args, **options)[-1].graph_module)
        if not got - wanted:
            return None
        rows = {"given": given, "wanted": wanted, "got": got}
        lines = (f"  {name:6} {_listed(counts)}" for name, counts in rows.items())
        return "\n".join(["nothing is broken, but the job is not done", *lines])


def _operators(gm: GraphModule) -> Counter[str]:
    """Of the live nodes. Overloads count as one, and so do all views."""
    live, found = set(), Counter[str]()
    for node in reversed(gm.graph.nodes):
        if node.op == "output" or node in live:
            live.update(node.all_input_nodes)
            if node.op.startswith("call_") and node.target is not operator.getitem:
                name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
                found["view" if getattr(node.target, "is_view", False) else name] += 1
    return found


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ×{count}" for name, count in sorted(counts.items())) or "no call"


def plain_graphs(gm: GraphModule) -> None:
    """The promise of every puzzle. The fuzzer skips a graph on which `prepare` raises."""
    for node in gm.graph.nodes:
        value = node.meta.get("val")
        is_dynamic = isinstance(value, Tensor) and any(type(n) is not int for n in value.shape)
        if is_dynamic or node.target is torch.ops.higher_order.cond:
            raise ValueError("puzzles have static sizes and no control flow")
        op = _torch.operator_of(node.target)
        if op is not None and ("as_strided" in str(op) or declared_writes(op)):
            raise ValueError("puzzles have no writes and no as_strided")


@dataclass(frozen=True, repr=False)
class Grade:
    """The answer to one attempt. It is true if that solves the puzzle."""

    counterexample: Repro | None = None  # The smallest graph that the pass breaks.
    shortfall: str = ""
    fuzzed: FuzzResult | None = None

    def __bool__(self) -> bool:
        return not (self.counterexample or self.shortfall)

    def __repr__(self) -> str:
        if self.counterexample:
            broken = self.counterexample
            return f"not yet: the pass breaks this graph\n{broken.code}\n\n{broken.finding}"
        if self.shortfall or not self.fuzzed:
            return f"not yet: {self.shortfall}"
        return f"solved: the job is done, and none of {self.fuzzed.trials:,} graphs breaks the pass"


@dataclass(frozen=True, repr=False)
class Puzzle:
    """A pass to write. Its graphs have static sizes, and no writes, `cond` or `as_strided`."""

    task: str
    jobs: Sequence[Job]
    hints: Sequence[str] = ()
    solution: Function | None = None
    trials: int = 1000
    finite: bool = False  # A promise that no graph holds an infinity or NaN.

    def __post_init__(self) -> None:
        if not (isinstance(self.jobs, Sequence) and {*map(type, self.jobs)} == {Job}):
            raise WorkbenchError(
                "a puzzle needs a list of jobs", "give [Job(before, after, *shapes), ...]"
            )

    def __repr__(self) -> str:
        return self.task

    def grade(self, pass_: Any, *, trials: int | None = None, seed: int = 0) -> Grade:
        """The same pass always gets the same grade."""
        for job in self.jobs:
            if shortfall := job.shortfall(pass_):
                return Grade(shortfall) if isinstance(shortfall, Repro) else Grade(None, shortfall)
        result = fuzz(
            pass_,
            [job.example for job in self.jobs],
            prepare=plain_graphs,
            trials=self.trials if trials is None else trials,
            seed=seed,
            probe=False,  # The metadata tells the truth about strides.
            max_counterexamples=1,
            finite=self.finite,
        )
        if result.counterexamples:
            return Grade(result.counterexamples[0], fuzzed=result)
        return Grade(None, "" if result.outcome == "ok" else result.headline, result)

    def hint(self, count: int = 1) -> None:
        """Print the first hints."""
        for number, hint in enumerate(self.hints[:count], 1):
            print(f"hint {number} of {len(self.hints)}: {hint}")
        if not self.hints:
            print("this puzzle has no hints")

    def show_solution(self) -> None:
        print(inspect.getsource(self.solution) if self.solution else "this puzzle has no solution")
