"""New cases from old ones. Each mutation varies something that the author of a pass may forget."""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from workbench.fuzzing.cases import operators
from workbench.fuzzing.cases.arguments import DTYPES, OMITTED, Drawer, shapes_for
from workbench.fuzzing.cases.blocks import BLOCKS, Block, decomposed
from workbench.fuzzing.cases.case import (
    SIZED,
    Case,
    Invalid,
    OpCall,
    Ref,
    Values,
    parameters,
    results_of,
)
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.cases.inputs import EXTREME, LAYOUTS, ORDINARY, Input
from workbench.fuzzing.cases.near_misses import NearMiss, Place

MOST_CALLS, _LONGEST_LIST = 12, 16
_TRIES, _TRIES_OF_A_CALL, _REPAIRS = 12, 40, 6
_NEAREST = 16
_Edge = tuple[int, Ref]  # A call, and a value that it reads.


class Mutator:
    """A maker of valid cases. The same generator state gives the same case."""

    def __init__(self, rng: random.Random, clues: Clues, patterns: Sequence[Block] = ()) -> None:
        self._rng, self._clues, self._patterns = rng, clues, patterns

    def fresh(self, sketch: Case | None = None) -> Case | None:
        """A sketch with its holes filled, or else a call of one operator."""
        sketch = sketch or Case({0: OpCall(self._operator(), {})})
        if sketch.inputs:
            return self._valid(sketch)
        for _ in range(_TRIES):
            with contextlib.suppress(Invalid):
                return self._valid(self._filled(sketch))
        return None

    def block(self) -> Case | None:
        """One of the pass's own patterns, a block of a real model, or an operator in parts."""
        for _ in range(_TRIES):
            with contextlib.suppress(Invalid):
                if self._patterns and self._rng.random() < 0.8:
                    return self._valid(self._pick(self._patterns).case(self._rng))
                if self._rng.random() < 0.85:
                    return self._valid(self._pick(BLOCKS).case(self._rng))
                return self._valid(
                    decomposed(self._filled(Case({0: OpCall(self._operator(), {})})))
                )
        return None

    def mended(self, case: Case, miss: NearMiss) -> Case | None:
        """With what a test of the pass has asked for."""
        values = case.run()
        for _ in range(_TRIES):
            with contextlib.suppress(Invalid):
                changed = self._valid(self._mend(case, values, miss))
                if changed and len(changed.calls) <= max(2 * MOST_CALLS, len(case.calls)):
                    return changed
        return None

    def _mend(self, case: Case, values: Values, miss: NearMiss) -> Case:
        wanted = self._pick(miss.wanted or [None])
        if miss.kind == "argument":
            named = ((k, n, v) for k, call in case.calls.items() for n, v in _arguments(call))
            key, name = self._pick([(k, n) for k, n, v in named if repr(v) == repr(miss.seen)])
            return case.put({key: case.calls[key].but(**{name: wanted})})
        if miss.kind == "reader":
            drawer = self._drawer(case, values)
            self._read(drawer, wanted, self._pick(case.outputs(values)))
            return case.put(drawer.nodes)
        ref = _ref_at(case, values, miss.place)
        edges = [(key, ref) for key, call in case.calls.items() if ref in call.reads]
        if miss.kind == "operator":
            ways = [
                partial(way, edge=edge)
                for way in (self.insert_call, self.add_producer)
                for edge in edges
            ]
            ways += [partial(self.change_operator, key=ref.node)] * (ref.node in case.calls)
            return self._pick(ways)(case, values, op=wanted)
        if miss.kind == "weight":
            node = self._pick([node for key, node in case.inputs.items() if key == ref.node])
            return case.put({ref.node: replace(node, role="parameter")})
        key, _ = self._pick(edges)
        new = _ref_at(case, values, wanted) if miss.kind == "same" else wanted
        case = case.put({key: _rewired(case.calls[key], ref, new)})
        return replace(case, nodes=case.inputs | case.calls)  # Any call may then read any input.

    def _filled(self, sketch: Case) -> Case:
        drawer = self._drawer(sketch, {})
        if len(sketch.calls) > 2:
            drawer.shapes = shapes_for(sketch, self._rng)
        for key, call in sketch.calls.items():
            self._add(drawer, call.op, call.arguments, key, is_closed=bool(call.arguments))
        return Case(drawer.nodes)

    def mutated(self, case: Case) -> Case | None:
        """After one mutation, or a few."""
        result = None
        for _ in range(self._rng.choice((1, 1, 1, 2, 2, 3))):
            result = self._once(result or case) or result
        return result

    def _once(self, case: Case) -> Case | None:
        [mutation] = self._rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        values, limit = case.run(), max(MOST_CALLS, len(case.calls))
        for _ in range(_TRIES):
            with contextlib.suppress(Invalid):
                changed = self._valid(mutation(self, case, values))
                if changed and repr(changed) != repr(case) and len(changed.calls) <= limit:
                    return changed
        return None

    def _valid(self, case: Case) -> Case | None:
        """A change of shape may need other sizes or dims in the calls below it."""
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
            is_input = isinstance(node, Input)
            earlier |= {Ref(other): node.fresh()} if is_input else results_of(other, node, earlier)  # type: ignore[union-attr, arg-type]
        parameter = self._pick(loose)
        value = self._drawer(case, earlier).argument(parameter, call)
        return case.put({key: _with_argument(call, parameter.name, value)})

    # Parts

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
        """It may read the values that exist `before` a node."""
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
        tensors = [p for p in parameters(op) if p.kind in ("Tensor", "List[Tensor]")]
        slot = self._pick([*tensors[:1] * 2, *tensors])
        more = [self._pick([ref, drawer.input(drawer.values[ref].shape, drawer.values[ref].dtype)])]
        return self._add(drawer, op, {slot.name: ref if slot.kind == "Tensor" else [ref, *more]})

    def _edge(self, case: Case) -> _Edge:
        return self._pick([(key, ref) for key, call in case.calls.items() for ref in call.reads])

    def _result(self, case: Case, values: Values) -> Ref:
        calls = case.calls
        return self._pick([*values, *[ref for ref in values if ref.node in calls] * 4])

    def _changed_inputs(self, case: Case, change: Callable[[Input], Input], all_: float) -> Case:
        keys = list(case.inputs) if self._rng.random() < all_ else [self._pick(list(case.inputs))]
        return case.put({key: change(case.inputs[key]) for key in keys})

    # Structure

    def add_reader(self, case: Case, values: Values) -> Case:
        drawer = self._drawer(case, values)
        self._read(drawer, self._operator(0.5), self._result(case, values))
        return case.put(drawer.nodes)

    def flatten_result(self, case: Case, values: Values) -> Case:
        """The readers that mind strides most: one refuses others, and one reads other numbers."""
        ref = self._pick(case.outputs(values))
        viewed = OpCall("aten.view.default", {"self": ref, "size": [-1]})
        in_memory = {"self": ref, "size": [values[ref].numel()], "stride": [1]}
        reader = self._pick([viewed, viewed, OpCall("aten.as_strided.default", in_memory)])
        return case.put({case.next_key: reader})

    def insert_call(
        self, case: Case, values: Values, edge: _Edge | None = None, op: str = ""
    ) -> Case:
        key, ref = edge or self._edge(case)
        drawer = self._drawer(case, values, key)
        new = self._read(drawer, op or self._operator(0.6), ref)
        return case.put(drawer.nodes | {key: _rewired(case.calls[key], ref, new)}, key)

    def add_producer(
        self, case: Case, values: Values, edge: _Edge | None = None, op: str = ""
    ) -> Case:
        """A call in place of an input. Its own inputs are drawn until its result fits."""
        key, ref = edge or self._edge(case)
        drawer, wanted = self._drawer(case, values, key), values[ref]
        op = op or self._operator()
        first = self._pick([p.name for p in parameters(op) if p.kind == "Tensor"] or [None])
        shape = self._rng.sample(wanted.shape, wanted.dim())
        given = {first: drawer.input(shape)} if first and self._rng.random() < 0.7 else {}
        new = self._add(drawer, op, given, suits=lambda result: result.shape == wanted.shape)
        return case.put(drawer.nodes | {key: _rewired(case.calls[key], ref, new)}, key)

    def chain_anew(self, case: Case, values: Values) -> Case:
        """A call's operator after a new producer, for pairs whose shapes seldom fit by chance."""
        drawer = self._drawer(Case({}), {})
        made = self._add(drawer, self._operator(1), {})
        self._read(drawer, self._pick(list(case.calls.values())).op, made)
        return Case(drawer.nodes)

    def drop_call(self, case: Case, values: Values) -> Case:
        return without_call(case, self._pick(list(case.calls)), values)

    def read_another(self, case: Case, values: Values) -> Case:
        key, ref = self._edge(case)
        name = self._pick([n for n, v in case.calls[key].arguments.items() if v == ref])
        other = self._pick(list(self._drawer(case, values, key).values))
        return case.put({key: case.calls[key].but(**{name: other})})

    def duplicate_call(self, case: Case, values: Values) -> Case:
        """A twin that is the same, or nearly so."""
        with_numbers = [key for key, call in case.calls.items() if _numbers_of(call)]
        key, twin = self._pick([*case.calls, *with_numbers * 3]), case.next_key
        case = case.put({twin: case.calls[key]})
        change = self._pick([None, *[self.retype_number] * 3, self.redraw_argument])
        return change(case, values, twin) if change else case

    def repeat_graph(self, case: Case, values: Values) -> Case:
        """The same calls again, on a result of the first."""
        start, result, offset = (
            self._pick(list(case.inputs)),
            case.outputs(values)[0],
            case.next_key,
        )

        def moved(ref: Ref) -> Ref:
            if ref.node in case.calls:
                return Ref(ref.node + offset, ref.part)
            return result if ref.node == start else ref

        return case.put({key + offset: call.reading(moved) for key, call in case.calls.items()})

    def return_too(self, case: Case, values: Values) -> Case:
        return replace(case, returned=(*case.returned[-1:], self._result(case, values)))

    def return_constant(self, case: Case, values: Values) -> Case:
        """A result that no input has a part in. Folded, it is one tensor for all calls."""
        drawer, ref = self._drawer(case, {}), self._result(case, values)
        if self._rng.random() < 0.4:
            self._add(drawer, self._pick(operators.FACTORIES), {}, is_closed=True)
        else:
            self._read(drawer, self._operator(0.6), drawer.input(values[ref].shape))
        made = Case(drawer.nodes)
        weights = {key: replace(node, role="buffer") for key, node in made.inputs.items()}
        return case.put(made.put(weights).nodes)

    def decompose(self, case: Case, values: Values) -> Case:
        return decomposed(case)

    def write_to(self, case: Case, values: Values) -> Case:
        before = self._pick([None, None, *case.calls])
        drawer = self._drawer(case, values, before)
        target = self._pick(list(drawer.values))
        self._add(drawer, self._pick(operators.WRITERS), {"self": target})
        is_seen = target.node in case.inputs or self._rng.random() < 0.5
        returned = () if is_seen or target in case.returned else (target,)
        kept = [ref for ref in case.outputs(values) if ref.node == target.node]
        return replace(
            case.put(drawer.nodes, before), returned=(*case.returned, *(kept or returned))
        )

    def add_random(self, case: Case, values: Values) -> Case:
        drawer = self._drawer(case, values)
        self._add(drawer, self._pick(operators.RANDOM), {}, is_closed=True)
        return case.put(drawer.nodes)

    def leave_unread(self, case: Case, values: Values) -> Case:
        longer = self.add_reader(case, values)
        kept = [ref for ref in case.outputs(values) if ref in longer.reads]
        return replace(
            longer, dead=(*case.dead, list(longer.nodes)[-1]), returned=(*case.returned, *kept)
        )

    def put_in_cond(self, case: Case, values: Values) -> Case:
        return replace(case, in_cond=not case.in_cond)

    # Arguments

    def redraw_argument(self, case: Case, values: Values, key: int | None = None) -> Case:
        key = self._pick(list(case.calls)) if key is None else key
        call, drawer = case.calls[key], self._drawer(case, values, key)
        plain = [p for p in parameters(call.op) if "Tensor" not in p.kind]
        parameter = self._pick([*parameters(call.op)[1:], *plain * 2])
        is_dropped = parameter.has_default and parameter.name in call.arguments
        if is_dropped and self._rng.random() < 0.3:
            return case.put({key: call.without(parameter.name)})
        value = drawer.argument(parameter, call)
        return case.put(drawer.nodes | {key: _with_argument(call, parameter.name, value)}, key)

    def retype_number(self, case: Case, values: Values, key: int | None = None) -> Case:
        """1 for 1.0, which Python takes for equal, and which only integer tensors tell apart."""
        key = self._pick(list(case.calls)) if key is None else key
        call = case.calls[key]
        name, value = self._pick(_numbers_of(call))
        if self._rng.random() < 0.6:
            case = self._changed_inputs(case, lambda node: replace(node, dtype=torch.int64), 1)
        other = float(value) if type(value) is int else int(value)
        return case.put({key: call.but(**{name: other})})

    def swap_operands(self, case: Case, values: Values) -> Case:
        key, call = self._pick(list(case.calls.items()))
        first = self._pick([p for p in parameters(call.op) if p.name in call.arguments])
        alike = (p.name for p in parameters(call.op) if p.kind == first.kind and p is not first)
        a, b = first.name, self._pick([name for name in alike if name in call.arguments])
        return case.put({key: call.but(**{a: call.arguments[b], b: call.arguments[a]})})

    def lengthen_list(self, case: Case, values: Values) -> Case:
        """Passes split long lists of tensors at a backend's limit."""
        key, call = self._pick(list(case.calls.items()))
        name = self._pick([p.name for p in parameters(call.op) if p.kind == "List[Tensor]"])
        tensors = call.arguments.get(name) or ()
        more = [self._pick(tensors) for _ in range(self._pick((1, 4, 9)))]
        return case.put({key: call.but(**{name: [*tensors, *more][:_LONGEST_LIST]})})

    def change_operator(
        self, case: Case, values: Values, key: int | None = None, op: str = ""
    ) -> Case:
        """To another overload or form of itself, or to another that the pass names."""
        key = self._pick(list(case.calls)) if key is None else key
        call = case.calls[key]
        op = op or (
            self._pick(operators.siblings(call.op))
            if self._rng.random() < 0.5
            else self._operator()
        )
        kinds = {parameter.name: parameter.kind for parameter in parameters(call.op)}
        shared = (p.name for p in parameters(op) if kinds.get(p.name) == p.kind)
        given = {name: call.arguments[name] for name in shared if name in call.arguments}
        drawer = self._drawer(case, values, key)
        self._add(drawer, op, given, key)
        return case.put(drawer.nodes, key)

    # Inputs

    def change_dtype(self, case: Case, values: Values) -> Case:
        dtype = self._pick([*DTYPES, *(c for c in self._clues.constants if type(c) is torch.dtype)])
        old = self._pick(list(case.inputs.values())).dtype
        return self._changed_inputs(
            case, lambda node: replace(node, dtype=dtype) if node.dtype == old else node, 0.6
        )

    def change_layout(self, case: Case, values: Values) -> Case:
        layout = self._pick(list(LAYOUTS))
        return self._changed_inputs(case, lambda node: replace(node, layout=layout), 0.3)

    def change_numbers(self, case: Case, values: Values) -> Case:
        fill, seed = self._pick([*ORDINARY, *EXTREME, "large"]), self._rng.randrange(1000)

        def changed(node: Input) -> Input:
            return node if node.fill == "index" else replace(node, fill=fill, seed=node.seed + seed)

        return self._changed_inputs(case, changed, 0.3)

    def change_role(self, case: Case, values: Values) -> Case:
        role = self._pick(("input", "parameter", "parameter", "buffer"))
        return self._changed_inputs(case, lambda node: replace(node, role=role), 0)

    def make_weights(self, case: Case, values: Values) -> Case:
        """As in a layer, whose every operand but the first is known when compiling."""
        rest = list(case.inputs.items())[1:]
        return case.put({k: replace(n, role="parameter") for k, n in rest if n.role == "input"})

    def change_size(self, case: Case, values: Values) -> Case:
        """Some of the dims of one size, so that sizes come to differ, or to be equal."""
        sizes = [size for node in case.inputs.values() for size in node.shape]
        old, new = self._pick(sizes), self._pick((1, 1, 2, 3, 4, 5, 6, 8, 0, *sizes[:2]))
        share = self._pick((0.3, 0.5, 1))
        return resized(
            case, lambda size: new if size == old and self._rng.random() < share else size
        )

    def equal_sizes(self, case: Case, values: Values) -> Case:
        """A shape then no longer tells one dim from another."""
        same = self._pick((2, 3))
        return resized(case, lambda size: same if size > 1 else size)

    def change_rank(self, case: Case, values: Values) -> Case:
        size = self._pick((1, 2, 3))
        change = self._pick(
            (lambda _: (), lambda s: s[1:], lambda s: (size, *s), lambda s: (*s, size))
        )
        return self._changed_inputs(case, lambda node: replace(node, shape=change(node.shape)), 0.5)

    def make_dynamic(self, case: Case, values: Values) -> Case:
        given = (node for node in case.inputs.values() if node.role == "input")
        return replace(case, dynamic=self._pick([s for node in given for s in node.shape if s > 1]))


_WEIGHTS: dict[Callable[[Mutator, Case, Values], Case], float] = {
    Mutator.add_reader: 14,
    Mutator.flatten_result: 6,
    Mutator.insert_call: 10,
    Mutator.add_producer: 10,
    Mutator.chain_anew: 5,
    Mutator.drop_call: 4,
    Mutator.read_another: 4,
    Mutator.duplicate_call: 5,
    Mutator.repeat_graph: 2,
    Mutator.return_too: 3,
    Mutator.return_constant: 2,
    Mutator.decompose: 0.7,
    Mutator.write_to: 3,
    Mutator.add_random: 0.7,
    Mutator.leave_unread: 1,
    Mutator.put_in_cond: 0.7,
    Mutator.redraw_argument: 18,
    Mutator.retype_number: 2,
    Mutator.swap_operands: 3,
    Mutator.lengthen_list: 3,
    Mutator.change_operator: 4,
    Mutator.change_dtype: 7,
    Mutator.change_layout: 4,
    Mutator.change_numbers: 5,
    Mutator.change_role: 3,
    Mutator.make_weights: 2,
    Mutator.change_size: 7,
    Mutator.equal_sizes: 3,
    Mutator.change_rank: 4,
    Mutator.make_dynamic: 1,
}


def _numbers_of(call: OpCall) -> list[tuple[str, float]]:
    """The arguments that may as well be whole as real."""
    loose = {p.name for p in parameters(call.op) if p.kind in ("number", "Tensor")}
    given = ((name, value) for name, value in call.arguments.items() if name in loose)
    return [(name, v) for name, v in given if type(v) in (int, float) and abs(v) < 2**31]


def _arguments(call: OpCall) -> list[tuple[str, Any]]:
    """With the defaults of those that are left out."""
    return [(p.name, call.arguments.get(p.name, p.default)) for p in parameters(call.op)]


def _ref_at(case: Case, values: Values, place: Place | None) -> Ref:
    """An earlier pass may have changed the graph, so that a place is none of the case's."""
    calls = list(case.calls.items())
    if place is None or place.call >= len(calls):
        raise Invalid
    key, call = calls[place.call]
    own = [ref for ref in values if ref.node == key]
    refs = own if place.read is None else list(dict.fromkeys(call.reads))[place.read :]
    if not refs:
        raise Invalid
    return refs[0]


def _statistics(call: OpCall, drawer: Drawer) -> Values:
    """Copies of the running statistics, which a call may update although they are shared."""
    refs = (v for name, v in call.arguments.items() if name.startswith("running") and v)
    return {ref: drawer.values[ref].clone() for ref in refs if ref in drawer.values}


def _with_argument(call: OpCall, name: str, value: Any) -> OpCall:
    return call.without(name) if value is OMITTED else call.but(**{name: value})


def _rewired(call: OpCall, old: Ref, new: Ref) -> OpCall:
    return call.reading(lambda ref: new if ref == old else ref)


def without_call(case: Case, key: int, values: Values) -> Case:
    """Its readers get inputs of the same shapes."""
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
        sizes = {n: v for n, v in call.arguments.items() if n in SIZED and type(v) is list}
        nodes[key] = call.but(**{name: list(map(change, v)) for name, v in sizes.items()})
    return case.put(nodes)
