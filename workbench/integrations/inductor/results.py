"""The lowerings of all that torch.compile was seen to do, and what to say beside them."""

from collections import Counter
from collections.abc import Iterator

from workbench.api.lowering import Lowering
from workbench.integrations.inductor.calls import FIRST_CALLS, CompiledFunction
from workbench.integrations.inductor.fixes import Origin, lowering_of
from workbench.integrations.inductor.lowerings import GraphJudge
from workbench.integrations.inductor.placing import CallJudge, JudgedCall
from workbench.integrations.inductor.watcher import CompileWatcher
from workbench.integrations.judging import Remark, WatchOptions, errors_of
from workbench.results.reasons import Reason


def lowerings(
    watcher: CompileWatcher, options: WatchOptions
) -> Iterator[tuple[str, Lowering] | Remark]:
    """A later call of a graph adds lowerings only if it shows something new."""
    numbers, shown, captured = dict[object, int](), set[str](), set[CompiledFunction]()
    with watcher.replaying():
        judged = [CallJudge(watcher, options, call).judged() for call in watcher.calls.calls]
        for stray in watcher.graphs.strays:
            graph = GraphJudge(watcher.api, watcher.adapter, options, stray).judged()
            first = graph.parts[graph.first].judged[0]
            is_users_error = first.run is not None and first.run.crashes
            judged += [JudgedCall(None, [graph])] * (not is_users_error)
    for found in judged:
        call = found.call
        captured |= {call.function} if call and found.graphs else set()
        for graph in found.graphs:
            key = graph.call.graph if graph.call else graph
            is_new = id(key) not in numbers and (call is None or call.shows_graphs)
            number = numbers.setdefault(id(key), len(numbers) + 1)
            for part, pipeline in graph.parts.items():
                news = {f"{call and id(call.function)} {f.id}" for f in errors_of(pipeline)}
                news |= {f"{number} {r.text}" for s in pipeline.judged for r in s.result.unchecked}
                news |= {f"{number} {part}"} if call is None or call.shows_graphs else set()
                if is_new or news - shown:
                    later = f"call {call.number}" if call and call.number > 1 else ""
                    title = ", ".join(filter(None, [f"graph {number}", part, later]))
                    origin = Origin(watcher, options, call) if call else None
                    yield title, lowering_of(options.checked(pipeline), origin, options.progress)
                shown |= news
    yield from _remarks(watcher, captured)


def _remarks(watcher: CompileWatcher, captured: set[CompiledFunction]) -> Iterator[Remark]:
    calls, checked = Counter[str](), Counter[str]()
    failed = {c.function: c.real.result.error for c in watcher.calls.calls if c.real.result.error}
    for function in watcher.calls.functions:
        name = function.compiled.name
        calls[name] += function.calls
        checked[name] += function.checked
        for obstacle in function.obstacles:
            yield Reason(
                "untried", f"a call of `{name}` {obstacle}, so it was not held against eager"
            )
        if function.checked and function not in captured:
            why = f"raises {failed[function]}" if function in failed else "gave Dynamo no graph"
            yield Reason("no_result", f"`{name}` {why}, so no graph of it was checked")
    for name, count in calls.items():
        if checked[name] == count > 1:
            yield f"all {count} calls of `{name}` were held against eager"
        elif 0 < checked[name] < count:
            yield (
                f"{checked[name]} of {count} calls of `{name}` were held against eager: the first "
                f"{FIRST_CALLS}, each that recompiled, and some with arguments of a new kind"
            )
