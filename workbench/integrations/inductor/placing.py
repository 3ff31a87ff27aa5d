"""Placing each difference between a compiled call and the eager one."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from workbench.checks.explain.explanation import finding_at
from workbench.checks.locate.symptoms import difference_between
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.calls import CheckedCall
from workbench.integrations.inductor.graphs import GraphCall
from workbench.integrations.inductor.lowerings import GraphJudge, JudgedGraph, lost_error
from workbench.integrations.inductor.watcher import CompileWatcher, PrivateCompile
from workbench.integrations.judging import (
    WatchOptions,
    rewritten,
    with_findings,
    with_remarks,
    without_graph,
)
from workbench.investigate.call_differences import Difference, differences_between
from workbench.investigate.eager_values import first_node_unlike_eager
from workbench.recording.backend import Backend
from workbench.recording.intercept import intercepted
from workbench.recording.real_call import CallResult, eager_rerun, eagerly
from workbench.recording.step import Invocation
from workbench.results.reasons import ROUNDING_FLIPS, Reason
from workbench.tensors import rounding
from workbench.tensors.comparison import equal

CACHES = {"enable_autograd_cache": "AOTAutograd's cache", "fx_graph_cache": "the FX graph cache"}
_OWN_NUMBERS = Reason(
    "random",
    "the call drew from Inductor's own generator, so a compile with `fallback_random` was checked "
    "in its place; set that option to check the call itself",
)
_OTHER_NUMBERS = Reason("random", "the compiled function draws other random numbers than eager")
_VARIES = Reason("varies", "the eager function gives other results each time, even when seeded")
_NO_GRADIENTS = Reason("gradients", "the call's gradients could not be held against eager's")
_ASKS = "the function asks whether it is being compiled, and does other work if it is"
# Dynamo's other backends, each with the work that it adds and the stage that stands for that.
_LADDER = (
    ("eager", "trace", "Dynamo"),
    ("aot_eager", "aot_autograd", "AOTAutograd"),
    ("aot_eager_decomp_partition", "aot_autograd", "Inductor's decompositions and partitioner"),
)


@dataclass
class JudgedCall:
    """The graphs that one call ran, with all that was found in them and around them."""

    call: CheckedCall | None
    graphs: list[JudgedGraph] = field(default_factory=list)


class CallJudge:
    """The judge of one call. It compiles privately where the user's own compile was not seen."""

    def __init__(self, watcher: CompileWatcher, options: WatchOptions, call: CheckedCall) -> None:
        self._watcher, self._options, self._call = watcher, options, call
        self._api, self._found = watcher.api, JudgedCall(call)

    def judged(self) -> JudgedCall:
        call, real = self._call, self._call.real.result
        if real.error and (call.eager.error or real.error.type_name in internals.REFUSALS):
            return self._found  # The user's own error, or what `fullgraph` asks for.
        is_random = self._draws_own_numbers()
        if is_random and not call.shows_graphs:
            call.function.checked -= 1  # The first call has said why.
            return self._found
        replay = self._replay({"fallback_random": True} if is_random else {})
        result, graphs = (replay.result, replay.graphs) if replay else (real, call.graphs)
        found = self._judge(result, graphs, replay is None)
        if is_random:
            self._remark(-1, _OWN_NUMBERS)
        elif replay and (stale := self._only_in(real, found, replay.result)):
            self._blame_reuse(stale)
        if call.real.tap.was_heard and call.eager.gradients is None and not call.eager.error:
            self._remark(-1, _NO_GRADIENTS)
        return self._found

    def judged_with(self, setting: Mapping[str, Any]) -> JudgedCall:
        """The call as it would be under another setting."""
        falls_back = {"fallback_random": True} if self._call.eager.drew else {}
        replay = self._watcher.replay(self._call, options={**falls_back, **setting})
        self._judge(replay.result, replay.graphs, is_real=False)
        return self._found

    def _judge(
        self, result: CallResult, graphs: list[GraphCall], is_real: bool
    ) -> list[Difference]:
        self._found.graphs = [self._graph(graph) for graph in graphs]
        found = self._differences(result)
        if found and not any(graph.errors for graph in self._found.graphs):
            self._place(self._unexplained(found), result, is_real)
        return found

    def _differences(self, result: CallResult, old: CallResult | None = None) -> list[Difference]:
        call = self._call
        return differences_between(result, old or call.eager, call.real, self._options.tolerance)

    def _draws_own_numbers(self) -> bool:
        call = self._call
        backend = call.function.compiled.backend
        if not (call.eager.drew and isinstance(backend, self._api.inductor)) or call.is_private:
            return False
        assert call.settings is not None
        falls_back = backend.config.get(
            "fallback_random", call.settings.values[2]["fallback_random"]
        )
        return not falls_back and any(d.in_numbers for d in self._differences(call.real.result))

    def _replay(self, options: Mapping[str, Any]) -> PrivateCompile | None:
        call = self._call
        is_seen = all(
            each.graph.is_seen and (each.backward or "backward" not in each.graph.errors)
            for each in call.graphs
        )
        lacks_backward = self._options.gradients and not call.real.tap.was_heard
        if lacks_backward and call.real.result.differentiable:
            self._watcher.make_up_backward(call)
        elif not options and is_seen and (call.graphs or call.real.result.error or call.is_private):
            return None
        return self._watcher.replay(call, options=options, goes_on=not options)

    def _graph(self, call: GraphCall) -> JudgedGraph:
        judged = self._graph_judge(call).judged()
        first = judged.parts[judged.first]
        if self._call.eager.error and call.whole.called and not call.whole.called.error:
            judged.parts[judged.first] = lost_error(first)
        return judged

    def _graph_judge(self, call: GraphCall, earlier: Sequence[CheckedCall] = ()) -> GraphJudge:
        """A repro makes the `earlier` calls first."""
        checked, compiled = self._call, self._call.function.compiled
        keywords = {"options": call.graph.config or {}, "dynamic": compiled.dynamic}
        if not isinstance(compiled.backend, self._api.inductor):
            keywords = {"backend": compiled.backend, "dynamic": compiled.dynamic}
        loans = [each.real.saved.loan() for each in (*earlier, checked)]
        calls = tuple((loan.args, loan.kwargs) for loan in loans)
        backward = checked.real.tap.was_heard
        invocation = Invocation("torch.compile", keywords, compiled.target, calls, backward)
        return GraphJudge(self._api, self._watcher.adapter, self._options, call, invocation)

    def _unexplained(self, found: list[Difference]) -> list[Difference]:
        """A difference is rounding where Dynamo's graph gives what eager does, and was judged."""
        pairs = [pair for graph in self._found.graphs for pair in graph.pairs]

        def is_judged(difference: Difference) -> bool:
            return difference.in_numbers and any(
                equal(new, difference.new) and not difference_between(old, difference.old)
                for new, old in pairs
            )

        return [difference for difference in found if not is_judged(difference)]

    def _place(self, found: list[Difference], result: CallResult, is_real: bool) -> None:
        """Find the first of Dynamo's backends with which a private compile shows the same."""
        if not found:
            return None
        call, keys = self._call, {difference.key for difference in found}
        if any(d.key in keys for d in self._differences(self._eager_again())):
            return self._remark(0, _VARIES)
        for backend, stage, who in _LADDER:
            replay = self._watcher.replay(call, backend)
            shown = [d for d in self._differences(replay.result) if d.key in keys]
            if shown and stage == "trace":
                return self._blame_dynamo(shown, replay)
            if shown and call.eager.drew and all(d.in_numbers for d in shown):
                return self._remark(-1, _OTHER_NUMBERS)
            # Decompositions round differently, and each graph was judged with that in mind.
            if shown := [d for d in shown if backend == "aot_eager" or not d.in_numbers]:
                shown = [d for d in shown if not (d.in_numbers and _is_near(d))]
            if shown:
                line = f'torch.compile(backend="{backend}") shows this too, so it comes from {who}'
                return self._blame(stage, shown, line)
        if is_real and not all(graph.is_first for graph in call.graphs):
            afresh = self._watcher.replay(call).result
            if stale := self._only_in(result, self._differences(afresh), afresh):
                return self._blame_reuse(stale)
        if certain := [difference for difference in found if not difference.in_numbers]:
            name = internals.backend_name(call.function.compiled.backend)
            line = 'with backend="aot_eager_decomp_partition" this does not show'
            return self._blame(name, certain, line)
        if not all(map(_is_near, found)):
            self._remark(-1, _OTHER_NUMBERS if call.eager.drew else ROUNDING_FLIPS)
        return None

    def _eager_again(self) -> CallResult:
        call = self._call
        rerun = eager_rerun(call.real, call.function.compiled.function)
        with eagerly():
            rerun.backward(call.real.tap.entering)
        return rerun.result

    def _only_in(self, real: CallResult, known: list[Difference], other: Any) -> list[Difference]:
        """The user's differences from eager that a private compile does not share."""
        own = {d.key for d in self._differences(real, other)} - {
            d.key for d in known if not _is_near(d)
        }
        found = self._differences(real)
        return [d for d in found if d.key in own and not (d.in_numbers and _is_near(d))]

    def _blame_dynamo(self, found: list[Difference], replay: PrivateCompile) -> None:
        with _posing_as_compiled():
            keys = {difference.key for difference in found}
            asks = not any(
                d.key in keys for d in self._differences(replay.result, self._eager_again())
            )
        if asks:
            return self._remark(0, Reason("opaque", f"{_ASKS}, so it is not held against eager"))
        line = 'torch.compile(backend="eager") shows this too, so it comes from Dynamo\'s tracing'
        return self._blame(
            "trace", found, line, "keep this code out of the graph with torch.compiler.disable"
        )

    def _blame_reuse(self, found: list[Difference]) -> None:
        """The private compile is right, so the user's call ran code that was made for another."""
        call = self._call
        same = (each for each in self._watcher.calls.calls if each.function is call.function)
        earlier = [each for each in same if each.number < call.number and each.shows_graphs]
        judges = [self._graph_judge(graph, earlier) for graph in call.graphs]
        graphs = [JudgedGraph(judge.call, {"": judge.start()}) for judge in judges]
        for graph in graphs:
            assert graph.call is not None
            cache, called, start = graph.call.graph.cache, graph.call.whole.called, graph.parts[""]
            if not (cache and called):
                continue
            served = Backend("cache", None, {start.steps[0].program: called})
            pipeline = self._options.extended(start, [served])
            if pipeline.judged[-1].own_findings:
                lines = (
                    f"this is {self._words}, whose code came from {CACHES[cache]}\n"
                    "a private compile without the caches is right"
                )
                remedy = f"switch the cache off with `{cache}`, or clear it"
                graph.parts[""] = rewritten(
                    pipeline,
                    lambda f: replace(f, cause=f"{f.cause}\n{lines}", help=remedy, detail=cache),  # noqa: B023
                )
                self._found.graphs = [graph]
                return
        self._found.graphs = graphs or self._found.graphs
        line = "it ran a graph that was compiled for an earlier call, and a new compile is right"
        remedy = "Dynamo has no guard on something that changed: pass it in as a tensor or argument"
        self._blame("trace", found, line, remedy, "reused")

    @property
    def _words(self) -> str:
        return f"call {self._call.number} of `{self._call.function.compiled.name}`"

    def _blame(
        self, stage: str, found: list[Difference], line: str, remedy: str = "", detail: str = ""
    ) -> None:
        first = min(found, key=lambda d: ("crash", "shape", "dtype", d.kind).index(d.kind))
        graph, node = self._holder(), None
        if stage == "trace" and first.kind != "crash":
            graph, node = self._diverging(first) or (graph, None)
        pipeline = graph.parts[graph.first]
        index = next(
            (s.index for s in pipeline.judged if s.name == stage), len(pipeline.judged) - 1
        )
        if stage != "trace":
            node = _giver_of(first, graph, index)
        lines = [f"against the eager function, {first.line}", f"this is {self._words}", line]
        finding = finding_at(first.kind, pipeline.judged[index].program, node, lines)
        title = "" if node else f"`{pipeline.judged[index].name}` changes what the call does"
        finding = replace(finding, help=remedy, title=title, detail=detail or first.path)
        graph.parts[graph.first] = with_findings(pipeline, index, [finding])

    def _diverging(self, difference: Difference) -> tuple[JudgedGraph, str | None] | None:
        call, graphs = self._call, self._found.graphs
        stages = [graph.parts[graph.first].judged[0] for graph in graphs]
        with eagerly():
            found = first_node_unlike_eager(call.real, call.function.compiled.function, stages)
        if found:
            return graphs[found[0]], found[1]
        givers = ((graph, _giver_of(difference, graph, 0)) for graph in graphs)
        return next((pair for pair in givers if pair[1]), None)

    def _holder(self) -> JudgedGraph:
        """The last graph, or an empty one where Dynamo captured none."""
        if not self._found.graphs:
            self._found.graphs.append(JudgedGraph(None, {"": without_graph(self._options)}))
        return self._found.graphs[-1]

    def _remark(self, index: int, reason: Reason) -> None:
        graph = self._holder()
        graph.parts[graph.first] = with_remarks(graph.parts[graph.first], index, reason)


def _is_near(difference: Difference) -> bool:
    new, old = difference.new, difference.old
    can_round = difference.in_numbers and rounding.can_round(new) and rounding.can_round(old)
    return can_round and rounding.is_near("loose", new, old)


def _giver_of(difference: Difference, graph: JudgedGraph, index: int) -> str | None:
    """The node whose value the caller got, if it is a result of this graph."""
    called = graph.call and graph.call.whole.called
    run = graph.parts[graph.first].judged[index].run
    if not (called and run and isinstance(difference.new, Tensor)):
        return None
    results = zip(called.outputs, run.outputs.values(), strict=False)
    return next((result.node for value, result in results if equal(value, difference.new)), None)


@contextlib.contextmanager
def _posing_as_compiled() -> Iterator[None]:
    with (
        intercepted(torch.compiler.is_compiling, lambda _: True),
        intercepted(torch.compiler.is_dynamo_compiling, lambda _: True),
    ):
        yield
