"""Calling one node, and recording the calls that it makes to its bodies."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from workbench._torch.batching import unbatched
from workbench.execution.hazards import Site, guarded
from workbench.execution.randomness import RandomState
from workbench.execution.scenario import Scenario, current_autocast
from workbench.graph.inputs import Inputs
from workbench.graph.program import op_name
from workbench.graph.run import BodyCall
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, map_tensors, tensors_in

# A fault that first shows in a later round of a loop is blamed on the loop's own node.
MOST_BODY_CALLS = 32


def bound_call(
    node: Node,
    value_of: Callable[[str], Any],
    target: Any = None,
    rewrite: Callable[[Any], Any] | None = None,
) -> Callable[[], Any]:
    """A node's call, ready to be made. Whatever that raises is the operator's own.

    `target` is the node's module, or stands in for its function. `rewrite` may change literals.
    """
    written = rewrite((node.args, node.kwargs)) if rewrite else (node.args, node.kwargs)
    args, kwargs = torch.fx.map_arg(written, lambda source: value_of(source.name))
    target = node.target if target is None else target

    def call() -> Any:
        if node.op == "call_method":
            return methodcaller(target, *args[1:], **kwargs)(*args[:1])
        return target(*args, **kwargs)

    return partial(guarded, Site("node", op_name(node), node.name), (args, kwargs), call)


def record_body_calls(
    body: nn.Module, names: list[str], device: torch.device, calls: list[BodyCall]
) -> None:
    """Note what a body is called with, so that it can be run again node by node."""
    forward = body.forward

    def noting_forward(*args: Any, **kwargs: Any) -> Any:
        wanted = MOST_BODY_CALLS - len(calls) if not kwargs and len(args) == len(names) else 0
        with unbatched(args) as samples:
            for sample in itertools.islice(samples, wanted):
                if all(map(is_plain, tensors_in(sample))):
                    inputs = Inputs(map_tensors(Copier(Tensor.clone), sample), tuple(names))
                    state = RandomState.current([device])
                    calls.append(BodyCall(inputs, state, current_autocast()))
        return forward(*args, **kwargs)

    body.forward = noting_forward


def body_scenario(call: BodyCall, outer: Scenario) -> Scenario:
    """The scenario in which a body was called. The body must come from a placed program."""
    return replace(
        outer,
        calls=(call.inputs,),
        home=outer.device,
        autocast=call.autocast,
        random_start=call.random_state,
    )
