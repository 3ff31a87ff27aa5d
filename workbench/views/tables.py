"""Stages and nodes as pandas DataFrames."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from torch import Tensor

from workbench.errors import short_path
from workbench.graph.effects import is_blank
from workbench.graph.program import op_name
from workbench.graph.training import forward_nodes, phase_of
from workbench.lineage.changes import Changes
from workbench.lineage.lineage import Lineage
from workbench.results.generated import Kernel, kernel_by_node
from workbench.tensors.ranges import range_of
from workbench.tensors.values import dtype_name, facts_of
from workbench.views.snapshot import LoweringSnapshot

_NODE_COLUMNS = [
    "name", "op", "shape", "dtype", "strides", "device", "module", "source", "change", "origin",
    "error", "exception", "dim_order", "offsets", "max_abs", "nonfinite",
]  # fmt: skip


def summary_table(snapshot: LoweringSnapshot) -> pd.DataFrame:
    faults = snapshot.stages[-1].faults
    rows = []
    for index, result in enumerate(stage.result for stage in snapshot.stages):
        own = [fault.finding for fault in faults if fault.finding.stage_index == index]
        rows.append(
            {
                "stage": result.name,
                "status": snapshot.status(index),
                **snapshot.counts(index),
                "drift": result.drift,
                "findings": ", ".join(f"{f.severity}[{f.kind}]" for f in own),
                "pass_seconds": result.pass_seconds,
                "check_seconds": result.check_seconds,
                "notes": "; ".join(snapshot.notes(index)),
                **snapshot.costs(index),
                "patched": snapshot.rows[index].patched or "",
            }
        )
    return pd.DataFrame(rows).astype(
        dict.fromkeys(["drift", "flops", "peak_bytes", "seconds"], float)
    )


def node_table(changes: Changes, generated: Sequence[Kernel] = ()) -> pd.DataFrame:
    table = pd.DataFrame(_node_rows(changes, ""), columns=_NODE_COLUMNS)
    table["kernel"] = pd.Series(
        list(map(kernel_by_node(generated).get, table["name"])), dtype=object
    )
    program = changes.after.program
    if any(phases := [phase_of(program, name) for name in table["name"]]):
        table = table.assign(phase=phases, forward=table["name"].map(forward_nodes(program)))
    return table.astype({"error": float, "max_abs": float}).set_index("name")


def _node_rows(changes: Changes, prefix: str) -> Iterator[tuple[Any, ...]]:
    program, run = changes.after.program, changes.after.run
    for name, node in program.nodes.items():
        node_run = run.steps[name] if run else None
        value = changes.after.own_value(name)
        place, change = program.place(name), changes.of(name)
        facts, extent = _facts(value), None if is_blank(node) else range_of(value)
        yield (
            prefix + name,
            op_name(node),
            *facts[:4],
            place.module,
            short_path(place.source) if place.source else None,
            change.change if change else "",
            changes.lineage.origins.get(name),
            changes.errors.get(name),
            str(node_run.error) if node_run and node_run.error else "",
            *facts[4:],
            extent and extent.max_abs,
            extent.nonfinite if extent else 0,
        )
    for path in program.bodies:
        side = changes.after.body(path)
        yield from _node_rows(
            changes.bodies.get(path) or Changes(side, side, Lineage()), f"{prefix}{path}."
        )


def _facts(value: Any) -> tuple[Any, ...]:
    """Those of a tensor, or for a tuple a list of each."""
    if isinstance(value, Tensor):
        facts = facts_of(value)
        usual = facts.shape, dtype_name(facts.dtype), facts.strides, str(facts.device)
        return *usual, facts.dim_order, facts.offsets
    if isinstance(value, (tuple, list)) and value:
        return tuple(map(list, zip(*map(_facts, value), strict=True)))
    return (None,) * 6
