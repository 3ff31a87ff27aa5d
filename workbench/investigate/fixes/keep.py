"""The fewest nodes or modules that a lossy pass must leave in float32 to meet its bound."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from torch.fx import GraphModule

from workbench import _torch
from workbench.checks.compare.comparison import compare
from workbench.engine.pipeline import Pipeline
from workbench.errors import listed
from workbench.graph.minimise import minimise
from workbench.graph.modules import copy_module
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Run
from workbench.investigate.cost import FlopCounter
from workbench.investigate.fixes.observers import is_annotated
from workbench.investigate.fixes.proof import patched
from workbench.recording.passes.apply import PassCaller
from workbench.recording.passes.conventions import Pass
from workbench.recording.step import FailedStep
from workbench.tensors.values import is_inexact, tensors_in

_MOST_TRIALS = 400  # For modules, and again for nodes.


@runtime_checkable
class TakesKeep(Protocol):
    """A pass that can be told what to leave in float32, as `passes.to_dtype` can."""

    def keeping(self, names: Sequence[str]) -> "TakesKeep": ...
    def rewrite(self, gm: GraphModule, memo: dict[Hashable, Any], with_meta: bool) -> None: ...


@dataclass(frozen=True)
class KeepSet:
    """Nodes or modules to leave in float32, and the pass that does so."""

    names: tuple[str, ...]
    source: Pass
    flops_share: float | None  # Of the graph that the pass is given.
    is_minimal: bool  # The search ran to its end, so no single one can go.

    @property
    def description(self) -> str:
        share = "" if self.flops_share is None else f", with {self.flops_share:.1%} of the FLOPs"
        doubt = "" if self.is_minimal else f"; the search stopped after {_MOST_TRIALS} trials"
        return f"keep {listed(self.names)} in float32{share}{doubt}"


class KeepSearch:
    """The search for one failing lossy stage, the last of a pipeline. Each trial is a real run."""

    def __init__(self, pipeline: Pipeline, tick: Callable[[], None]) -> None:
        self._pipeline, self._tick, self._stage = pipeline, tick, pipeline.judged[-1]
        self._pair = pipeline.pair(self._stage.index - 1, self._stage.index)
        source = pipeline.sources[-1]
        assert isinstance(source, Pass)
        self._source, self._takes_keep = source, isinstance(source.function, TakesKeep)
        self._memo: dict[Hashable, Any] = {}
        self._latest: Run | None = None
        self._modules = {
            name: body.place(local).module
            for name in self._candidates()
            for body, local in [self._pair.before.find(name)]
        }

    def keep_sets(self) -> Iterator[KeepSet]:
        """One of nodes, and then one of whole modules, which outlasts another trace."""
        units = self._units()
        chosen, is_minimal = self._fewest(units)
        whole = [node for unit in chosen for node in units[unit]]
        nodes, are_minimal = self._fewest({name: [name] for name in self._modules if name in whole})
        if len(nodes) < len(self._modules):
            yield self._keep_set(nodes, nodes, are_minimal)
        if self._takes_keep and len(chosen) < len(units) and set(chosen) != set(nodes):
            names = [n for u in chosen for n in ([u] if self._is_leaf(u) else units[u])]
            yield self._keep_set(names, whole, is_minimal)

    def _candidates(self) -> list[str]:
        """The nodes that compute on real numbers, the noisiest last."""
        before, run, found = self._pair.before, self._pair.before_run, []
        for prefix, body in before.walk() if self._takes_keep else [("", before)]:
            for name, node in body.nodes.items():
                step = run.find(prefix + name) if node.op in CALLS else None
                operator = _torch.operator_of(node.target)
                is_free = self._takes_keep and (operator is None or not operator._schema.returns)
                is_real = step and any(map(is_inexact, tensors_in([step.value, step.inputs])))
                if is_real and not is_free and node.op != "call_module":
                    found.append(prefix + name)
        found = [name for name in before.nodes if is_annotated(before.nodes[name])] or found
        noisy = self._stage.result.loss.nodes if self._stage.result.loss else ()
        olds = [old for each in noisy for old in self._stage.lineage.ancestors(each.node)]
        rank = {old: position for position, old in reversed(list(enumerate(olds)))}
        return sorted(found, key=lambda name: -rank.get(name, len(olds)))

    def _units(self) -> dict[str, list[str]]:
        """Each module's own nodes, by its path. A node of the model itself stands alone."""
        units = defaultdict[str, list[str]](list)
        for name in reversed(self._modules):
            units[self._modules[name] or name].append(name)
        return dict(reversed(units.items()))

    def _is_leaf(self, path: str) -> bool:
        """Whether `keep` takes a path to mean its unit and no more."""
        others = (module for module in self._modules.values() if module.startswith(f"{path}."))
        return not any(others) and self._modules.get(path, path) in (path, "")

    def _fewest(self, units: dict[str, list[str]]) -> tuple[tuple[str, ...], bool]:
        trials = 0

        def suffice(chosen: tuple[str, ...]) -> bool:
            nonlocal trials
            trials += 1
            nodes = [name for unit in chosen for name in units[unit]]
            return bool(nodes) and trials <= _MOST_TRIALS and self._meets_bound(nodes)

        return minimise(list(units), suffice), trials <= _MOST_TRIALS

    def _keeping(self, names: Sequence[str]) -> Pass:
        source = self._source
        if self._takes_keep:
            return replace(source, function=source.function.keeping(names))
        words = f"keep {listed(names)} in float32"
        return patched(source, self._pair.before.exported, words, hidden=names)

    def _meets_bound(self, names: Sequence[str]) -> bool:
        self._tick()
        pair, source = self._pair, self._keeping(names)
        if self._takes_keep:
            module = copy_module(pair.before.module, lambda tensor: tensor)
            source.function.rewrite(module, self._memo, with_meta=False)
            program = Program(module)
        else:
            caller = PassCaller(self._pipeline.scenario)
            step = caller.call(self._stage.name, self._pipeline.steps[:-1], source)
            if isinstance(step, FailedStep):
                return False
            program = step.program
        run = self._latest = pair.runner.run(program, self._latest)
        both = compare(pair.before_run, run, pair.tolerance, aspects=("values",))
        return not (run.crashes or both.errors)

    def _keep_set(self, names: Sequence[str], nodes: Sequence[str], is_minimal: bool) -> KeepSet:
        pair = self._pair
        flops = FlopCounter().count(pair.before, pair.before_run, pair.runner)
        total = sum(flops.get(name) or 0 for name in pair.before.nodes)
        share = sum(flops.get(name) or 0 for name in nodes) / total if total else None
        order = {name: index for index, name in enumerate(flops)}
        first = {self._modules[name]: order[name] for name in nodes} | order
        names = tuple(sorted(names, key=first.__getitem__))
        return KeepSet(names, self._keeping(names), share, is_minimal)
