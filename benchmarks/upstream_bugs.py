"""Bugs that the fuzzer found in other projects' passes, each shown again without the workbench.

python -m benchmarks.upstream_bugs
A model runs eagerly and after the one pass, or for Inductor under a whole `torch.compile`. The same
lowering without the pass must agree with eager.
"""

import copy
import importlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from executorch import exir
from executorch.exir.program._program import _transform
from torch import nn
from torch.nn import functional as F

from tests.integrations import tensorrt

aten, R = torch.ops.aten, torch.randn
Lower = Callable[[nn.Module, tuple[Any, ...], bool], Callable[..., Any]]  # With the pass, or not.


class Model(nn.Module):
    """A function of a weight `w`, a buffer `b` and the inputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.w, self.b = function, nn.Parameter(R(2, 2, 2)), nn.Buffer(R(2))

    def forward(self, *args: Any) -> Any:
        return self.function(self, *args)


def _edge(model: nn.Module, args: tuple[Any, ...], is_dynamic: bool = False) -> Any:
    shapes = (tuple({0: torch.export.Dim.AUTO} for _ in args),) if is_dynamic else None
    program = torch.export.export(model, args, dynamic_shapes=shapes)
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    return exir.to_edge(program, compile_config=config).exported_program()


def executorch(path: str, is_dynamic: bool = False) -> tuple[str, Lower]:
    module, _, name = path.rpartition(".")
    kind = getattr(importlib.import_module(f"executorch.backends.{module}"), name)

    def lower(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
        program = _edge(model, args, is_dynamic)
        if not applies:
            return program.module()
        takes_program = any("program" in each for each in inspect.signature(kind).parameters)
        return _transform(program, kind(program) if takes_program else kind()).module()

    return name, lower


def xnnpack_runtime(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
    """A fused activation lives in metadata, which only the real runtime acts on."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.runtime import Runtime

    program = torch.export.export(model, args)
    lowered = exir.to_edge_transform_and_lower(
        program, partitioner=[XnnpackPartitioner()] * applies
    )
    loaded = Runtime.get().load_program(lowered.to_executorch().buffer)
    return lambda *given: loaded.load_method("forward").execute(given)[0].clone()


def torch_tensorrt(name: str) -> tuple[str, Lower]:
    def lower(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
        program = torch.export.export(model, args)
        gm = program.run_decompositions({}).module(check_guards=False)
        with tensorrt.lowering_package() as lowering:
            passes = importlib.import_module(f"{lowering.__name__}.passes._aten_lowering_pass")
            return getattr(passes, name)(gm, tensorrt.Settings()) if applies else gm

    return name, lower


def inductor(name: str) -> tuple[str, Lower]:
    def lower(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
        torch.compiler.reset()
        return torch.compile(model, backend="inductor" if applies else "aot_eager")

    return name, lower


def _less_max(x: torch.Tensor) -> torch.Tensor:
    return x - x.amax([], True)


def bugs() -> Iterator[tuple[tuple[str, Lower], str, Callable[..., Any], tuple[Any, ...]]]:
    square, whole = (R(2, 2), R(2, 2)), (torch.arange(3),)
    linear = executorch("transforms.addmm_mm_to_linear.AddmmToLinearTransform")
    yield linear, "identity permute", lambda m, x, y: x @ y.permute(0, 1), square
    yield linear, "alpha", lambda m, x, y: torch.addmm(m.b, x, y.t(), alpha=2), square
    scalar = executorch("transforms.replace_scalar_with_tensor.ReplaceScalarWithTensorArgPass")
    yield scalar, "integers", lambda m, x: aten.mul.Scalar(x, 0.5), whole
    yield scalar, "rank 0", lambda m, x: aten.mul.Scalar(x, 2.0), (R(()),)
    yield scalar, "alpha", lambda m, x: aten.add.Scalar(x, 1.0, 2.0), (R(2),)
    mean = executorch("transforms.mean_to_sum_div.MeanToSumDiv")
    yield mean, "rank 0", lambda m, x: x.mean([0]), (R(2),)
    yield mean, "dtype", lambda m, x: x.mean([0], dtype=torch.half), (R(2, 2),)
    yield mean, "no dim", lambda m, x: x.mean(None), (R(2, 2),)
    order = executorch("transforms.enforce_contiguous_dim_order.EnforceContiguousDimOrder")
    yield order, "cast", lambda m, x: x.half(), (R(2, 2),)
    pairs = "transforms.fuse_transpose_or_permute_op_pairs_pass.FuseTransposeOrPermuteOpPairsPass"
    yield executorch(pairs, True), "dynamic", lambda m, x: x.t().t().sin(), (R(3, 2),)
    clones = executorch("transforms.remove_clone_ops.RemoveCloneOpsTransform")
    yield clones, "write", lambda m, x: (x.clone(), x.mul_(2))[0], (R(2),)
    unsqueeze = executorch("xnnpack._passes.conv1d_unsqueeze_pass.Conv1dUnsqueezePass")
    yield unsqueeze, "shared", lambda m, x: F.conv1d(F.conv1d(x, m.w), m.w), (R(1, 2, 4),)
    fuse = "FuseActivationPass", xnnpack_runtime
    yield fuse, "two", lambda m, x, y: F.relu(F.hardtanh(x + y)), (R(8) * 9, R(8))

    norm = torch_tensorrt("replace_fused_rms_norm")
    yield norm, "rstd", lambda m, x: aten._fused_rms_norm(x, [2], m.b, 1e-5)[1], (R(2, 2),)
    clones = torch_tensorrt("remove_input_alias_fixing_clones")
    yield clones, "view", lambda m, x: x.clone().view(-1), (R(2).expand(2, 2),)
    counter = lambda m, x: m.b.add_(1) + x  # noqa: E731
    yield torch_tensorrt("constant_fold"), "buffer", counter, (R(2),)
    unread = torch_tensorrt("remove_num_users_is_0_nodes")
    yield unread, "input", lambda m, x, y: (y.add_(1), x + 1)[1], square
    scatter = torch_tensorrt("decompose_dynamic_slice_scatter")
    yield scatter, "default dim", lambda m, x, y: torch.slice_scatter(x, y), square

    yield inductor("addmm"), "alpha", lambda m, x, y: torch.add(m.b, x @ y, alpha=-1), square
    yield inductor("mul_softmax_pattern"), "all dims", lambda m, x, y: _less_max(x * y), square
    cast = lambda m, x: (y := (x * -1.0).long()) - y.amax([-1], True)  # noqa: E731
    yield inductor("mul_softmax_pattern"), "cast", cast, (R(2, 2) * 9,)
    yield inductor("constant_fold_uniform_value"), "alias", lambda m, x: x * 1.0, (R(2),)


def _seen(function: Callable[..., Any], model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    args = copy.deepcopy(args)
    function(*copy.deepcopy(args))  # State that goes wrong shows on the second call.
    output = function(*args)
    holder = function if isinstance(function, torch.fx.GraphModule) else model
    is_alias = any(output.data_ptr() == each.data_ptr() for each in args)
    return {
        "output": output,
        "inputs": args,
        "buffer": getattr(holder, "b", model.b),
        "alias": is_alias,
    }


def _difference(lower: Lower, function: Any, args: tuple[Any, ...], applies: bool) -> str:
    model = Model(function).requires_grad_(False)
    eager = copy.deepcopy(model)
    expected = _seen(eager, eager, args)
    try:
        found = _seen(lower(model, copy.deepcopy(args), applies), model, args)
        torch.testing.assert_close(found, expected)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return ""


def main() -> int:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    shown = []
    for (name, lower), what, function, args in bugs():
        without, with_pass = (_difference(lower, function, args, each) for each in (False, True))
        shown.append(bool(with_pass and not without))
        outcome = f"ALSO WITHOUT THE PASS: {without}" if without else with_pass or "NOT SHOWN"
        print(f"{name:36}{what:18}{outcome[:150]}", flush=True)
    print(f"{sum(shown)} of {len(shown)} shown")
    return int(not all(shown))


if __name__ == "__main__":
    raise SystemExit(main())
