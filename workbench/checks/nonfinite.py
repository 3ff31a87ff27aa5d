"""Following a NaN or an infinity from an output back to the node where it first appears."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench.checks.explain.explanation import finding_at
from workbench.graph.effects import effects_of
from workbench.graph.program import CALLS, Program, op_name
from workbench.graph.run import Run, Slot
from workbench.results.finding import Finding
from workbench.tensors.ranges import Range, range_of
from workbench.tensors.values import dtype_name, is_inexact, is_plain, leaves, tensors_in

_MOST_INPUTS = 4


@dataclass(frozen=True)
class Origin:
    """The first node with a NaN or an unintended infinity, on the way to an output."""

    node: str  # Its full name.
    lines: tuple[str, ...]  # What it gives, and from which inputs.
    symptom: str = ""  # What the output has.


def origin_of(program: Program, run: Run, slots: Iterable[Slot] | None = None) -> Origin | None:
    """Of these outputs, or of all. None if they are finite, but for the infinities of masks."""
    wanted = run.outputs.keys() if slots is None else set(slots)
    search = _Search(program, run)
    for slot, result in run.outputs.items() if run.steps else ():
        found = range_of(result.value) if slot in wanted and result.node else None
        if not (found and found.nonfinite and result.node):
            continue
        writers = run.steps[program.output or ""].writers
        if origin := search.behind([result.node, *writers]):
            return replace(origin, symptom=f"{result.label} is {_words(found)}")
    return None


def origin_behind(program: Program, run: Run, name: str) -> Origin | None:
    """Of one node's value. A later node may absorb it, as `rsqrt` does an infinity."""
    return _Search(program, run).behind([name]) if name in run.steps else None


def own_nonfinite(program: Program, run: Run, is_eagers_too: bool) -> list[Finding]:
    """The warning for a first graph, whose NaN or infinity no pass has brought in."""
    if (origin := origin_of(program, run)) is None:
        return []
    body, name = program.find(origin.node)
    lines = [origin.symptom + ", as in eager" * is_eagers_too, *origin.lines]
    finding = replace(
        finding_at("nonfinite", body, name, lines),
        severity="warning",
        node=origin.node,
        sites=(origin.node,),
        title=f"the model's result stops being finite at `{origin.node}` "
        f"({op_name(body.nodes[name])})",
        detail="origin",
        help="see the columns `max_abs` and `nonfinite` of stage.nodes",
    )
    return [finding]


def _words(found: Range) -> str:
    infinite = found.nonfinite > found.nans
    what = " or ".join(["NaN"] * bool(found.nans) + ["infinite"] * infinite)
    return f"{what} in {found.nonfinite} of {found.total} elements"


class _Search:
    """The walk back through one run. It stops at finite values, so what was absorbed is left."""

    def __init__(self, program: Program, run: Run) -> None:
        self._program, self._run = program, run
        self._range = functools.cache(self._range_of)

    def _range_of(self, name: str) -> Range:
        step = self._run.steps[name]
        return range_of([step.value, step.written]) or Range()

    def _sources(self, name: str) -> list[str]:
        """The nodes that may have handed a NaN or an infinity to this one."""
        step = self._run.steps[name]
        ranges = {source: range_of(value) for source, value in step.inputs.items()}
        given = [source for source, found in ranges.items() if found and found.nonfinite]
        return [n for n in (*given, *step.writers) if given and self._range(n).nonfinite]

    def behind(self, ends: list[str]) -> Origin | None:
        ends = [name for name in ends if self._range(name).nonfinite]
        sources: dict[str, list[str]] = {}
        pending = list(ends)
        while pending:
            if (name := pending.pop()) not in sources:
                sources[name] = self._sources(name)
                pending += sources[name]
        origins: dict[str, str] = {}  # For each node whose NaN or infinity is unintended.
        for name in sorted(sources, key=self._program.order.__getitem__):
            if inherited := [source for source in sources[name] if source in origins]:
                origins[name] = self._first(inherited, origins)
            elif not self._is_intended(name, sources[name]):
                origins[name] = name
        ends = [name for name in ends if name in origins]
        return self._described(self._first(ends, origins)) if ends else None

    def _first(self, names: list[str], origins: dict[str, str]) -> str:
        """A -inf often comes from a mask that overflowed, so a NaN or +inf beside it goes first."""

        def rank(name: str) -> tuple[bool, bool, int]:
            found, origin = self._range(name), origins[name]
            is_poison = effects_of(self._program.nodes[origin]).uninitialised
            is_masklike = found.nonfinite == found.negative_infinities
            return is_poison, is_masklike, self._program.order[origin]

        return origins[min(names, key=rank)]

    def _is_intended(self, name: str, masks: list[str]) -> bool:
        """Whether a node has no more than the infinities of its arguments and of these masks."""
        node, found, step = self._program.nodes[name], self._range(name), self._run.steps[name]
        if found.nans:
            return False
        if node.op not in CALLS:
            is_weight = isinstance(self._program.attributes.get(name), torch.nn.Parameter)
            return not (is_weight or (node.op == "placeholder" and found.positive_infinities))
        if step.bodies:
            return self._in_bodies(name) is None
        literals = leaves([node.args, node.kwargs])
        if any(isinstance(each, float) and math.isinf(each) for each in literals):
            return True
        given = tensors_in([step.inputs.get(mask) for mask in masks])
        is_pointwise = torch.Tag.pointwise in getattr(_torch.operator_of(node.target), "tags", ())
        if not (given and is_pointwise and isinstance(step.value, Tensor)):
            return bool(masks)
        if not all(map(is_plain, [*given, step.value])):
            return True
        masked = functools.reduce(torch.logical_or, map(torch.isinf, given))
        return not (step.value.isinf() & ~masked).any()

    def _in_bodies(self, name: str) -> Origin | None:
        for path, runs in self._run.steps[name].bodies.items():
            body = self._program.bodies[path]
            for origin in filter(None, (origin_of(body, run) for run in runs)):
                return replace(origin, node=f"{path}.{origin.node}")
        return None

    def _described(self, name: str) -> Origin | None:
        node, step = self._program.nodes[name], self._run.steps[name]
        if effects_of(node).uninitialised:  # Our own filling, and not what eager has there.
            return None
        if inner := self._in_bodies(name):
            return inner
        words = _words(self._range(name))
        if node.op not in CALLS:
            what = f"input `{name}`" if node.op == "placeholder" else f"`{node.target}`"
            return Origin(name, (f"{what} is {words} before anything runs",))
        lines = [f"it first appears at `{name}`, which is {words}"]
        inputs = [(source, range_of(value)) for source, value in step.inputs.items()]
        shown = [_input_words(source, found) for source, found in inputs if found]
        if shown:
            lines.append(f"from {'; '.join(shown[:_MOST_INPUTS])}")
        return Origin(name, (*lines, *_limit(step.value)))


def _input_words(name: str, found: Range) -> str:
    masked = f", with {found.nonfinite} of {found.total} masked" if found.nonfinite else ""
    return f"`{name}`, at most {found.max_abs:.4g} in magnitude{masked}"


def _limit(value: Any) -> list[str]:
    narrow = [t.dtype for t in tensors_in(value) if is_inexact(t) and t.dtype == torch.float16]
    return [f"{dtype_name(dtype)} ends at {torch.finfo(dtype).max:g}" for dtype in narrow[:1]]
