"""Evaluating a region again in float64, to learn what rounding can and cannot explain."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from workbench import _torch
from workbench.execution.calls import call_node
from workbench.execution.randomness import seeded
from workbench.graph.effects import effects_of
from workbench.graph.modules import copy_module, graph_modules
from workbench.graph.program import CALLS, Program
from workbench.graph.run import NodeRun
from workbench.tensors.nested import dense_parts
from workbench.tensors.storage import Copier, rebase, whole_storage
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


def _wide(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def widen_tensor(tensor: Tensor) -> Tensor:
    if not is_inexact(tensor):
        return tensor
    if not has_storage(tensor):
        return tensor.to(_wide(tensor.dtype))
    data = whole_storage(tensor, tensor.dtype).to(_wide(tensor.dtype))
    return rebase(tensor, data, data.dtype)


def _widen_arguments(arguments: Any) -> Any:
    def widen(item: Any) -> Any:
        return _wide(item) if isinstance(item, torch.dtype) else item

    return torch.fx.node.map_aggregate(arguments, widen)


def widen_module(module: nn.Module) -> nn.Module:
    copier = Copier()
    wide = copy_module(module, lambda tensor: copier(widen_tensor(tensor.detach())))
    for _, graph_module in graph_modules(wide):
        for node in list(graph_module.graph.nodes):
            if node.target is aten._assert_tensor_metadata.default:
                graph_module.graph.erase_node(node)
            elif not isinstance(node.target, _torch.HigherOrderOperator):
                node.args, node.kwargs = _widen_arguments(node.args), _widen_arguments(node.kwargs)
        graph_module.recompile()
    return wide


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


class Float64Region:
    """Float64 values for the nodes of one run.

    A region reaches back from a node to the nodes for which `is_given` holds, and starts from their
    real values. A shaken value has had each step disturbed by as much as rounding could.
    """

    def __init__(
        self, program: Program, steps: Mapping[str, NodeRun], is_given: Callable[[str], bool]
    ) -> None:
        self._program, self._steps, self._is_given = program, steps, is_given
        self._values: dict[Hashable, Any] = {}
        self._approximate: set[str] = set()
        self._coarsest: dict[str, float] = {}

    def value(self, name: str, shake: int = 0) -> Any:
        """Shakes `n` and `-n` push every number in opposite directions, and 0 pushes none."""
        if shake:
            self.value(name)
        pending = [name]
        while pending:
            current = pending[-1]
            if (current, shake) in self._values:
                pending.pop()
            elif needed := [i for i in self._computed(current) if (i, shake) not in self._values]:
                pending.extend(needed)
            else:
                self._values[current, shake] = self._evaluate(pending.pop(), shake)
        return self._values[name, shake]

    def is_approximate(self, name: str) -> bool:
        """Whether some operator in the region has no float64 form, so its real value stood in."""
        return name in self._approximate

    def coarsest_epsilon(self, name: str) -> float:
        return self._coarsest.get(name, 0.0)

    def _computed(self, name: str) -> list[str]:
        """The inputs that lie inside the region. One that was written to since does not."""
        return [
            source
            for source, value in self._steps[name].inputs.items()
            if not self._is_given(source)
            and self._program.nodes[source].op in CALLS
            and identity(value) == identity(self._steps[source].value)
        ]

    def _evaluate(self, name: str, shake: int) -> Any:
        node, step = self._program.nodes[name], self._steps[name]
        computed = self._computed(name)
        is_cast = getattr(node.target, "overloadpacket", None) in _CASTS
        if not shake:
            rounded = [] if is_cast else [t for t in tensors_in(step.value) if is_inexact(t)]
            own = [epsilon(tensor.dtype) for tensor in rounded]
            self._coarsest[name] = max([0.0, *own, *map(self.coarsest_epsilon, computed)])
            if self._approximate.intersection(computed):
                self._approximate.add(name)
        if node.op not in CALLS or step.borrowed or step.drew_from is not None:
            return self._given(step.value, name, shake)
        inputs = {
            source: self._values[source, shake]
            if source in computed
            else self._given(value, source, shake)
            for source, value in step.inputs.items()
        }
        try:
            value = self._call(node, inputs)
            if is_cast:
                return self._cast(node, value, shake)
            if effects_of(node).opaque and not _repeats(value, self._call(node, inputs)):
                raise ValueError("a result that varies by itself would pass for rounding noise")
        except Exception:
            self._approximate.add(name)
            return self._given(step.value, name, shake)
        if not shake:
            return value
        if not all(map(is_inexact, leaves(value))):
            value = self._hold_choices(value, self._values[name, 0])
        return self._shaken(value, step.value, name, shake) if step.blocks else value

    def _call(self, node: Node, inputs: dict[str, Any]) -> Any:
        effects = effects_of(node)
        if effects.opaque or effects.writes or effects.may_write:
            inputs = map_tensors(Copier(), inputs)
        inputs = {k: widen_module(v) if isinstance(v, nn.Module) else v for k, v in inputs.items()}
        module = self._program.attributes.get(node.name)
        module = widen_module(module) if module is not None else None
        is_wrapper = isinstance(
            node.target, _torch.HigherOrderOperator
        )  # Autocast keeps its dtype.
        with torch.no_grad(), seeded() if effects.may_draw else contextlib.nullcontext():
            return call_node(
                node, inputs.__getitem__, module, None if is_wrapper else _widen_arguments
            )

    def _cast(self, node: Node, value: Tensor, shake: int) -> Any:
        """A cast that the graph spells out is part of its meaning, so it still rounds."""
        real = self._steps[node.name].value
        if not is_inexact(real):
            return self._values[node.name, 0] if shake else value
        if not shake:
            self._values[node.name, "uncast"] = value
            return value.to(real.dtype).to(value.dtype)
        return self._values[node.name, 0] + (value - self._values[node.name, "uncast"])

    @staticmethod
    def _hold_choices(value: Any, unshaken: Any) -> Any:
        """Keep comparisons and indices as they were: a flipped tie is not rounding noise."""
        if isinstance(value, (tuple, list)):
            return [
                Float64Region._hold_choices(*pair) for pair in zip(value, unshaken, strict=True)
            ]
        return value if is_inexact(value) else unshaken

    def _given(self, value: Any, name: str, shake: int) -> Any:
        wide = map_tensors(widen_tensor, value)
        return self._shaken(wide, value, name, shake) if shake else wide

    def _shaken(self, value: Any, real: Any, name: str, shake: int) -> Any:
        real_tensors = iter(tensors_in(real))
        start = (self._program.order[name] * 7919 + abs(shake) * 104_729) % _NOISE_PERIOD

        def shake_one(tensor: Tensor) -> Tensor:
            like = next(real_tensors, tensor)
            if not (is_inexact(tensor) and is_inexact(like) and has_storage(tensor)):
                return tensor
            data = whole_storage(tensor, tensor.dtype)
            size = epsilon(like.dtype) * (1 if shake > 0 else -1)
            length = min(max(len(data), 1), _NOISE_PERIOD)
            period = _noise(data.device).narrow(0, _NOISE_PERIOD - start, length) * size + 1
            factors = period.repeat(-(-len(data) // len(period)))[: len(data)]
            return rebase(tensor, data * factors)

        return map_tensors(shake_one, value)
