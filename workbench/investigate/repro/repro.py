"""A reduced failure, as users see it."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from workbench.engine.stage import JudgedStage
from workbench.graph.changes import show_call
from workbench.graph.modules import copy_module
from workbench.graph.subgraph import operator_count
from workbench.investigate.reduce.reduction import Reduction
from workbench.investigate.repro import folder as files
from workbench.results.finding import Finding
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, map_tensors, show_value, tensors_in


class Repro:
    """A reduced failure: `before(*args)` works, and `graph_module(*args)` shows the symptom."""

    def __init__(self, reduction: Reduction, original: Finding) -> None:
        self._reduction, self._original = reduction, original
        failure = reduction.failure
        self._before, self._after = failure.pipeline.stages[-2:]
        self.finding = failure.finding
        self.passes = [
            s.as_given for _, s in failure.passes if s.function and not s.policy.is_builtin
        ]
        self.op_count = operator_count(self._after.program)

    @cached_property
    def before(self) -> GraphModule:
        return copy_module(self._before.program.module, Copier())

    @cached_property
    def graph_module(self) -> GraphModule:
        """After the pass. If the pass raises, the graph that it was given."""
        return copy_module(self._after.program.module, Copier())

    @cached_property
    def args(self) -> tuple[Any, ...]:
        return map_tensors(Copier(), self._reduction.failure.subgraph.values)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write repro.py, tensors.pt, test_repro.py and README.md, once a fresh process fails."""
        target = files.require_room(folder, overwrite)
        files.save(self._reduction, self._original, self.code, target)
        return target

    @property
    def code(self) -> str:
        """The inputs, and the graph before and after the pass."""
        names = self._before.program.placeholders
        values = self._reduction.failure.subgraph.values
        lines = [f"# {name}: {_describe(v)}" for name, v in zip(names, values, strict=False)]
        stage = " ".join(self.finding.stage.split())
        lines += [f"# before `{stage}`", *_listing(self._before)]
        lines += (
            [f"# after `{stage}`", *_listing(self._after)] if self._after.step.gave_graph else []
        )
        return "\n".join(lines)

    @property
    def headline(self) -> str:
        failure = self._reduction.failure
        names = " and ".join(f"`{name}`" for name, _ in failure.passes)
        how = " (its recorded edit)" if failure.subgraph.recorded is not None else ""
        size = f"{self.op_count} op{'s' * (self.op_count != 1)}"
        start = self._reduction.start
        return f"{self.finding.kind} in {size} after {names}{how}, cut from stage `{start}`"

    def __repr__(self) -> str:
        return f"repro: {self.headline}\n{self.code}\n\n{self.finding}"


def _describe(value: Any) -> str:
    odd = [
        t
        for t in tensors_in(value)
        if is_plain(t) and (not t.is_contiguous() or t.storage_offset())
    ]
    layouts = (f", strides {t.stride()}, offset {t.storage_offset()}" for t in odd)
    return show_value(value) + "".join(layouts)


def _listing(stage: JudgedStage) -> list[str]:
    return [
        show_call(node, lambda name, prefix=prefix: prefix + name)  # type: ignore[misc]
        for prefix, body in stage.program.walk()
        for node in body.nodes.values()
        if node.op != "placeholder"
    ]
