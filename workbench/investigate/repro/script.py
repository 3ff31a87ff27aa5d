"""`repro.py`, which holds the graph after a pass, or a compiled model, against eager."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from workbench.checks.compare.symptoms import paired_results
from workbench.engine.stage import JudgedStage
from workbench.execution.scenario import Scenario
from workbench.graph.effects import effects_of
from workbench.graph.program import Program
from workbench.investigate.reduce.trial import Failure
from workbench.investigate.repro import harness
from workbench.investigate.repro.compiler_case import OPCHECK, CompilerCase
from workbench.investigate.repro.definitions import global_names
from workbench.investigate.repro.graph_source import GraphSource
from workbench.investigate.repro.python_source import NoSource, PythonSource
from workbench.investigate.repro.tensor_source import function_making
from workbench.paths import shared_data
from workbench.recording.capture.source import FunctionModule
from workbench.recording.step import FailedStep
from workbench.results.finding import Finding
from workbench.tensors.comparison import gap
from workbench.tensors.values import is_inexact, leaves, tensors_in

REPRODUCED = "reproduced: "
_MARGIN = 4  # The script fails on a difference this many times smaller than the one that was seen.
_LOOKS = {
    "mutation": "writes_of",
    "gradient": "gradients_of",
    "aliasing": "aliases_of",
    "layout": "strides_of",
}
# A compiler's smallest subgraph may show such a fault as any other difference of values.
_LOOKS_OF_A_PASS = _LOOKS | dict.fromkeys(("shape", "dtype", "malformed"), "forms_of")
_LOOKS_OF_A_PASS |= {"nonfinite": "nonfinite_of"}
_OF_MALFORMED = ["NameError", "UnboundLocalError", "AttributeError", "TypeError"]
_HARNESS = {
    name: item
    for name, item in vars(harness).items()
    if inspect.isfunction(item) and item.__module__ == harness.__name__
}
_RESERVED = {*_HARNESS, "Traced", "Before", "After", "Reduced", "OPTIONS", "symptom"}
_RESERVED |= {"example_weights", "example_calls", "tree_leaves"}
_SUBJECTS = {"program": "program", "graph": "program.module(check_guards=False).graph"}
_TEMPLATE = '''\
"""{summary}. Run it with Python: it exits with 1 while the failure shows."""

{diagnostic}

import copy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


{definitions}


def symptom({parameters}):
    {body}


if __name__ == "__main__":
    found = symptom()
    print(f"{reproduced}{{found}}" if found else "not reproduced")
    sys.exit(1 if found else 0)
'''
SourceMaker = Callable[[Collection[str], bool], PythonSource]  # Of reserved names, imports_first.


@dataclass(frozen=True)
class Script:
    """The text of `repro.py`, and the contents of `tensors.pt` beside its source's constants."""

    text: str
    tensors: dict[str, Any]
    source: PythonSource
    first_graph: str = ""  # The class of the graph that the first pass is given.
    options: Mapping[str, Any] | None = None  # Those of the compiler, if it calls one.


def autocast_blocks(scenario: Scenario) -> list[str]:
    return [f"torch.autocast({kind!r}, {dtype})" for kind, dtype in scenario.autocast]


def _assembled(
    summary: str,
    finding: Finding,
    definitions: Sequence[str],
    call: str,
    blocks: Sequence[str],
    compile_model: Callable[..., Any] | None = None,
) -> str:
    """A script whose `symptom` makes `call` inside `blocks`, with the helpers that this needs."""
    helpers = _HARNESS | ({compile_model.__name__: compile_model} if compile_model else {})
    return _TEMPLATE.format(
        summary=summary,
        diagnostic=_as_comment(shared_data(str(finding))),
        definitions="\n\n\n".join(filter(None, [*definitions, *_needed(helpers, call)])),
        parameters="options=OPTIONS" if compile_model else "",
        body=f"with {', '.join(blocks)}:\n        return {call}" if blocks else f"return {call}",
        reproduced=REPRODUCED,
    )


def _call(check: str, *arguments: str) -> str:
    return f"{check}(" + "".join(f"\n            {each}," for each in arguments) + "\n        )"


def _as_comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.replace("\0", " ").splitlines())


def dynamic_shapes_code(program: Program) -> str:
    """The dims that the metadata holds as symbols, as an argument of `torch.export.export`."""

    def of(claimed: Any) -> str:
        if isinstance(claimed, Tensor) and not claimed.is_nested:
            dims = [dim for dim, size in enumerate(claimed.shape) if not isinstance(size, int)]
            return "{" + ", ".join(f"{dim}: torch.export.Dim.AUTO" for dim in dims) + "}"
        return "torch.export.Dim.AUTO" if isinstance(claimed, torch.SymInt) else "None"

    shapes = [of(program.nodes[name].meta.get("val")) for name in program.placeholders]
    return f"({', '.join(shapes)},)" if any("AUTO" in shape for shape in shapes) else "None"


def pass_script(failure: Failure, source_of: SourceMaker, imports_first: bool) -> Script:
    """The script that holds the graph after a pass against the one before. Raises NoSource."""
    stages, finding = failure.pipeline.stages, failure.finding
    runner = failure.pipeline.judge.runner
    source = source_of(_RESERVED, imports_first)
    shown = {"Traced": stages[0]} if len(stages) > 2 else {}
    shown["Before"] = stages[-2]
    if not isinstance(stages[-1].step, FailedStep):
        shown["After"] = stages[-1]
    classes, tensors = [], dict[str, Any]()
    for name, stage in shown.items():
        fault = finding.node if stage is list(shown.values())[-1] else None
        watched = fault if finding.kind == "stale_meta" else None
        # A malformed graph cannot be copied to another device, nor does it need to be.
        placed = runner.placement.program(stage.program) if stage.run else stage.program
        bodies = stage.program.walk()
        overrides = {
            prefix + n: found for prefix, body in bodies for n, found in body.overrides.items()
        }
        graph = GraphSource(name, placed, stage.run, source, watched, fault, overrides)
        classes.append(f"{_as_comment(_caption(name, failure))}\n{graph.text}")
        tensors[name] = graph.weights
    for key, values in (("args", failure.subgraph.values), ("example", failure.subgraph.example)):
        tensors[key] = list(runner.placement.value(values))
    tensors["earlier"] = list(map(list, runner.placement.value(failure.subgraph.earlier)))
    call = _check_of_pass(failure, source)
    definitions, blocks = [source.statements, *classes], autocast_blocks(runner.scenario)
    if any(effects_of(node).uninitialised for node in stages[-1].program.nodes.values()):
        definitions.insert(0, "torch.use_deterministic_algorithms(True)  # Fills `empty` with NaN.")
    if finding.kind not in ("gradient", "pass_raised"):
        blocks.append("torch.no_grad()")
    text = _assembled("A failure of one pass, reduced", finding, definitions, call, blocks)
    return Script(text, tensors, source, next(iter(shown)))


def compiler_scripts(
    case: CompilerCase, finding: Finding, scenario: Scenario, source_of: SourceMaker
) -> Iterator[Callable[[], Script]]:
    """Ways to write it, the best first: the reduced graph, the user's own call, the whole graph."""
    has_model = case.invocation and callable(case.invocation.model) and case.invocation.calls
    subjects = [False] if case.is_reduced else []  # For each, whether it is the user's own call.
    if has_model:
        subjects.append(True)
    if not case.is_reduced and finding.stage_index:
        subjects.append(False)
    reserved = {*_RESERVED, case.compiler.compile_model.__name__}
    for is_users, options, imports_first in product(subjects, case.options, (False, True)):
        source = source_of(reserved, imports_first)
        yield partial(_compiler_script, case, finding, scenario, source, is_users, options)


def _compiler_script(
    case: CompilerCase,
    finding: Finding,
    scenario: Scenario,
    source: PythonSource,
    is_users: bool,
    options: Mapping[str, Any],
) -> Script:
    needs_grad, compile_model = finding.kind == "gradient", case.compiler.compile_model
    definitions, weights = [], {}
    if is_users and case.invocation:
        calls, model = list(case.invocation.calls), source.expression(_own(case.invocation.model))
        needs_grad |= case.invocation.backward
    else:
        graph = GraphSource("Reduced", case.subgraph.program, None, source)
        calls, weights = [(case.subgraph.values, {})], graph.weights
        model = f"Reduced({'example_weights()' if weights else '{}'})"
        definitions.append(graph.text)
        if weights:
            definitions.append(function_making("example_weights", weights, source))
    definitions.append(function_making("example_calls", calls, source))
    definitions.append(f"OPTIONS = {source.expression(options)}")
    check, *more = _check_of_compiler(case, finding, is_users, [calls, weights])
    compiled = f"lambda: copied({model}, {compile_model.__name__}, example_calls()[0], **options)"
    call = _call(check, f"lambda: copied({model})", compiled, "example_calls", *more)
    blocks = autocast_blocks(scenario) + ([] if needs_grad else ["torch.no_grad()"])
    summary, definitions = f"A fault of {case.compiler.title}", [source.statements, *definitions]
    text = _assembled(summary, finding, definitions, call, blocks, compile_model)
    return Script(text, {}, source, options=options)


def _own(model: Any) -> Any:
    if not isinstance(model, FunctionModule):
        return model
    if not hasattr(model.forward, "__wrapped__"):
        raise NoSource("a built-in function")
    return model.forward.__wrapped__


def _check_of_compiler(
    case: CompilerCase, finding: Finding, is_users: bool, given: Any
) -> list[str]:
    """The check, its look and its further arguments."""
    look, who = _LOOKS.get(finding.kind, "values_of"), 'who="the compiled model"'
    if case.compiler is OPCHECK:
        return ["check_runs", "values_of", 'who="opcheck"', 'errors=["OpCheckError"]']
    if finding.raised:
        return ["check_runs", look, who, f"errors=[{finding.raised.type_name!r}]"]
    if finding.kind == "crash":  # One of the two raises, and the other does not.
        return ["check_raises_alike", look]
    is_half = any(is_inexact(t) and t.dtype.itemsize < 4 for t in tensors_in(given))
    loose, gap = 0.05 if is_half else 0.001, None if is_users else case.least_gap
    rtol, atol = (loose, loose) if gap is None else (loose / 100, gap / _MARGIN)
    return ["check_same", look, f"rtol={rtol:g}", f"atol={atol:.2g}"]


def _caption(name: str, failure: Failure) -> str:
    if name == "Traced":
        return "Before " + " and ".join(f"`{stage}`" for stage, _ in failure.passes[:-1])
    return f"{name} `{failure.finding.stage}`"


def _needed(helpers: Mapping[str, Any], code: str) -> list[str]:
    """The source of the functions that some code needs, in their order."""
    needed, pending = set[str](), [code]
    while pending:
        fresh = (helpers.keys() & global_names(pending.pop())) - needed
        needed |= fresh
        pending += [inspect.getsource(helpers[name]) for name in fresh]
    return [inspect.getsource(item).rstrip() for name, item in helpers.items() if name in needed]


def _check_of_pass(failure: Failure, source: PythonSource) -> str:
    finding, (before, after) = failure.finding, failure.pipeline.stages[-2:]
    kind = finding.kind
    if kind == "pass_raised":
        step = failure.passes[-1][1]
        if step.policy.is_builtin:
            function, form = "torch.export.ExportedProgram.run_decompositions", "program"
        else:
            function, form = source.expression(step.function), getattr(step, "form", "")
            if isinstance(step.function, type):
                function += "()"
        subject = _SUBJECTS.get(form, "program.module(check_guards=False)")
        shapes = dynamic_shapes_code(before.program)
        run = f"lambda program: {function}({subject})"
        return _call("check_pass_raised", "Before", run, repr(finding.detail), shapes)
    if kind == "check":
        return _call("check_legal", "After", source.expression(failure.failed_checks))
    if kind == "stale_meta":
        claim = map(source.expression, _claim(after, finding.node or ""))
        return _call("check_stale_meta", "After", *claim)
    calls = "lambda: saved_calls(requires_grad=True)" if kind == "gradient" else "saved_calls"
    given = ["lambda: loaded(Before)", "lambda: loaded(After)", calls]
    given.append(_LOOKS_OF_A_PASS.get(kind, "values_of"))
    if kind in ("crash", "malformed"):
        errors = [finding.detail] if kind == "crash" else _OF_MALFORMED
        runs = _call("check_runs", *given, 'who="the graph"', f"errors={errors!r}")
        return runs if kind == "crash" else f"{runs} or {_call('check_same', *given)}"
    if kind == "gradient":  # A pass may fold a weight away.
        given += ["common_only=True", "of_largest=1e-4"]
    elif kind in ("values", "mutation"):
        given.append(f"atol={_least_gap(failure) / _MARGIN:.2g}")
    return _call("check_same", *given)


def _claim(stage: JudgedStage, full_name: str) -> tuple[str, Any]:
    program, name = stage.program.find(full_name)
    claimed = next(iter(tensors_in(program.nodes[name].meta.get("val"))), None)
    aspect = stage.result.stale[full_name]
    if claimed is None or aspect == "dtype":
        return aspect, None if claimed is None else claimed.dtype
    sizes = claimed.shape if aspect == "shape" else claimed.stride()
    return aspect, tuple(size if isinstance(size, int) else str(size) for size in sizes)


def _least_gap(failure: Failure) -> float:
    before, after = (stage.run for stage in failure.pipeline.stages[-2:])
    results = paired_results(before, after) if before and after else {}
    pairs = [results[slot] for slot in failure.finding.slots if slot in results]
    gaps = [
        gap(a, b)
        for new, old in pairs
        for a, b in zip(leaves(new.value), leaves(old.value), strict=False)
    ]
    return min(
        (found.largest for found in gaps if found and 0 < found.largest < torch.inf), default=0.0
    )
