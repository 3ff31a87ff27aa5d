"""The lowerings of all that torch.compile was seen to do, and what to say beside them."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch

from workbench.api.objects.lowering import Lowering
from workbench.engine.whole_call import WholeCall
from workbench.execution.peers import peers
from workbench.graph.run import same_results
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.calls import CheckedCall
from workbench.integrations.inductor.compiled import backend_name
from workbench.integrations.inductor.fixes import CACHES, CompiledLowering, Origin
from workbench.integrations.inductor.graph_records import GraphCall, GraphCompile
from workbench.integrations.inductor.kernels import whole_compiler
from workbench.integrations.inductor.lowerings import GraphParts, GraphSteps
from workbench.integrations.inductor.watcher import CompileWatcher
from workbench.recording.intercept import own_errors_reported
from workbench.recording.step import Invocation
from workbench.results.frames import Frames
from workbench.results.reasons import Reason
from workbench.watching.judging import Remark, stopped, with_probes, without_graph
from workbench.watching.side_effects import side_effect_gap

_UNKNOWN = Reason("unseen", "a graph that was compiled before the block could not be traced again")
_NO_GROUP = Reason(
    "ranks", "a graph has collectives, and its process group was gone when the block ended"
)
_OUT_OF_STEP = Reason(
    "ranks", "a graph has collectives, and the other ranks did not come to judge the same call"
)
_OTHER_DRAWS = Reason(
    "random",
    "a graph draws with Inductor's own generator in a compile that was not seen, so its results "
    "were not compared; fallback_random=True makes it draw as eager does",
)
_REPEATED = Reason("gradients", "a second backward pass went through one call, and was not checked")
_MISSED = Reason(
    "unseen",
    "a compiled function was not found, as happens after gc.freeze(), so only the first call of "
    "each of its graphs was checked; call torch.compile inside the block",
)
_NOT_HELD = Reason("untried", "the call was not held against eager")


class WatchedCompiles(CompileWatcher):
    """The watcher of every `torch.compile`, with the lowerings of what it saw."""

    def lowerings(self) -> Iterator[tuple[str, Lowering] | Remark | Frames]:
        """The lowerings and remarks. A later call adds one only if it shows something new."""
        self.calls.finish()
        numbers, shown, options = dict[object, int](), set[Hashable](), self.options
        compiles: list[GraphCompile | None] = []  # That of each lowering.
        for call, graph in _judged(self):
            if isinstance(graph, Reason):
                yield graph
                continue
            real = graph.call
            number = numbers.setdefault(real.graph if real else graph, len(numbers) + 1)
            for part, checked in graph.parts.items():
                news: set[Hashable] = {(call and call.function, f.id) for f in checked.findings}
                news |= {
                    (number, gap) for stage in checked.stages for gap in stage.result.unchecked
                }
                if real is None or real.shows_graph:
                    news.add((number, part))
                if news - shown:
                    later = f"call {call.number}" if call and call.number > 1 else ""
                    compiles.append(real.graph if real else None)
                    name = f"graph {number}{self.frames.origin(compiles[-1])}"
                    title = ", ".join(filter(None, [name, part, later]))
                    is_last = part not in ("joint", "before AOTAutograd")
                    own = options if is_last else replace(options, checks=())
                    lowering = CompiledLowering(with_probes(own, checked), [], options.progress)
                    lowering.origin = Origin(self, real) if real else None
                    yield title, lowering
                shown |= news
        yield from _remarks(self)
        yield self.frames.summary(compiles)


def _judged(watcher: CompileWatcher) -> list[tuple[CheckedCall | None, GraphParts | Reason]]:
    found: list[tuple[CheckedCall | None, GraphParts | Reason]] = []
    left_out = _without_their_ranks(watcher)
    for call in watcher.calls.calls:
        with own_errors_reported():
            found += [(call, each) for each in _of_call(watcher, call, left_out)]
    for stray in watcher.graphs.strays:
        with own_errors_reported():
            judged = left_out.get(stray) or _of_graph(watcher, stray, None)
            found += [(None, judged)] if judged else []
    return found


def _without_their_ranks(watcher: CompileWatcher) -> dict[GraphCall, Reason]:
    """The calls with collectives that other ranks will not join. Judging one would hang."""
    kept = [*(graph for call in watcher.calls.calls for graph in call.kept), *watcher.graphs.strays]
    joint = [real for real in kept if real.needs_ranks]
    if joint and not torch.distributed.is_initialized():
        return dict.fromkeys(joint, _NO_GROUP)
    if not joint or (ranks := peers()) is None:
        return {}
    first = [real for real in joint if real.shows_graph]
    plan = [
        (real.graph.is_seen, real.has_gradients, [f.name for f in real.graph.forward.frames])
        for real in first
        if real.graph.recorder
    ]
    judged = first if ranks.all_come_with(repr(plan)) else []
    return {real: _OUT_OF_STEP for real in joint if real not in judged}


def _of_call(
    watcher: CompileWatcher, call: CheckedCall, left_out: dict[GraphCall, Reason]
) -> list[GraphParts | Reason]:
    """The judged graphs of a call, with its result against the eager function."""
    report, error = call.report, call.error
    if error and (error.type_name in internals.REFUSALS or (report and report.eager_error)):
        return []  # What `fullgraph` asks for, or the user's own error.
    judged = [left_out.get(graph) or _of_graph(watcher, graph, call) for graph in call.kept]
    graphs = [each for each in judged if isinstance(each, GraphParts)]
    whole = report.whole if report else WholeCall(gap=_NOT_HELD)
    if report and (raised := report.traced_error) and not error:
        # The child is to blame for that error, unless a graph raises here too.
        runs = (graph.first.pipeline.judged[0].run for graph in graphs)
        if any(run and run.crashes for run in runs):
            return list(filter(None, judged))
        text = f"the call was not held against eager: in a child process, it raises {raised}"
        whole = WholeCall(gap=Reason("untried", text))
    if report is None and not any(graph.shows_graph for graph in call.kept):
        return list(filter(None, judged))
    has_failed = any(each.graph.recorder and each.graph.forward.has_failed for each in call.kept)
    if whole.finding and error and call.stop and call.stop.stack_trace and not has_failed:
        failure = stopped(watcher.options, call.stop, _invocation(watcher, None, call))
        return [*filter(None, judged), GraphParts(None, {"": failure})]
    position = -1 if report is None or report.position is None else report.position
    holder = judged[position] if -len(judged) <= position < len(judged) else None
    if whole.finding and not isinstance(holder, GraphParts):
        holder = GraphParts(None)
        holder.add("", without_graph(watcher.options))
        judged.append(holder)
    for graph in [holder] if whole.finding and isinstance(holder, GraphParts) else graphs:
        part, first = next(iter(graph.parts.items()))
        graph.parts[part] = replace(first, whole_call=whole.result(first.pipeline.judged[0]))
    return list(filter(None, judged))


def _of_graph(
    watcher: CompileWatcher, real: GraphCall, call: CheckedCall | None
) -> GraphParts | Reason | None:
    """A graph's pipelines, or a gap. None if it raises as its code does: the user's own error."""
    graph = real.graph
    if graph.module is None:
        return _UNKNOWN
    if not watcher.graphs.is_private and (gap := side_effect_gap(graph.module, real.whole.inputs)):
        return gap
    raises = bool(call and call.report and call.report.eager_error)
    terms = watcher.api, watcher.adapter, watcher.options
    invocation = _invocation(watcher, real, call) if call else None
    steps = GraphSteps(*terms, real, invocation, eager_raises=raises)
    parts = _parts(watcher, steps)
    if isinstance(parts, Reason):
        return parts
    run = parts.first.pipeline.judged[0].run
    if run is None or not run.crashes or raises:
        return parts
    if real.whole.called and real.whole.called.error:
        return None
    is_dynamos = call and call.report and call.report.whole.finding
    text = f"Dynamo's graph cannot be run apart from its program: it raises {run.raised}"
    return parts if is_dynamos or graph.forward.has_failed else Reason("not_runnable", text)


def _parts(watcher: CompileWatcher, steps: GraphSteps) -> GraphParts | Reason:
    real, graph = steps.call, steps.call.graph
    backward = watcher.options.gradients and any(real.differentiable) and not real.has_gradients
    if backward or ("backward" in graph.errors and not real.backward):
        private = watcher.recompile(real, backward=True)
        return replace(replace(steps, call=private).parts(), call=real)
    if graph.is_seen or real.whole.called is None:
        return steps.parts()
    return _parts_of_unseen(watcher, steps)


def _parts_of_unseen(watcher: CompileWatcher, steps: GraphSteps) -> GraphParts | Reason:
    """The real call against Dynamo's graph, or the stages of a private compile that agrees."""
    real, graph, found = steps.call, steps.call.graph, GraphParts(steps.call)
    name = f"ddp_optimizer+{backend_name(graph.backend)}" if graph.is_split else ""
    found.add("", brief := steps.brief(name))
    is_blind = brief.outcome != "ok" and graph.hides_its_draws(watcher.api)
    # The user's own backend and passes are called again only to place a fault. A private compile
    # is of the graph in one piece, so it draws other seeds than DDP's parts.
    is_stock = graph.is_stock(watcher.api) and not graph.is_split
    is_worth_it = is_stock or (brief.outcome == "error" and not is_blind)
    if real.needs_ranks or not (graph.runs_alone and is_worth_it):
        return _OTHER_DRAWS if is_blind else found
    private = watcher.recompile(real)
    parts = replace(replace(steps, call=private).parts(), call=real)
    assert real.whole.called is not None
    if private.whole.called is None or private.graph.forward.has_failed:
        return _OTHER_DRAWS if is_blind else found
    is_same = same_results(real.whole.called, private.whole.called)
    if is_blind and parts.first.pipeline.outcome == "incomplete":  # Some draw cannot be followed.
        return parts if is_same else _OTHER_DRAWS
    if is_blind:
        steps = replace(steps, seeds_from=private.graph.forward.frames)
        found.add("", brief := steps.brief(name))
    if brief.outcome == "error" and not parts.errors and graph.cache and not graph.is_split:
        source = CACHES[graph.cache]
        culprit = f"its code came from {source}, and a private compile without the caches is right"
        remedy = f"switch the cache off with `{graph.cache}`, or clear it"
        found.add("", steps.brief("cache", f"{steps.words}{culprit}", remedy))
        return found
    agrees = bool(parts.errors) == (brief.outcome == "error")
    return parts if agrees and (is_same or brief.outcome != "incomplete") else found


def _invocation(watcher: CompileWatcher, graph: GraphCall | None, call: CheckedCall) -> Invocation:
    """How to repeat a call. Where a graph was reused, the calls that compiled it come first."""
    compiled = call.function.compiled
    keywords = {"backend": compiled.backend, "dynamic": compiled.dynamic}
    if isinstance(compiled.backend, watcher.api.inductor):
        keywords = {
            "options": (graph and graph.graph.config) or compiled.backend.config,
            "dynamic": compiled.dynamic,
        }
    same = (each for each in watcher.calls.calls if each.function is call.function)
    earlier = [each for each in same if each.number < call.number and each.kept]
    is_reused = (graph and graph.graph.cache) or call.has_news
    calls = tuple(each.arguments for each in (*(earlier if is_reused else ()), call))
    given = compiled.target, calls, bool(graph and graph.has_gradients), call.words
    return Invocation(
        "torch.compile", keywords, *given, whole_compiler(watcher.api, graph) if graph else None
    )


def _remarks(watcher: CompileWatcher) -> Iterator[Remark]:
    calls, checked, traced = Counter[str](), Counter[str](), Counter[str]()
    judged = {call.function for call in watcher.calls.calls if call.has_news or not call.error}
    for function in watcher.calls.functions:
        name = function.compiled.name
        calls[name] += function.calls
        checked[name] += function.checked
        traced[name] += function.traced
        yield from function.gaps
        if function.backward_error and (function.ran_backward or watcher.options.gradients):
            text = f"in a child process, their backward pass raises {function.backward_error}"
            yield Reason("gradients", f"Dynamo's gradients of `{name}` went unchecked: {text}")
        if not function.has_graphs and function not in judged:
            why = f"raises {function.error}" if function.error else "gave Dynamo no graph"
            yield Reason("no_result", f"`{name}` {why}, so no graph of it was checked")
    if watcher.graphs.has_repeated_backward:
        yield _REPEATED
    if watcher.calls.has_missed_function:
        yield _MISSED
    for name, count in calls.items():
        if traced[name] == checked[name] == count > 1:
            yield f"all {count} calls of `{name}` were held against eager"
        elif checked[name] and count > 1:
            yield (
                f"{checked[name]} of {count} calls of `{name}` were held against its graphs, and "
                f"{traced[name]} against eager: all while that was cheap, then ever fewer"
            )
