"""Calling one node, and overhearing the calls that it makes to its bodies."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from workbench import _torch
from workbench.execution.hazards import Site, guarded
from workbench.execution.randomness import generators, seeded
from workbench.graph.inputs import Inputs
from workbench.graph.program import op_name
from workbench.graph.run import BodyCall
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, map_tensors, tensors_in

# A fault that first shows in a later round of a loop is laid on the loop's own node.
MOST_BODY_CALLS = 32


def call_node(
    node: Node,
    value_of: Callable[[str], Any],
    module: nn.Module | None = None,
    rewrite: Callable[[Any], Any] | None = None,
) -> Any:
    """`rewrite` may change the node's literal arguments for this call."""
    written = rewrite((node.args, node.kwargs)) if rewrite else (node.args, node.kwargs)
    args, kwargs = torch.fx.map_arg(written, lambda source: value_of(source.name))
    target: Any = module if node.op == "call_module" else node.target
    site, given = Site("node", op_name(node), node.name), (args, kwargs)
    if node.op == "call_method":
        return guarded(site, given, lambda: getattr(args[0], target)(*args[1:], **kwargs))
    return guarded(site, given, lambda: target(*args, **kwargs))


def overhear(
    body: nn.Module, names: list[str], device: torch.device, calls: list[BodyCall]
) -> None:
    """Note what a body is called with, so that it can be run again node by node."""
    forward = body.forward

    def noting_forward(*args: Any, **kwargs: Any) -> Any:
        real = all(is_plain(t) and not _torch.is_wrapper(t) for t in tensors_in(args))
        if real and not kwargs and len(args) == len(names) and len(calls) < MOST_BODY_CALLS:
            casting = device.type != "meta" and torch.is_autocast_enabled(device.type)
            calls.append(
                BodyCall(
                    Inputs(map_tensors(Copier(Tensor.clone), args), tuple(names)),
                    [generator.get_state() for generator in generators([device])],
                    torch.get_autocast_dtype(device.type) if casting else None,
                )
            )
        return forward(*args, **kwargs)

    body.forward = noting_forward


@contextlib.contextmanager
def surroundings(device: torch.device, seed: int, setting: BodyCall | None) -> Iterator[None]:
    """Those of a fresh run, or else those in which a body was called."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(seeded([device], seed))
        if setting:
            for generator, state in zip(generators([device]), setting.random_states, strict=True):
                generator.set_state(state)
            if setting.autocast:
                stack.enter_context(torch.autocast(device.type, setting.autocast))
        yield
