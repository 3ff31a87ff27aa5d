"""A partitioning as a table, as lines of the report, as plain data and as an overlay."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from workbench.results.partitions import Assignment, Partitioning

_COLUMNS = ["node", "op", "reason", "flops", "bytes", "source", "module"]


def _row(each: Assignment) -> dict[str, Any]:
    facts = each.node, each.op, each.reason, each.flops, each.size, each.source, each.module
    return dict(zip(_COLUMNS, facts, strict=True))


def fallbacks_table(partitioning: Partitioning | None) -> pd.DataFrame:
    rows = list(map(_row, partitioning.fallbacks if partitioning else ()))
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"flops": float}).set_index("node")


def to_dict(partitioning: Partitioning) -> dict[str, Any]:
    return {
        "partitioner": partitioning.partitioner,
        "stage_index": partitioning.stage,
        "partitions": len(partitioning.parts),
        "delegated_share": partitioning.delegated_share,
        "fallbacks": list(map(_row, partitioning.fallbacks)),
    }


def summary(partitioning: Partitioning) -> str:
    total, parts, share = (
        len(partitioning.nodes),
        len(partitioning.parts),
        partitioning.delegated_share,
    )
    taken = f"{total - len(partitioning.fallbacks)} of {total} operators"
    flops = "" if share is None else f", with {share:.1%} of the FLOPs"
    return (
        f"`{partitioning.partitioner}` put {taken} in {parts} partition{'s' * (parts != 1)}{flops}"
    )


def report_lines(partitioning: Partitioning) -> list[str]:
    lines = [f"note: {summary(partitioning)}"]
    for first in partitioning.fallbacks[:1]:
        share = f", {first.flops / partitioning.flops:.1%} of the FLOPs" if first.flops else ""
        costliest = f"`{first.node}` ({first.op}{share})"
        lines.append(f"note: the costliest of lowering.fallbacks is {costliest}: {first.reason}")
    return lines


def overlay(
    partitioning: Partitioning, operators: Mapping[str, str], groups: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """A label for each node of a stage that still has its name, be it in a part's own graph.

    `operators` is by full name. The front end knows fallbacks by their first character.
    """
    known = {(each.node.rpartition(".")[2], each.op): each for each in partitioning.nodes}
    found = {name: known.get((name.rpartition(".")[2], op)) for name, op in operators.items()}
    labels = {name: each.part or "✗ fallback" for name, each in found.items() if each}
    for group, members in groups.items():
        own = [each for name in members if (each := found.get(name))]
        parts, left = {each.part for each in own} - {None}, sum(not each.part for each in own)
        if left and parts:
            labels[group] = f"◐ {left} of {len(own)} fall back"
        elif own:
            labels[group] = (
                (own[0].part or "✗ fallback") if len(parts) < 2 else f"{len(parts)} partitions"
            )
    return labels
