"""New cases from old ones. Each mutation varies something that the author of a pass may forget."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch

from workbench.fuzzing.cases import operators
from workbench.fuzzing.cases.arguments import DTYPES
from workbench.fuzzing.cases.blocks import decomposed
from workbench.fuzzing.cases.case import (
    Case,
    Invalid,
    OpCall,
    Ref,
    Values,
    parameters,
    resized,
    without_call,
)
from workbench.fuzzing.cases.inputs import EXTREME, LAYOUTS, ORDINARY, Input
from workbench.fuzzing.cases.maker import TRIES, CaseMaker, with_argument

MOST_CALLS, _LONGEST_LIST = 12, 16
_Edge = tuple[int, Ref]  # A call, and a value that it reads.


class Mutator(CaseMaker):
    """A maker of cases that also mutates them. `_WEIGHTS` says how often each mutation is drawn."""

    def mutated(self, case: Case) -> Case | None:
        """The case after one to three mutations. None if none gives a valid case."""
        result = None
        for _ in range(self._rng.choice((1, 1, 1, 2, 2, 3))):
            result = self._once(result or case) or result
        return result

    def _once(self, case: Case) -> Case | None:
        [mutation] = self._rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        values, limit = case.run(), max(MOST_CALLS, len(case.calls))
        for _ in range(TRIES):
            with contextlib.suppress(Invalid):
                changed = self._valid(mutation(self, case, values))
                if changed and repr(changed) != repr(case) and len(changed.calls) <= limit:
                    return changed
        return None

    def _edge(self, case: Case) -> _Edge:
        return self._pick([(key, ref) for key, call in case.calls.items() for ref in call.reads])

    def _result(self, case: Case, values: Values) -> Ref:
        calls = case.calls
        return self._pick([*values, *[ref for ref in values if ref.node in calls] * 4])

    def _changed_inputs(
        self, case: Case, change: Callable[[Input], Input], chance_of_all: float
    ) -> Case:
        is_all = self._rng.random() < chance_of_all
        keys = list(case.inputs) if is_all else [self._pick(list(case.inputs))]
        return case.put({key: change(case.inputs[key]) for key in keys})

    # Structure

    def add_reader(self, case: Case, values: Values) -> Case:
        drawer = self._drawer(case, values)
        self._read(drawer, self._operator(0.5), self._result(case, values))
        return case.put(drawer.nodes)

    def flatten_result(self, case: Case, values: Values) -> Case:
        """Add a reader that shows wrong strides: `view` raises, `as_strided` misreads."""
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
        return case.put(drawer.nodes | {key: case.calls[key].rewired(ref, new)}, key)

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
        return case.put(drawer.nodes | {key: case.calls[key].rewired(ref, new)}, key)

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
        """Add a copy of a call, perhaps with one argument changed."""
        with_numbers = [key for key, call in case.calls.items() if _numbers_of(call)]
        key, twin = self._pick([*case.calls, *with_numbers * 3]), case.next_key
        case = case.put({twin: case.calls[key]})
        change = self._pick([None, *[self.retype_number] * 3, self.redraw_argument])
        return change(case, values, twin) if change else case

    def repeat_graph(self, case: Case, values: Values) -> Case:
        """The same calls again, on a result of the first."""
        start = self._pick(list(case.inputs))
        result, offset = case.outputs(values)[0], case.next_key

        def moved(ref: Ref) -> Ref:
            if ref.node in case.calls:
                return Ref(ref.node + offset, ref.part)
            return result if ref.node == start else ref

        return case.put({key + offset: call.reading(moved) for key, call in case.calls.items()})

    def return_too(self, case: Case, values: Values) -> Case:
        return replace(case, returned=(*case.returned[-1:], self._result(case, values)))

    def return_constant(self, case: Case, values: Values) -> Case:
        """Return a value that depends on no input. If it is folded, all calls share one tensor."""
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
        return case.put(drawer.nodes | {key: with_argument(call, parameter.name, value)}, key)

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
        """Lengthen a list of tensors, since passes split long ones at a backend's limit."""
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
        """Make all sizes equal, so that a shape no longer tells one dim from another."""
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
