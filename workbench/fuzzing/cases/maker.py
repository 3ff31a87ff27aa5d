"""Making cases from nothing, with calls whose arguments are drawn until they run."""

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from workbench.fuzzing.cases import operators
from workbench.fuzzing.cases.arguments import OMITTED, Drawer, shapes_for
from workbench.fuzzing.cases.blocks import BLOCKS, Block, decomposed
from workbench.fuzzing.cases.case import (
    Case,
    Invalid,
    OpCall,
    Ref,
    Values,
    parameters,
    results_of,
    sketch_of,
)
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.cases.inputs import Input

TRIES, _TRIES_OF_A_CALL, _REPAIRS = 12, 40, 6
_NEAREST = 16


class CaseMaker:
    """A maker of valid cases. The same generator state gives the same case."""

    def __init__(self, rng: random.Random, clues: Clues, patterns: Sequence[Block] = ()) -> None:
        self._rng, self._clues, self._patterns = rng, clues, patterns

    def fresh(self, sketch: Case | None = None) -> Case | None:
        """A sketch with its holes filled, or else a call of one operator."""
        sketch = sketch or sketch_of(self._operator())
        if sketch.inputs:
            return self._valid(sketch)
        for _ in range(TRIES):
            with contextlib.suppress(Invalid):
                return self._valid(self._filled(sketch))
        return None

    def block(self) -> Case | None:
        """One of the pass's own patterns, a block of a real model, or an operator in parts."""
        for _ in range(TRIES):
            with contextlib.suppress(Invalid):
                if self._patterns and self._rng.random() < 0.8:
                    return self._valid(self._pick(self._patterns).case(self._rng))
                if self._rng.random() < 0.85:
                    return self._valid(self._pick(BLOCKS).case(self._rng))
                return self._valid(decomposed(self._filled(sketch_of(self._operator()))))
        return None

    def _filled(self, sketch: Case) -> Case:
        drawer = self._drawer(sketch, {})
        if len(sketch.calls) > 2:
            drawer.shapes = shapes_for(sketch, self._rng)
        for key, call in sketch.calls.items():
            self._add(drawer, call.op, call.arguments, key, is_closed=bool(call.arguments))
        return Case(drawer.nodes)

    def _valid(self, case: Case) -> Case | None:
        """The case if it runs, after redrawing sizes and dims that a new shape has broken."""
        case = case.pruned()
        for _ in range(_REPAIRS):
            try:
                case.run()
                return case if any(n.role == "input" for n in case.inputs.values()) else None
            except Invalid as invalid:
                if invalid.node is None or not (repaired := self._repaired(case, invalid.node)):
                    return None
                case = repaired
        return None

    def _repaired(self, case: Case, key: int) -> Case | None:
        call, earlier = case.calls[key], dict[Ref, torch.Tensor]()
        loose = [p for p in parameters(call.op) if "int" in p.kind and p.name in call.arguments]
        if not loose:
            return None
        for other, node in case.nodes.items():
            if other == key:
                break
            if isinstance(node, Input):
                earlier[Ref(other)] = node.fresh()
            else:
                earlier.update(results_of(other, node, earlier))
        parameter = self._pick(loose)
        value = self._drawer(case, earlier).argument(parameter, call)
        return case.put({key: with_argument(call, parameter.name, value)})

    def _pick(self, options: Sequence[Any]) -> Any:
        if not options:
            raise Invalid
        return self._rng.choice(options)

    def _operator(self, interest: float = 0.75) -> str:
        if self._clues.operators and self._rng.random() < interest:
            named = self._clues.operators  # The pass's own come first, and its helpers' after.
            is_few = len(named) <= _NEAREST or self._rng.random() < 0.5
            return self._pick(named[:_NEAREST] if is_few else named)
        return self._pick(operators.READERS if self._rng.random() < 0.6 else operators.core())

    def _drawer(self, case: Case, values: Values, before: int | None = None) -> Drawer:
        """A drawer whose calls may read the values that exist `before` a node."""
        order = list(case.nodes)
        earlier = set(order if before is None else order[: order.index(before)])
        known = {ref: value for ref, value in values.items() if ref.node in earlier}
        return Drawer(self._rng, self._clues.constants, known, case.next_key)

    def _add(
        self,
        drawer: Drawer,
        op: str,
        given: Any,
        key: int | None = None,
        is_closed: bool = False,
        suits: Callable[[torch.Tensor], bool] = lambda _: True,
    ) -> Ref:
        """Draw a call until it runs, and add it to the drawer's nodes."""
        key = drawer.new_key() if key is None else key
        for _ in range(_TRIES_OF_A_CALL if not given or is_closed else _TRIES_OF_A_CALL // 4):
            state = dict(drawer.nodes), dict(drawer.values), dict(drawer.holes)
            call = drawer.call(op, given, is_closed)
            own = {ref: drawer.values[ref].clone() for ref in call.writes if ref in drawer.values}
            with contextlib.suppress(Invalid):
                results = dict(
                    results_of(key, call, drawer.values | own | _statistics(call, drawer))
                )
                ref = self._pick([next(iter(results))] * 3 + list(results))
                if suits(results[ref]):
                    drawer.nodes[key] = call
                    drawer.values |= results
                    return ref
            drawer.nodes, drawer.values, drawer.holes = state
        raise Invalid

    def _read(self, drawer: Drawer, op: str, ref: Ref) -> Ref:
        """Add a call of `op` that reads `ref`."""
        tensors = [p for p in parameters(op) if p.kind in ("Tensor", "List[Tensor]")]
        slot = self._pick([*tensors[:1] * 2, *tensors])
        more = [self._pick([ref, drawer.input(drawer.values[ref].shape, drawer.values[ref].dtype)])]
        return self._add(drawer, op, {slot.name: ref if slot.kind == "Tensor" else [ref, *more]})


def _statistics(call: OpCall, drawer: Drawer) -> Values:
    """Copies of the running statistics, which a call may update although they are shared."""
    refs = (v for name, v in call.arguments.items() if name.startswith("running") and v)
    return {ref: drawer.values[ref].clone() for ref in refs if ref in drawer.values}


def with_argument(call: OpCall, name: str, value: Any) -> OpCall:
    return call.without(name) if value is OMITTED else call.but(**{name: value})
