"""The inputs worth trying, the most telling first."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from workbench.graph.inputs import Inputs
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.investigate.scenarios.probes.index_range import index_limit
from workbench.investigate.scenarios.probes.layouts import layout_variants, show_layout
from workbench.investigate.scenarios.probes.roles import Role, role_of
from workbench.investigate.scenarios.probes.sizes import DynamicSizes
from workbench.investigate.scenarios.probes.values import Variant, far_variants, value_variants
from workbench.recording.capture.interface import Arguments
from workbench.results.probe import Family, Probe
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors

aten = torch.ops.aten
_COMPARISONS = {
    *(aten.gt, aten.ge, aten.lt, aten.le, aten.eq, aten.ne, aten.threshold),
    *(aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh),
}
_MOST_THRESHOLDS = 6
_Variants = Callable[[str, Tensor], Iterable[Variant]]  # Of an input, given with its name.


class Candidates:
    """The probes that can be made from one example."""

    def __init__(
        self,
        program: Program,
        run: Run,
        inputs: Inputs,
        dynamic_shapes: Any,
        arguments: Callable[[tuple[Any, ...]], Arguments],
    ) -> None:
        """`arguments` gives the model's call for the values of the graph's placeholders."""
        self._arguments = arguments
        self._program, self._run, self._inputs = program, run, inputs
        self._sizes = DynamicSizes(program, inputs.values, dynamic_shapes)
        # A tensor that is passed twice stays one tensor, under its first name.
        self._tensors: dict[str, Tensor] = {}
        for name, value in zip(inputs.names, inputs.values, strict=True):
            is_new = not any(value is known for known in self._tensors.values())
            if isinstance(value, Tensor) and is_new and program.nodes[name].users:
                self._tensors[name] = value
        self._roles = {name: role_of(name, program, run) for name in self._tensors}

    def __iter__(self) -> Iterator[Probe]:
        """Families take turns, so that a small budget still tries some of each."""
        sizes = (self.probe(words, "size", values) for words, values in self._sizes.variants())
        by_role = [self._values(role) for role in dict.fromkeys(self._roles.values()) if role]
        layouts = self._of_each("layout", list(self._tensors), lambda _, x: layout_variants(x))
        turns = zip_longest(self._second_call(), sizes, *by_role, layouts)
        return filter(None, chain.from_iterable(turns))

    def far_values(self) -> Iterator[Probe]:
        return self._of_each("values", self._named("real"), lambda _, x: far_variants(x))

    def probe(self, description: str, family: Family, values: tuple[Any, ...]) -> Probe:
        lent = map_tensors(Copier(), values)  # A user may call a model that writes to them.
        return Probe(description, family, *self._arguments(lent), values)

    def _named(self, role: Role) -> list[str]:
        return [name for name, other in self._roles.items() if other == role]

    def _second_call(self) -> Iterator[Probe]:
        if any(r.written for slot, r in self._run.results.items() if slot.kind == "attribute"):
            yield self.probe("the model is called a second time", "state", self._inputs.values)

    def _values(self, role: Role) -> Iterator[Probe]:
        thresholds = _thresholds(self._program)

        def variants(name: str, value: Tensor) -> Iterator[Variant]:
            made = [value]
            for words, variant in value_variants(value, role, thresholds, self._index_limit(name)):
                if not any(torch.equal(variant, earlier) for earlier in made):
                    made.append(variant)
                    yield words, variant

        return self._of_each("values", self._named(role), variants)

    def _index_limit(self, name: str) -> int | None:
        given = zip(self._inputs.names, self._inputs.values, strict=True)
        nodes = [self._program.nodes[n] for n, value in given if value is self._tensors[name]]
        return index_limit(nodes, self._run)

    def _of_each(self, family: Family, names: list[str], variants: _Variants) -> Iterator[Probe]:
        """A variant of all tensors at once, and then of each alone, in case that was refused."""
        by_words: dict[str, dict[str, Tensor]] = {}
        for name in names:
            for words, variant in variants(name, self._tensors[name].detach()):
                by_words.setdefault(words, {})[name] = variant
        for words, changed in by_words.items():
            yield self._changed(family, words, changed)
        for words, changed in by_words.items():
            for name in changed if len(changed) > 1 else ():
                yield self._changed(family, words, {name: changed[name]})

    def _changed(self, family: Family, words: str, changed: dict[str, Tensor]) -> Probe:
        by_id = {id(self._tensors[name]): variant for name, variant in changed.items()}
        values = tuple(by_id.get(id(value), value) for value in self._inputs.values)
        names = ", ".join(f"`{name}`" for name in changed)
        description = f"each of {names} {words}" if len(changed) > 1 else f"{names} {words}"
        if family == "layout" and len(changed) == 1:
            [(name, variant)] = changed.items()
            description += f", with {show_layout(variant, self._tensors[name])}"
        return self.probe(description, family, values)


def _thresholds(program: Program) -> list[float]:
    found = [
        float(argument)
        for _, body in program.walk()
        for node in body.nodes.values()
        if getattr(node.target, "overloadpacket", None) in _COMPARISONS
        for argument in node.args
        if isinstance(argument, (int, float)) and abs(argument) < torch.inf
    ]
    return list(dict.fromkeys(found))[:_MOST_THRESHOLDS]
