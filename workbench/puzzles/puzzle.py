"""A puzzle, and its grading: the pass must do the job, and the fuzzer must not break it."""

import copy
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench import _torch
from workbench.api.entry import debug
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.fuzzing.display import Counterexamples
from workbench.fuzzing.entry import fuzz
from workbench.fuzzing.result import FuzzResult
from workbench.investigate.repro.repro import Repro
from workbench.lineage.changes import show_call
from workbench.operator_facts import declared_writes
from workbench.recording.passes.conventions import Passes
from workbench.results.stage import Outcome
from workbench.tensors.values import dtype_name, show_value

Function = Callable[..., object]

_OPTIONS: dict[str, Any] = {"decompose": False, "device": "cpu", "progress": False}
_BROKEN = "not yet: the pass breaks this graph"


class Job:
    """A rewrite that a pass must make: the operators of `before` become those of `after`."""

    def __init__(self, before: Function, after: Function, *inputs: Sequence[int] | Tensor) -> None:
        """Each input is a tensor, or the shape of one."""
        self.before, self.after, self._inputs = before, after, inputs

    @cached_property
    def example(self) -> tuple[Function, tuple[Tensor, ...]]:
        """The function to rewrite, and inputs for it."""
        args = _tensors(self._inputs, 1)
        try:
            torch.testing.assert_close(self.after(*args), self.before(*args), rtol=1e-4, atol=1e-4)
        except Exception as error:
            raise_if_ours(error)
            raise WorkbenchError(
                f"a job's `before` and `after` do not agree on its inputs: {summarize(error)}",
                "give Job(before, after, *shapes), with two functions that compute the same",
            ) from error
        return self.before, args

    def shortfall(self, pass_: Passes) -> str | Repro | None:
        """What the pass leaves undone, or the graph that it breaks.

        The job stands twice in one graph, at two sizes, so knowing the example does not help.
        """
        first = second = self.example[1]
        try:
            for function in (self.before, self.after):
                function(*_tensors(self._inputs, 2))
            second = _tensors(self._inputs, 2)
        except Exception as error:  # The functions may name sizes.
            raise_if_ours(error)
        args = (*first, *(tensor.clone() for tensor in second))

        def twice(function: Function) -> Function:
            return lambda *x: (function(*x[: len(first)]), function(*x[len(first) :]))

        lowering = debug(twice(self.before), args, [pass_], **_OPTIONS)
        if lowering.verdict:
            return lowering.reduce()
        if lowering[-1].status in ("unchecked", "not run"):
            return f"the result of the pass cannot be checked\n{lowering}"
        got = lowering[-1].graph_module
        wanted = debug(twice(self.after), args, **_OPTIONS)[-1].graph_module
        if not _operators(got) - _operators(wanted):
            return None
        graphs = {"given": lowering[0].graph_module, "your pass left": got, "wanted": wanted}
        listings = (f"# {title}\n{_listing(gm)}" for title, gm in graphs.items())
        inputs = zip(got.graph.find_nodes(op="placeholder"), args, strict=False)
        lines = [f"# {node.name}: {show_value(value)}" for node, value in inputs]
        return "\n".join(["nothing is broken, but the job is not done", *lines, *listings])


class Trap:
    """A graph that breaks a likely wrong answer. Every attempt is tried on it."""

    def __init__(self, function: Function, *inputs: Sequence[int] | Tensor) -> None:
        """Each input is a tensor, whose strides count too, or the shape of one."""
        self.function, self._inputs = function, inputs

    def counterexample(self, pass_: Passes) -> Repro | None:
        """The smallest part of this graph that the pass breaks, if it breaks it."""
        lowering = debug(self.function, _tensors(self._inputs, 1), [pass_], **_OPTIONS)
        return lowering.reduce() if lowering.verdict else None


def _tensors(inputs: Sequence[Sequence[int] | Tensor], factor: int) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(factor)
    return tuple(
        copy.deepcopy(each)  # Unlike `clone`, this keeps the strides of a slice.
        if isinstance(each, Tensor)
        else torch.randn([size * factor for size in each], generator=generator)
        for each in inputs
    )


def _operators(gm: GraphModule) -> Counter[str]:
    """How often live nodes call each operator. Overloads count as one, and so do all views."""
    live, found = set(), Counter[str]()
    for node in reversed(gm.graph.nodes):
        if node.op == "output" or node in live:
            live.update(node.all_input_nodes)
            if node.op.startswith("call_") and node.target is not operator.getitem:
                name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
                found["view" if getattr(node.target, "is_view", False) else name] += 1
    return found


def _listing(gm: GraphModule) -> str:
    return "\n".join(show_call(node) for node in gm.graph.nodes if node.op != "placeholder")


def _evidence(repro: Repro) -> Iterator[str]:
    """The numbers that show the fault, and each result whose dtype has changed."""
    for node, value in zip(
        repro.before.graph.find_nodes(op="placeholder"), repro.args, strict=False
    ):
        yield f"{node.name} = {' '.join(repr(value).split())}"
    *_, before, after = debug(repro, progress=False)._history
    results = after.run.results if after.run and before.run else {}
    for slot, new in results.items():
        old = before.run.results.get(slot) if before.run else None
        dtypes = [r.value.dtype for r in (old, new) if r and isinstance(r.value, Tensor)]
        if len(set(dtypes)) == 2:
            yield f"{new.label} was {dtype_name(dtypes[0])}, and is now {dtype_name(dtypes[1])}"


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
        if broken := self.counterexample:
            return "\n".join(
                [_BROKEN, broken.code, "", *_evidence(broken), "", str(broken.finding)]
            )
        if self.shortfall or not self.fuzzed:
            return f"not yet: {self.shortfall}"
        return f"solved: the job is done, and none of {self.fuzzed.trials:,} graphs breaks the pass"

    def _ipython_display_(self) -> None:
        repros, text = [self.counterexample] if self.counterexample else [], repr(self)
        lines = [_BROKEN, *_evidence(repros[0])] if repros else [text]
        outcome: Outcome = "ok" if self else "error" if repros else "incomplete"
        Counterexamples(repros, outcome, lines, text)._ipython_display_()


@dataclass(frozen=True, repr=False)
class Puzzle:
    """A pass to write. Its graphs have static sizes, and no writes, `cond` or `as_strided`."""

    task: str
    jobs: Sequence[Job]
    hints: Sequence[str] = ()
    solution: Function | None = None
    trials: int = 1000
    finite: bool = False  # A promise that no graph holds an infinity or NaN.
    traps: Mapping[str, Trap] = field(default_factory=dict)  # By what each is about.

    def __post_init__(self) -> None:
        if not (isinstance(self.jobs, Sequence) and {*map(type, self.jobs)} == {Job}):
            raise WorkbenchError(
                "a puzzle needs a list of jobs", "give [Job(before, after, *shapes), ...]"
            )
        if not (isinstance(self.traps, Mapping) and {*map(type, self.traps.values())} <= {Trap}):
            raise WorkbenchError(
                "a puzzle's traps each need a name", 'give {"name": Trap(function, *shapes), ...}'
            )

    def __repr__(self) -> str:
        return self.task

    def grade(self, pass_: Passes, *, trials: int | None = None, seed: int = 0) -> Grade:
        """Try a pass on the jobs, the traps and fuzzed graphs. It always gets the same grade."""
        for job in self.jobs:
            if shortfall := job.shortfall(pass_):
                return Grade(shortfall) if isinstance(shortfall, Repro) else Grade(None, shortfall)
        for trap in self.traps.values():
            if counterexample := trap.counterexample(pass_):
                return Grade(counterexample)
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
        """Print the source of a pass that solves the puzzle."""
        print(inspect.getsource(self.solution) if self.solution else "this puzzle has no solution")
