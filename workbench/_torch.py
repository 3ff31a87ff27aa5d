"""Every private torch API that the workbench uses, and every difference between torch versions."""

import contextlib
import copy
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.fx._pytree as fx_pytree
import torch.utils._pytree as pytree
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import PythonCode, _PyTreeCodeGen, _PyTreeInfo
from torch.nested._internal import nested_tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "PythonCode",
    "TorchDispatchMode",
    "pytree",
]

modes_off = _disable_current_modes
Schema = torch.FunctionSchema
ReplaceHook = Callable[..., None]

# Storage


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return (tensor._values if isinstance(tensor, NestedTensor) else tensor).untyped_storage()


def storage_address(tensor: torch.Tensor) -> int:
    """Identify a storage. `data_ptr()` would end copy-on-write sharing."""
    return storage_of(tensor)._cdata


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two storages are copy-on-write twins that nobody has written to."""
    return torch._C._data_address(a) == torch._C._data_address(b)  # type: ignore[attr-defined]


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.nbytes <= 2**14


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    # Torch corrupts a shared storage that `resize_` grows, as observers do with their empty ones.
    if is_small(tensor):
        return tensor.clone()
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Memory from mmap, numpy or another allocator.
        return tensor.clone()


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether vmap or functionalization has wrapped a tensor, which then has no usable storage."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return wrapped or torch._is_functional_tensor(tensor)


def with_flags_of(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    tensor = tensor.conj() if like.is_conj() else tensor
    return torch._neg_view(tensor) if like.is_neg() else tensor


def version_kept(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Hide writes that will be undone from a backward pass that the user has yet to run."""
    tracked = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(tracked)


# Nested tensors


def jagged_parts(tensor: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, int]:
    """Values, offsets, lengths and the ragged dim."""
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx


def jagged_like(tensor: Any, values: torch.Tensor) -> torch.Tensor:
    """The offsets stay the same object, because ragged sizes are equal only if that is."""
    kept = {"_ragged_idx": tensor._ragged_idx, "_metadata_cache": dict(tensor._metadata_cache)}
    return NestedTensor(values, tensor._offsets, lengths=tensor._lengths, **kept)


def strided_nested_like(tensor: Any, buffer: torch.Tensor) -> torch.Tensor:
    sizes, strides = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
    offsets = tensor._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets).detach()


def share_ragged_size(twin: torch.Tensor, tensor: torch.Tensor) -> None:
    """Let a stand-in for what may be offsets give jagged tensors the same ragged size."""
    if tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64):
        nested_tensor._tensor_symint_registry[twin] = nested_tensor.get_tensor_symint(tensor)


def is_ragged_size(value: object) -> bool:
    return isinstance(value, torch.SymInt) and value.node.is_nested_int()


# Operators


def operator_of(target: object) -> OpOverload | None:
    """The dispatcher's operator behind a target, which a dialect or `custom_op` may wrap."""
    found = (target, getattr(target, "_op", None), getattr(target, "_opoverload", None))
    return next((item for item in found if isinstance(item, OpOverload)), None)


def is_dispatched(operator: OpOverload) -> bool:
    """False for one that only TorchScript knows, such as `aten.add.int`."""
    return torch._C._dispatch_has_kernel(operator.name())


def operator_path(value: object) -> tuple[str, ...] | None:
    """The way from `torch.ops` to a namespace, a packet or an operator."""
    if value is torch.ops:
        return ()
    if isinstance(value, OpOverload):
        return value.namespace, *value.__name__.split(".")
    if isinstance(value, torch._ops.OpOverloadPacket):
        return tuple(value._qualified_op_name.split("::"))
    if isinstance(value, HigherOrderOperator):
        return "higher_order", value.name()
    return (value.name,) if isinstance(value, torch._ops._OpNamespace) else None


def registering_files(name: str) -> set[str]:
    """The Python files that define an operator or its kernels."""
    places = re.findall(r"registered at (.*\.py):", torch._C._dispatch_dump(name))
    definition = torch._library.custom_ops.OPDEFS.get(name)
    code = getattr(getattr(definition, "_init_fn", None), "__code__", None)
    return {*places, *([code.co_filename] if code else ())}


def operator_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def dispatch_dump(operator: OpOverload, computed: bool = False) -> str:
    """The registered kernels, or else the one that serves each runtime key."""
    dump = torch._C._dispatch_dump_table if computed else torch._C._dispatch_dump
    return dump(operator.name())


def python_kernel_places(operator: OpOverload) -> dict[str, str]:
    """Where Python kernels are written. The dispatcher knows only torch's line that wraps them."""
    name, places = operator.name(), {}
    if definition := torch._library.custom_ops.OPDEFS.get(name):
        functions = {"Autograd": definition._backward_fn, "Meta": definition._abstract_fn}
        for device, wrapper in definition._backend_fns.items():
            key = torch._C._dispatch_key_for_device(device) if device else None
            written = inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals.get("fn")
            functions[key or "CompositeExplicitAutograd"] = written
        for key, function in functions.items():
            if code := getattr(function, "__code__", None):
                places[key] = f"{code.co_filename}:{code.co_firstlineno}"
    elif fake := torch._library.simple_registry.singleton.find(name).fake_impl.kernel:
        places["Meta"] = fake.source
    return places


def is_dispatched_plainly(tensor: torch.Tensor) -> bool:
    """False for a subclass that implements operators itself."""
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def dispatch_keys(tensors: Sequence[torch.Tensor]) -> tuple[list[str], str]:
    """The autocast and autograd keys that a call on these tensors meets, and its backend key."""
    keys = torch._C._dispatch_keys(tensors[0])
    for tensor in tensors[1:]:
        keys = keys | torch._C._dispatch_keys(tensor)
    keys = keys - torch._C._dispatch_tls_local_exclude_set()
    names = re.findall(r"\w+", str(keys))[:0:-1]  # It prints from the lowest priority up.
    wrappers = [next((n for n in names if n.startswith(p)), "") for p in ("Autocast", "Autograd")]
    below = keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return list(filter(None, wrappers)), str(below.highestPriorityTypeId()).rpartition(".")[2]


def schema_of(target: object) -> Schema | None:
    return getattr(target, "_schema", None) if callable(target) else None


def schema_mismatch(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    matches = torch._C._check_schema_allow_fake_script_object
    try:
        return not matches(schema, *args, **kwargs)
    except (RuntimeError, TypeError):
        return True


def generator_address(generator: torch.Generator) -> int:
    """The dispatcher wraps one generator in a new Python object at every call."""
    return generator._cdata  # type: ignore[attr-defined]


def symbolic_expression(size: torch.SymInt) -> Any:
    return size.node.expr


# Graphs


def copy_graph(graph: Graph, copy_meta: Callable[[dict[str, Any]], dict[str, Any]]) -> Graph:
    """Copy exactly. `deepcopy` renames nodes, reorders users and raises on a malformed graph."""
    result = Graph(tracer_cls=graph._tracer_cls)
    copies: dict[Node, Node] = {}
    early: list[Node] = []  # Nodes that read one which is not defined yet.
    for node in graph.nodes:
        ready = all(source in copies for source in node._input_nodes)
        arguments: tuple[Any, Any] = (node.args, node.kwargs) if ready else ((), {})
        args, kwargs = torch.fx.map_arg(arguments, copies.__getitem__)
        new = copies[node] = Node(result, node.name, node.op, node.target, args, kwargs, node.type)
        new.meta.update(copy_meta(node.meta))
        result._insert(new)
        result._find_nodes_lookup_table.insert(new)
        result._graph_namespace.associate_name_with_obj(new.name, new)
        if not ready:
            early.append(node)
    result._len = len(copies)

    def copied(node: Node) -> Node:
        # A stand-in keeps the copy from becoming a user of an erased or foreign node.
        return copies.get(node) or Node(Graph(), node.name, node.op, node.target, (), {})

    for node in early:
        copies[node]._update_args_kwargs(*torch.fx.map_arg((node.args, node.kwargs), copied))
    for node, new in copies.items():
        if len(node.users) > 1:
            new.users = {copies[user]: None for user in node.users if user in copies} | new.users
    result._graph_namespace._used_names |= graph._graph_namespace._used_names | {
        n.name for n in copies
    }
    result._graph_namespace._base_count = copy.copy(graph._graph_namespace._base_count)
    result._codegen = copy.copy(graph._codegen)
    return result


def adopt_graph(module: GraphModule, graph: Graph) -> None:
    """Install a graph without the cost of generating its code."""
    module._graph = graph
    graph.owning_module = module


def take_code(module: GraphModule, source: GraphModule) -> None:
    type(module).forward = type(source).forward
    generated = (GENERATED_ATTRIBUTES - {"_graph"} | {"_in_spec", "_out_spec"}) & vars(
        source
    ).keys()
    vars(module).update({name: vars(source)[name] for name in generated})


def codegen_of(graph: Graph) -> Any:
    return graph._codegen


def is_erased(node: Node) -> bool:
    return node._erased


def call_specs(graph: Graph) -> tuple[Any, Any] | None:
    """The pytree structure of a graph's arguments and result, if its code flattens them."""
    if isinstance(graph._codegen, _PyTreeCodeGen):
        return graph._codegen.pytree_info.in_spec, graph._codegen.pytree_info.out_spec
    return None


def argument_names(graph: Graph) -> list[str] | None:
    flattens = isinstance(graph._codegen, _PyTreeCodeGen)
    return list(graph._codegen.pytree_info.orig_args) if flattens else None  # type: ignore[attr-defined]


def set_call_specs(graph: Graph, names: list[str], in_spec: Any, out_spec: Any) -> None:
    graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(names, in_spec, out_spec)))


def flatten_as(tree: Any, spec: Any) -> list[Any]:
    return fx_pytree.tree_flatten_spec(tree, spec)


# What `recompile` and `adopt_graph` set on a GraphModule.
GENERATED_ATTRIBUTES = frozenset(["_graph", "_code", "_lineno_map", "_prologue_start"])


def replace_hooks(module: GraphModule) -> list[Any]:
    return module._replace_hooks


# Exported programs


def unlift(program: ExportedProgram) -> GraphModule:
    """`program.module()` without a guards node. Calling it still checks the inputs."""
    module = program.module(check_guards=False)
    for method in ("train", "eval"):  # Both raise, and both are bound to this very instance.
        vars(module).pop(method, None)
    return module


def check_inputs(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise if the result of `unlift` would refuse these inputs."""
    from torch.export._unlift import _check_input_constraints_pre_hook

    _check_input_constraints_pre_hook(module, args, kwargs)


def drop_input_checks(module: GraphModule) -> None:
    """Remove what `ExportedProgram.module()` adds to check inputs."""
    for node in module.graph.find_nodes(op="call_module", target="_guards_fn"):
        module.graph.erase_node(node)
        delattr(module, "_guards_fn")
    for method in ("train", "eval"):
        vars(module).pop(method, None)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__module__", "").startswith("torch.export"):
                del hooks[key]


def copy_exported(
    program: ExportedProgram, module: GraphModule, copy_tensors: Callable[[Any], Any]
) -> ExportedProgram:
    result = copy.copy(program)
    result._graph_module = module
    result._graph_signature = copy.deepcopy(program.graph_signature)
    result._state_dict = copy_tensors(dict(program.state_dict))
    result._constants = copy_tensors(dict(program.constants))
    result._range_constraints = dict(program.range_constraints)
    result._module_call_graph = copy.deepcopy(program.module_call_graph)
    result._example_inputs = pytree.tree_map(copy_tensors, program.example_inputs)
    return result


def with_graph_module(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    program._graph_module = module
    return program


def lenient_verifier() -> type:
    """The verifier of export's own dialect, which allows in-place operators."""
    from torch._export.verifier import TrainingIRVerifier

    return TrainingIRVerifier


@contextlib.contextmanager
def global_hooks_restored() -> Iterator[None]:
    """A failed export in torch 2.11 leaves a hook that breaks every later buffer assignment."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        yield
    finally:
        for key in set(hooks) - before:
            del hooks[key]


@contextlib.contextmanager
def stack_frames_kept(keep: Callable[[traceback.FrameSummary], bool]) -> Iterator[None]:
    """Make tracing record more frames. It keeps only functions named `forward`."""
    tracer: Any = torch.fx.proxy.TracerBase
    original = getattr(tracer, "_filter_traceback_frames", None)
    if original is None:
        yield
        return

    def select(self: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        kept = [frame for frame in frames if keep(frame)]
        return traceback.StackSummary.from_list(kept) if kept else original(self, frames)

    tracer._filter_traceback_frames = select
    try:
        yield
    finally:
        tracer._filter_traceback_frames = original


# Precision


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Torch has old and new flags for this, and raises on reading an old one if they disagree."""
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    keys = [
        (backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")
    ]
    keys.insert(0, ("generic", "all"))
    saved = {}
    for key in keys:  # A flag that is "none" reads as its parent, so each parent is cleared first.
        saved[key] = get(*key)
        put(*key, "none")

    try:
        matmul = torch.get_float32_matmul_precision()
    except RuntimeError:  # It is not "highest", which is what the cleared flags say.
        matmul = "medium" if saved["mkldnn", "matmul"] == "bf16" else "high"
    try:
        convolution = torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        convolution = True
    try:
        torch.set_float32_matmul_precision("highest")
        torch._C._set_cudnn_allow_tf32(False)
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch._C._set_cudnn_allow_tf32(convolution)
        for key, precision in saved.items():
            put(*key, precision)
