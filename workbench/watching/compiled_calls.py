"""Judging compiled code on the example, on its real calls, and on other sizes."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from workbench.api.options import Options
from workbench.engine.backends.trial import OF_STORAGE
from workbench.engine.pipeline import Pipeline
from workbench.errors import listed
from workbench.graph.run import Run
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.investigate.scenarios.probes.sizes import DynamicSizes
from workbench.recording.backend import Backend
from workbench.recording.step import Compiler, Eager
from workbench.results.reasons import Reason
from workbench.results.stage import gaps_of
from workbench.tensors.values import aspect, is_plain
from workbench.watching.compiled_model import CompiledModel, RealCall, are_same, own_call
from workbench.watching.dialect import Dialect
from workbench.watching.judging import Remark, errors_of, extended

_OTHER_SIZES = 3
_AFTER_FAULT = Reason("broken_input", "the runtime is not judged on what a faulty pass has made")
_OTHER_FORM = "its inputs have sizes, types or constants that the graph was not made for"
_TO_TELL = "to tell, call the model inside the block on these inputs, laid out as the example"
_OWN_LIMITS = "a runtime may have limits of its own on sizes"
_OTHER_AUTOCAST = "it ran under another autocast than the example"

Shown = tuple[str, CheckedPipeline]  # With the words for its call, if that is not the example.


class CompiledCalls:
    """The judgement of one compiled model. `graphs` has its passes, judged on the example."""

    def __init__(
        self, model: CompiledModel, graphs: Pipeline, dialect: Dialect, options: Options
    ) -> None:
        self._model, self._graphs, self._options = model, graphs, options
        names = [stage.name for stage in graphs.judged]
        self._reference = graphs.steps[model.reference(names) if model.reference else -1].program
        min_snr = model.policy.min_snr or dialect.min_snr(self._reference.module, None)
        self._policy = replace(model.policy, min_snr=min_snr)
        self._first, self._example = graphs.steps[0].program, graphs.scenario.inputs
        self._sizes = DynamicSizes(self._first, self._example.values, None)
        run = graphs.judged[0].run
        assert run is not None
        self._has_state = any(s.kind == "attribute" and r.written for s, r in run.results.items())
        self._draws = any(step.drew_from is not None for step in run.steps.values())
        self._known: set[Hashable] = set()  # The findings and gaps that have been shown.

    def judged(self, partitions: Sequence[Pipeline]) -> Iterator[Shown | Remark]:
        """Lowerings and remarks, up to the first error. A call must show something new."""
        model, graphs = self._model, self._graphs
        if not model.name:
            yield "", CheckedPipeline(graphs, unreached=tuple(model.gaps))
            return
        # Against an earlier graph, the code would be blamed for the faults of later passes too.
        if model.reference and any(map(errors_of, (graphs, *partitions))):
            yield "", CheckedPipeline(graphs, unreached=(_AFTER_FAULT,))
            return
        found, calls = self._on_example()
        shown = [("", found)] if found else []
        for call in self._with_own_calls(calls, found):
            if any(errors_of(each) for _, each in shown):
                break
            other = self._on_call(call, is_first=not shown)
            if isinstance(other, Reason):
                yield other
                continue
            if call in calls:
                model.checked += 1
            if other and self._note_shown(other):
                shown.append((call.words, other))
        if found is None:
            shown = self._with_example(shown)
        yield from shown
        yield from model.gaps
        if model.checked < model.count and not any(errors_of(each) for _, each in shown):
            yield f"{model.checked} of {model.count} calls of `{model.name}` were checked"

    def _on_example(self) -> tuple[CheckedPipeline | None, list[RealCall]]:
        """The lowering of the example if the code has run on it, and the calls that are left."""
        model, graphs = self._model, self._graphs
        call = next(filter(self._is_example, model.calls), None)
        left = [each for each in model.calls if each is not call]
        if call is not None:
            model.checked += 1
        elif model.error is None:
            if model.load is None:
                return None, left
            run = own_call(model.load, self._example.values, model.may_crash)
            if isinstance(run, Reason):
                self._note_shown(checked := CheckedPipeline(graphs, unreached=(run,)))
                return checked, left
            call = RealCall("", self._example.values, run, waived=OF_STORAGE)
        checked = self._ended(graphs, call and replace(call, words=""))
        self._note_shown(checked)
        return checked, left

    def _with_example(self, shown: list[Shown]) -> list[Shown]:
        """Add the example's findings and gaps, for code that never ran on the example."""
        example = CheckedPipeline(self._graphs)
        if not shown:
            text = f"no call of `{self._model.name}` could be checked; call it inside the block"
            return [("", replace(example, unreached=(Reason("unfinished", text),)))]
        if any(finding.id not in self._known for finding in example.findings):
            return [("", example), *shown]
        (words, first), gaps = shown[0], gaps_of(stage.result for stage in example.stages)
        new = (gap for gap in gaps if gap not in self._known)
        return [(words, replace(first, unreached=(*first.unreached, *new))), *shown[1:]]

    def _is_example(self, call: RealCall) -> bool:
        return (
            not (call.doubt or (self._has_state and call.earlier != ()))
            and call.autocast == self._graphs.scenario.autocast
            and are_same(self._example.values, call.values)
        )

    def _with_own_calls(
        self, calls: list[RealCall], example: CheckedPipeline | None
    ) -> Iterator[RealCall]:
        """The real calls, and then our own: on inputs that were seen, and on other sizes."""
        yield from calls
        has_run = example and example.stages[-1].is_compiled and example.stages[-1].run
        if not (has_run and self._model.load):
            return
        for call in self._own_calls():
            if self._start(call, self._in_examples_layout(call.values)) is None:
                continue
            run = own_call(self._model.load, call.values, self._model.may_crash)
            if isinstance(run, Run):
                has_limit = run.error and self._is_resized(call.values)
                yield replace(call, run=run, doubt=_OWN_LIMITS if has_limit else "")

    def _own_calls(self) -> Iterator[RealCall]:
        """The calls that we make ourselves, each still without its run."""
        like = RealCall("", (), Run({}, {}), self._graphs.scenario.autocast, waived=OF_STORAGE)
        for number, (values, any_layout) in enumerate(self._model.to_try, 1):
            if not self._sizes.admit(values) or are_same(values, self._example.values):
                continue
            if any_layout or not self._other_layout(values, self._in_examples_layout(values)):
                yield replace(like, words=f"a call on the inputs of call {number}", values=values)
        for words, values in islice(self._sizes.variants(), _OTHER_SIZES):
            yield replace(like, words=f"a call where {words}", values=values)

    def _is_resized(self, values: Sequence[Any]) -> bool:
        return aspect(values, "shape") != aspect(self._example.values, "shape")

    def _start(self, call: RealCall, values: tuple[Any, ...]) -> Pipeline | None:
        """The first graph on these values, after the earlier calls. None if it raises."""
        earlier = (call.earlier or ()) if self._has_state else ()
        every = (*(self._in_examples_layout(each.values) for each in earlier), values)
        calls = tuple(replace(self._example, values=each) for each in every)
        runner = self._graphs.judge.runner.but(calls=calls, is_example=False)
        start = self._graphs.restarted(runner, Eager())
        return None if start.judged[0].run is None or start.judged[0].run.crashes else start

    def _on_call(self, call: RealCall, is_first: bool) -> CheckedPipeline | Reason | None:
        """A call's lowering or gap. None if it shows nothing new and is not the first."""
        unchecked = f"{call.words} of `{self._model.name}`"
        if self._has_state and call.earlier is None:
            text = f"later calls of `{self._model.name}` start from state that was not followed"
            return Reason("untried", text)
        values = self._in_examples_layout(call.values)
        start = self._start(call, values)
        if start is None:
            return Reason("untried", f"{unchecked} was not checked: the graph raises on its inputs")
        layout = self._other_layout(call.values, values)
        call = replace(call, waived=call.waived | OF_STORAGE) if layout else call
        doubt = self._doubt(call) or (layout if call.run.error else "")
        brief = self._ended(start, call, narrows=False)
        if errors_of(brief) and doubt:
            what = f"raises {call.run.error}" if call.run.error else "differs from the graph"
            return Reason("untried", f"{unchecked} {what}, and is not blamed: {doubt}")
        gaps = gaps_of(stage.result for stage in brief.stages)
        if not (is_first or errors_of(brief)) and self._known.issuperset(gaps):
            return None
        graphs = start.following(self._graphs).confirmed()
        return self._ended(graphs, call, narrows=not layout, remark=layout)

    def _doubt(self, call: RealCall) -> str:
        if call.autocast != self._graphs.scenario.autocast:
            return _OTHER_AUTOCAST
        is_traced = any("val" in self._first.nodes[name].meta for name in self._first.placeholders)
        if not call.doubt and is_traced and not self._sizes.admit(call.values):
            return _OTHER_FORM
        return call.doubt

    def _in_examples_layout(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """The values with the example's layout, which a graph may rely on and code may not."""
        return tuple(map(_laid_out_like, values, self._example.values))

    def _other_layout(self, given: Sequence[Any], laid_out: Sequence[Any]) -> str:
        for name, real, dense in zip(self._first.placeholders, given, laid_out, strict=True):
            if real is not dense:
                return f"`{name}` has the strides {real.stride()}, not {dense.stride()} as exported"
        return ""

    def _ended(
        self, graphs: Pipeline, call: RealCall | None, narrows: bool = True, remark: str = ""
    ) -> CheckedPipeline:
        """These stages, and then the code. Without a call, compiling has raised."""
        model = self._model
        if narrows and call and model.intermediates and self._is_wrong(graphs, call):
            model, call = self._first_wrong_form(graphs, call)
        elif model.intermediates:
            names = listed(form.name for form in model.intermediates)
            model = replace(model, remark=f"{names} may be at fault instead; {_TO_TELL}")
        if not narrows or (call and call.run.error and call.run.error.is_fatal):
            model = replace(model, recompile=None)  # Subgraphs run in this process.
        whole = self._with_code(graphs, model, call, remark)
        if self._draws and not model.recompile and _error_kinds(whole) == {"values"}:
            text = f"`{model.name}` draws other random numbers, so its values went unchecked"
            return CheckedPipeline(graphs, unreached=(Reason("random", text),))
        return CheckedPipeline(whole)

    def _with_code(
        self, graphs: Pipeline, model: CompiledModel, call: RealCall | None, remark: str = ""
    ) -> Pipeline:
        is_there = any(step.program is self._reference for step in graphs.steps)
        program = self._reference if is_there else graphs.steps[-1].program
        lines = [f"this is {call.words}" if call and call.words else "", remark, model.remark]
        compiler = Compiler(
            model.recompile,
            call.run if call else None,
            model.error,
            remark="\n".join(filter(None, lines)),
            generated=model.generated,
            call=None if self._options.probe is None else self._on_probe,
        )
        policy = replace(
            self._policy, waived=self._policy.waived.union(call.waived if call else ())
        )
        last = Backend.seen(model.name, program, compiler, policy)
        return extended(self._options, graphs, [last])

    def _on_probe(self, values: tuple[Any, ...]) -> Run | None:
        """The code's run on a probe. None where a difference would not be the compiler's fault."""
        model, call = self._model, RealCall("", values, Run({}, {}), self._graphs.scenario.autocast)
        if model.load is None or (self._draws and not model.recompile) or self._doubt(call):
            return None
        if self._other_layout(values, self._in_examples_layout(values)):
            return None
        run = own_call(model.load, values, model.may_crash)
        if isinstance(run, Reason):
            return None
        return None if run.error and (run.error.is_fatal or self._is_resized(values)) else run

    def _is_wrong(self, graphs: Pipeline, call: RealCall) -> bool:
        return bool(
            _error_kinds(self._with_code(graphs, replace(self._model, recompile=None), call))
        )

    def _first_wrong_form(self, graphs: Pipeline, call: RealCall) -> tuple[CompiledModel, RealCall]:
        """The code in the earliest form that is wrong on these inputs, and that form's call."""
        model, lines = self._model, [self._model.remark]
        for form in model.intermediates:
            wrong = []
            for run in (own_call(load, call.values) for load in form.loads):
                if isinstance(run, Reason):
                    lines.append(f"`{form.name}` may be at fault instead: {run}")
                    break
                if not self._is_wrong(graphs, tried := replace(call, run=run, waived=OF_STORAGE)):
                    lines.append(f"after `{form.name}`, the results are still right")
                    break
                wrong.append(tried)
            else:
                model, call = replace(model, name=form.name, recompile=form.recompile), wrong[0]
                if not call.run.error and any(each.run.error for each in wrong):
                    lines.append(f"only `{self._model.name}` could run it, and may be at fault too")
                break
        return replace(model, remark="\n".join(filter(None, lines))), call

    def _note_shown(self, checked: CheckedPipeline) -> bool:
        """Note what a lowering shows, and say whether any of it was unknown."""
        known = len(self._known)
        self._known |= {"the stages", *(finding.id for finding in checked.findings)}
        self._known.update(gaps_of(stage.result for stage in checked.stages))
        return len(self._known) > known


def _error_kinds(pipeline: Pipeline) -> set[str]:
    """The kinds of the errors that the last stage brings in."""
    return {f.kind for f in pipeline.judged[-1].own_findings if f.severity == "error"}


def _laid_out_like(value: Any, example: Any) -> Any:
    """The value itself if it has the example's strides, or is dense in the example's order."""
    both = value, example
    if not all(isinstance(each, Tensor) and is_plain(each) for each in both):
        return value
    if value.dim() != example.dim() or value.stride() == example.stride():
        return value
    order = example.dim_order()
    if value.permute(order).is_contiguous():
        return value
    dense = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
    return dense.copy_(value)
