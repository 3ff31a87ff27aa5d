"""`repro.py` and its tensors."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from workbench.checks.locate.symptoms import paired_results
from workbench.engine.stage import JudgedStage
from workbench.execution.scenario import Scenario
from workbench.graph.effects import effects_of
from workbench.graph.program import Program
from workbench.investigate.reduce.trial import Failure
from workbench.investigate.repro import harness
from workbench.investigate.repro.definitions import global_names
from workbench.investigate.repro.graph_source import GraphSource
from workbench.investigate.repro.python_source import PythonSource
from workbench.paths import shared_data
from workbench.recording.step import FailedStep
from workbench.results.finding import Finding
from workbench.tensors.comparison import gap
from workbench.tensors.storage import Copier
from workbench.tensors.values import leaves, storage_id, tensors_in

REPRODUCED = "reproduced: "
_MARGIN = 4  # The script fails on a difference this many times smaller than the one that was seen.
_GRADIENT_TOLERANCE = 1e-4
_SUBJECTS = {"program": "program", "graph": "program.module(check_guards=False).graph"}
_TEMPLATE = '''\
"""{summary}. Run it with Python: it exits with 1 while the failure shows."""

{diagnostic}

{imports[0]}import sys
from pathlib import Path
from typing import Any

import torch
{imports[1]}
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


def functions_of(module: ModuleType) -> dict[str, Any]:
    """Those that it defines itself, in their order."""
    found = vars(module).items()
    return {n: f for n, f in found if inspect.isfunction(f) and f.__module__ == module.__name__}


_HARNESS = functions_of(harness)


def autocast_blocks(scenario: Scenario) -> list[str]:
    return [f"torch.autocast({kind!r}, {dtype})" for kind, dtype in scenario.autocast]


def assembled(
    summary: str,
    finding: Finding,
    definitions: Sequence[str],
    call: str,
    helpers: Mapping[str, Any],
    blocks: Sequence[str],
    imports: tuple[str, str] = ("from types import SimpleNamespace\n", ""),
    parameters: str = "",
) -> str:
    """A script whose `symptom` makes `call` inside `blocks`, with the helpers that this needs."""
    return _TEMPLATE.format(
        summary=summary,
        diagnostic=as_comment(shared_data(str(finding))),
        imports=imports,
        definitions="\n\n\n".join(filter(None, [*definitions, *_needed(helpers, call)])),
        parameters=parameters,
        body=f"with {', '.join(blocks)}:\n        " * bool(blocks) + f"return {call}",
        reproduced=REPRODUCED,
    )


def as_comment(text: str) -> str:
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


def write_script(failure: Failure, source_of: SourceMaker, imports_first: bool) -> Script:
    """Raises NoSource."""
    stages, finding = failure.pipeline.stages, failure.finding
    runner = failure.pipeline.judge.runner
    source = source_of({*_HARNESS, "Traced", "Before", "After", "symptom"}, imports_first)
    shown = {"Traced": stages[0]} if len(stages) > 2 else {}
    shown |= {"Before": stages[-2]} | (
        {"After": stages[-1]} if not isinstance(stages[-1].step, FailedStep) else {}
    )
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
        classes.append(f"{as_comment(_caption(name, failure))}\n{graph.text}")
        tensors[name] = graph.weights
    for key, values in (("args", failure.subgraph.values), ("example", failure.subgraph.example)):
        tensors[key] = list(runner.placement.value(values))
    tensors["earlier"] = list(map(list, runner.placement.value(failure.subgraph.earlier)))
    call = _check_call(failure, source)
    settings = ["torch.use_deterministic_algorithms(True)  # Fills `empty` with NaN."]
    settings *= any(effects_of(node).uninitialised for node in stages[-1].program.nodes.values())
    definitions, blocks = [*settings, source.statements, *classes], autocast_blocks(runner.scenario)
    text = assembled("A failure of one pass, reduced", finding, definitions, call, _HARNESS, blocks)
    return Script(text, tensors, source, next(iter(shown)))


class Saveable:
    """A map to tensors that share as before, but never one storage as two dtypes: torch refuses."""

    def __init__(self) -> None:
        self._known: dict[int, Tensor] = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._known:
            is_first = self._dtypes.setdefault(storage_id(tensor), tensor.dtype) == tensor.dtype
            self._known[id(tensor)] = (
                tensor if is_first else Copier(Tensor.clone)(tensor)
            ).detach()
        return self._known[id(tensor)]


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


def _check_call(failure: Failure, source: PythonSource) -> str:
    finding, (before, after) = failure.finding, failure.pipeline.stages[-2:]
    kind, given = finding.kind, ["Before", "After"]
    if kind == "pass_raised":
        step = failure.passes[-1][1]
        function = "torch.export.ExportedProgram.run_decompositions"
        if not step.policy.is_builtin:
            function = source.expression(step.function) + "()" * isinstance(step.function, type)
        subject = _SUBJECTS.get(
            "program" if step.policy.is_builtin else getattr(step, "form", ""),
            "program.module(check_guards=False)",
        )
        shapes = dynamic_shapes_code(before.program)
        given = ["Before", f"lambda program: {function}({subject})", repr(finding.detail), shapes]
    elif kind == "stale_meta":
        given = ["After", *map(source.expression, _claim(after, finding.node or ""))]
    elif kind == "crash":
        given.append(f"error={finding.detail!r}")
    elif kind == "gradient":
        given.append(f"tolerance={_GRADIENT_TOLERANCE}")
    elif kind in ("values", "mutation"):
        given.append(f"tolerance={_least_gap(failure) / _MARGIN:.2g}")
    return f"check_{kind}({', '.join(given)})"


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
