"""Compiling one graph, calling the result, and comparing that with an eager run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench._torch import pytree
from workbench.checks.locate.symptoms import Symptom, symptoms_in
from workbench.checks.rounding import beyond_rounding, region_of
from workbench.errors import Raised
from workbench.execution.hazards import Site, guarded
from workbench.execution.region import Float64Reference
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import Program
from workbench.graph.run import Result, Run, Slot
from workbench.graph.subgraph import Subgraph
from workbench.recording.step import CompiledCall
from workbench.results.reasons import Reason
from workbench.tensors import rounding
from workbench.tensors.comparison import Tolerance, equal, gap, is_numeric, same_shape
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors, tensors_in


def compile_and_call(
    compile_function: Callable[..., Any], subgraph: Subgraph, runner: Runner
) -> CompiledCall:
    """The backend gets copies of everything, and may ruin them."""
    bare = Program(subgraph.program.module)
    for _, body in bare.walk():
        body.overrides.clear()  # They stand in for the backend, which gets the nodes themselves.
    module = copy_module(runner.placement.program(bare).module, _lender())
    attributes = named_tensors(module)
    examples, given = (map_tensors(_lender(), list(subgraph.inputs.values)) for _ in range(2))
    compiled = None
    try:
        with runner.scenario.entered():
            call = partial(compile_function, module, examples)
            compiled = _callable(guarded(Site("whole", "compiling"), (), call))
        with runner.scenario.entered():
            outputs = _outputs(compiled, given, runner.device)
    except (Exception, SystemExit) as error:
        return CompiledCall(error=Raised.of(error), compiled=compiled is not None)
    state = {Slot("input", index): value for index, value in enumerate(given)}
    state |= {Slot("attribute", path): tensor for path, tensor in attributes.items()}
    return CompiledCall(
        outputs, state, kernels=getattr(compiled, "__dict__", {}).get("kernels", ())
    )


def call_compiled(compiled: Callable[..., Any], values: Sequence[Any]) -> CompiledCall:
    """One call of a runtime that holds its own state, on copies of these values."""
    device = next((t.device for t in tensors_in(list(values))), torch.device("cpu"))
    try:
        return CompiledCall(_outputs(compiled, map_tensors(_lender(), list(values)), device))
    except Exception as error:
        return CompiledCall(error=Raised.of(error))


def _outputs(
    compiled: Callable[..., Any], given: Sequence[Any], device: torch.device
) -> tuple[Any, ...]:
    returned = guarded(Site("whole", "the compiled graph"), (), partial(compiled, *given))
    return tuple(_own(leaf, device) for leaf in pytree.tree_leaves(returned))


def _lender() -> Callable[[Tensor], Tensor]:
    """A copy of a packed weight crashes its kernel, since the packing depends on the address."""
    copy = Copier()

    def lend(tensor: Tensor) -> Tensor:
        if tensor.is_mkldnn:
            return tensor
        # A copy of what may be offsets is tied to a ragged size, which compilers cannot fake.
        return copy(tensor) if tensor.is_floating_point() else copy(tensor).detach()

    return lend


def _callable(compiled: Any) -> Callable[..., Any]:
    if not callable(compiled):
        raise TypeError(f"the backend returned a {type(compiled).__name__}, not a callable")
    return compiled


def _own(value: Any, device: torch.device) -> Any:
    """A runtime may hand out an array, or a buffer that it will use again."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = torch.from_numpy(np.array(value))
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value


def results_of(called: CompiledCall, reference: Run) -> dict[Slot, Result] | None:
    """A call under the slots of an eager run. None if the outputs are too many or too few."""
    slots = list(reference.outputs)
    if len(called.outputs) != len(slots):
        slots = [slot for slot in slots if reference.results[slot].node is not None]
    if len(called.outputs) != len(slots):
        return None
    results = dict(reference.outputs)
    for slot, value in zip(slots, called.outputs, strict=True):
        is_number = is_numeric(results[slot].value) and not isinstance(results[slot].value, Tensor)
        unwrap = is_number and isinstance(value, Tensor) and value.numel() == 1
        results[slot] = replace(results[slot], value=value.item() if unwrap else value)
    for slot, value in called.state.items():
        old = reference.results.get(slot)
        if old is None or not isinstance(old.value, Tensor):
            continue
        written = not equal(value, old.initial)
        # A backend holds its own weights and buffers, and may do to ours what it likes.
        if (old.written and written) or (slot.kind == "input" and (old.written or written)):
            results[slot] = replace(old, value=value, written=written)
    return results


def differences(
    results: Mapping[Slot, Result],
    program: Program,
    reference: Run,
    runner: Runner,
    tolerance: Tolerance | None,
) -> tuple[list[Symptom], list[Reason]]:
    """Strides and aliasing are not compared: a runtime lays out its own buffers."""
    pairs = {slot: (new, reference.results[slot]) for slot, new in results.items()}
    symptoms = symptoms_in(pairs, tolerance)
    if tolerance:
        return symptoms, []
    placed = runner.placement.program(program)
    return beyond_rounding(symptoms, placed, reference, runner.scenario, is_old=True)


def rounding_note(
    results: Mapping[Slot, Result], program: Program, reference: Run, scenario: Scenario
) -> str | None:
    """For results that passed and are still far from eager's: how far each is from float64."""
    for slot, old in reference.outputs.items():
        new = results[slot].value if slot in results else None
        if not (rounding.can_round(new) and rounding.can_round(old.value)):
            continue
        region = region_of(program, reference, old)
        if region and same_shape(new, old.value) and not rounding.is_near("loose", new, old.value):
            exact = Float64Reference(region, None, region.coarsest_epsilon, scenario).value
            gaps = [gap(value, exact) for value in (old.value, new)]
            eager, compiled = (each.largest if each else 0.0 for each in gaps)
            who = "eager is the less accurate" if eager > compiled else "the graph magnifies it"
            return (
                f"{old.label} differs from eager's by rounding, and {who}: against float64, "
                f"eager is off by {eager:.2g} and the compiled code by {compiled:.2g}"
            )
    return None
