"""Bugs in other projects' passes, each shown without the workbench.

python -m benchmarks.upstream_bugs [WORD ...]
A model runs eagerly and after the one pass, and the same lowering without the pass must agree with
eager. The model then goes through its project's default pipeline, to see whether that goes wrong.
"""

import copy
import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from executorch import exir
from executorch.exir.program._program import _transform
from torch import nn
from torch.nn import functional as F

from tests.integrations import tensorrt

aten, R = torch.ops.aten, torch.randn
Lower = Callable[[nn.Module, tuple[Any, ...], bool], Callable[..., Any]]  # With the pass, or not.


class Pass(NamedTuple):
    """A pass with the way to apply it alone, and its project's default pipeline."""

    name: str
    lower: Lower
    default: Lower | None  # None if it fails on the model for a reason that is not this bug.


class Model(nn.Module):
    """A function of the weights `w` and `k`, the buffers `b` and `v`, and the inputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.w, self.b = function, nn.Parameter(R(2, 2, 2)), nn.Buffer(R(2))
        self.k, self.v = nn.Parameter(R(2, 2, 1, 1)), nn.Buffer(torch.tensor([0.2, 5.0]))
        self.gain, self.depthwise = nn.Parameter(R(2)), nn.Parameter(R(2, 1, 1, 1))
        self.matrix = nn.Parameter(R(2, 2))

    def norm(self, x: torch.Tensor, eps: float = 1e-5) -> torch.Tensor:
        return F.batch_norm(x, self.b, self.v, self.gain, self.gain, eps=eps)

    def forward(self, *args: Any) -> Any:
        return self.function(self, *args)


def _edge(model: nn.Module, args: tuple[Any, ...], is_dynamic: bool = False) -> Any:
    shapes = (tuple({0: torch.export.Dim.AUTO} for _ in args),) if is_dynamic else None
    program = torch.export.export(model, args, dynamic_shapes=shapes)
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    return exir.to_edge(program, compile_config=config).exported_program()


def executorch(path: str, is_dynamic: bool = False, is_edge: bool = True) -> Pass:
    """`path` leads from the package `executorch` to the pass."""
    module, _, name = path.rpartition(".")

    def lower(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
        kind = getattr(importlib.import_module(f"executorch.{module}"), name)
        program = _edge(model, args, is_dynamic) if is_edge else torch.export.export(model, args)
        if not applies:
            return program.module()
        takes_program = any("program" in each for each in inspect.signature(kind).parameters)
        return _transform(program, kind(program) if takes_program else kind()).module()

    return Pass(name, lower, tosa_reference if ".arm." in path else xnnpack_runtime)


def to_edge(name: str) -> Pass:
    """For the passes that `to_edge` runs itself."""

    def lower(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
        exported = torch.export.export(model, args).run_decompositions()
        return (_edge(model, args) if applies else exported).module()

    return Pass(name, lower, xnnpack_runtime)


def tosa_reference(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
    from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    partitioner = TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))
    lowered = exir.to_edge_transform_and_lower(
        torch.export.export(model, args),
        partitioner=[partitioner],
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )

    def run(*given: Any) -> Any:
        with TosaReferenceModelDispatch():
            return lowered.exported_program().module()(*given)

    return run


def xnnpack_runtime(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
    """A fused activation lives in metadata, which only the real runtime acts on."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.runtime import Runtime

    program = torch.export.export(model, args)
    lowered = exir.to_edge_transform_and_lower(
        program, partitioner=[XnnpackPartitioner()] * applies
    )
    loaded = Runtime.get().load_program(lowered.to_executorch().buffer)
    return lambda *given: loaded.load_method("forward").execute(given)[-1].clone()


def torch_tensorrt(name: str, decomposes: Any = None) -> Pass:
    """A lowering pass, or the decomposition of an operator."""

    def lower(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
        program = torch.export.export(model, args)
        with tensorrt.lowering_package() as lowering:
            if decomposes:
                own = importlib.import_module(f"{lowering.__name__}._decompositions")
                table = {decomposes: getattr(own, name)} if applies else {}
                return program.run_decompositions(table).module(check_guards=False)
            gm = program.run_decompositions({}).module(check_guards=False)
            passes = importlib.import_module(f"{lowering.__name__}.passes._aten_lowering_pass")
            return getattr(passes, name)(gm, tensorrt.Settings()) if applies else gm

    return Pass(name, lower, tensorrt_lowering)


def tensorrt_lowering(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
    """All that comes before partitioning. The engines need a GPU."""
    program, settings = torch.export.export(model, args), tensorrt.Settings()
    with tensorrt.lowering_package() as lowering:
        program = lowering.pre_export_lowering(program, settings)
        gm = program.run_decompositions(lowering.get_decompositions()).module(check_guards=False)
        return lowering.post_lowering(gm, settings)


def torchao(name: str) -> Pass:
    """`prepare_pt2e` with a quantizer that asks for nothing, which must change no result."""

    def lower(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
        from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
        from torchao.quantization.pt2e.quantizer import ComposableQuantizer

        gm = torch.export.export(model, args).module()
        return prepare_pt2e(gm, ComposableQuantizer([])) if applies else gm

    return Pass(name, lower, lower)


def inductor(name: str) -> Pass:
    def lower(model: nn.Module, args: tuple[Any, ...], applies: bool) -> Callable[..., Any]:
        torch.compiler.reset()
        return torch.compile(model, backend="inductor" if applies else "aot_eager")

    return Pass(name, lower, lower)


def _less_max(x: torch.Tensor) -> torch.Tensor:
    return x - x.amax([], True)


Bug = tuple[Pass, str, Callable[..., Any], tuple[Any, ...]]


def fuzzed() -> Iterator[Bug]:
    square, whole = (R(2, 2), R(2, 2)), (torch.arange(3),)
    linear = executorch("backends.transforms.addmm_mm_to_linear.AddmmToLinearTransform")
    yield linear, "identity permute", lambda m, x, y: x @ y.permute(0, 1), square
    yield linear, "alpha", lambda m, x, y: torch.addmm(m.b, x, y.t(), alpha=2), square
    scalar = executorch(
        "backends.transforms.replace_scalar_with_tensor.ReplaceScalarWithTensorArgPass"
    )
    yield scalar, "integers", lambda m, x: aten.mul.Scalar(x, 0.5), whole
    yield scalar, "rank 0", lambda m, x: aten.mul.Scalar(x, 2.0), (R(()),)
    yield scalar, "alpha", lambda m, x: aten.add.Scalar(x, 1.0, 2.0), (R(2),)
    mean = executorch("backends.transforms.mean_to_sum_div.MeanToSumDiv")
    yield mean, "rank 0", lambda m, x: x.mean([0]), (R(2),)
    yield mean, "dtype", lambda m, x: x.mean([0], dtype=torch.half), (R(2, 2),)
    yield mean, "no dim", lambda m, x: x.mean(None), (R(2, 2),)
    order = executorch("backends.transforms.enforce_contiguous_dim_order.EnforceContiguousDimOrder")
    yield order, "cast", lambda m, x: x.half(), (R(2, 2),)
    pairs = "fuse_transpose_or_permute_op_pairs_pass.FuseTransposeOrPermuteOpPairsPass"
    yield (
        executorch(f"backends.transforms.{pairs}", True),
        "dynamic",
        lambda m, x: x.t().t().sin(),
        (R(3, 2),),
    )
    clones = executorch("backends.transforms.remove_clone_ops.RemoveCloneOpsTransform")
    yield clones._replace(default=None), "write", lambda m, x: (x.clone(), x.mul_(2))[0], (R(2),)
    unsqueeze = executorch("backends.xnnpack._passes.conv1d_unsqueeze_pass.Conv1dUnsqueezePass")
    yield unsqueeze, "shared", lambda m, x: F.conv1d(F.conv1d(x, m.w), m.w), (R(1, 2, 4),)
    fuse = Pass("FuseActivationPass", xnnpack_runtime, xnnpack_runtime)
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


def read() -> Iterator[Bug]:
    """Those that were found by reading the passes."""
    square, image, whole = (R(2, 2), R(2, 2)), (R(1, 2, 3, 3),), (torch.arange(3),)
    yield to_edge("ScalarToTensorPass"), "double", lambda m, x: x * 1e300, (R(2).double(),)
    small = (torch.full((2,), 1e-3).half(),)
    yield to_edge("RemoveMixedTypeOperators"), "half", lambda m, x: x * 1e5, small
    mixed = R(2), R(0).double()
    yield to_edge("PruneEmptyTensorsPass"), "dtype", lambda m, x, y: torch.cat([x, y]) + 1, mixed
    retyped = lambda m, x: torch.where(x.clamp(1) > 0, y := x.clamp(1.0), -y)  # noqa: E731
    yield executorch("exir.passes.cse_pass.CSEPass"), "1 for 1.0", retyped, whole
    users = executorch("backends.transforms.fuse_duplicate_users_pass.FuseDuplicateUsersPass")
    yield users, "1 for 1.0", retyped, whole
    yield (
        users._replace(default=None),
        "random",
        lambda m, x: torch.rand_like(x) != torch.rand_like(x),
        (R(2),),
    )
    nop = "replace_nop_transpose_or_permute_with_view.ReplaceNopTransposeOrPermuteWithViewPass"
    turned = lambda m, x: x.permute(0, 2, 1).sin()  # noqa: E731
    yield executorch(f"backends.transforms.{nop}", True), "dynamic", turned, (R(3, 1, 2),)
    folds = executorch("backends.transforms.fuse_batch_norm_with_conv.FuseBatchNormWithConvPass")
    yield folds, "transposed", lambda m, x: m.norm(F.conv_transpose2d(x, m.k)), image
    sdpa = "backends.transforms.decompose_sdpa.DecomposeScaledDotProductAttention"

    def attend(m: Model, q: torch.Tensor, k: torch.Tensor, scale: float | None = None) -> Any:
        return F.scaled_dot_product_attention(q, k, k, scale=scale)

    yield executorch(sdpa, is_edge=False), "rank 3", attend, (R(2, 3, 4), R(2, 5, 4))
    heads = R(1, 2, 3, 4), R(1, 2, 3, 4)
    yield executorch(sdpa, is_edge=False), "scale", lambda m, q, k: attend(m, q, k, -0.5), heads
    norms = Pass("FuseBatchNormPass", xnnpack_runtime, xnnpack_runtime)
    twice = lambda m, x: m.norm(F.conv2d(x, m.k)) + m.norm(F.conv2d(x, m.k), 2.0)  # noqa: E731
    grouped = lambda m, x: m.norm(F.conv_transpose2d(x, m.depthwise, groups=2))  # noqa: E731
    sequence = lambda m, x: m.norm(F.linear(x, m.matrix))  # noqa: E731
    yield norms, "shared", twice, image
    yield norms, "groups", grouped, image
    yield norms, "rank 3", sequence, (R(2, 2, 2),)

    def arm(name: str, pass_: str) -> Pass:
        return executorch(f"backends.arm._passes.decompose_{name}_pass.Decompose{pass_}Pass")

    far, infinite = (torch.tensor([[0.0, -200.0]]),), (torch.tensor([torch.inf, 2.0]),)
    yield arm("round", "Round"), "ties", lambda m, x: x.round(), (torch.tensor([0.5, 2.5]),)
    yield arm("sign", "Sign"), "inf", lambda m, x: x.sign(), infinite
    yield arm("softmax", "Softmax"), "underflow", lambda m, x: x.log_softmax(1), far
    yield arm("asinh", "Asinh"), "negative", lambda m, x: x.asinh(), (torch.tensor([-1e4]),)
    yield arm("int_pow", "IntPow"), "inf", lambda m, x: x**0, infinite
    yield arm("cosh", "Cosh"), "overflow", lambda m, x: x.cosh(), (torch.tensor([89.0]),)
    ignored = lambda m, x, y, z: torch.addmm(z, x, y, beta=0)  # noqa: E731
    yield arm("addmm", "Addmm"), "beta", ignored, (*square, *infinite)

    softmax = torch_tensorrt("log_softmax_decomposition", aten._log_softmax.default)
    yield softmax, "underflow", lambda m, x: aten._log_softmax(x, 1, False), far
    nothing = R(2), torch.tensor([False, False]), R(0)
    scatter = torch_tensorrt("masked_scatter_decomposition", aten.masked_scatter.default)
    yield scatter, "empty", lambda m, x, mask, y: x.masked_scatter(mask, y), nothing
    whole_attention = aten.scaled_dot_product_attention.default
    attention = torch_tensorrt("scaled_dot_product_attention_decomposition", whole_attention)
    masked = R(1, 1, 2, 2), torch.tensor([[True, True], [False, False]])
    yield attention, "masked", lambda m, q, mask: whole_attention(q, q, q, mask), masked
    index = torch.tensor([0, 1])
    reduce = torch_tensorrt("scatter_reduce_decomposition", aten.scatter_reduce.two)
    yield reduce, "mean", lambda m, x, i, y: x.scatter_reduce(0, i, y, "mean"), (R(2), index, R(2))
    add = torch_tensorrt("scatter_add_decomposition", aten.scatter_add.default)
    yield add, "longer", lambda m, x, i, y: x.scatter_add(0, i, y), (R(2), index, R(3))
    select = torch_tensorrt("select_scatter_decomposition", aten.select_scatter.default)
    yield select, "last", lambda m, x, y: x.select_scatter(y, 0, -1), (R(3, 2), R(2))
    instance = torch_tensorrt("instance_norm_decomposition", aten.instance_norm.default)
    yield instance, "statistics", lambda m, x: F.instance_norm(x, m.b, m.v), image

    folding = torchao("_fuse_conv_bn_")
    yield folding, "shared", twice, image
    yield folding, "reader", lambda m, x: m.norm(y := F.conv2d(x, m.k)) + y, image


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
        cause = error.__cause__ or error  # A manager wraps the errors of its passes.
        return f"{type(cause).__name__}: {' '.join(str(cause).split())}"
    return ""


def main() -> int:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    shown, reached = [], 0
    for pass_, what, function, args in (*fuzzed(), *read()):
        if sys.argv[1:] and not any(word in f"{pass_.name} {what}" for word in sys.argv[1:]):
            continue
        without, wrong = (_difference(pass_.lower, function, args, each) for each in (False, True))
        is_same = pass_.default is pass_.lower
        by_default = wrong if is_same else ""
        if pass_.default and not is_same:
            by_default = _difference(pass_.default, function, args, True)
        shown.append(bool(wrong and not without))
        reached += shown[-1] and bool(by_default)
        outcome = f"ALSO WITHOUT THE PASS: {without}" if without else wrong or "NOT SHOWN"
        print(f"{pass_.name} ({what})\n  alone:      {outcome[:150]}")
        print(f"  by default: {by_default[:150] or 'right'}", flush=True)
    print(f"{sum(shown)} of {len(shown)} shown; on {reached}, the default pipeline goes wrong too")
    return int(not all(shown))


if __name__ == "__main__":
    raise SystemExit(main())
