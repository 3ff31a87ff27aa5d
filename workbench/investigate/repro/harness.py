"""The functions that a repro script is given a copy of. They may use torch and nothing of ours.

A check holds a callable against eager. Each of the two is a function that makes a fresh
`(model, function)`: the owner of the weights, and what to call. A `look` makes one call with
`run()`, may read the inputs and weights with `state()`, and returns what it saw by name.
A `with_` function compiles a model, and returns what to call.
"""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def load_tensors() -> dict[str, Any]:
    """A fresh copy each time, with the strides, offsets and sharing that they had."""
    return torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)


def saved_calls(requires_grad: bool = False) -> list[Any]:
    tensors = load_tensors()
    for x in tensors["args"] if requires_grad else ():
        if torch.is_tensor(x) and x.is_floating_point():
            x.requires_grad_()
    return [(tuple(args), {}) for args in [*tensors["earlier"], tensors["args"]]]


def loaded(graph: Any) -> tuple[Any, Any]:
    module = graph(load_tensors()[graph.__name__])
    return module, module


def copied(model: Any, compile_model: Any = None, call: Any = (), **options: Any) -> Any:
    model = copy.deepcopy(model)
    return model, compile_model(model, *call, **options) if compile_model else model


def with_export(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    class Function(torch.nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

    module = model if isinstance(model, torch.nn.Module) else Function()
    return torch.export.export(module, args, kwargs, **options).module()


def with_backend(model: Any, args: Any, kwargs: Any, backend: Any) -> Any:
    graph_module = torch.export.export(model, args, kwargs).module(check_guards=False)
    graph_module.graph.set_codegen(torch.fx.graph.CodeGen())
    graph_module.recompile()
    return backend(graph_module, list(args))


def with_opcheck(model: Any, args: Any, kwargs: Any) -> Any:
    class Check(torch.overrides.TorchFunctionMode):
        """A mode that runs `opcheck` on each call of a custom operator."""

        def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(op, "namespace", "aten") != "aten":
                tests = "test_schema", "test_faketensor"
                torch.library.opcheck(op, args, kwargs, test_utils=tests)
            return op(*args, **(kwargs or {}))

    def run(*args: Any, **kwargs: Any) -> Any:
        with Check():
            return model(*args, **kwargs)

    return run


def named_outputs(run: Any) -> dict[str, Any]:
    leaves = (x for x in tree_leaves(run()) if x is not None)
    return {f"output {i}": torch.as_tensor(x) for i, x in enumerate(leaves)}


def named_state(model: Any, inputs: Any) -> dict[str, Any]:
    state = {f"input {i}": x for i, x in enumerate(tree_leaves(inputs)) if torch.is_tensor(x)}
    if isinstance(model, torch.nn.Module):
        state |= {f"`{name}`": x for name, x in (*model.named_parameters(), *model.named_buffers())}
    return state


def values_of(run: Any, state: Any) -> dict[str, Any]:
    return {name: x.detach().clone() for name, x in named_outputs(run).items()}


def nonfinite_of(run: Any, state: Any) -> dict[str, Any]:
    return {name: x.masked_fill(x.isfinite(), 0) for name, x in named_outputs(run).items()}


def forms_of(run: Any, state: Any) -> dict[str, Any]:
    return {name: f"{x.dtype} of shape {tuple(x.shape)}" for name, x in named_outputs(run).items()}


def strides_of(run: Any, state: Any) -> dict[str, Any]:
    def layout(x: Any) -> str:
        strides = (str(step) if n > 1 else "_" for n, step in zip(x.shape, x.stride(), strict=True))
        return f"on {x.device} with strides ({', '.join(strides)})"

    return {name: layout(x) for name, x in named_outputs(run).items()}


def aliases_of(run: Any, state: Any) -> dict[str, Any]:
    # A pass may rename a weight.
    owners = {x.untyped_storage().data_ptr(): "a weight" for x in state().values()}
    owners |= {
        x.untyped_storage().data_ptr(): n for n, x in state().items() if n.startswith("input")
    }
    return {
        name: f"in the storage of {owners.setdefault(x.untyped_storage().data_ptr(), name)}"
        for name, x in named_outputs(run).items()
    }


def writes_of(run: Any, state: Any) -> dict[str, Any]:
    initial = {name: x.detach().clone() for name, x in state().items()}
    run()
    return {
        f"the write to {name}": x.detach().clone()
        for name, x in state().items()
        if difference(initial.get(name), x)
    }


def gradients_of(run: Any, state: Any) -> dict[str, Any]:
    for position, x in enumerate(named_outputs(run).values()):
        if x.requires_grad:  # Random weights: a plain sum has no gradient through softmax.
            generator = torch.Generator().manual_seed(19_700_101 + position)
            weights = torch.randn(x.shape, generator=generator)
            if x.is_complex():
                weights = weights + 1j * torch.randn(x.shape, generator=generator)
            x.backward(weights.to(x), retain_graph=True)
    return {
        f"the gradient of {name}": torch.zeros_like(x) if x.grad is None else x.grad.clone()
        for name, x in state().items()
        if x.requires_grad and x.is_leaf
    }


def observed(make: Any, calls: Any, look: Any) -> dict[str, Any]:
    model, function = make()
    seen: dict[str, Any] = {}
    for number, (args, kwargs) in enumerate(calls(), 1):
        torch.manual_seed(20_240_229)
        state = partial(named_state, model, (args, kwargs))
        found = look(partial(function, *args, **kwargs), state)
        seen |= {f"in call {number}, {name}" if number > 1 else name: found[name] for name in found}
    return seen


def difference(old: Any, new: Any, rtol: float = 0, atol: float = 0, of_largest: float = 0) -> Any:
    if not (torch.is_tensor(old) and torch.is_tensor(new)):
        was, now = ("there" if torch.is_tensor(x) else x for x in (old, new))
        return f"is {now}; it was {was}" if now != was else None
    old, new = (
        torch.cat([part.flatten() for part in x.unbind()]) if x.is_nested else x.to_dense()
        for x in (old.detach().cpu(), new.detach().cpu())
    )
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        was, now = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (old, new))
        return difference(was, now)
    if old.numel() and (old.is_floating_point() or old.is_complex()):
        old, new = (x if x.is_complex() else x.double() for x in (old, new))
        atol += of_largest * old.abs().nan_to_num(0, 0).max().item()
        wrong = ~torch.isclose(new, old, rtol, atol, equal_nan=True)
    else:
        wrong = new != old
    if not wrong.any():
        return None
    example = f"{old[wrong][0].item():.8g} became {new[wrong][0].item():.8g}"
    return f"differs in {int(wrong.sum())} of {wrong.numel()} elements: {example}"


def check_same(
    eager: Any, other: Any, calls: Any, look: Any, common_only: bool = False, **bounds: float
) -> str | None:
    olds, news = observed(eager, calls, look), observed(other, calls, look)
    for name in olds | news:
        if common_only and not (name in olds and name in news):
            continue
        if found := difference(olds.get(name, "absent"), news.get(name, "absent"), **bounds):
            return f"{name} {found}"
    return None


def check_runs(eager: Any, other: Any, calls: Any, look: Any, who: str, errors: Any) -> str | None:
    observed(eager, calls, look)
    try:
        observed(other, calls, look)
    except Exception as raised:
        cause: BaseException | None = raised  # A compiler wraps an error in its own.
        while cause and not any(error in f"{type(cause).__name__}: {cause}" for error in errors):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        return f"{who} raises {type(cause).__name__}: {cause}"
    return None


def check_raises_alike(eager: Any, other: Any, calls: Any, look: Any) -> str | None:
    errors = {}
    for who, make in {"eager": eager, "the compiled model": other}.items():
        try:
            observed(make, calls, look)
        except Exception as raised:
            errors[who] = f"only {who} raises {raised!r}"
    return next(iter(errors.values())) if len(errors) == 1 else None


def check_stale_meta(after: Any, aspect: str, claimed: Any) -> str | None:
    module, _ = loaded(after)
    observed(lambda: (module, module), saved_calls, values_of)
    value = module.watched[0]
    real = {"shape": tuple(value.shape), "dtype": value.dtype, "strides": value.stride()}
    if claimed is None:
        return f'the pass leaves no meta["val"] on a tensor of shape {real["shape"]}'
    wrong = real[aspect] != claimed
    return f'meta["val"] says {aspect} {claimed}; the tensor has {real[aspect]}' if wrong else None


def check_legal(after: Any, checks: Any) -> str | None:
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    graph_module = torch.fx.symbolic_trace(loaded(after)[0])
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    FakeTensorProp(graph_module, mode).propagate(*load_tensors()["args"])
    found = (item for check in checks for item in check(graph_module) or ())
    return next((f"`{node.name}` ({node.target}): {message}" for node, message in found), None)


def check_pass_raised(before: Any, run_pass: Any, error: str, dynamic_shapes: Any) -> str | None:
    args = tuple(load_tensors()["args"])
    program = torch.export.export(loaded(before)[0], args, dynamic_shapes=dynamic_shapes)
    try:
        run_pass(program)
    except (Exception, SystemExit) as raised:
        if type(raised).__name__ != error:
            raise
        return f"the pass raises {error}: {raised}"
    return None
