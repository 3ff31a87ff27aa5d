"""How `wb.watch` and torch's compiler bisector place bugs from public reports.

    python -m benchmarks.compiler_bugs [--no-bisector] [NAME ...]

Each trial has a process of its own, since some of these bugs corrupt memory.
"""

import argparse
import contextlib
import io
import multiprocessing
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.compiler_bisector import CompilerBisector
from torch.utils import _pytree as pytree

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


def compiled(report: Report) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(report.function, options=report.options)


def observed(report: Report, function: Callable[..., Any]) -> list[Any]:
    """All that a caller sees, by plain torch."""
    seen: list[Any] = []
    for args in report.calls():
        try:
            outputs = pytree.tree_leaves(function(*args))
        except Exception:
            return ["raises"]
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        tensors = [output for output in outputs if isinstance(output, Tensor)]
        if report.backward:
            tensors[0].sum().backward()
        seen += [*outputs, *inputs, *(each.grad for each in inputs)]
        seen += [(t.requires_grad, any(t.is_set_to(each) for each in inputs)) for t in tensors]
        exact = [t[(t == 0) | t.isnan()] for t in tensors if t.is_floating_point()]
        seen += [zeros_and_nans.signbit() for zeros_and_nans in exact]
    return seen


def agrees(report: Report) -> bool:
    def same(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and a == b
        is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        return is_alike and torch.allclose(a, b, 1e-3, 1e-3, equal_nan=True)

    eager, other = observed(report, report.function), observed(report, compiled(report))
    return len(eager) == len(other) and all(map(same, eager, other))


def by_watching(report: Report) -> tuple[str, str]:
    with wb.watch(progress=False) as recording:
        observed(report, compiled(report))
    if found := recording.verdict:
        return found.stage, found.op or ""
    return ("" if "rounding" in repr(recording) else f"({recording.outcome})"), ""


def by_bisecting(report: Report) -> tuple[str, str]:
    result = CompilerBisector.do_bisect(lambda: agrees(report))
    if result is None:
        return "(none)", ""
    stage = _STAGES.get(result.subsystem or "") or _STAGES.get(result.backend, "inductor")
    return stage, str(result.debug_info or "")


def apart(work: Callable[[Report], Any], report: Report) -> Any:
    """None if the process dies, or takes more than four minutes."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            sender.send(work(report))

    process = context.Process(target=run)
    process.start()
    process.join(240)
    process.kill()
    return receiver.recv() if receiver.poll() else None


def grade(report: Report, answer: tuple[str, str] | None) -> tuple[bool, bool]:
    """Whether the stage is right, and whether the operator is too."""
    stage, operator = answer or ("(died)", "")
    has_stage = bool(re.match(report.stage, stage)) if report.stage else not stage
    return has_stage, has_stage and bool(re.search(report.operator, operator))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(REPORTS))
    parser.add_argument("--no-bisector", action="store_true")
    parsed = parser.parse_args()
    torch.set_num_threads(1)
    config.compile_threads = 1  # A pool of threads would not survive the fork.
    torch.compile(torch.relu)(torch.ones(2))  # What every process would load first.
    tools = {"watch": by_watching} | ({} if parsed.no_bisector else {"bisector": by_bisecting})
    grades: dict[tuple[str, bool], list[tuple[bool, bool]]] = {}
    for name in parsed.names:
        report = REPORTS[name]
        if apart(agrees, report):
            print(f"{name} ({report.issue}): does not reproduce", flush=True)
            continue
        cells = []
        for tool, work in tools.items():
            answer = apart(work, report)
            grades.setdefault((tool, report.is_held_out), []).append(mark := grade(report, answer))
            word = "right" if all(mark) else "stage only" if mark[0] else "MISS"
            cells.append(f"{tool} {word} {answer!s:.90}")
        print(f"{name} ({report.issue}): {'; '.join(cells)}", flush=True)
    for (tool, is_held_out), marks in grades.items():
        stages, both = map(sum, zip(*marks, strict=True))
        which = "found later" if is_held_out else "known from the start"
        print(f"{tool}, {len(marks)} {which}: {stages} at the right stage, {both} also at the node")


if __name__ == "__main__":
    main()
