"""The values that a graph is run on, and how they reach its placeholders."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from workbench import _torch


@dataclass(frozen=True)
class Inputs:
    """One value for each placeholder of the traced graph. They are never written to."""

    values: tuple[Any, ...]
    names: tuple[str, ...]


def _takes_keywords(in_spec: Any) -> bool:
    sample = _torch.pytree.tree_unflatten([None] * in_spec.num_leaves, in_spec)
    return [type(part) for part in sample] == [tuple, dict]


def placeholder_values(
    module: GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """What a call with these arguments gives to each placeholder."""
    specs = _torch.call_specs(module.graph)
    if specs and _takes_keywords(specs[0]):
        return _torch.flatten_as((args, kwargs), specs[0])
    _torch.generate_lazy_code(module)
    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    values = list(bound.arguments.values())
    return _torch.flatten_as(values, specs[0]) if specs else values


def call_arguments(
    module: GraphModule, values: tuple[Any, ...]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call that gives these values to the placeholders."""
    specs = _torch.call_specs(module.graph)
    if specs:
        tree = _torch.pytree.tree_unflatten(values, specs[0])
        return (tree[0], tree[1]) if _takes_keywords(specs[0]) else (tuple(tree), {})
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    _torch.generate_lazy_code(module)
    parameters = inspect.signature(module.forward).parameters.values()
    for parameter, value in zip(parameters, values, strict=True):
        if parameter.kind is parameter.VAR_POSITIONAL:
            args.extend(value)
        elif parameter.kind is parameter.VAR_KEYWORD:
            kwargs.update(value)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return tuple(args), kwargs
