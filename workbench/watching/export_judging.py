"""Judging the histories of exported graphs, each with its partitions and its code."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from workbench.api.objects.lowering import Lowering
from workbench.api.options import Options
from workbench.api.registry import integrations
from workbench.engine.backends.trial import OF_STORAGE
from workbench.engine.pipeline import Pipeline
from workbench.execution.randomness import seeded
from workbench.graph.places import is_own_file
from workbench.graph.program import Program, op_name
from workbench.graph.subgraph import claim_of
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.recording.backend import parse_waived
from workbench.recording.hooks.recorder import Frame, RecordedPass
from workbench.recording.intercept import function_behind
from workbench.recording.passes.conventions import Lossy
from workbench.recording.step import Eager, Policy, Step, StepSource, TraceStep
from workbench.results.reasons import Reason
from workbench.watching.compiled_calls import CompiledCalls, Shown
from workbench.watching.export_history import Example, ExportHistory
from workbench.watching.judging import (
    WATCHED,
    Remark,
    errors_of,
    extended,
    hint_of,
    started,
    with_probes,
)
from workbench.watching.partitions import inputs_of_partition

_QUANTIZED_SNR = 20.0  # For a library's pass, which has no way to say that it is lossy.
_MADE_UP = Reason("no_data", "the graph's real inputs were not seen, so it ran on random ones")
_UNFINISHED = Reason(
    "unfinished",
    "no compiler that is watched took this export further, so whatever was made of it is unchecked",
)
_UNRUN = Reason(
    "unfinished", "the code of its partitions was not run; finish the lowering in the block"
)


def judged_histories(
    histories: Sequence[ExportHistory], options: Options
) -> Iterator[tuple[str, Lowering] | Remark]:
    """Lowerings and remarks, less histories that others continue and exports left unused."""
    inner = {id(frame) for history in histories for frame in history.recorder.frames[:-1]}
    ends = {id(h.recorder.last): h for h in histories if id(h.recorder.last) not in inner or h.last}
    needed = {*ends.values(), *(history.parent for history in histories)}
    wanted = [h for h in histories if h in needed or h.last or h.is_taken_over]
    has_passes = any(len(history.recorder.frames) > 1 for history in wanted)
    counts, numbers = Counter[str](), dict[ExportHistory, int]()
    for history in (each for each in wanted if each.parent is None):
        for member, found in _family(history, wanted, history.example.values, options):
            if isinstance(found, (str, Reason)):
                yield found
                continue
            words, checked = found
            has_ended = member.last or member.unfinished
            if len(checked.stages) > 1 or checked.findings or has_ended or not has_passes:
                if member not in numbers:
                    counts[member.title] += 1
                    numbers[member] = counts[member.title]
                title = ", ".join(filter(None, [f"{member.title} {numbers[member]}", words]))
                yield title, Lowering(with_probes(options, checked), [], options.progress)
        if not (history.has_passes or history.has_failed or history.is_taken_over or history.last):
            yield _UNFINISHED


def _family(
    history: ExportHistory,
    histories: Sequence[ExportHistory],
    values: tuple[Any, ...] | None,
    options: Options,
) -> list[tuple[ExportHistory, Shown | Remark]]:
    """A history, and then its partitions. Its last stage is judged after those."""
    if values is None and history.last and history.last.calls:
        values = history.last.calls[0].values
    pipeline = _judged(history, values, options)
    if isinstance(pipeline, Reason):
        return [(history, pipeline)]
    members = [
        member
        for child in histories
        if child.parent is history
        for member in _family(child, histories, inputs_of_partition(child, pipeline), options)
    ]
    own: Iterable[Shown | Remark]
    if history.last and not history.has_failed:
        parts = [each[1].pipeline for _, each in members if not isinstance(each, (str, Reason))]
        own = CompiledCalls(history.last, pipeline, history.rules.dialect, options).judged(parts)
    else:
        gap = history.unfinished or (_UNRUN if members else None)
        gaps = (gap,) if gap and not history.has_failed else ()
        own = [("", CheckedPipeline(pipeline, unreached=gaps))]
    return [*((history, each) for each in own), *members]


def _judged(
    history: ExportHistory, values: tuple[Any, ...] | None, options: Options
) -> Pipeline | Reason:
    frames, rules, example = history.recorder.frames, history.rules, history.example
    program = rules.program(frames[0])
    is_real = values is not None and len(values) == len(program.placeholders)
    values = values if is_real else _made_up(program)
    if values is None:
        text = f"`{frames[-1].name}` ran on a graph whose inputs are unknown, so it was not checked"
        return Reason("no_data", f"{text}; call that graph once inside the block")
    gaps = () if is_real else (_MADE_UP,)
    step = TraceStep(
        "trace", program, policy=WATCHED, unchecked=gaps, invocation=history.invocation
    )
    start = _started(options, step, values, example, history.parent is not None)
    sources: list[StepSource] = []
    for before, frame in pairwise(frames):
        given = program
        made = program if frame.module is before.module else rules.program(frame)
        if frame.level == "between" and frame.error is None and made.same_computation(given):
            continue
        program, policy = made, _policy(rules.policy(frame, given, made), frame, given, made)
        if isinstance(frame.function, Lossy):
            frame = replace(frame, function=frame.function.passes)
        sources.append(
            RecordedPass(frame.name, policy=policy, frame=frame, given=given, program=made)
        )
    pipeline = extended(options, start, sources)
    if rules.learns_from(pipeline):
        return _judged(history, values if is_real else None, options)
    return pipeline


def _policy(policy: Policy, frame: Frame, before: Program, after: Program) -> Policy:
    """A stage's policy, adjusted for a pass that is lossy, quantizes or is the user's own."""
    function = frame.function
    if isinstance(function, Lossy):
        function, policy = function.passes, replace(policy, min_snr=function.min_snr)
    adds_weights, dequantizes = map(operator.lt, _quantized(before), _quantized(after))
    if _is_users_own(function):
        return replace(policy, is_builtin=False)
    if policy.min_snr is None and adds_weights and dequantizes:
        policy = replace(policy, min_snr=_QUANTIZED_SNR)
    # What is dequantized is a new, dense tensor.
    of_quantizing = OF_STORAGE if policy.min_snr is not None and dequantizes else ()
    return replace(policy, waived=policy.waived.union(of_quantizing, *_waivers_of(function)))  # type: ignore[arg-type]


def _quantized(program: Program) -> tuple[int, int]:
    """How many integer weights it has, and how many nodes that dequantize."""
    weights = sum(not tensor.is_floating_point() for tensor in program.tensors.values())
    return weights, sum("dequantize" in op_name(node) for node in program.nodes.values())


def _waivers_of(function: Any) -> Iterator[Collection[str]]:
    """The waivers of the compiler that a pass belongs to, which hold wherever it is called."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    for integration in integrations().values() if package != "torch" else ():
        if package in (module.partition(".")[0] for module in integration.hooks):
            yield parse_waived(integration.waive)


def _is_users_own(function: Any) -> bool:
    """Whether a pass lies in the user's own files, and not in an installed compiler's."""
    found = function_behind(getattr(function, "call", function))
    return found is not None and is_own_file(found[0].__code__.co_filename)


def _started(
    options: Options, step: Step, values: tuple[Any, ...], example: Example, is_part: bool
) -> Pipeline:
    modes: dict[str, Any] = {"autocast": example.autocast, "precision": example.precision}
    if example.eager is None:
        return started(options, step, values, Eager(is_part=is_part), **modes)
    eager = example.eager.reference(step.program, values)
    modes["random_start"] = example.eager.random_state
    start = started(options, step, values, eager, **modes)
    slots = {slot for finding in errors_of(start) for slot in finding.slots}
    doubt = example.eager.unless_reproduced(eager, slots) if slots else None
    return started(options, step, values, doubt, **modes) if doubt else start


def _made_up(program: Program) -> tuple[Any, ...] | None:
    """Random inputs like those that the graph's metadata describes."""
    values = []
    with seeded():
        for name in program.placeholders:
            node = program.nodes[name]
            like: Any = node.meta.get("tensor_meta") if claim_of(node) is None else claim_of(node)
            if hasattr(like, "shape"):
                shape = list(map(hint_of, like.shape))
                is_real = like.dtype.is_floating_point
                values.append((torch.randn if is_real else torch.zeros)(shape).to(like.dtype))
            elif like is None:
                return None
            else:
                values.append(hint_of(like))
    return tuple(values)
