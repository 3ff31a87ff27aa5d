"""A reduced failure, as users see it."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from workbench.engine.pipeline import Pipeline
from workbench.execution.conditions import working_conditions
from workbench.graph.modules import copy_module
from workbench.graph.program import Program
from workbench.graph.subgraph import operator_count
from workbench.investigate.reduce.reduction import Reduction
from workbench.investigate.repro import folder as files
from workbench.investigate.repro.compiler_case import CompilerCase, calls_a_compiler, compiler_case
from workbench.lineage.changes import show_call
from workbench.recording.step import FailedStep
from workbench.results.finding import Finding
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, map_tensors, show_value, tensors_in


def can_reduce(pipeline: Pipeline, finding: Finding) -> bool:
    """Whether a finding has the values, and the graph or the compiler, that a repro needs."""
    placement, index = pipeline.judge.runner.placement, finding.stage_index
    if placement.moves and placement.device.type == "meta":
        return False
    is_edit = index > 0 and not pipeline.judged[index].is_compiled
    return is_edit or calls_a_compiler(pipeline.up_to(index), finding)


class Repro:
    """A reduced failure: `before(*args)` works, and `graph_module(*args)` shows the symptom.

    Of a fault that only compiling brings about, both are the graph to compile.
    """

    def __init__(self, reduction: Reduction, original: Finding) -> None:
        self._reduction, failure = reduction, reduction.failure
        self.finding = failure.finding if failure else original
        self._workaround: Callable[[], str] = str  # Words for a setting that avoids the fault.
        self.about_test = ""  # After `save`, a sentence on what `test_repro.py` runs.
        sources = [source for _, source in failure.passes] if failure else []
        self.passes = [
            s.as_given for s in sources if callable(s.function) and not s.policy.is_builtin
        ]
        if failure:
            self._subgraph = failure.subgraph
            self._before, self._after = (step.program for step in failure.pipeline.steps[-2:])
        elif self._case:
            self._subgraph = self._case.subgraph
            self._before = self._after = self._subgraph.program
        else:
            raise reduction.obstacle()
        self.op_count = operator_count(self._after)

    @cached_property
    def _case(self) -> CompilerCase | None:
        pipeline, finding = self._reduction.pipeline, self._reduction.finding
        with working_conditions():
            return compiler_case(pipeline, finding) if calls_a_compiler(pipeline, finding) else None

    @cached_property
    def before(self) -> GraphModule:
        """The reduced graph that the guilty pass or the compiler is given."""
        return copy_module(self._before.module, Copier())

    @cached_property
    def graph_module(self) -> GraphModule:
        """After the pass. If the pass raises, the graph that it was given."""
        return copy_module(self._after.module, Copier())

    @cached_property
    def args(self) -> tuple[object, ...]:
        """The inputs of `before` and of `graph_module`."""
        return map_tensors(Copier(), self._subgraph.values)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write repro.py, tensors.pt, test_repro.py and README.md, once a fresh process fails."""
        target = files.require_room(folder, overwrite)
        self.about_test = files.save(
            self._reduction, self._case, self.code, target, self._workaround
        )
        return target

    @property
    def code(self) -> str:
        """The inputs, and the graph before and after the pass."""
        subgraph, lines = self._subgraph, []
        given = zip(self._before.placeholders, subgraph.values, subgraph.example, strict=False)
        for name, value, example in given:
            real, traced = _describe(value), _describe(example)
            claimed = getattr(self._before.nodes[name].meta.get("val"), "shape", ())
            if not all(isinstance(size, int) for size in claimed):
                traced = f"{tuple(claimed)}"
            lines.append(f"# {name}: {real}" + ("" if traced == real else f"; traced as {traced}"))
        stage, failure = " ".join(self.finding.stage.split()), self._reduction.failure
        if failure:
            lines.append(f"# before `{stage}`")
        lines += _listing(self._before)
        if failure and not isinstance(failure.pipeline.steps[-1], FailedStep):
            lines += [f"# after `{stage}`", *_listing(self._after)]
        return "\n".join(lines)

    @property
    def headline(self) -> str:
        """One line that says what fails, and in how many operators."""
        failure, case = self._reduction.failure, None if self._reduction.failure else self._case
        what = f"{self.finding.kind} in {self.op_count} op{'s' * (self.op_count != 1)}"
        if case:
            how = f"cut from stage `{case.stage}`" if case.is_reduced else "not reduced"
            return f"{what} under {case.name}, {how}"
        assert failure is not None
        names = " and ".join(f"`{name}`" for name, _ in failure.passes)
        how = "" if failure.calls_its_passes else " (its recorded edit)"
        return f"{what} after {names}{how}, cut from stage `{self._reduction.start}`"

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


def _listing(program: Program) -> list[str]:
    return [
        show_call(node, lambda name, prefix=prefix: prefix + name)  # type: ignore[misc]
        for prefix, body in program.walk()
        for node in body.nodes.values()
        if node.op != "placeholder"
    ]
