"""Holding the gradients of compiled code against autograd over its graph."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from workbench._torch import pytree
from workbench.checks import plain
from workbench.checks.compare.comparison import compare
from workbench.checks.compare.pair import Report
from workbench.checks.compare.symptoms import Symptom
from workbench.engine.backends.trial import as_tensor, is_in_own_buffer
from workbench.engine.stage import JudgedStage
from workbench.errors import raise_if_ours, summarize
from workbench.execution.backward import CannotDifferentiate, run_backward
from workbench.execution.hazards import Site, guarded
from workbench.execution.runner import Runner
from workbench.graph.program import Program
from workbench.graph.run import Run, same_results
from workbench.graph.subgraph import whole
from workbench.results.reasons import Reason
from workbench.tensors import rounding
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import leaves, tensors_in

_NOISIER = 8  # How much further from float64 than eager's a right gradient may be.
_SAME_FORMULA = 0.25  # Float64 that is further than this from eager has computed something else.
_KINKS = Reason(
    "blurred",
    "the gradients differ by under 1%, as they would if the forward pass rounded across a kink",
)


def gradient_report(
    graph: JudgedStage,
    compiled: Run | Callable[..., Any],
    runner: Runner,
    tolerance: Tolerance | None,
) -> Report:
    """Compare gradients with the graph's. `compiled` is a real call, or a backend to make one."""
    like = compiled if isinstance(compiled, Run) else None
    try:
        reference = run_backward(graph.program, runner, like=like)
        run = _backward(graph.program, runner, compiled) if callable(compiled) else compiled
    except CannotDifferentiate as error:
        return Report(unchecked=[Reason("gradients", f"backward cannot run: {error}")])
    both, gaps = compare(reference, run, tolerance, aspects=["gradients"]), []
    # A backend may hold its own copy of a weight, so that ours gets no gradient.
    if hidden := [s for s in both.errors if s.slot.kind == "attribute" and not s.new.value.any()]:
        both = both.settled((symptom, "unchecked") for symptom in hidden)
        gaps.append(Reason("gradients", f"{hidden[0].new.label} cannot be seen in compiled code"))
    in_numbers = [symptom for symptom in both.errors if symptom.in_numbers]
    if in_numbers and tolerance is None:
        with contextlib.suppress(CannotDifferentiate):
            exact = run_backward(graph.program, runner, wide=True, like=like).gradients
            rounded = (s for s in in_numbers if _is_rounding(s, exact[s.slot]))
            both = both.settled((symptom, "rounding") for symptom in rounded)
        bound = rounding.GradientBound.of(reference.gradients.values(), rounding.FLOAT32)
        left = [symptom for symptom in both.errors if symptom in in_numbers]
        is_slight = left and not any(bound.is_gross(s.new.value, s.old.value) for s in left)
        if is_slight and not same_results(Run({}, reference.outputs), run):
            both, gaps = both.settled((s, "unchecked") for s in left), [*gaps, _KINKS]
    assert graph.run is not None
    findings = plain.at_producers(both.errors, graph.program, Run({}, graph.run.outputs))
    return Report(findings[:1], gaps, both.record(graph.name))


def _is_rounding(symptom: Symptom, exact: Tensor) -> bool:
    new, old = symptom.new.value, symptom.old.value
    if new.shape != exact.shape:
        return False
    own, eager = (rounding.size_of(each.to(exact.dtype) - exact) for each in (new, old))
    return own <= _NOISIER * eager and (
        eager <= _SAME_FORMULA * rounding.size_of(exact) or own <= eager
    )


def _backward(program: Program, runner: Runner, compile_function: Callable[..., Any]) -> Run:
    def through(module: GraphModule, given: list[Any]) -> list[Any]:
        graph, tensors = whole(Program(module), given).program.module, tensors_in(given)
        examples = [
            t.detach().clone().requires_grad_(t.requires_grad) * 1 if t.requires_grad else t.clone()
            for t in tensors
        ]
        try:
            function = guarded(
                Site("whole", "compiling"), (), partial(compile_function, graph, examples)
            )
            returned = guarded(Site("whole", "the compiled graph"), (), partial(function, *tensors))
        except Exception as error:
            raise_if_ours(error)
            raise CannotDifferentiate(
                f"under autograd, the backend raises {summarize(error, 160)}"
            ) from None
        outputs = [as_tensor(leaf) for leaf in pytree.tree_leaves(returned)]
        if any(map(is_in_own_buffer, outputs)):
            raise CannotDifferentiate("the backend's results lie outside torch")
        made, expected = iter(outputs), leaves(program.nodes[program.output or ""].args)
        return [next(made, None) if isinstance(each, Node) else each for each in expected]

    try:
        return run_backward(program, runner, through=through)
    except CannotDifferentiate as error:
        if error.in_backward is None:
            raise
        return replace(run_backward(program, runner), backward_error=error.in_backward)
