"""Running part of a graph again in float64, to learn what rounding can and cannot explain."""

import copy
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from workbench._torch.batching import is_batched
from workbench.execution.float64 import NoFloat64, call_in_float64, widen_tensor
from workbench.execution.interpreter import Interpreter
from workbench.execution.scenario import Scenario
from workbench.graph.effects import effects_of, is_collective
from workbench.graph.program import CALLS, Program
from workbench.graph.run import NodeRun
from workbench.graph.structure import constant_nodes
from workbench.tensors.comparison import equal
from workbench.tensors.nested import dense_parts
from workbench.tensors.rounding import FLOAT32, Source, constant_rounding, is_half_precision
from workbench.tensors.storage import rebase, whole_storage
from workbench.tensors.values import (
    epsilon,
    has_storage,
    identity,
    is_inexact,
    leaves,
    map_tensors,
    tensors_in,
)

aten = torch.ops.aten

_CASTS = (aten._to_copy, aten.to, aten.type_as, torch.ops.prims.convert_element_type)
_NOISE_PERIOD = 65_521  # A prime, so that it lines up with no tensor's rows.
_MOST_KEPT_RUNS = 8
_MOST_HOPS = 3  # A given value this few nodes behind another may be bound to it by a formula.


class Region:
    """The nodes that lead to one node from given values, which are those of a real run."""

    def __init__(
        self,
        program: Program,
        steps: Mapping[str, NodeRun],
        end: str,
        is_given: Callable[[str], bool] = lambda _: False,
        is_empty: bool = False,
        other_ends: Collection[str] = (),
    ) -> None:
        """If `is_empty`, the end itself is given, as when the other region only adds to it."""
        self.program, self.steps, self.end, self._is_empty = program, steps, end, is_empty
        self.given: dict[Hashable, tuple[str, Any]] = {}  # By identity, with the node that gave it.
        self.stand_ins: set[Hashable] = set()  # Those of them that the region would have computed.
        self.ends = {end, *other_ends}
        inside, pending = set(self.ends), [end, *other_ends]
        while pending:
            name = pending.pop()
            if self.is_fixed(name):
                stands_in = program.nodes[name].op in CALLS and not is_empty
                self._give(name, steps[name].value, stands_in)
                continue
            for source, value in steps[name].inputs.items():
                is_call = program.nodes[source].op in CALLS
                is_written = identity(value) != identity(steps[source].value)
                if is_given(source) or is_written or not is_call:
                    self._give(source, value, is_written)
                elif source not in inside:
                    inside.add(source)
                    pending.append(source)
        self.nodes = sorted(inside, key=program.order.__getitem__)

    def _give(self, name: str, value: Any, stands_in: bool) -> None:
        if any(map(is_inexact, leaves(value))):
            self.given[identity(value)] = name, value
            if stands_in:
                self.stand_ins.add(identity(value))

    def is_fixed(self, name: str) -> bool:
        """Whether a node cannot be computed again, so that its real value stands."""
        node, step = self.program.nodes[name], self.steps[name]
        if self._is_empty or node.op not in CALLS or step.borrowed or step.drew_from is not None:
            return True
        return is_collective(node) or any(map(is_batched, tensors_in([step.value, step.inputs])))

    def is_cast(self, name: str) -> bool:
        return getattr(self.program.nodes[name].target, "overloadpacket", None) in _CASTS

    @cached_property
    def coarsest_epsilon(self) -> float:
        names = [name for name in self.nodes if name == self.end or not self.is_cast(name)]
        return max(map(self.epsilon_at, names))

    @cached_property
    def has_products(self) -> bool:
        """Whether it may hold a convolution or a matrix product: a step with two real matrices."""
        operands = (tensors_in(list(self.steps[name].inputs.values())) for name in self.nodes)
        return any(sum(t.dim() > 1 and is_inexact(t) for t in each) > 1 for each in operands)

    def epsilon_at(self, name: str) -> float:
        tensors = filter(is_inexact, leaves(self.steps[name].value))
        return max((epsilon(tensor.dtype) for tensor in tensors), default=0.0)

    @cached_property
    def literals(self) -> dict[str, set[float]]:
        nodes = (self.program.nodes[name] for name in self.nodes)
        return {n.name: {x for x in leaves((n.args, n.kwargs)) if type(x) is float} for n in nodes}

    def not_shared_with(self, other: "Region") -> set[Hashable]:
        """The given values whose rounding the other region does not have in the very same way."""
        theirs = [value for key, (_, value) in other.given.items() if key not in self.given]
        names = {
            name for name, _ in self.given.values() if self.program.nodes[name].op != "get_attr"
        }
        return {
            key
            for key, (name, value) in self.given.items()
            if not (key in other.given or any(equal(value, each) for each in theirs))
            or self._descends_from(name, names)
        }

    def _descends_from(self, name: str, others: Collection[str]) -> bool:
        behind = {name}
        for _ in range(_MOST_HOPS):
            behind = {source for each in behind for source in self.program.calls[each].inputs}
            if not behind.isdisjoint(others):
                return True
        return False


class Float64Reference:
    """A region's value in float64, as it is and with rounding's worth of disturbance.

    A *shake* is one numbered pattern of that disturbance. `other` is the region that it is held
    against, and `eps` the precision that they work in.
    """

    def __init__(
        self, region: Region, other: Region | None, eps: float, scenario: Scenario
    ) -> None:
        self.region, self.other, self.eps = region, other, eps
        self._scenario = replace(scenario, rehearses=True)  # An index may round the other way.
        self.missing: list[str] = []  # Nodes with no float64 form, whose real value stood in.
        self.choices: dict[str, Any] = {}  # What a shake must not change.
        self._end = region.end
        self._runs: dict[tuple[Source, int], dict[str, Any]] = {}
        self.value = self.shaken("steps", 0)

    def at(self, end: str) -> "Float64Reference":
        """The reference for another end of the region, from the same runs."""
        view = copy.copy(self)
        view._end = end
        view.value = view.shaken("steps", 0)
        return view

    @cached_property
    def unshared(self) -> set[Hashable]:
        return self.region.not_shared_with(self.other) if self.other else set()

    @cached_property
    def folded(self) -> set[str]:
        """Nodes that depend on no input, if the other region may hold their rounded values."""
        if not (self.other and self.other.not_shared_with(self.region)):
            return set()
        return constant_nodes(self.region.program)

    def literal_rounding(self, name: str) -> float:
        """How far a number in a node's arguments may be from the one that was meant."""
        theirs = set().union(*self.other.literals.values()) if self.other else set()
        found = 0.0
        for number in self.region.literals[name] - theirs:
            bits = _significant_bits(number)
            if bits <= 4:  # Nothing rounds to a number as short as 0.5 or 6.
                continue
            is_rounded_to_half = is_half_precision(self.eps) and bits <= 1 - math.log2(self.eps)
            eps = self.eps if is_rounded_to_half else min(self.eps, FLOAT32)
            found = max(found, constant_rounding(eps))
        return found

    def shaken(self, source: Source, shake: int) -> Any:
        values = self._runs.get((source, shake))
        if values is None:
            with self._scenario.entered():
                values = _Float64Run(self, source, shake).run(names=self.region.nodes).values
            if len(self.region.ends) > 1 and len(self._runs) < _MOST_KEPT_RUNS:
                self._runs[source, shake] = values
        return values[self._end]


class _Float64Run(Interpreter):
    """One evaluation of a region. Shake 0 disturbs nothing."""

    def __init__(self, reference: Float64Reference, source: Source, shake: int) -> None:
        super().__init__(reference.region.program)
        self._reference, self._region = reference, reference.region
        self._source, self._shake = source, shake
        self.values: dict[str, Any] = {}

    def release(self, name: str) -> None:
        if name not in self._region.ends:
            self.values.pop(name, None)

    def evaluate(self, name: str) -> None:
        reference, steps = self._reference, self._region.steps
        step = steps[name]
        if self._region.is_fixed(name) or name in reference.missing:
            self.values[name] = self._given(name, step.value, stands_in=name in reference.missing)
            return
        is_opaque = effects_of(self.program.nodes[name]).opaque
        loose = self._looseness(name, is_opaque)
        inputs = {}
        for source, value in step.inputs.items():
            is_inside = source in self.values and identity(value) == identity(steps[source].value)
            wide = self.values[source] if is_inside else self._given(source, value)
            inputs[source] = self._shaken(wide, f"{name} {source}", lambda _: loose)
        try:
            value = self._call(name, inputs)
            if is_opaque and not self._shake and not _repeats(value, self._call(name, inputs)):
                raise NoFloat64  # A result that varies by itself would pass for rounding noise.
        except NoFloat64:
            if not self._shake:
                reference.missing.append(name)
            self.values[name] = self._given(name, step.value, stands_in=True)
            return
        value = self._with_choices_held(name, value)
        if step.blocks and not self._region.is_cast(name):
            size = self._region.epsilon_at(name)
            if self._source == "constants":
                is_rounded = is_opaque or name in reference.folded
                size = constant_rounding(size if is_rounded else min(size, FLOAT32))
            value = self._shaken(value, name, lambda _: max(size, loose))
        self.values[name] = value

    def _looseness(self, name: str, is_opaque: bool) -> float:
        """A rounded literal, or float32 inside a custom kernel, acts like a shake of the inputs."""
        if self._source != "constants" or not self._shake:
            return 0.0
        in_kernel = constant_rounding(FLOAT32) if is_opaque else 0.0
        return max(self._reference.literal_rounding(name), in_kernel)

    def _call(self, name: str, inputs: dict[str, Any]) -> Any:
        node, module = self.program.nodes[name], self.program.attributes.get(name)
        return call_in_float64(node, inputs, module, self._region.steps[name].value)

    def _with_choices_held(self, name: str, value: Any) -> Any:
        """A comparison or index that flips, or a cast that rounds the other way, is not noise."""
        choices, real = self._reference.choices, self._region.steps[name].value
        if self._region.is_cast(name) and is_inexact(real):
            # A cast below the working precision is part of the formula, so it still rounds.
            if epsilon(real.dtype) <= self._reference.eps:
                size = 0.0 if self._source == "constants" else epsilon(real.dtype)
                return self._shaken(value, name, lambda _: size)
            if not self._shake:
                error = value.to(real.dtype).to(value.dtype) - value
                choices[name] = error.nan_to_num(0, math.inf, -math.inf)
            return value + choices[name]
        if all(map(is_inexact, leaves(value))):
            return value
        if not self._shake:
            choices[name] = value
        return _held(value, choices[name])

    def _given(self, name: str, value: Any, stands_in: bool = False) -> Any:
        wide = map_tensors(widen_tensor, value)
        if not self._shake or not any(map(is_inexact, leaves(value))):
            return wide
        key, reals = identity(value), tensors_in(value)
        stands_in |= key in self._region.stand_ins and self._source != "constants"
        if not (stands_in or self._source == "inputs" or key in self._reference.unshared):
            return wide
        scale = constant_rounding if self._source == "constants" else float
        return self._shaken(wide, name, lambda index: scale(epsilon(reals[index].dtype)))

    def _shaken(self, value: Any, key: str, size_of: Callable[[int], float]) -> Any:
        """Each number moves by up to half of `size_of` its tensor. One key gives one pattern."""
        if not self._shake:
            return value
        start = (zlib.crc32(key.encode()) + abs(self._shake) * 104_729) % _NOISE_PERIOD
        positions = itertools.count()

        def shake_one(tensor: Tensor) -> Tensor:
            position = next(positions)
            if not (is_inexact(tensor) and has_storage(tensor) and (size := size_of(position))):
                return tensor
            data = whole_storage(tensor, tensor.dtype)
            length = min(max(len(data), 1), _NOISE_PERIOD)
            noise = _noise(data.device).narrow(0, _NOISE_PERIOD - start, length)
            period = noise * math.copysign(size, self._shake) + 1
            shaken = data.to(torch.result_type(data, period), copy=True)
            whole = len(data) - len(data) % length  # In place, since a weight may be large.
            shaken[:whole].view(-1, length).mul_(period)
            shaken[whole:].mul_(period[: len(data) - whole])
            return rebase(tensor, shaken)

        return map_tensors(shake_one, value)


def _significant_bits(number: float) -> int:
    if not math.isfinite(number):
        return 0
    return math.frexp(number)[0].as_integer_ratio()[0].bit_length()


def _held(value: Any, unshaken: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_held(*pair) for pair in zip(value, unshaken, strict=False)]
    return value if is_inexact(value) else unshaken


def _repeats(first: Any, second: Any) -> bool:
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    parts = (pair for a, b in pairs for pair in zip(dense_parts(a), dense_parts(b), strict=True))
    return all(torch.allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True) for a, b in parts)


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Two periods, so that one can be cut out from any start."""
    generator = torch.Generator().manual_seed(0)
    period = torch.rand(_NOISE_PERIOD, generator=generator, dtype=torch.float64) - 0.5
    return period.repeat(2).to(device)
