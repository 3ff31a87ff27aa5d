"""Compiling one graph, calling the result, and comparing that with an eager run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench._torch import pytree
from workbench.checks.locate.symptoms import Symptom, symptoms_in
from workbench.checks.rounding import beyond_rounding
from workbench.errors import Raised
from workbench.execution.hazards import Site, guarded
from workbench.execution.runner import Runner
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import Program
from workbench.graph.run import Result, Run, Slot
from workbench.graph.subgraph import Subgraph
from workbench.recording.step import CompiledCall
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance, equal, is_numeric
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors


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
            site = Site("whole", "the compiled graph")
            returned = guarded(site, (), partial(compiled, *given))
            outputs = tuple(_own(leaf, runner.device) for leaf in pytree.tree_leaves(returned))
    except (Exception, SystemExit) as error:
        return CompiledCall(error=Raised.of(error), compiled=compiled is not None)
    state = {Slot("input", index): value for index, value in enumerate(given)}
    return CompiledCall(outputs, state | {Slot("attribute", p): t for p, t in attributes.items()})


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
