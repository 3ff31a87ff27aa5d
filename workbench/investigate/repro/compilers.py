"""The functions that a repro of a compiler is given a copy of. They use nothing of ours.

Each `with_` function compiles a model for its example, and returns what to call in its place.
"""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def with_torch_compile(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return torch.compile(model, **options)


def as_module(model: Any) -> Any:
    class Function(torch.nn.Module):
        """A function as a module, which is what export takes."""

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

    return model if isinstance(model, torch.nn.Module) else Function()


def with_export(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return torch.export.export(as_module(model), args, kwargs, **options).module()


def with_onnx(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return torch.onnx.export(model, args, kwargs=kwargs, dynamo=True, verbose=False, **options)


def with_executorch(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    import executorch.kernels.quantized  # noqa: F401
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from executorch.runtime import Runtime

    options.setdefault("compile_config", EdgeCompileConfig(_check_ir_validity=False))
    exported = torch.export.export(model, args, kwargs)
    lowered = to_edge_transform_and_lower(exported, **options).to_executorch()
    count = len(exported.graph_signature.user_outputs)  # What it writes to comes ahead of these.

    def run(*args: Any, **kwargs: Any) -> Any:
        program = Runtime.get().load_program(lowered.buffer)
        outputs = program.load_method("forward").execute(tree_leaves((args, kwargs)))
        return copy.deepcopy(outputs[len(outputs) - count :])

    return run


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


def outputs(model: Any, result: Any, inputs: Any) -> list[Any]:
    return [torch.as_tensor(x).detach().clone() for x in tree_leaves(result) if x is not None]


def strides(model: Any, result: Any, inputs: Any) -> list[Any]:
    return [x.stride() for x in tree_leaves(result) if torch.is_tensor(x)]


def writes(model: Any, result: Any, inputs: Any) -> list[Any]:
    buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
    return [x.detach().clone() for x in (*inputs, *buffers)]


def aliases(model: Any, result: Any, inputs: Any) -> list[Any]:
    tensors = [*inputs, *filter(torch.is_tensor, tree_leaves(result))]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [storages.index(storage) for storage in storages]


def gradients(model: Any, result: Any, inputs: Any) -> list[Any]:
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    sources = [x for x in (*inputs, *weights) if x.requires_grad]
    ends = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.requires_grad]
    torch.manual_seed(0)
    entering = [torch.randn(x.shape).to(x) for x in ends]
    found = torch.autograd.grad(ends, sources, entering, materialize_grads=True) if ends else ()
    return list(found)


def observed(model: Any, calls: Any, look: Any, compile_model: Any = None) -> list[Any]:
    model = copy.deepcopy(model)
    function, seen = compile_model(model, *calls()[0]) if compile_model else model, []
    for args, kwargs in calls():
        torch.manual_seed(0)
        inputs = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        seen.append(look(model, function(*args, **kwargs), inputs))
    return seen


def check_same(model: Any, calls: Any, look: Any, compile_model: Any, **bounds: Any) -> str | None:
    expected, got = observed(model, calls, look), observed(model, calls, look, compile_model)
    try:
        torch.testing.assert_close(got, expected, equal_nan=True, **bounds)
    except AssertionError as difference:
        return f"the {look.__name__} differ from eager's. {difference}"
    return None


def check_runs(model: Any, calls: Any, look: Any, compile_model: Any, error: str) -> str | None:
    observed(model, calls, look)
    try:
        observed(model, calls, look, compile_model)
    except Exception as raised:
        cause: BaseException | None = raised
        while cause and error not in f"{type(cause).__name__}: {cause}":
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        return f"eager runs, and the compiled model raises {type(cause).__name__}: {cause}"
    return None


def check_raises(model: Any, calls: Any, look: Any, compile_model: Any) -> str | None:
    try:
        observed(model, calls, look)
    except Exception as raised:
        try:
            observed(model, calls, look, compile_model)
        except Exception:
            return None
        return f"the compiled model raises nothing, and eager raises {raised!r}"
    return None
