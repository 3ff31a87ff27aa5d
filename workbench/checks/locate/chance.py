"""Differences that come from chance rather than from a pass."""

import math
import statistics

import torch
from torch.fx import Node

from workbench.checks.compare.pair import Pair
from workbench.graph.dialects import computes_draws, draws_seeds
from workbench.graph.program import Program
from workbench.tensors.comparison import equal, numbers_of
from workbench.tensors.values import tensors_in

_SEEDS = 40
_STANDARD_ERRORS = 6


def varies_by_itself(pair: Pair, name: str) -> bool:
    """Whether an untouched node gives another result when the old graph is just run again."""
    old = pair.lineage.same.get(name)
    if old is None or pair.changes.is_edited(name) or pair.after_run.steps[name].bodies:
        return False
    again = pair.runner.run(pair.before)
    return not equal(again.steps[old].value, pair.before_run.steps[old].value)


def draws_another_way(pair: Pair, name: str) -> bool:
    """Whether a node's randomness was lowered to other operators, with the same distribution."""
    olds = pair.counterparts(name)
    if olds and _is_shifted_by_inductor(pair, name, olds[0]):
        return True
    rewrite = [change for change in pair.changes.rewrite_of(name) if change.change != "removed"]
    redrawn = any(
        (
            pair.after_run.steps[change.node].drew_from is not None
            or _takes_seed(pair.after.nodes[change.node])
        )
        and (change.change == "added" or any(item.kind == "op" for item in change.fields))
        for change in rewrite
    )
    drew = any(
        pair.before_run.steps[change.origin].drew_from is not None
        for change in pair.changes.rewrite_of(name)
        if change.origin
    )
    # A draw that is still there has been repeated, as when backward draws a mask again.
    own = [c.origin for c in rewrite if c.origin and pair.before_run.steps[c.origin].drew_from]
    kept = (pair.lineage.survivors.get(old) for old in own)
    is_repeated = any(each and not pair.changes.is_edited(each) for each in kept)
    if is_repeated or not (drew and redrawn) or not olds or pair.differs(name, "shape", "dtype"):
        return False
    new, old = _moments(pair, pair.after, name), _moments(pair, pair.before, olds[0])
    return bool(new) and len(new) == len(old) and all(map(_same_mean, new, old))


def seeds_drawn_again(pair: Pair, name: str) -> str | None:
    """A second draw of Inductor's seeds that the pass has put ahead of a node."""
    old, new = (
        [n for n, node in each.nodes.items() if draws_seeds(node.target)]
        for each in (pair.before, pair.after)
    )
    added = (n for n in new if 0 < len(old) < len(new) and pair.changes.is_edited(n))
    return next((n for n in added if name in pair.after.downstream({n})), None)


def _takes_seed(node: Node) -> bool:
    return computes_draws(node.target) or any(draws_seeds(n.target) for n in node.all_input_nodes)


def _is_shifted_by_inductor(pair: Pair, name: str, old: str) -> bool:
    """Whether an untouched draw moved in torch's stream, as Inductor's own generator may cause."""
    states = pair.before_run.steps[old].drew_from, pair.after_run.steps[name].drew_from
    is_shifted = None not in states and states[0] != states[1]
    is_same = pair.lineage.survivors.get(old) == name and not pair.changes.is_edited(name)
    return is_shifted and is_same and any(draws_seeds(n.target) for n in pair.after.nodes.values())


def _moments(pair: Pair, program: Program, name: str) -> list[tuple[float, ...]]:
    """Each statistic of a node's value, over many seeds."""
    rows, run = [], None
    for seed in range(_SEEDS):
        run = pair.runner.but(random_start=seed).run(program, run)
        row = []
        for tensor in tensors_in(run.steps[name].value):
            x = numbers_of(tensor).double()
            measures = torch.stack([x, x.abs(), x.square(), (x == 0).double()])
            row += measures.reshape(4, -1).mean(1).tolist()
        rows.append(row)
    return list(zip(*rows, strict=False))


def _same_mean(a: tuple[float, ...], b: tuple[float, ...]) -> bool:
    if not all(map(math.isfinite, a + b)):
        return False
    error = math.sqrt((statistics.variance(a) + statistics.variance(b)) / _SEEDS)
    return abs(statistics.fmean(a) - statistics.fmean(b)) <= _STANDARD_ERRORS * error
