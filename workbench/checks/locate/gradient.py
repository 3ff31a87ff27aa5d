"""The forward node that is responsible for a gradient that differs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from workbench.checks.compare.gradients import GradientPair
from workbench.checks.compare.pair import Pair
from workbench.checks.compare.symptoms import Symptom
from workbench.checks.explain.edits import explain
from workbench.checks.explain.explanation import finding_at, inside_body
from workbench.execution.backward import CannotDifferentiate
from workbench.graph.run import Run, Slot
from workbench.results.finding import Finding


def gradient_finding(comparison: GradientPair, symptoms: Sequence[Symptom]) -> Finding:
    pair, news = comparison.pair, {old: new for new, old in comparison.slots.items()}
    # A gradient that differs says more than an output that has lost its `grad_fn`.
    first = min(symptoms, key=lambda symptom: symptom.slot not in news)
    slots = [news[symptom.slot] for symptom in symptoms if symptom.slot in news]
    starts = [name for slot in slots for name in _readers(pair, slot)]
    finding = _Locator(comparison, pair).finding(starts)
    others = f"; that of {len(slots) - 1} more differs too" if len(slots) > 1 else ""
    cause = "\n".join(filter(None, [f"outputs agree, and {first.line}{others}", finding.cause]))
    return replace(finding, cause=cause, slots=frozenset(slots))


def _arrived_at(run: Run, name: str) -> Tensor:
    step = run.steps[name]
    return torch.zeros_like(step.value) if step.gradient is None else step.gradient


def _is_tracked(run: Run, name: str) -> bool:
    return name in run.steps and run.steps[name].needs_grad


def _readers(pair: Pair, slot: Slot) -> list[str]:
    if slot.kind == "input":
        return [pair.after.placeholders[int(slot.key)]]
    return [name for name in pair.after.attributes if pair.after.nodes[name].target == slot.key]


class _Locator:
    """A search against the flow of a wrong gradient, for the last node that it differs at."""

    def __init__(self, comparison: GradientPair, pair: Pair, prefix: str = "") -> None:
        self._comparison, self._pair, self._prefix = comparison, pair, prefix
        self._program = pair.after

    def finding(self, starts: Iterable[str]) -> Finding:
        pair, run = self._pair, self._comparison.new
        reached = self._reach(starts, run)
        wrong = [name for name, differs in reached.items() if differs]
        last = max(wrong, key=self._program.order.__getitem__, default=None)
        name = self._culprit(last, reached, run) if last else None
        if name is None:
            return finding_at("gradient", pair.after, last, [])
        for path, body in pair.body_pairs(name):
            if body.changes.has_edits:
                inner = _Locator(self._comparison, body, f"{self._prefix}{path}.")
                found = inner.finding(body.after.placeholders)
                if found.node:
                    return inside_body(found, path, pair.lineage.bodies[path][0])
        why = explain(pair, name)
        if not (why.removed and name in pair.lineage.same):
            why.help = self._remedy(name, run)
        sites = self._sites(name, why.pattern)
        finding = finding_at("gradient", pair.after, name, self._lines(name, last, run), why)
        return replace(finding, sites=sites)

    def _arrived(self, run: Run, name: str) -> Tensor | None:
        full = self._prefix + name
        return _arrived_at(run, full) if full in run.steps else None

    def _expected(self, full_name: str) -> list[Tensor]:
        """The gradients that may reach a node: that of any old node it stands for, or their sum."""
        old, olds = self._comparison.old, self._comparison.matched.get(full_name, [])
        each = [_arrived_at(old, name) for name in olds]
        return [*each, torch.stack(each).sum(0)] if len(each) > 1 else each

    def _differs(self, name: str, run: Run) -> bool | None:
        arrived, expected = self._arrived(run, name), self._expected(self._prefix + name)
        if arrived is None or not expected or not _is_tracked(run, self._prefix + name):
            return None
        return all(self._comparison.differ(arrived, old) for old in expected)

    def _reach(self, starts: Iterable[str], run: Run) -> dict[str, bool | None]:
        """Whether the gradient differs at each node after these, up to those where it agrees."""
        reached: dict[str, bool | None] = {}
        pending = list(starts)
        while pending:
            name = pending.pop()
            if name not in reached:
                reached[name] = self._differs(name, run)
                if reached[name] is not False:
                    pending += [user.name for user in self._program.nodes[name].users]
        return reached

    def _is_suspect(self, name: str) -> bool:
        pair = self._pair
        bodies = (pair.changes.bodies.get(path) for path in pair.after.bodies_of(name))
        return pair.changes.is_edited(name) or any(body and body.has_edits for body in bodies)

    def _culprit(self, last: str, reached: dict[str, bool | None], run: Run) -> str | None:
        """An edited node that passes the gradient on to `last`, or else the nearest ahead of it."""
        order = self._program.order
        users = [user.name for user in self._program.nodes[last].users]
        region = sorted(self._reach(users, run), key=order.__getitem__)
        suspects = [name for name in region if self._is_suspect(name)]
        suspects.sort(key=lambda name: not _is_tracked(run, self._prefix + name))
        telling = [name for name in suspects if self._cuts(name, run) or self._poisons(name, run)]
        ahead = [n for n in reached if order[n] <= order[last] and self._is_suspect(n)]
        nearest = sorted(ahead, key=order.__getitem__)[-1:]
        return next(iter([*telling[-1:], *suspects[:1], *nearest]), None)

    def _flows(self, name: str, run: Run) -> tuple[Tensor | None, list[Tensor]]:
        sources = (self._arrived(run, source) for source in self._program.calls[name].inputs)
        return self._arrived(run, name), [found for found in sources if found is not None]

    def _poisons(self, name: str, run: Run) -> bool:
        arrived, passed = self._flows(name, run)
        is_finite = arrived is not None and bool(arrived.isfinite().all())
        if not is_finite or all(found.isfinite().all() for found in passed):
            return False
        # Another reader of the same input may be the one. A pole shows as an infinity or a zero.
        value = run.steps[self._prefix + name].value
        alone = all(len(source.users) == 1 for source in self._program.nodes[name].all_input_nodes)
        selects = self._program.nodes[name].target is torch.ops.aten.where.self
        return alone or not (selects or (value.isfinite().all() and value.all()))

    def _cuts(self, name: str, run: Run) -> bool:
        full, node = self._prefix + name, self._program.nodes[name]
        tracked = any(
            _is_tracked(run, self._prefix + source.name) for source in node.all_input_nodes
        )
        olds = self._comparison.matched.get(full, ())
        flowed = any(_is_tracked(self._comparison.old, old) for old in olds)
        stops = flowed or node.target is torch.ops.aten.detach.default
        return tracked and stops and not _is_tracked(run, full)

    def _lines(self, name: str, last: str | None, run: Run) -> list[str]:
        if self._cuts(name, run):
            return [f"no gradient flows back through `{name}`"]
        if self._poisons(name, run):
            line = f"a finite gradient reaches `{name}`, and NaN or infinity leaves it"
            if not run.steps[self._prefix + name].value.isfinite().all():
                line += ": its result is not finite, even where a later node discards it"
            return [line]
        return [f"going backward, the gradient first differs at `{last}`"]

    def _remedy(self, name: str, run: Run) -> str:
        if self._poisons(name, run):
            return f"clamp the input of `{name}` to where its derivative is finite"
        return f"give the rewrite at `{name}` the derivative of what it replaces, or skip this case"

    def _sites(self, name: str, pattern: object) -> tuple[str, ...]:
        """Run again with the old gradient at every node, so that no site hides those ahead."""
        pair = self._pair
        alike = {n for n in pair.after.nodes if pair.changes.is_edited(n)} - {name}
        alike = {n for n in alike if pair.after.nodes[n].target == pair.after.nodes[name].target}
        alike = {n for n in alike if explain(pair, n).pattern == pattern}
        if not alike:
            return (name,)

        def old_gradient(full_name: str, arrived: Tensor) -> Tensor | None:
            expected = self._expected(full_name)
            agrees = any(not self._comparison.differ(arrived, old) for old in expected)
            return expected[0].to(arrived.dtype) if expected and not agrees else None

        try:
            run = self._comparison.run_again(old_gradient)
        except CannotDifferentiate:
            return (name,)
        wrong = [n for n in pair.after.nodes if self._differs(n, run)]
        blamed = {self._culprit(n, {n: True}, run) for n in wrong}
        return (name, *sorted(alike & blamed, key=pair.after.order.__getitem__))
