"""Findings of `meta["val"]` that disagrees with the real tensor."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.checks.compare.pair import Pair
from workbench.checks.explain.edits import explain
from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.graph.subgraph import read_results
from workbench.results.finding import Finding
from workbench.tensors.values import dtype_name, is_plain, leaves, show_aspect

ERRORS = ("shape", "dtype")
_HELP = 'update meta["val"] of every node whose result the pass changes, or run FakeTensorProp'


class _Sizes:
    """The values of symbolic sizes for the inputs at hand, found without adding guards."""

    def __init__(self, program: Program, run: Run) -> None:
        self._bound: dict[Any, int] = {}
        for name in program.placeholders:
            claimed, real = program.nodes[name].meta.get("val"), run.steps[name].value
            if isinstance(claimed, Tensor) and isinstance(real, Tensor) and is_plain(real):
                for size, actual in zip(claimed.shape, real.shape, strict=False):
                    self._bind(size, actual)
            elif isinstance(real, int):
                self._bind(claimed, real)

    def _bind(self, size: object, actual: int) -> None:
        if isinstance(size, torch.SymInt) and _torch.symbolic_expression(size).is_Symbol:
            self._bound[_torch.symbolic_expression(size)] = actual

    def of(self, sizes: Any) -> tuple[int | None, ...]:
        """None for a size that depends on data."""
        return tuple(size if isinstance(size, int) else self._evaluate(size) for size in sizes)

    def _evaluate(self, size: torch.SymInt) -> int | None:
        value = _torch.symbolic_expression(size).xreplace(self._bound)
        return int(value) if isinstance(value, int) or value.is_number else None


def _disagreement(claimed: Any, real: Any, sizes: _Sizes) -> str | None:
    if not isinstance(real, Tensor) or not is_plain(real):
        return None
    if claimed is None:
        return "missing"
    if not isinstance(claimed, Tensor):
        return "shape"
    if _torch.has_same_form(claimed, real):
        return None
    shape = sizes.of(claimed.shape)
    if len(shape) != real.dim() or any(
        a not in (None, b) for a, b in zip(shape, real.shape, strict=True)
    ):
        return "shape"
    if claimed.dtype != real.dtype:
        return "dtype"
    if not real.numel() or claimed.layout != torch.strided:
        return None
    strides = zip(real.shape, sizes.of(claimed.stride()), real.stride(), strict=True)
    differ = any(size > 1 and a not in (None, b) for size, a, b in strides)
    # A fake tensor works out its device in Python, so that is asked last.
    return "strides" if differ and real.is_meta == claimed.is_meta else None


def _used_parts(node: Node, real: Any) -> list[tuple[Any, Any]]:
    """Fake kernels are loose about results that nothing reads, such as saved statistics."""
    claimed = node.meta.get("val")
    if not isinstance(real, (tuple, list)):
        return [(claimed, real)]
    if not isinstance(claimed, (tuple, list)):
        return [(None if claimed is None else [claimed], part) for part in real[:1]]
    read = sorted(read_results(node) or ())
    return [(claimed[i], real[i]) for i in read if i < min(len(real), len(claimed))]


def stale_nodes(program: Program, run: Run, prefix: str = "") -> dict[str, str]:
    """What the metadata of each node gets wrong, by full name."""
    sizes, found = _Sizes(program, run), {}
    for name, node in program.nodes.items():
        step = run.steps[name]
        is_write_back = step.wrote and "val" not in node.meta  # As `module()` adds them.
        if step.has_value and not step.borrowed and not is_write_back:
            for claimed, real in _used_parts(node, step.value):
                if problem := _disagreement(claimed, real, sizes):
                    found[prefix + name] = problem
        for path, runs in step.bodies.items():
            for body_run in runs[:1]:
                found |= stale_nodes(program.bodies[path], body_run, f"{prefix}{path}.")
    return found


def same_claims(a: Program, b: Program) -> bool:
    """Whether two equal graphs also hold the same metadata."""
    return a is b or all(
        _claimed_objects(node) == _claimed_objects(other.nodes[name])
        for (_, program), (_, other) in zip(a.walk(), b.walk(), strict=True)
        for name, node in program.nodes.items()
    )


def _claimed_objects(node: Node) -> list[int]:
    return [id(leaf) for leaf in leaves(node.meta.get("val"))]


def describes_inputs(program: Program, stale: Mapping[str, str]) -> bool:
    """False for a graph with no metadata, or with that of other inputs."""
    return all(stale.get(name) in (None, "strides") for name in program.placeholders)


def stale_findings(
    pair: Pair, stale: Mapping[str, str], was_stale: Mapping[str, str], excused: Collection[str]
) -> list[Finding]:
    """One finding for each sort of staleness that is new in this stage."""
    findings = []
    for sort in (ERRORS, ("strides",), ("missing",)):
        inherited = pair.lineage.descendants(
            [name for name, problem in was_stale.items() if problem in sort]
        )
        names = [name for name, problem in stale.items() if problem in sort]
        known = {name for name in names if name in inherited or name in excused}
        for name in names:  # Metadata that was worked out from stale metadata.
            if (
                name in pair.after.nodes
                and name not in pair.lineage.same
                and known.intersection(pair.after.calls[name].inputs)
            ):
                known.add(name)
        if new := [name for name in names if name not in known]:
            findings.append(_finding(pair, new, stale[new[0]]))
    return findings


def _finding(pair: Pair, names: list[str], problem: str) -> Finding:
    program, local = pair.after.find(names[0])
    node, step = program.nodes[local], pair.after_run.find(names[0])
    assert step is not None
    why = explain(pair, local) if program is pair.after and problem != "missing" else Explanation()
    why.help = _HELP
    if problem == "missing":
        line = f'`{local}` has no meta["val"], which later passes may read'
    else:
        claimed, real = _show_claim(node.meta["val"], problem), show_aspect(step.value, problem)
        line = f'meta["val"] of `{local}` says {problem} {claimed}; the real tensor has {real}'
    finding = finding_at("stale_meta", program, local, [line], why)
    severity = "error" if problem in ERRORS else "warning"
    return replace(finding, detail=problem, node=names[0], sites=tuple(names), severity=severity)  # type: ignore[arg-type]


def _show_claim(claimed: Any, problem: str) -> str:
    if isinstance(claimed, Tensor) and problem == "dtype":
        return dtype_name(claimed.dtype)
    return show_aspect(claimed, problem)
