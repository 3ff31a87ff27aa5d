"""How `wb.watch` and torch's compiler bisector place bugs from public reports.

    python -m benchmarks.compiler_bugs [--no-bisector] [--recordings] [NAME ...]

A name is that of a report, or of a set: first, second or third. The bisector runs only on reports
about `torch.compile`. Each trial has its own process, since some of these bugs corrupt memory.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import re
import textwrap
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.runtime import Runtime
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package, aoti_load_package, config
from torch._inductor.compiler_bisector import CompilerBisector
from torch.utils import _pytree as pytree

import benchmarks.later_reports  # noqa: F401  It adds the third set to `REPORTS`.
import workbench as wb
from benchmarks.public_reports import REPORTS, Report

# The stage that each answer of the bisector stands for.
_STAGES = {
    "eager": "trace",
    "aot_eager": "aot_autograd",
    "decomposition": "aot_autograd",
    "aot_eager_decomp_partition": "partition",
    "pre_grad_passes": "pre_grad",
    "joint_graph_passes": "joint",
    "post_grad_passes": "post_grad",
}

# What the compilers import only on first use, and so in every trial.
_HEAVY_MODULES = "onnxruntime", "onnxscript.optimizer", "torch.onnx._internal.exporter._compat"


class Answer(NamedTuple):
    """Where a tool places a fault. A stage in brackets says why it places none."""

    stage: str
    operator: str = ""
    recording: str = ""


class Model(nn.Module):
    """A report's function as a module, which `torch.export` needs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def exported(report: Report) -> torch.export.ExportedProgram:
    return torch.export.export(Model(report.function), report.calls()[0])


def with_torch_compile(report: Report) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(report.function, options=report.options, dynamic=report.dynamic)


def with_aot_inductor(report: Report) -> Callable[..., Any]:
    return aoti_load_package(aoti_compile_and_package(exported(report)))


def with_executorch(report: Report, *delegates: Callable[[], Any]) -> Callable[..., Any]:
    partitioners = [delegate() for delegate in delegates]
    edge = exir.to_edge_transform_and_lower(exported(report), partitioner=partitioners)
    method = Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward")
    return lambda *args: method.execute(args)


def with_onnx(report: Report) -> Any:
    return torch.onnx.export(Model(report.function).eval(), report.calls()[0], verbose=False)


COMPILERS: dict[str, Callable[[Report], Callable[..., Any]]] = {
    "torch.compile": with_torch_compile,
    "aot_inductor": with_aot_inductor,
    "executorch": with_executorch,
    "xnnpack": lambda report: with_executorch(report, XnnpackPartitioner),
    "onnx": with_onnx,
}


def compiled(report: Report) -> Callable[..., Any]:
    """The compiled function. Every compiler runs, and so may raise, at the first call."""
    compile_once = cache(lambda: COMPILERS[report.compiler](report))
    return lambda *args: compile_once()(*args)


def observed(report: Report, function: Callable[..., Any]) -> list[Any]:
    """All that a caller sees, by plain torch."""
    seen: list[Any] = []
    for args in report.calls():
        try:
            outputs = pytree.tree_leaves(function(*args))
            tensors = [output for output in outputs if isinstance(output, Tensor)]
            if report.backward:
                tensors[0].sum().backward()
        except Exception:
            return ["raises"]
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        seen += [*outputs, *inputs, *(each.grad for each in inputs)]
        seen += [(t.requires_grad, any(t.is_set_to(each) for each in inputs)) for t in tensors]
        exact = [t[(t == 0) | t.isnan()] for t in tensors if t.is_floating_point()]
        seen += [zeros_and_nans.signbit() for zeros_and_nans in exact]
    return seen


def agrees(report: Report, eager: list[Any] | None = None) -> bool:
    def same(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and a == b
        is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        return is_alike and torch.allclose(a, b, 1e-3, 1e-3, equal_nan=True)

    eager = eager or observed(report, report.function)
    other = observed(report, compiled(report))
    return len(eager) == len(other) and all(map(same, eager, other))


def by_watching(report: Report) -> Answer:
    with wb.watch(progress=False) as recording:
        observed(report, compiled(report))
    whole = "\n\n".join(map(repr, [recording, *recording]))
    if found := recording.verdict:
        return Answer(found.stage, found.op or "", whole)
    is_rounding = not report.stage and "rounding" in repr(recording)
    return Answer("" if is_rounding else f"({recording.outcome})", "", whole)


def by_bisecting(report: Report) -> Answer:
    # Run first: an eager `scan` compiles too, and would get the bisector's backend.
    eager = observed(report, report.function)
    result = CompilerBisector.do_bisect(lambda: agrees(report, eager))
    if result is None:
        return Answer("(none)")
    stage = _STAGES.get(result.subsystem or "") or _STAGES.get(result.backend, "inductor")
    culprit = str(result.debug_info or "")
    if culprit and (result.subsystem or "").endswith("_passes"):
        stage += f".{culprit}"
    return Answer(stage, culprit)


def warm_up() -> None:
    """Load once what every trial would, and start no thread: none would survive the fork."""
    torch.set_num_threads(1)
    config.compile_threads = 1
    for name in _HEAVY_MODULES:
        importlib.import_module(name)
    torch.compile(torch.relu)(torch.ones(2))


def apart(work: Callable[[Report], Any], report: Report) -> Any:
    """The result of `work` in a fork. None if that dies, or takes more than four minutes."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        torch.init_num_threads()  # Or autograd's threads race to rebuild the fork's pool.
        with contextlib.redirect_stdout(io.StringIO()):
            sender.send(work(report))

    process = context.Process(target=run)
    process.start()
    wait([receiver, process.sentinel], 240)
    result = receiver.recv() if receiver.poll() else None
    process.kill()
    process.join()
    return result


def chosen(parser: argparse.ArgumentParser, names: list[str]) -> dict[str, Report]:
    """The reports that have one of these names or are in such a set. No name means all."""
    if unknown := set(names) - set(REPORTS) - {each.group for each in REPORTS.values()}:
        parser.error(f"no report or set is named {', '.join(sorted(unknown))}")
    return {n: r for n, r in REPORTS.items() if not names or n in names or r.group in names}


def grade(report: Report, answer: Answer) -> tuple[bool, bool]:
    """Whether the stage is right, and whether the operator is too."""
    has_stage = bool(re.match(report.stage, answer.stage)) if report.stage else not answer.stage
    return has_stage, has_stage and bool(re.search(report.operator, answer.operator))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--no-bisector", action="store_true")
    parser.add_argument("--recordings", action="store_true", help="print each whole recording")
    parsed = parser.parse_args()
    reports = chosen(parser, parsed.names)
    warm_up()
    marks: dict[tuple[str, str], list[tuple[bool, bool, bool]]] = {}
    for name, report in reports.items():
        title = f"{name} ({report.issue}, {report.compiler})"
        if apart(agrees, report):
            print(f"{title}: does not reproduce", flush=True)
            continue
        answers = {"watch": apart(by_watching, report) or Answer("(died)")}
        if report.compiler == "torch.compile" and not parsed.no_bisector:
            answers["bisector"] = apart(by_bisecting, report) or Answer("(died)")
        cells = []
        for tool, answer in answers.items():
            has_stage, has_node = grade(report, answer)
            is_ok = answer.stage in ("(ok)", "(none)")
            marks.setdefault((tool, report.group), []).append((has_stage, has_node, is_ok))
            word = "right" if has_node else "stage only" if has_stage else "MISS"
            cells.append(f"{tool} {word} {answer[:2]!s:.90}")
        print(f"{title}: {'; '.join(cells)}", flush=True)
        if parsed.recordings:
            print(textwrap.indent(answers["watch"].recording, "    "), end="\n\n", flush=True)
    for (tool, group), rows in marks.items():
        stages, nodes, oks = map(sum, zip(*rows, strict=True))
        score = f"{stages} at the right stage, {nodes} also at the node, {oks} called ok"
        print(f"{tool}, {len(rows)} of the {group} set: {score}")


if __name__ == "__main__":
    main()
