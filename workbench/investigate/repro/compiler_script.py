"""`repro.py` for a fault inside a real compiler. It calls that, and compares with eager."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench._torch import pytree
from workbench.execution.scenario import Scenario
from workbench.investigate.repro import compilers
from workbench.investigate.repro.compiler_case import CompilerCase
from workbench.investigate.repro.graph_source import GraphSource
from workbench.investigate.repro.python_source import Constructed, NoSource, PythonSource, Verbatim
from workbench.investigate.repro.script import (
    Script,
    SourceMaker,
    assembled,
    autocast_blocks,
    functions_of,
)
from workbench.recording.capture.source import FunctionModule
from workbench.results.finding import Finding
from workbench.tensors.storage import whole_storage
from workbench.tensors.values import is_inexact, is_plain, storage_id, tensors_in

_HELPERS = functions_of(compilers)
_RESERVED = {
    *_HELPERS,
    "Reduced",
    "example_weights",
    "OPTIONS",
    "example_calls",
    "symptom",
    "tree_leaves",
}
_LOOKS = {"mutation": "writes", "gradient": "gradients", "aliasing": "aliases", "layout": "strides"}
_IMPORTS = "import copy\nimport functools\n", "from torch.utils._pytree import tree_leaves\n"
_MARGIN = 4  # The script fails on a difference this many times smaller than the one that was seen.
_MOST_WRITTEN_OUT = 400  # Numbers. With so few, the script needs no other file.


def compiler_scripts(
    case: CompilerCase, finding: Finding, scenario: Scenario, source_of: SourceMaker
) -> Iterator[Callable[[], Script]]:
    """Ways to write it, the best first: the reduced graph, the user's own call, the whole graph."""
    write = partial(_script, case, finding, scenario, source_of)
    has_model = case.invocation and callable(case.invocation.model) and case.invocation.calls
    subjects = [False] * case.is_reduced + [True] * bool(has_model)
    subjects += [False] * (not case.is_reduced and finding.stage_index > 0)
    for is_users in subjects:
        for options in _simplest_first(case.options):
            for imports_first in (False, True):
                yield partial(write, is_users, options, imports_first)


def _simplest_first(options: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A partitioner that has been used holds much that a new one does not need."""
    used = options.get("partitioner") or ()
    try:
        for each in used:
            inspect.signature(type(each)).bind()
    except TypeError:
        return [options]
    new = {**options, "partitioner": [Constructed(type(each)) for each in used]}
    return [new, options] if used else [options]


def _script(
    case: CompilerCase,
    finding: Finding,
    scenario: Scenario,
    source_of: SourceMaker,
    is_users: bool,
    options: Mapping[str, Any],
    imports_first: bool,
) -> Script:
    source, classes = source_of(_RESERVED, imports_first), []
    if is_users:
        assert case.invocation is not None
        calls, model = list(case.invocation.calls), source.expression(_own(case.invocation.model))
        given: Any = calls
    else:
        graph = GraphSource("Reduced", case.subgraph.program, None, source)
        calls, classes = [(case.subgraph.values, {})], [graph.text]
        given = [calls, graph.weights]
        weights = _function("example_weights", graph.weights, source) if graph.weights else ""
        classes.append(weights)
        model = f"Reduced({'example_weights()' if weights else '{}'})"
    classes += [
        _function("example_calls", calls, source),
        f"OPTIONS = {source.expression(options)}",
    ]
    look = _LOOKS.get(finding.kind, "outputs") if case.name != "opcheck" else "outputs"
    compile_model = f"functools.partial({case.compile_model.__name__}, **options)"
    check, more = _check(case, finding, None if is_users else case.least_gap, given)
    call = f"{check}({', '.join([model, 'example_calls', look, compile_model, *more])})"
    needs_grad = finding.kind == "gradient" or (
        is_users and case.invocation and case.invocation.backward
    )
    text = assembled(
        f"A fault of {_title(case)}",
        finding,
        [source.statements, *classes],
        call,
        _HELPERS,
        [*autocast_blocks(scenario), *["torch.no_grad()"] * (not needs_grad)],
        _IMPORTS,
        "options=OPTIONS",
    )
    return Script(text, {}, source, options=options)


def _title(case: CompilerCase) -> str:
    return (
        "a backend"
        if case.compile_model is compilers.with_backend
        else _TITLES.get(case.name, case.name)
    )


_TITLES = {"opcheck": "a custom operator", "onnx": "torch.onnx.export", "executorch": "ExecuTorch"}


def _own(model: Any) -> Any:
    if not isinstance(model, FunctionModule):
        return model
    if not hasattr(model.forward, "__wrapped__"):
        raise NoSource("a built-in function")
    return model.forward.__wrapped__


def _check(
    case: CompilerCase, finding: Finding, gap: float | None, given: Any
) -> tuple[str, list[str]]:
    if case.name == "opcheck":
        return "check_runs", ['error="OpCheckError"']
    if finding.raised:
        return "check_runs", [f"error={finding.raised.type_name!r}"]
    if finding.kind == "crash":
        return (
            ("check_runs", ['error=""'])
            if "eager does not" in finding.cause
            else ("check_raises", [])
        )
    if finding.kind in ("layout", "aliasing"):
        return "check_same", []
    is_half = any(is_inexact(t) and t.dtype.itemsize < 4 for t in tensors_in(given))
    loose = 0.05 if is_half else 0.001
    bounds = (loose, loose) if gap is None else (loose / 100, gap / _MARGIN)
    return "check_same", [f"rtol={bounds[0]:g}", f"atol={bounds[1]:.2g}"]


def _function(name: str, value: Any, source: PythonSource) -> str:
    """A function that makes a value afresh. Tensors on one storage are views of one base."""
    tensors = list({id(t): t for t in tensors_in(value)}.values())
    names, lines = dict[int, str](), []
    bases = {storage_id(t): t for t in tensors if is_plain(t)}
    bases |= {storage_id(t): t for t in reversed(tensors) if is_plain(t) and _is_whole(t)}
    flat = {key: t if _is_whole(t) else whole_storage(t, t.dtype) for key, t in bases.items()}
    is_small = sum(t.numel() for t in flat.values()) <= _MOST_WRITTEN_OUT
    for tensor in [*flat.values(), *tensors]:
        if id(tensor) in names:
            continue
        base = flat.get(storage_id(tensor), tensor)
        if base is tensor or base.dtype != tensor.dtype:
            code = _data(tensor.detach(), is_small, source)
        else:
            form = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            code = f"{names[id(base)]}.as_strided{form}"
        names[id(tensor)] = f"x{len(names)}"
        lines.append(f"{names[id(tensor)]} = {code}{'.requires_grad_()' * tensor.requires_grad}")
    named = pytree.tree_map_only(Tensor, lambda t: Verbatim(names[id(t)]), value)
    lines.append(f"return {source.expression(named)}")
    return "\n".join([f"def {name}():", *(f"    {line}" for line in lines)])


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _data(tensor: Tensor, is_small: bool, source: PythonSource) -> str:
    if not (is_small and is_plain(tensor) and tensor.numel()):
        return f"{source.expression(tensor)}.clone()"
    numbers = tensor.tolist()
    if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):  # Nine digits are exact.
        numbers = pytree.tree_map(lambda number: float(f"{number:.9g}"), numbers)
    device = f', device="{tensor.device}"' * (tensor.device.type != "cpu")
    return f"torch.tensor({source.expression(numbers)}, dtype={tensor.dtype}{device})"
