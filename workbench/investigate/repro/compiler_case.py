"""The smallest part of a model on which a real compiler, called afresh, still goes wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from workbench import _torch
from workbench.engine.backends.narrowing import Narrower
from workbench.engine.pipeline import Pipeline
from workbench.graph.minimise import minimise
from workbench.graph.subgraph import Cutter, Subgraph, dynamic_shapes, whole
from workbench.investigate.reduce.reduction import regions_around
from workbench.investigate.repro import harness
from workbench.lineage.lineage import lineage_between
from workbench.recording.step import CompiledStep, Invocation, invocation_of
from workbench.results.finding import Finding
from workbench.tensors.comparison import gap
from workbench.tensors.snr import NoiseBound

_OF_RESULTS = ("shape", "dtype", "nonfinite", "values", "mutation", "crash", "pass_raised")


def _as_given(options: dict[str, object], draws: bool) -> list[dict[str, object]]:
    return [options]


@dataclass(frozen=True)
class CompilerCall:
    """How a repro calls one compiler."""

    title: str
    # As a `with_` function of `harness`. The script gets its source, and the imports of `harness`.
    compile_model: Callable[..., Callable[..., object]]
    packages: tuple[str, ...] = ()  # Whose versions the report gives.
    # From the user's options, and whether the graph draws random numbers, to those that a script
    # may use, the simplest first. The last are live objects, fit to compile with here.
    options: Callable[[dict[str, object], bool], Sequence[Mapping[str, object]]] = _as_given
    subject: Callable[[GraphModule], object] = lambda graph: graph  # What to compile of a subgraph.

    def compile_graph(
        self, options: Mapping[str, object], module: GraphModule, inputs: list[object]
    ) -> object:
        """With its options bound, this is a backend."""
        sizes = {"dynamic_shapes": shapes} if (shapes := dynamic_shapes(module)) else {}
        return self.compile_model(self.subject(module), tuple(inputs), {}, **options, **sizes)


BACKEND = CompilerCall("a backend", harness.with_backend)
OPCHECK = CompilerCall("a custom operator", harness.with_opcheck)
# By the name in an `Invocation`. Integrations add theirs.
COMPILERS = {"torch.export": CompilerCall("torch.export", harness.with_export)}


@dataclass(frozen=True)
class CompilerCase:
    """A compiler, and what to give it: part of a graph, or failing that the user's own call."""

    name: str
    compiler: CompilerCall
    options: Sequence[Mapping[str, Any]]
    stage: str  # That the subgraph is from.
    subgraph: Subgraph
    is_reduced: bool = False
    least_gap: float | None = None
    invocation: Invocation | None = None


def with_recompile(invocation: Invocation) -> Invocation:
    """With the compiler of its repros as `recompile`, unless it has its own."""
    call = COMPILERS.get(invocation.compiler)
    if invocation.recompile or call is None:
        return invocation

    def recompile(module: GraphModule, inputs: list[Any]) -> Any:
        return call.compile_graph(call.options(dict(invocation.options), False)[-1], module, inputs)

    return replace(invocation, recompile=recompile)


def calls_a_compiler(pipeline: Pipeline, finding: Finding) -> bool:
    """Whether a finding is the work of a compiler that a script can call."""
    step, invocation = pipeline.steps[finding.stage_index], invocation_of(pipeline.steps)
    if _is_of_registration(pipeline, finding):
        return True
    if finding.kind == "check":
        return False
    if invocation and not (finding.stage_index and invocation.compiler == "torch.export"):
        is_own_pass = finding.stage_index and pipeline.sources[-1].policy.is_repeatable
        return isinstance(step, CompiledStep) or not is_own_pass
    return isinstance(step, CompiledStep) and step.compiler.function is not None


def _is_of_registration(pipeline: Pipeline, finding: Finding) -> bool:
    """Whether a custom operator of the model belies its own schema or fake kernel."""
    if finding.stage_index or finding.slots or finding.kind not in ("stale_meta", "mutation"):
        return False
    node = pipeline.steps[0].program.nodes.get(finding.node or "")
    return node is not None and _torch.operator_of(node.target) is not None


def compiler_case(pipeline: Pipeline, finding: Finding) -> CompilerCase:
    """`pipeline` ends with the finding's stage."""
    invocation = invocation_of(pipeline.steps)
    compiler = getattr(pipeline.steps[-1], "compiler", None)
    if _is_of_registration(pipeline, finding):
        stage = pipeline.judged[0]
        assert stage.run is not None
        subgraph = Cutter(stage.program, stage.run).cut([finding.node or ""])
        return CompilerCase("opcheck", OPCHECK, [{}], stage.name, subgraph, True)
    start, options = 0, dict(invocation.options) if invocation else {}
    name: str
    if invocation and not (compiler and invocation.compiler == "torch.export"):
        name, call = invocation.compiler, COMPILERS[invocation.compiler]
    else:
        assert compiler is not None
        name, call, options = finding.stage, BACKEND, {"backend": compiler.function}
        start = max(stage.index for stage in pipeline.judged[:-1] if stage.run is not None)
        invocation = None
    stage, runner = pipeline.judged[start], pipeline.judge.runner
    assert stage.run is not None
    choices = call.options(options, any(step.drew_from for step in stage.run.steps.values()))
    known = name, call, choices, stage.name
    # What tracing gets wrong is in the graph already, so that the graph cannot show it.
    can_search = not (invocation and finding.raised and finding.raised.is_fatal)
    if can_search and finding.stage_index and finding.kind in _OF_RESULTS and not stage.run.crashes:
        lineage = lineage_between(pipeline.judged, start, finding.stage_index)
        seeds = {
            old for new in (finding.node or "", *finding.related) for old in lineage.ancestors(new)
        }
        if found := _SubgraphSearch(pipeline, start, finding, call, choices[-1]).smallest(seeds):
            return CompilerCase(*known, found[0], True, found[1], invocation)
    subgraph = whole(stage.program, runner.placement.value(runner.inputs.values))
    return CompilerCase(*known, subgraph, invocation=invocation)


class _SubgraphSearch:
    """The search for the smallest subgraph that the compiler fails on as the finding says."""

    def __init__(
        self, pipeline: Pipeline, start: int, finding: Finding, call: CompilerCall, options: Any
    ) -> None:
        stage, judge = pipeline.judged[start], pipeline.judge
        assert stage.run is not None
        self._finding, self._cutter = finding, Cutter(stage.program, stage.run, flat=True)
        bound = NoiseBound.across(step.policy.min_snr for step in pipeline.steps[start + 1 :])
        self._narrower = Narrower(
            options["backend"] if call is BACKEND else partial(call.compile_graph, options),
            self._cutter,
            judge.runner,
            bound or judge.tolerance,
            None,
            finding.kind == "mutation",
        )

    def smallest(self, seeds: set[str]) -> tuple[Subgraph, float | None] | None:
        """With the least difference that it shows."""
        units = next(filter(self._fails, regions_around(self._cutter, seeds)), None)
        if units is None:
            return None
        trial = self._narrower.trial(minimise(units, self._fails))
        gaps = (gap(each.new.value, each.old.value) for each in self._shown(trial.symptoms))
        sizes = (found.largest for found in gaps if found and 0 < found.largest < float("inf"))
        return trial.subgraph, min(sizes, default=None)

    def _fails(self, units: Sequence[str]) -> bool:
        if not units:
            return False
        trial, raised = self._narrower.trial(units), self._finding.raised
        if raised is None:
            return bool(self._shown(trial.symptoms))
        error = trial.run.error  # A compiler wraps it in its own, or keeps only its frames.
        return error is not None and (
            raised.root == error.root or raised.frames[-1:] == error.frames[-1:]
        )

    def _shown(self, symptoms: Any) -> list[Any]:
        is_write = self._finding.kind == "mutation"
        return [each for each in symptoms or () if (each.kind == "mutation") == is_write]
