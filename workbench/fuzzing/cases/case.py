"""A test case of the fuzzer: a small ATen graph as plain data, cheap to edit and to run."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench import _torch
from workbench.errors import raise_if_ours
from workbench.fuzzing.cases.inputs import Input
from workbench.operator_facts import declared_writes, undeclared_writes
from workbench.tensors.values import is_plain, storage_id

SIZED = ("size", "shape", "sizes", "normalized_shape")  # The arguments that hold sizes.
_MOST_ELEMENTS = 2**17
# Torch's inner kernels leave checks to their callers, and read past a weight that is too short.
_TRUSTING = ("aten._native_", "aten.native_")


class Invalid(Exception):
    """A case that is no valid graph. `node` is the call that fails, if one does."""

    def __init__(self, node: int | None = None) -> None:
        self.node = node


@dataclass(frozen=True)
class Ref:
    """The tensor that a node gives, or one `part` of those that it gives."""

    node: int
    part: int | None = None


class OpCall(NamedTuple):
    """A call of an operator, such as "aten.add.Tensor", with arguments by their schema's names."""

    op: str
    arguments: Mapping[str, Any]

    @property
    def reads(self) -> list[Ref]:
        return [ref for value in self.arguments.values() for ref in refs_in(value)]

    @property
    def writes(self) -> list[Ref]:
        names = declared_writes(operator_named(self.op))
        return [ref for name in names for ref in refs_in(self.arguments.get(name))]

    def but(self, /, **arguments: Any) -> "OpCall":
        return OpCall(self.op, {**self.arguments, **arguments})

    def without(self, name: str) -> "OpCall":
        return OpCall(self.op, {key: v for key, v in self.arguments.items() if key != name})

    def reading(self, change: Callable[[Ref], Any]) -> "OpCall":
        return OpCall(self.op, {name: map_refs(change, v) for name, v in self.arguments.items()})

    def rewired(self, old: Ref, new: Ref) -> "OpCall":
        return self.reading(lambda ref: new if ref == old else ref)

    def resized(self, change: Callable[[Any], Any]) -> "OpCall":
        sizes = {n: v for n, v in self.arguments.items() if n in SIZED and type(v) is list}
        return self.but(**{name: list(map(change, v)) for name, v in sizes.items()})

    def bound(self, value_of: Callable[[Ref], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As export writes a call: by position as far as needed, and then by keyword."""
        given, declared = self.reading(value_of).arguments, parameters(self.op)
        positional = [parameter for parameter in declared if not parameter.kwarg_only]
        while positional and positional[-1].name not in given:
            positional.pop()
        args = tuple(given.get(parameter.name, parameter.default) for parameter in positional)
        return args, {p.name: given[p.name] for p in declared if p.kwarg_only and p.name in given}


class Parameter(NamedTuple):
    """An argument of a schema. `kind` is its type without `Optional`, such as "List[int]"."""

    name: str
    kind: str
    is_nullable: bool
    has_default: bool
    default: Any
    kwarg_only: bool
    length: int | None


@functools.cache
def operator_named(name: str) -> _torch.OpOverload:
    return functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[arg-type]


@functools.cache
def parameters(op: str) -> tuple[Parameter, ...]:
    found = []
    for argument in _torch.schema_of(operator_named(op)).arguments:  # type: ignore[union-attr]
        kind = str(argument.real_type).replace("SymInt", "int")
        is_nullable = kind.startswith("Optional[")
        kind = kind.removeprefix("Optional[")[:-1] if is_nullable else kind
        default = argument.has_default_value(), _torch.default_of(argument)
        form = argument.kwarg_only, argument.N  # type: ignore[union-attr]
        found.append(Parameter(argument.name, kind, is_nullable, *default, *form))
    return tuple(found)


def refs_in(value: Any) -> list[Ref]:
    return [item for item in (value if type(value) is list else [value]) if type(item) is Ref]


def map_refs(change: Callable[[Ref], Any], value: Any) -> Any:
    if type(value) is list:
        return [map_refs(change, item) for item in value]
    return change(value) if type(value) is Ref else value


Values = dict[Ref, Tensor]


@dataclass(frozen=True)
class Case:
    """Inputs and calls in order. It returns each call that nothing reads, and `returned` too."""

    nodes: Mapping[int, Input | OpCall] = field(default_factory=dict)
    returned: tuple[Ref, ...] = ()
    dead: tuple[int, ...] = ()  # Calls that are not returned although nothing reads them.
    dynamic: int | None = None  # The inputs' dims of this size are symbolic.
    in_cond: bool = False

    @property
    def calls(self) -> dict[int, OpCall]:
        return {key: node for key, node in self.nodes.items() if isinstance(node, OpCall)}

    @property
    def inputs(self) -> dict[int, Input]:
        return {key: node for key, node in self.nodes.items() if isinstance(node, Input)}

    @property
    def reads(self) -> list[Ref]:
        return [ref for call in self.calls.values() for ref in call.reads]

    @property
    def next_key(self) -> int:
        return max(self.nodes, default=-1) + 1

    def put(self, nodes: Mapping[int, Input | OpCall], before: int | None = None) -> "Case":
        """With these nodes in place of those of the same key. New ones go `before`, or last."""
        order = list(self.nodes)
        position = len(order) if before is None else order.index(before)
        order[position:position] = [key for key in nodes if key not in self.nodes]
        return replace(self, nodes={key: nodes.get(key) or self.nodes[key] for key in order})

    def pruned(self) -> "Case":
        """Without inputs that nothing reads, and without marks on nodes that are gone."""
        read = {ref.node for ref in self.reads}
        nodes = {k: n for k, n in self.nodes.items() if k in read or isinstance(n, OpCall)}
        returned = tuple(ref for ref in self.returned if ref.node in nodes)
        dead = tuple(key for key in self.dead if key in self.calls and key not in read)
        return replace(self, nodes=nodes, returned=returned, dead=dead)

    def outputs(self, values: Values) -> list[Ref]:
        unseen = {*(ref.node for ref in self.reads), *self.dead, *self.inputs}
        unseen |= {key for key, call in self.calls.items() if call.writes}
        last = {ref.node: ref for ref in reversed(values) if ref.node not in unseen}
        return [*reversed(last.values()), *self.returned]

    def run(self) -> Values:
        """Every tensor, from plain eager calls. It raises `Invalid` where those fail."""
        values: Values = {}
        is_written = any(
            call.writes or undeclared_writes(operator_named(call.op))
            for call in self.calls.values()
        )
        for key, node in self.nodes.items():
            if isinstance(node, Input):
                if math.prod(node.shape) > _MOST_ELEMENTS:
                    raise Invalid
                values[Ref(key)] = node.fresh() if is_written else node.shared()
            else:
                values.update(results_of(key, node, values))
        outputs = self.outputs(values)
        if not outputs or not all(ref in values for ref in outputs):
            raise Invalid
        if self.in_cond:  # A branch may neither write to its inputs nor return aliases.
            given = {storage_id(values[Ref(key)]) for key in self.inputs}
            made = {storage_id(values[ref]) for ref in outputs} - given
            if is_written or len(made) < len(outputs):
                raise Invalid
        return values


def sketch_of(op: str) -> Case:
    """One call, whose arguments are yet to be drawn."""
    return Case({0: OpCall(op, {})})


def without_call(case: Case, key: int, values: Values) -> Case:
    """The case without one call. Its readers get new inputs of the same shapes."""
    read = dict.fromkeys(ref for ref in case.reads if ref.node == key)
    keys = {ref: case.next_key + position for position, ref in enumerate(read)}
    inputs = {}
    for ref, new in keys.items():
        value = values[ref]
        fill = "normal" if value.is_floating_point() or value.dtype == torch.bool else "index"
        inputs[new] = Input(tuple(value.shape), value.dtype, fill=fill, seed=new)
    calls = {
        other: call.reading(lambda ref: Ref(keys[ref]) if ref in keys else ref)
        for other, call in case.calls.items()
    }
    nodes = case.put(inputs | calls, key).nodes
    return replace(case, nodes={k: node for k, node in nodes.items() if k != key}).pruned()


def resized(case: Case, change: Callable[[int], int]) -> Case:
    """With each size changed, in the inputs and in the arguments that hold sizes."""
    nodes: dict[int, Input | OpCall] = {
        key: replace(node, shape=tuple(map(change, node.shape)))
        for key, node in case.inputs.items()
    }
    for key, call in case.calls.items():
        nodes[key] = call.resized(change)
    return case.put(nodes)


def results_of(key: int, call: OpCall, values: Values) -> Iterator[tuple[Ref, Tensor]]:
    if not all(ref in values for ref in call.reads):
        raise Invalid(key)
    operator, (args, kwargs) = operator_named(call.op), call.bound(values.__getitem__)
    is_trusting = call.op.startswith(_TRUSTING)
    without_data = call.bound(lambda ref: values[ref].to("meta")) if is_trusting else None
    try:
        if without_data:
            with contextlib.suppress(NotImplementedError):
                operator(*without_data[0], **without_data[1])
        result = operator(*args, **kwargs)
    except Exception as error:
        raise_if_ours(error)
        raise Invalid(key) from None
    parts = [(None, result)] if not isinstance(result, (tuple, list)) else list(enumerate(result))
    tensors = [(Ref(key, part), value) for part, value in parts if value is not None]
    if not tensors or len(tensors) > 8 or not all(_is_usable(value) for _, value in tensors):
        raise Invalid(key)
    return iter(tensors)


def _is_usable(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and is_plain(value) and value.is_cpu
    return (
        is_tensor and _is_in_bounds(value) and value.numel() <= _MOST_ELEMENTS and value.dim() <= 6
    )


def _is_in_bounds(tensor: Tensor) -> bool:
    """An empty tensor's `expand` lets a size of -1 through, and `_reshape_alias` anything."""
    if min((*tensor.shape, *tensor.stride()), default=0) < 0:
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return bool(not tensor.numel() or end <= _torch.storage_of(tensor).nbytes())
