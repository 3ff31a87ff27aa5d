"""Finding out where a difference between a compiled call and the eager one first shows."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.api.options import Options
from workbench.checks.locate.symptoms import Symptom, difference_between
from workbench.engine.whole_call import compare_calls, judge_whole_call
from workbench.graph.run import Run
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.calls import CheckedCall
from workbench.integrations.inductor.graphs import GraphCall
from workbench.integrations.inductor.lowerings import GraphParts, GraphSteps
from workbench.integrations.inductor.watcher import CompileWatcher, PrivateCompile
from workbench.integrations.judging import WATCHED, extended, without_graph
from workbench.investigate.eager_values import first_node_unlike_eager
from workbench.recording.backend import Backend
from workbench.recording.intercept import intercepted
from workbench.recording.real_call import eager_rerun, eagerly
from workbench.recording.step import Compiler, Invocation, WholeCall
from workbench.results.reasons import Reason
from workbench.tensors.comparison import equal

CACHES = {"enable_autograd_cache": "AOTAutograd's cache", "fx_graph_cache": "the FX graph cache"}
_OWN_NUMBERS = Reason(
    "random",
    "the call drew from Inductor's own generator, so a compile with `fallback_random` was checked "
    "in its place; set that option to check the call itself",
)
_VARIES = Reason("varies", "the eager function gives other results each time, even when seeded")
_NO_GRADIENTS = Reason("gradients", "the call's gradients could not be held against eager's")
_ASKS = Reason(
    "opaque",
    "the function asks whether it is being compiled, and does other work if it is, so it is not "
    "held against eager",
)


class CallSteps:
    """The pipelines of one call. It compiles privately where the real compile was not seen."""

    def __init__(
        self, watcher: CompileWatcher, options: Options, call: CheckedCall, narrows: bool = True
    ) -> None:
        self._watcher, self._options, self._call = watcher, options, call
        self._api, self._narrows, self._graphs = watcher.api, narrows, list[GraphParts]()

    def graphs(self) -> list[GraphParts]:
        call, real = self._call, self._call.real.result
        if real.error and (call.eager.error or real.error.type_name in internals.REFUSALS):
            return []  # The user's own error, or what `fullgraph` asks for.
        is_random = self._draws_own_numbers()
        if is_random and not call.shows_graphs:
            call.function.checked -= 1  # The first call has said why.
            return []
        replay = self._replay({"fallback_random": True} if is_random else {})
        result, graphs = (replay.result, replay.graphs) if replay else (real, call.graphs)
        holder, whole = self._placed(result, graphs)
        if replay and not is_random and (stale := self._only_in(real, replay.result)):
            holder, whole = self._reused(stale)
        lacks = call.real.tap.was_heard and not (call.eager.gradients or call.eager.error)
        return self._with(holder, whole, *[_OWN_NUMBERS] * is_random, *[_NO_GRADIENTS] * lacks)

    def graphs_with(self, setting: Mapping[str, Any]) -> list[GraphParts]:
        """The call as it would be under another setting."""
        falls_back = {"fallback_random": True} if self._call.drew else {}
        replay = self._watcher.replay(self._call, options={**falls_back, **setting})
        return self._with(*self._placed(replay.result, replay.graphs))

    def _with(self, holder: GraphParts | None, whole: WholeCall, *gaps: Reason) -> list[GraphParts]:
        """The whole call goes with its holder: by default the last graph, or else an empty one."""
        if not self._graphs and (gaps or self._differences(whole.run)):
            self._graphs.append(GraphParts(None))
            self._graphs[0].add("", without_graph(self._options))
        for graph in [holder] if holder else self._graphs[-1:]:
            part, first = next(iter(graph.parts.items()))
            graph.parts[part] = replace(
                first,
                whole_call=judge_whole_call(whole, first.stages, self._options.tolerance),
                unreached=(*first.unreached, *gaps),
            )
        return self._graphs

    def _placed(self, result: Run, graphs: list[GraphCall]) -> tuple[GraphParts | None, WholeCall]:
        self._graphs = [self._steps(graph).parts() for graph in graphs]
        whole, found = self._whole(result), self._differences(result)
        if any(graph.errors for graph in self._graphs):
            return None, replace(whole, is_explained=True)
        everything = frozenset(symptom.slot for symptom in found)
        if not (found := [symptom for symptom in found if not self._was_judged(symptom)]):
            return None, replace(whole, rounded=everything)
        slots = {symptom.slot for symptom in found}
        if any(symptom.slot in slots for symptom in self._differences(self._eager_again())):
            return None, replace(whole, gap=_VARIES)
        traced = self._watcher.replay(self._call, "eager")
        if shown := [each for each in self._differences(traced.result) if each.slot in slots]:
            return self._of_dynamo(shown, traced)
        is_reused = not all(graph.is_first for graph in graphs)
        if is_reused and (stale := self._only_in(result, self._watcher.replay(self._call).result)):
            return self._reused(stale)
        # Dynamo is right, and each graph only rounds on its real inputs, or has a gap.
        stages = [s.result for g in self._graphs for part in g.parts.values() for s in part.stages]
        if gap := next((gap for stage in stages for gap in stage.unchecked), None):
            return None, replace(whole, gap=gap)
        is_inexact = any(row.result in ("close", "rounding") for s in stages for row in s.compared)
        line = 'with backend="eager" this does not show'
        return None, replace(whole, rounded=everything if is_inexact else frozenset(), culprit=line)

    def _whole(self, result: Run, **fields: Any) -> WholeCall:
        return WholeCall(self._call.eager, result, self._words, **fields)

    def _differences(self, result: Run, old: Run | None = None) -> list[Symptom]:
        return compare_calls(old or self._call.eager, result, self._options.tolerance).errors

    def _draws_own_numbers(self) -> bool:
        call = self._call
        backend = call.function.compiled.backend
        if not (call.drew and isinstance(backend, self._api.inductor)) or call.is_private:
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
        if lacks_backward and call.real.differentiable:
            self._watcher.make_up_backward(call)
        elif not options and is_seen and (call.graphs or call.real.result.error or call.is_private):
            return None
        return self._watcher.replay(call, options=options, goes_on=not options)

    def _steps(self, call: GraphCall, earlier: Sequence[CheckedCall] = ()) -> GraphSteps:
        """A repro makes the `earlier` calls first."""
        checked, compiled = self._call, self._call.function.compiled
        keywords = {"options": call.graph.config or {}, "dynamic": compiled.dynamic}
        if not isinstance(compiled.backend, self._api.inductor):
            keywords = {"backend": compiled.backend, "dynamic": compiled.dynamic}
        loans = [each.real.saved.loan() for each in (*earlier, checked)]
        calls = tuple((loan.args, loan.kwargs) for loan in loans)
        backward = checked.real.tap.was_heard
        invocation = Invocation("torch.compile", keywords, compiled.target, calls, backward)
        terms = invocation, self._narrows, checked.eager.error is not None
        return GraphSteps(self._api, self._watcher.adapter, self._options, call, *terms)

    def _was_judged(self, symptom: Symptom) -> bool:
        """Whether it lies between a graph's compiled code and that graph, which gives eager's."""
        return symptom.in_numbers and any(
            equal(new, symptom.new.value) and not difference_between(old, symptom.old.value)
            for graph in self._graphs
            for new, old in graph.pairs
        )

    def _eager_again(self) -> Run:
        call = self._call
        rerun = eager_rerun(call.real, call.function.compiled.function)
        with eagerly():
            rerun.backward(call.real.tap.entering)
        return rerun.result

    def _only_in(self, real: Run, private: Run) -> list[Symptom]:
        """The user's differences from eager that a private compile does not share."""
        own = {s.slot for s in self._differences(real, private) if not s.is_slight}
        own -= {s.slot for s in self._differences(private) if not s.is_slight}
        return [s for s in self._differences(real) if s.slot in own and not s.is_slight]

    def _of_dynamo(
        self, found: list[Symptom], traced: PrivateCompile
    ) -> tuple[GraphParts | None, WholeCall]:
        with _posing_as_compiled():
            posing = self._differences(traced.result, self._eager_again())
        if not {symptom.slot for symptom in found} & {symptom.slot for symptom in posing}:
            return None, self._whole(traced.result, gap=_ASKS)
        line = 'torch.compile(backend="eager") shows this too, so it comes from Dynamo\'s tracing'
        remedy = "keep this code out of the graph with torch.compiler.disable"
        holder, node = self._diverging(found[0])
        return holder, self._whole(
            traced.result, stage="trace", node=node, culprit=line, help=remedy
        )

    def _reused(self, found: list[Symptom]) -> tuple[GraphParts | None, WholeCall]:
        """The private compile is right, so the user's call ran code that was made for another."""
        call, whole = self._call, self._whole(self._call.real.result)
        same = (each for each in self._watcher.calls.calls if each.function is call.function)
        earlier = [each for each in same if each.number < call.number and each.shows_graphs]
        graphs = []
        for each in call.graphs:
            graphs.append(graph := GraphParts(each))
            graph.add("", start := self._steps(each, earlier).start())
            if not ((cache := each.graph.cache) and each.whole.called):
                continue
            lines = (
                f"this is {self._words}, whose code came from {CACHES[cache]}\n"
                "a private compile without the caches is right"
            )
            remedy = f"switch the cache off with `{cache}`, or clear it"
            served = Compiler(None, each.whole.called, culprit=lines, help=remedy)
            step = Backend.seen("cache", start.steps[0].program, served, WATCHED)
            pipeline = extended(self._options, start, [step])
            if pipeline.judged[-1].own_findings:
                graph.add("", pipeline)
                self._graphs = [graph]
                return graph, replace(whole, is_explained=True)
        self._graphs = graphs or self._graphs
        line = "it ran a graph that was compiled for an earlier call, and a new compile is right"
        remedy = "Dynamo has no guard on something that changed: pass it in as a tensor or argument"
        holder, node = self._diverging(found[0])
        others = frozenset(s.slot for s in self._differences(whole.run)) - {s.slot for s in found}
        where: dict[str, Any] = {"stage": "trace", "node": node, "detail": "reused"}
        return holder, replace(whole, rounded=others, culprit=line, help=remedy, **where)

    @property
    def _words(self) -> str:
        return f"call {self._call.number} of `{self._call.function.compiled.name}`"

    def _diverging(self, symptom: Symptom) -> tuple[GraphParts | None, str | None]:
        call, graphs = self._call, self._graphs
        if symptom.kind == "crash":
            return None, None
        stages = [graph.first.pipeline.judged[0] for graph in graphs]
        with eagerly():
            found = first_node_unlike_eager(call.real, call.function.compiled.function, stages)
        if found:
            return graphs[found[0]], found[1]
        givers = ((graph, _giver_of(symptom, graph)) for graph in graphs)
        return next((pair for pair in givers if pair[1]), (None, None))


def _giver_of(symptom: Symptom, graph: GraphParts) -> str | None:
    """The node of Dynamo's graph whose value the caller got, if there is one."""
    called, run = graph.call and graph.call.whole.called, graph.first.pipeline.judged[0].run
    if not (called and run and isinstance(symptom.new.value, Tensor)):
        return None
    results = zip(called.outputs.values(), run.outputs.values(), strict=False)
    return next((own.node for real, own in results if equal(real.value, symptom.new.value)), None)


@contextlib.contextmanager
def _posing_as_compiled() -> Iterator[None]:
    with (
        intercepted(torch.compiler.is_compiling, lambda _: True),
        intercepted(torch.compiler.is_dynamo_compiling, lambda _: True),
    ):
        yield
