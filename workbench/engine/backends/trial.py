"""Compiling one graph, calling the result, and comparing that with an eager run."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench._torch import pytree
from workbench.checks.compare.comparison import Comparison, compare
from workbench.checks.compare.rounding import region_of, with_rounding_settled
from workbench.errors import Raised, raise_if_ours
from workbench.execution.hazards import Site, guarded
from workbench.execution.region import Float64Reference
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import Program
from workbench.graph.run import Run, Slot, opaque_run
from workbench.graph.subgraph import Subgraph
from workbench.recording.tracebacks import compiler_error
from workbench.results.reasons import Reason
from workbench.tensors import rounding
from workbench.tensors.comparison import Tolerance, equal, gap, is_numeric, same_shape
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, map_tensors, tensors_in

OF_STORAGE = frozenset({"strides", "aliasing"})


@dataclass
class CompiledCode:
    """What a backend made of one graph, or what it raised."""

    function: Callable[..., Any] | None = None
    error: Raised | None = None
    attributes: dict[str, Tensor] = field(default_factory=dict)  # Those that it was given.
    # Whether a result lay in a runtime's own buffer, which has no strides or aliases of torch's.
    has_own_buffers: bool = False

    @classmethod
    def of(
        cls, compile_function: Callable[..., Any], subgraph: Subgraph, runner: Runner
    ) -> "CompiledCode":
        """Compile a subgraph. The backend gets copies of everything, and may ruin them."""
        module = copy_module(
            runner.placement.program(bare(subgraph.program.module)).module, _lender()
        )
        attributes = named_tensors(module)
        examples = map_tensors(_lender(), list(subgraph.inputs.values))
        with runner.scenario.entered():
            try:
                call = partial(compile_function, module, examples)
                function = guarded(Site("whole", "compiling"), (), call)
            except (Exception, SystemExit) as error:
                raise_if_ours(error)
                return cls(error=compiler_error(error))
        if not callable(function):
            refusal = TypeError(f"the backend returned a {type(function).__name__}, not a callable")
            return cls(error=Raised.of(refusal))
        return cls(function, attributes=attributes)

    def call(self, values: Sequence[Any], device: torch.device | None = None) -> Run:
        """One call, on copies of these values."""
        if self.function is None:
            return Run({}, {}, error=self.error)
        device = device or next((t.device for t in tensors_in(list(values))), torch.device("cpu"))
        given = map_tensors(_lender(), list(values))
        try:
            returned = guarded(
                Site("whole", "the compiled graph"), (), partial(self.function, *given)
            )
        except (Exception, SystemExit) as error:
            raise_if_ours(error)
            return Run({}, {}, error=Raised.of(error))
        outputs = [as_tensor(leaf) for leaf in pytree.tree_leaves(returned)]
        self.has_own_buffers |= any(map(is_in_own_buffer, outputs))
        state = {Slot("input", index): value for index, value in enumerate(given)}
        state |= {Slot("attribute", path): tensor for path, tensor in self.attributes.items()}
        # A runtime may hand out a buffer that it will use again.
        keep = _lender()
        outputs, state = map_tensors(lambda t: keep(t).detach().to(device), (outputs, state))
        return opaque_run(outputs, state)


@contextlib.contextmanager
def stderr_kept() -> Iterator[list[str]]:
    """A list that gets what is written to stderr, native code's too, which is then not shown.

    Narrowing would repeat a compiler's complaints for each subgraph.
    """
    written: list[str] = []
    with tempfile.TemporaryFile("a+", 1, errors="replace") as file:
        shown = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            with contextlib.redirect_stderr(file):  # Bindings may send C++ streams there.
                yield written
        finally:
            os.dup2(shown, 2)
            os.close(shown)
            file.seek(0)
            written.append(file.read())


def bare(module: GraphModule) -> Program:
    """The program without overrides, which only stand in for the backend."""
    program = Program(module)
    for _, body in program.walk():
        body.overrides.clear()
    return program


def _lender() -> Callable[[Tensor], Tensor]:
    """A copier that shares mkldnn weights, whose packing depends on their address."""
    copy = Copier()

    def lend(tensor: Tensor) -> Tensor:
        if tensor.is_mkldnn:
            return tensor
        # A copy of what may be offsets is tied to a ragged size, which compilers cannot fake.
        return copy(tensor) if tensor.is_floating_point() else copy(tensor).detach()

    return lend


def as_tensor(value: Any) -> Any:
    is_array = isinstance(value, (np.ndarray, np.generic))
    return torch.from_numpy(np.array(value)) if is_array else value


def is_in_own_buffer(value: Any) -> bool:
    return isinstance(value, Tensor) and is_plain(value) and not value.untyped_storage().resizable()


def aligned(called: Run, reference: Run) -> Run:
    """A call of compiled code under the slots of its graph's run, if it has as many outputs.

    Outputs that are constants may be left out, and state that cannot be seen counts as right.
    """
    slots, given = list(reference.outputs), list(called.outputs.values())
    if len(given) != len(slots):
        slots = [slot for slot in slots if reference.results[slot].node is not None]
    if called.error or len(given) != len(slots):
        return called
    results = dict(reference.results)
    for slot, result in zip(slots, given, strict=True):
        old, value = results[slot], result.value
        is_number = is_numeric(old.value) and not isinstance(old.value, Tensor)
        unwrap = is_number and isinstance(value, Tensor) and value.numel() == 1
        results[slot] = replace(old, value=value.item() if unwrap else value)
    for slot, old in reference.results.items():
        if slot.kind == "output" or slot not in called.results or not isinstance(old.value, Tensor):
            continue
        value = called.results[slot].value
        written = not equal(value, old.initial)
        # A backend holds its own weights and buffers, and may do to ours what it likes.
        if slot.kind == "input" or written == old.written:
            results[slot] = replace(old, value=value, written=written)
    return Run({}, results)


def unseen_writes(run: Run, reference: Run) -> list[Slot]:
    """The slots that the graph writes to, and that an `aligned` run has taken from the graph's."""
    changed = (
        s for s, r in reference.results.items() if r.written and not equal(r.value, r.initial)
    )
    return [slot for slot in changed if run.results.get(slot) is reference.results[slot]]


def compare_with_graph(
    run: Run,
    program: Program,
    reference: Run,
    runner: Runner,
    tolerance: Tolerance | None,
    waived: Collection[str] = OF_STORAGE,
) -> tuple[Comparison, list[Reason]]:
    """Compare an `aligned` call of compiled code with its graph's run, allowing for rounding."""
    both = compare(reference, run, tolerance, waived)
    return with_rounding_settled(
        both, runner.placement.program(program), reference, runner.scenario
    )


def rounding_note(run: Run, program: Program, reference: Run, scenario: Scenario) -> str | None:
    """How far each side is from float64, for a result that passed but is far from eager's."""
    for slot, old in reference.outputs.items():
        new = run.results[slot].value if slot in run.results else None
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
