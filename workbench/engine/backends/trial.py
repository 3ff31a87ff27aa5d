"""Compiling one graph, calling the result, and telling its rounding from wrong."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench._torch import pytree
from workbench.checks.locate.replay import all_rounding, judge_nodes
from workbench.checks.locate.symptoms import Symptom, symptoms_in
from workbench.execution.calls import surroundings
from workbench.execution.float64 import Float64Region
from workbench.execution.hazards import Site, guarded
from workbench.execution.runner import Runner
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import Program
from workbench.graph.run import Result, Run, Slot
from workbench.graph.subgraph import Subgraph
from workbench.tensors import rounding
from workbench.tensors.comparison import Tolerance, equal, is_numeric
from workbench.tensors.storage import Copier
from workbench.tensors.values import identity, map_tensors


@dataclass(frozen=True)
class Outcome:
    """What came of compiling a graph and calling the result once."""

    outputs: tuple[Any, ...] = ()
    state: Mapping[Slot, Any] = field(default_factory=dict)  # Inputs and attributes afterwards.
    error: BaseException | None = None
    compiled: bool = True

    @property
    def failure(self) -> tuple[bool, type] | None:
        """Equal for outcomes that raise in the same way, and None if nothing raised."""
        return None if self.error is None else (self.compiled, type(self.error))


def compile_and_call(
    compile_function: Callable[..., Any], subgraph: Subgraph, runner: Runner
) -> Outcome:
    """The backend gets copies of everything, and may ruin them."""
    bare = Program(subgraph.program.module)
    for _, body in bare.walk():
        body.overrides.clear()  # They stand in for the backend, which gets the nodes themselves.
    module = copy_module(runner.placement.program(bare).module, _lender())
    attributes = named_tensors(module)
    examples, given = (map_tensors(_lender(), list(subgraph.inputs.values)) for _ in range(2))
    compiled = None
    try:
        with surroundings(runner.device, runner.seed, None):
            call = partial(compile_function, module, examples)
            compiled = _callable(guarded(Site("whole", "compiling"), (), call))
        with surroundings(runner.device, runner.seed, None):
            site = Site("whole", "the compiled graph")
            returned = guarded(site, (), partial(compiled, *given))
            outputs = tuple(_own(leaf, runner.device) for leaf in pytree.tree_leaves(returned))
    except (Exception, SystemExit) as error:
        return Outcome(error=error, compiled=compiled is not None)
    state = {Slot("input", index): value for index, value in enumerate(given)}
    return Outcome(outputs, state | {Slot("attribute", p): t for p, t in attributes.items()})


def _lender() -> Callable[[Tensor], Tensor]:
    """A copy of a packed weight crashes its kernel, since the packing depends on the address."""
    copy = Copier()
    return lambda tensor: tensor if tensor.is_mkldnn else copy(tensor)


def _callable(compiled: Any) -> Callable[..., Any]:
    if not callable(compiled):
        raise TypeError(f"the backend returned a {type(compiled).__name__}, not a callable")
    return compiled


def _own(value: Any, device: torch.device) -> Any:
    """A runtime may hand out an array, or a buffer that it will use again."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = torch.from_numpy(np.array(value))
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value


def results_of(outcome: Outcome, reference: Run) -> dict[Slot, Result] | None:
    """An outcome under the slots of an eager run. None if the outputs are too many or too few."""
    slots = list(reference.outputs)
    if len(outcome.outputs) != len(slots):
        slots = [slot for slot in slots if reference.results[slot].node is not None]
    if len(outcome.outputs) != len(slots):
        return None
    results = dict(reference.outputs)
    for slot, value in zip(slots, outcome.outputs, strict=True):
        is_number = is_numeric(results[slot].value) and not isinstance(results[slot].value, Tensor)
        unwrap = is_number and isinstance(value, Tensor) and value.numel() == 1
        results[slot] = replace(results[slot], value=value.item() if unwrap else value)
    for slot, value in outcome.state.items():
        old = reference.results.get(slot)
        if old is None or not isinstance(old.value, Tensor):
            continue
        written = not equal(value, old.initial)
        # A backend holds its own weights and buffers, and may do to ours what it likes.
        if (old.written and written) or (slot.kind == "input" and (old.written or written)):
            results[slot] = replace(old, value=value, written=written)
    return results


def beyond_rounding(
    results: Mapping[Slot, Result], program: Program, reference: Run, tolerance: Tolerance | None
) -> list[Symptom]:
    """Strides and aliasing are not compared: a runtime lays out its own buffers."""
    pairs = {slot: (new, reference.results[slot]) for slot, new in results.items()}
    precise = Float64Region(program, reference.steps, lambda _: False)
    return [
        symptom
        for symptom in symptoms_in(pairs, tolerance)
        if tolerance or not _is_rounding(symptom, reference, precise)
    ]


def _is_rounding(symptom: Symptom, reference: Run, precise: Float64Region) -> bool:
    name, new, old = symptom.old.node, symptom.new.value, symptom.old.value
    if symptom.difference != "values" or name is None or not rounding.can_round(old):
        return False
    if identity(reference.steps[name].value) == identity(old):
        return all_rounding(judge_nodes(new, old, (precise, name), (precise, name)))
    # What is written in parts has no one node to compute again, so take one step's noise.
    epsilon = rounding.epsilon_of(old)
    return rounding.distance(new, old) <= rounding.limits_for(epsilon).accuracy * epsilon / 4
