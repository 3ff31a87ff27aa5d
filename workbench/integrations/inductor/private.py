"""A private compile of a graph that was seen, and a call of it like the real one, on copies."""

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import GraphModule

from workbench import _torch
from workbench.errors import raise_if_ours
from workbench.execution.backward import cotangent
from workbench.execution.randomness import seeded
from workbench.execution.scenario import autocast_set
from workbench.graph.modules import copy_module
from workbench.graph.run import Slot
from workbench.integrations.inductor.backward import fresh
from workbench.integrations.inductor.fake_inputs import (
    examples_for,
    symbolic_examples,
    tracing_context,
)
from workbench.integrations.inductor.graph_records import GraphCall
from workbench.integrations.inductor.graphs import GraphWatcher
from workbench.tensors.comparison import equal
from workbench.tensors.storage import Copier
from workbench.tensors.values import has_grad_fn, tensors_in


def repeated(
    api: SimpleNamespace, graphs: GraphWatcher, real: GraphCall, backend: Any, backward: bool
) -> GraphCall:
    """Compile a graph again and repeat a call. With `backward`, it gets a backward pass too."""
    assert real.graph.module is not None
    values, graphs.sink = fresh(real.whole.inputs), []
    devices = {tensor.device for tensor in tensors_in(values)}
    with (
        torch.set_grad_enabled(real.grad),
        autocast_set(real.autocast),
        _torch.precision_set(real.precision),
        seeded(devices, real.whole.random_state if real.whole.drew else None),
    ):
        leaves = [v.requires_grad_() for v, on in zip(values, real.needs_grad, strict=True) if on]
        after = real.whole.called.results if real.whole.called else {}
        for index, value in enumerate(values):  # A leaf may not be written to.
            result = after.get(Slot("input", index))
            if real.needs_grad[index] and result and not equal(result.value, value):
                values[index] = value.clone()
        module = copy_module(real.graph.module, real.graph.swap(real.whole.held))
        compiled = _compiled(api, graphs, module, values, backend)
        try:
            _backward(real, graphs.call_latest(compiled, *values), leaves, backward)
        except Exception as error:  # The call's record has what it raises.
            raise_if_ours(error)
    return graphs.sink[0]


def _compiled(
    api: SimpleNamespace, graphs: GraphWatcher, module: GraphModule, values: Any, backend: Any
) -> Any:
    """Compile with the real compile's symbolic sizes and floats, which a fault may need."""
    own = copy_module(module, Copier())
    if fakes := symbolic_examples(own):
        # A backend asks Dynamo to start again where it needs a float's value.
        with contextlib.suppress(api.restart), tracing_context(api, fakes):
            return graphs.compiled(backend, own, fakes, backend)
    with examples_for(api, module, values, [None] * len(values)) as examples:
        return graphs.compiled(backend, _with_floats_fixed(module, values), examples, backend)


def _with_floats_fixed(module: GraphModule, values: Sequence[Any]) -> GraphModule:
    """A copy with constants for the Python floats that Dynamo passes as tensors."""
    own = copy_module(module, Copier())
    given = dict(zip(own.graph.find_nodes(op="placeholder"), values, strict=True))
    for node in own.graph.find_nodes(op="call_method", target="item"):
        number = node.meta.get("example_value")
        if node.args[0] in given and isinstance(number, torch.SymFloat) and number.node.has_hint():
            node.op, node.target, node.args = "call_function", float, (given[node.args[0]].item(),)
    own.recompile()
    return own


def _backward(real: GraphCall, outputs: Any, leaves: list[Any], makes_up: bool) -> None:
    """Run backward with the real call's gradients, or with made-up ones if `makes_up`."""
    ends = {Slot("output", i): each for i, each in enumerate(outputs) if has_grad_fn(each)}
    given = real.tap.entering if real.tap and real.has_gradients else {}
    if not given and makes_up:
        given = {slot: cotangent(int(slot.key), end) for slot, end in ends.items()}
    if sent := {slot: gradient for slot, gradient in given.items() if slot in ends}:
        with autocast_set(()):
            weights = fresh([*sent.values()])
            torch.autograd.grad([ends[slot] for slot in sent], leaves, weights, allow_unused=True)
