"""The example inputs that a backend gets when we call it in place of Dynamo."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch


def symbolic_examples(module: Any) -> list[Any]:
    """The fake inputs that Dynamo traced a graph with, if any size or float in it is symbolic."""
    fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    numbers = (node.meta.get("example_value") for node in module.graph.nodes)
    is_symbolic = any(isinstance(each, (torch.SymInt, torch.SymFloat)) for each in numbers)
    return fakes if is_symbolic and all(each is not None for each in fakes) else []


@contextlib.contextmanager
def tracing_context(api: SimpleNamespace, fakes: list[Any]) -> Iterator[None]:
    """What Dynamo sets up around its call of a backend, and clears after it."""
    guards = torch._guards
    try:
        with guards.tracing(guards.TracingContext(guards.detect_fake_mode(fakes))):
            yield
    finally:
        api.floats_to_fix.clear()


@contextlib.contextmanager
def examples_for(
    api: SimpleNamespace, module: Any, inputs: list[Any], dims: list[Any]
) -> Iterator[list[Any]]:
    """The inputs to compile a graph with. `dims` has the dynamic ones of each, and `()` for an int.

    Inductor fakes inputs itself, but with no symbols, which the body of a loop needs too.
    """
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental import symbolic_shapes as shapes

    has_loop = any("while_loop" in str(node.target) for node in module.graph.nodes)
    if not has_loop and all(own is None for own in dims):
        yield inputs
        return
    env, kinds = shapes.ShapeEnv(), shapes.DimDynamic
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)

    def fake(index: int, value: Any, own: Any) -> Any:
        source = ConstantSource(f"input_{index}")
        if not isinstance(value, torch.Tensor):
            if own is None:
                return value
            return env.create_symintnode(env.create_symbol(value, source), hint=value)
        sizes = [kinds.DUCK if dim in (own or ()) else kinds.STATIC for dim in range(value.dim())]
        context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
        return mode.from_tensor(value, source=source, symbolic_context=context)

    fakes = list(map(fake, range(len(inputs)), inputs, dims))
    with torch._guards.tracing(torch._guards.TracingContext(mode)), api.virtual.set_fake_mode(mode):
        yield fakes
