"""Optional arguments that a rewrite forgot, each proven by leaving it out of the old nodes."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node, map_arg

from workbench import _torch
from workbench.checks.compare.pair import Pair
from workbench.errors import raise_if_ours
from workbench.execution.hazards import Site, guarded
from workbench.graph.effects import Effects, effects_of
from workbench.graph.program import named_arguments, op_name
from workbench.tensors import rounding
from workbench.tensors.comparison import equal, is_numeric, same_shape
from workbench.tensors.values import identity, leaves, map_tensors


def lost_options(
    pair: Pair, name: str, old_nodes: list[Node], new_nodes: list[Node]
) -> Iterator[tuple[Node, str, Any]]:
    """Each old node and option without which the old nodes give what `name` gives now."""
    # A fused operator has no old value of its own. The nodes that unpack it do.
    readers = pair.after.downstream({name})
    comparable = (n.name for n in new_nodes if n.name in readers and pair.counterparts(n.name))
    name = next(comparable, name)
    step, olds = pair.after_run.steps[name], pair.counterparts(name)
    if not (olds and step.has_value) or any(effects_of(old) != Effects() for old in old_nodes):
        return
    kept = {identity(leaf) for node in new_nodes for leaf in leaves((node.args, node.kwargs))}
    ordered = sorted(old_nodes, key=lambda old: pair.before.order[old.name])
    for old in ordered:
        for option, (value, default) in _options(old).items():
            if identity(value) in kept:
                continue
            without = _values_with(pair, ordered, old, {option: default}).get(olds[0])
            if _agree(without, step.value) and not _agree(without, pair.old_value(name)):
                yield old, option, value


def _options(node: Node) -> dict[str, tuple[Any, Any]]:
    """Optional literal arguments that a node sets to something else, with their defaults."""
    schema, given = _torch.schema_of(node.target), named_arguments(node)
    return {
        argument.name: (given[argument.name], argument.default_value)
        for argument in (schema.arguments if schema else ())
        if argument.has_default_value()
        and isinstance(given.get(argument.name), (int, float, str))
        and given[argument.name] != argument.default_value
    }


def _values_with(
    pair: Pair, nodes: list[Node], edited: Node, edit: dict[str, Any]
) -> dict[str, Any]:
    """On the CPU, where an index that the edit puts out of range only raises."""
    values: dict[str, Any] = {}
    for node in nodes:
        given = pair.before_run.steps[node.name].inputs | values
        try:
            values[node.name] = _call(node, given, edit if node is edited else {})
        except Exception as error:  # Without the option, the call is not valid.
            raise_if_ours(error)
            return {}
    return values


def _call(node: Node, given: dict[str, Any], edit: dict[str, Any]) -> Any:
    target: Any = node.target
    bound: Any = map_arg(named_arguments(node) | edit, lambda source: given[source.name])
    named = map_tensors(lambda tensor: tensor if tensor.is_meta else tensor.cpu(), dict(bound))
    args = [named.pop(name) for name in list(named)[: len(node.args)]]
    site = Site("node", op_name(node), node.name)
    return guarded(site, (args, named), lambda: target(*args, **named))


def _agree(a: Any, b: Any) -> bool:
    return (
        a is not None
        and same_shape(a, b)
        and all(
            equal(x, y) or (is_numeric(x) and rounding.is_near("loose", x, y))
            for x, y in zip(leaves(a), leaves(b), strict=True)
        )
    )
