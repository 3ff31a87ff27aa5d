"""Changing a case so that it gets past a test of the pass that turned it down."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.fuzzing.cases.case import (
    Case,
    Invalid,
    OpCall,
    Ref,
    Values,
    parameters,
)
from workbench.fuzzing.cases.maker import TRIES
from workbench.fuzzing.cases.mutations import MOST_CALLS, Mutator
from workbench.fuzzing.cases.near_misses import NearMiss, Place


class Mender(Mutator):
    """A mutator that can also aim its change at a `NearMiss`."""

    def mended(self, case: Case, miss: NearMiss) -> Case | None:
        """The case with what the failed test asks for. None if no such case runs."""
        values = case.run()
        for _ in range(TRIES):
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
            if ref.node in case.calls:
                ways.append(partial(self.change_operator, key=ref.node))
            return self._pick(ways)(case, values, op=wanted)
        if miss.kind == "weight":
            node = self._pick([node for key, node in case.inputs.items() if key == ref.node])
            return case.put({ref.node: replace(node, role="parameter")})
        key, _ = self._pick(edges)
        new = _ref_at(case, values, wanted) if miss.kind == "same" else wanted
        case = case.put({key: case.calls[key].rewired(ref, new)})
        return replace(case, nodes=case.inputs | case.calls)  # Any call may then read any input.


def _arguments(call: OpCall) -> list[tuple[str, Any]]:
    """A call's arguments by name, with the defaults of those that it leaves out."""
    return [(p.name, call.arguments.get(p.name, p.default)) for p in parameters(call.op)]


def _ref_at(case: Case, values: Values, place: Place | None) -> Ref:
    """The value at a place. An earlier pass may have made a place that the case lacks."""
    calls = list(case.calls.items())
    if place is None or place.call >= len(calls):
        raise Invalid
    key, call = calls[place.call]
    own = [ref for ref in values if ref.node == key]
    refs = own if place.read is None else list(dict.fromkeys(call.reads))[place.read :]
    if not refs:
        raise Invalid
    return refs[0]
