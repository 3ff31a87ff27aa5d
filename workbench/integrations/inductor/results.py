"""The lowerings of all that torch.compile was seen to do, and what to say beside them."""

from collections import Counter
from collections.abc import Hashable, Iterator

from workbench.api.lowering import Lowering
from workbench.api.options import Options
from workbench.integrations.inductor.calls import CheckedCall, CompiledFunction
from workbench.integrations.inductor.fixes import Origin, lowering_of
from workbench.integrations.inductor.lowerings import GraphParts, GraphSteps
from workbench.integrations.inductor.placing import CallSteps
from workbench.integrations.inductor.watcher import CompileWatcher
from workbench.integrations.judging import Remark, with_probes
from workbench.results.reasons import Reason


def lowerings(watcher: CompileWatcher, options: Options) -> Iterator[tuple[str, Lowering] | Remark]:
    """A later call of a graph adds lowerings only if it shows something new."""
    numbers, shown, captured = dict[object, int](), set[Hashable](), set[CompiledFunction]()
    with watcher.replaying():
        judged: list[tuple[CheckedCall | None, GraphParts]] = [
            (call, graph)
            for call in watcher.calls.calls
            for graph in CallSteps(watcher, options, call).graphs()
        ]
        for stray in watcher.graphs.strays:
            graph = GraphSteps(watcher.api, watcher.adapter, options, stray).parts()
            first = graph.first.pipeline.judged[0]
            if not (first.run and first.run.crashes):  # That is the user's own error.
                judged.append((None, graph))
    for call, graph in judged:
        captured |= {call.function} if call else set()
        key, is_shown = graph.call.graph if graph.call else graph, not call or call.shows_graphs
        number = numbers.setdefault(id(key), len(numbers) + 1)
        for part, checked in graph.parts.items():
            news: set[Hashable] = {(call and call.function, f.id) for f in checked.findings}
            news |= {(number, gap) for stage in checked.stages for gap in stage.result.unchecked}
            news |= {(number, part)} if is_shown else set()
            if news - shown:
                later = f"call {call.number}" if call and call.number > 1 else ""
                title = ", ".join(filter(None, [f"graph {number}", part, later]))
                origin = Origin(watcher, options, call) if call else None
                yield title, lowering_of(with_probes(options, checked), origin, options.progress)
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
                f"{checked[name]} of {count} calls of `{name}` were held against eager: all while "
                "that was cheap, then ever fewer, and each that recompiled"
            )
