"""What happened when a graph ran on one device with one set of inputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from workbench._torch import pytree
from workbench.errors import Raised
from workbench.graph.allocations import Allocations, allocations_of
from workbench.graph.inputs import Inputs
from workbench.tensors.comparison import equal
from workbench.tensors.nested import is_jagged
from workbench.tensors.objects import contents_of
from workbench.tensors.storage import Block
from workbench.tensors.values import is_plain, map_tensors, tensors_in

_CONTAINERS = (tuple, list, dict)
_PLAIN_DICTS = ("builtins", "collections", "torch.fx")  # The modules that define them.
Whereabouts = tuple[Hashable, list[int]]  # A value's `identity`, and the ids of its storages.


@dataclass(slots=True)
class NodeRun:
    """One node's part in a run. Later in-place operators leave its tensors as they were here."""

    value: Any = None
    has_value: bool = False
    inputs: dict[str, Any] = field(default_factory=dict)  # As they were at the call.
    error: Raised | None = None
    borrowed: bool = False  # The node gave nothing, and the value is the previous stage's.
    call: Hashable = None  # Equal only for the same operator on the same inputs.
    reusable: bool = False
    computed_by: tuple[Any, ...] = ()  # If reusable: operator, args and kwargs, in whichever stage.
    whereabouts: Whereabouts | None = None  # Of the value, where a later run may reuse it.
    blocks: tuple[Block, ...] = ()  # Storages that the node made or wrote.
    wrote: tuple[str, ...] = ()  # Inputs that it wrote to.
    written: tuple[Any, ...] = ()  # Those inputs afterwards.
    writers: tuple[str, ...] = ()  # In-place nodes whose writes it saw in its inputs.
    drew_from: int | None = None  # The generator state, if it drew random numbers.
    seconds: float = 0.0
    bodies: dict[str, list["Run"]] = field(default_factory=dict)  # A run for each call.
    needs_grad: bool = False  # In a run under autograd.
    gradient: torch.Tensor | None = None  # What backward brought to the value.


class Slot(NamedTuple):
    """Something that a caller sees after a call: an output, an input or an attribute."""

    kind: Literal["output", "input", "attribute"]
    key: int | str


@dataclass(frozen=True, slots=True)
class Result:
    """The value in one slot after a call."""

    label: str
    value: Any
    node: str | None = None  # The node that produced it, or last wrote to it.
    initial: Any = None  # Of an input or attribute, before the call.
    written: bool = False
    needs_grad: bool | None = None  # For an output, whether it has a `grad_fn`. None if not known.


@dataclass(frozen=True)
class BodyCall:
    """What surrounded one call of a body."""

    inputs: Inputs
    random_state: Any
    autocast: tuple[tuple[str, torch.dtype], ...]


@dataclass
class Run:
    """The record of one call. That of eager or of compiled code has results, and no steps."""

    steps: dict[str, NodeRun]
    results: dict[Slot, Result]
    blocked: frozenset[Slot] = frozenset()  # Results that a crash kept from being computed.
    body_call: BodyCall | None = None
    structure: str | None = None  # The containers and keys of the output, where they are known.
    error: Raised | None = None  # Of a call without steps, which then has no results.
    # Where a backward pass followed: what it was sent for each output, and what it gave for each
    # input and attribute.
    cotangents: dict[Slot, torch.Tensor] = field(default_factory=dict)
    gradients: dict[Slot, torch.Tensor] = field(default_factory=dict)
    backward_error: Raised | None = None
    restore: Callable[["Run"], None] | None = field(default=None, repr=False, compare=False)
    outline: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def evict(self, keeps_outline: bool = True) -> None:
        """Drop the values until they are read again. `outline` keeps their forms, without data."""
        steps = self.steps.items() if keeps_outline else ()
        self.outline = {name: map_tensors(_without_data, step.value) for name, step in steps}
        _ = self.crashes, self.has_jagged  # Fill the caches, while the steps are there.
        if keeps_outline:
            _ = self.allocations
        for name in ("steps", "results", "outputs"):
            vars(self).pop(name, None)

    @property
    def is_evicted(self) -> bool:
        return "steps" not in vars(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in ("steps", "results") or self.restore is None:
                raise AttributeError(name)
            self.restore(self)
            return vars(self)[name]

    @cached_property
    def crashes(self) -> list[str]:
        return [name for name, step in self.steps.items() if step.error is not None]

    @property
    def raised(self) -> Raised | None:
        """The first exception of the call."""
        return self.steps[self.crashes[0]].error if self.crashes else self.error

    @property
    def output_count(self) -> int:
        return len(self.outputs) + len(self.blocked)

    @cached_property
    def outputs(self) -> dict[Slot, Result]:
        return {slot: result for slot, result in self.results.items() if slot.kind == "output"}

    @cached_property
    def allocations(self) -> Allocations:
        return allocations_of(self.steps)

    @cached_property
    def has_jagged(self) -> bool:
        return any(is_jagged(t) for step in self.steps.values() for t in tensors_in(step.value))

    def with_outputs_flattened(self) -> "Run":
        """Give each leaf a slot of its own where one node returns several, as a plain call does."""
        if self.blocked:
            return self
        if not any(isinstance(result.value, _CONTAINERS) for result in self.outputs.values()):
            return replace(self, results=_with_objects_opened(self.results))
        flat = [
            replace(result, value=leaf)
            for result in self.outputs.values()
            for leaf in pytree.tree_leaves(result.value)
        ]
        return Run(self.steps, _with_objects_opened(_with_outputs(self.results, flat)))

    def body_runs(self, path: str) -> list["Run"]:
        return [run for step in self.steps.values() for run in step.bodies.get(path, ())]

    def find(self, full_name: str) -> NodeRun | None:
        """A node's step. In a body that ran several times, the first that failed or the first."""
        if full_name in self.steps:
            return self.steps[full_name]
        found = [
            run.find(full_name[len(path) + 1 :])
            for step in self.steps.values()
            for path, runs in step.bodies.items()
            if full_name.startswith(f"{path}.")
            for run in runs
        ]
        steps = [step for step in found if step is not None]
        return next((step for step in steps if step.error), steps[0] if steps else None)


def _with_outputs(results: dict[Slot, Result], outputs: list[Result]) -> dict[Slot, Result]:
    state = {slot: result for slot, result in results.items() if slot.kind != "output"}
    return {Slot("output", i): result for i, result in enumerate(outputs)} | state


def _with_objects_opened(results: dict[Slot, Result]) -> dict[Slot, Result]:
    """Give a slot to each value in an output that is no pytree, such as a dataclass."""
    outputs = [result for slot, result in results.items() if slot.kind == "output"]
    if not any(contents_of(result.value) for result in outputs):
        return results
    opened = [
        replace(result, label=result.label + path, value=value)
        for result in outputs
        for path, value in (contents_of(result.value) or {"": result.value}).items()
    ]
    return _with_outputs(results, opened)


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    if not is_plain(tensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def output_labels(output: Any) -> list[str]:
    """A name for each leaf of what a graph returns, as its caller would index it."""
    paths = [pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(output)[0]]
    return [f"output{path}" if path else "the output" for path in paths]


def structure_of(output: Any) -> str:
    """The containers and keys around an output's values. A list counts as a tuple, as in FX."""
    children = pytree.tree_flatten_with_path(output, lambda item: item is not output)[0]
    if [path for path, _ in children] == [()]:
        return "_"
    if isinstance(output, (tuple, list)) and not hasattr(output, "_fields"):
        inside = ", ".join(structure_of(item) for _, item in children)
        return f"({inside},)" if len(output) == 1 else f"({inside})"
    keys = (pytree.keystr(path).strip("[].") for path, _ in children)
    items = [f"{key}: {structure_of(item)}" for key, (_, item) in zip(keys, children, strict=True)]
    if isinstance(output, dict):
        is_plain_dict = type(output).__module__.startswith(_PLAIN_DICTS)
        return f"{'' if is_plain_dict else type(output).__name__}{{{', '.join(sorted(items))}}}"
    return f"{type(output).__name__}({', '.join(items)})"


def plain_run(
    output: Any,
    inputs: Inputs,
    final_inputs: Sequence[Any],
    state: Mapping[str, Any],
    final_state: Mapping[str, Any],
) -> Run:
    """The record of an ordinary call, in which anything may have been written to."""
    flat = zip(output_labels(output), pytree.tree_leaves(output), strict=True)
    results = {Slot("output", i): Result(label, value) for i, (label, value) in enumerate(flat)}
    for index, name in enumerate(inputs.names):
        before, after = inputs.values[index], final_inputs[index]
        results[Slot("input", index)] = Result(f"input `{name}`", after, None, before, True)
    for path, after in final_state.items():
        before = state.get(path, after)
        results[Slot("attribute", path)] = Result(f"`{path}`", after, None, before, path in state)
    return Run({}, _with_objects_opened(results), structure=structure_of(output))


def opaque_run(outputs: Sequence[Any], state: Mapping[Slot, Any] | None = None) -> Run:
    """The record of a call of compiled code: flat outputs, and the state that can be seen of it."""
    values = {Slot("output", i): value for i, value in enumerate(outputs)} | dict(state or {})
    return Run({}, _with_objects_opened({slot: Result("", v) for slot, v in values.items()}))


def same_results(a: Run, b: Run) -> bool:
    shared = a.results.keys() & b.results.keys()
    return all(equal(a.results[slot].value, b.results[slot].value) for slot in shared)
