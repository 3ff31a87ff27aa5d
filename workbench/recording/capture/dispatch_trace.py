"""Recording the ATen calls of a real run, for models that `torch.export` refuses."""

import contextlib
import operator
import re
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from workbench import _torch, operator_facts
from workbench._torch import pytree
from workbench.errors import called_by_foreign_code, deliberate
from workbench.execution import randomness
from workbench.graph.collectives import collective_name
from workbench.graph.layers import class_name
from workbench.graph.modules import named_tensors
from workbench.recording.capture.export import model_frame_filter
from workbench.recording.capture.interface import argument_names
from workbench.recording.capture.objects import local_state, tensors_inside
from workbench.recording.capture.training import PhaseTracker
from workbench.tensors.nested import is_jagged
from workbench.tensors.storage import rebase, whole_storage
from workbench.tensors.values import facts_of, has_storage, leaves, map_tensors, tensors_in

aten = torch.ops.aten
_BOOKKEEPING = (
    aten._nested_tensor_size.default,
    aten._nested_tensor_strides.default,
    aten._nested_tensor_storage_offsets.default,
    aten.empty.memory_format,
)


class _DispatchTracer(_torch.TorchDispatchMode):
    """A dispatch mode that adds a node to a graph for each operator that is called."""

    supports_higher_order_operators = True

    def __init__(
        self, model: nn.Module, keep: Callable[[Any], Any], table: Mapping[Any, Any]
    ) -> None:
        super().__init__()
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self._generators: dict[int, Node] = {}
        self._draws: dict[Hashable, list[Node]] = {}
        self.module_stack: dict[str, tuple[str, str]] = {}
        self._keep, self._table = keep, table
        self._paths = _paths_of(model)
        self.phases = PhaseTracker()
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # Holding the tensor keeps its id taken.
        self._fake_mode = _torch.FakeTensorMode(allow_non_fake_inputs=True)
        self._is_model_frame = model_frame_filter()

    def bind(self, node: Node, value: Any) -> None:
        if all(map(has_storage, tensors_in(value))):
            node.meta["val"] = map_tensors(self._fake, value)
        if isinstance(value, Tensor):
            self._nodes[id(value)] = value, node
        elif isinstance(value, (tuple, list)) and node.op != "placeholder":
            for index, item in enumerate(value):
                if isinstance(item, Tensor):
                    part = self.graph.call_function(operator.getitem, (node, index))
                    part.meta.update(node.meta)
                    self.bind(part, item)

    def _fake(self, tensor: Tensor) -> Tensor:
        if tensor.is_nested:  # None can be fake, so this is a real one over untouched memory.
            with _torch.modes_off(), torch.no_grad():
                return rebase(tensor, torch.empty_like(whole_storage(tensor)))
        with self._fake_mode:
            shape, strides = tensor.shape, tensor.stride()
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            path = self._paths.get(id(tensor), f"_constant_{len(self.attributes)}")
            self.attributes[path] = self._keep(tensor)
            self.bind(self.graph.get_attr(path), tensor)
        return self._nodes[id(tensor)][1]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            address = _torch.generator_address(value)
            if address not in self._generators:
                name = f"_generator_{len(self._generators)}"
                self.attributes[name] = self._keep(value)
                self._generators[address] = self.graph.get_attr(name)
            return self._generators[address]
        if _torch.is_ragged_size(value):
            return self._ragged_size(value)
        return self.node_of(value) if isinstance(value, Tensor) else value

    def _ragged_size(self, size: torch.SymInt) -> Node:
        """A node that reads a ragged size, which has no literal, from the latest tensor with it."""
        for tensor, node in reversed(self._nodes.values()):
            for dim, other in enumerate(tensor.shape if is_jagged(tensor) else ()):
                if _torch.is_ragged_size(other) and other == size:
                    return self.graph.call_function(aten.sym_size.int, (node, dim))
        raise deliberate(
            NotImplementedError(f"it uses the ragged size {size} of an outside tensor")
        )

    @called_by_foreign_code
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _torch.has_distributed_types(types):
            return NotImplemented
        if _torch.is_faking():
            return func(*args, **kwargs)
        if collective_name(func) == "_wrap_tensor_autograd":  # Export too waits at once.
            func = torch.ops._c10d_functional.wait_tensor.default
        if func is torch.ops.higher_order.cond:
            predicate, if_true, if_false, operands = args
            branch = if_true if predicate else if_false
            with self:
                return branch(*operands)
        if isinstance(func, _torch.HigherOrderOperator):
            raise deliberate(
                NotImplementedError(f"it calls the higher-order operator `{func.name()}`")
            )
        # Decompositions are written for dense tensors.
        if func in self._table and not any(t.is_nested for t in tensors_in([args, kwargs])):
            with self:
                result = self._table[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is aten.lift_fresh.default:  # A literal, which each run must get its own copy of.
            func = aten.lift_fresh_copy.default
        node_args, node_kwargs = pytree.tree_map(self._argument, (args, kwargs))
        draw = _draw_of(func, args, kwargs)
        result = func(*args, **kwargs)
        if draw and draw == _draw_of(func, args, kwargs):  # It drew nothing after all.
            draw = None
        if draw in self._draws and _torch.running_autograd_number() is not None:
            written = node_args[0] if operator_facts.declared_writes(func) else None
            self._repeat(self._draws[draw], result, written)
            return result
        # A result that is no tensor goes to Python, and comes back as a constant if at all.
        if tensors_in(result) or operator_facts.declared_writes(func):
            node = self.graph.call_function(func, node_args, node_kwargs)
            frames = [frame for frame in traceback.extract_stack() if self._is_model_frame(frame)]
            node.meta["stack_trace"] = "".join(traceback.format_list(frames))
            node.meta["nn_module_stack"] = dict(self.module_stack)
            self.phases.note(node)
            self.bind(node, result)
            if draw:
                self._draws[draw] = [self.node_of(tensor) for tensor in tensors_in(result)]
        return result

    def _repeat(self, drawn: list[Node], result: Any, written: Node | None) -> None:
        """Checkpointing rewinds the generator to draw a mask again. A graph must keep the mask."""
        for source, tensor in zip(drawn, tensors_in(result), strict=True):
            with self.graph.inserting_after(source):  # Before anything writes to it.
                node = self.graph.call_function(aten.clone.default, (source,))
            node.meta.update(source.meta)
            self.bind(node, tensor)
            if written:
                node = self.graph.call_function(aten.copy_.default, (written, node))
                node.meta.update(source.meta)
                self.phases.note(node)
                self.bind(node, tensor)


def _draw_of(func: Any, args: Any, kwargs: Any) -> Hashable:
    """Equal for two random calls that draw the same numbers. None for any other call."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    given = leaves([args, kwargs])
    sources = [each for each in given if isinstance(each, torch.Generator)]
    sources = sources or randomness.generators(t.device for t in tensors_in(given))
    forms = [facts_of(each) if isinstance(each, Tensor) else each for each in given]
    return func, repr(forms), randomness.state_of(sources)


def _paths_of(model: nn.Module) -> dict[int, str]:
    """A name for each tensor of the model, its gradients, and objects such as an optimizer."""
    own = named_tensors(model)
    grads = {f"{path}.grad": t.grad for path, t in own.items() if t.is_leaf and t.grad is not None}
    held = tensors_inside({k: v for k, v in vars(model).items() if k not in vars(nn.Module())})
    flat = {
        re.sub(r"\W", "_", p.removeprefix("_held.")): t
        for p, t in (tensors_inside(grads) | held).items()
    }
    free = {name: t for name, t in flat.items() if name.isidentifier() and not hasattr(model, name)}
    return {
        id(tensor): path for path, tensor in [*free.items(), *reversed(local_state(model).items())]
    }


@contextlib.contextmanager
def _modules_followed(model: nn.Module, stack: dict[str, tuple[str, str]]) -> Iterator[None]:
    paths = {id(module): path for path, module in model.named_modules()}

    @called_by_foreign_code
    def enter(module: nn.Module, _: Any) -> None:
        if (path := paths.get(id(module))) is not None:
            stack[path] = path, class_name(type(module))

    @called_by_foreign_code
    def leave(module: nn.Module, *_: Any) -> None:
        stack.pop(paths.get(id(module)), None)  # type: ignore[arg-type]

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        yield


def _drop_nested_bookkeeping(graph: Graph) -> None:
    """Autograd and views read and build tables of a nested tensor's sizes outside the graph."""
    for node in reversed(graph.nodes):
        if node.target in _BOOKKEEPING and not node.users:
            graph.erase_node(node)


def record(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    keep: Callable[[Any], Any],
    decompositions: Mapping[Any, Any] | None = None,
) -> GraphModule:
    """`keep` sees each outside tensor or generator before its first use, and gives a copy."""
    tracer = _DispatchTracer(model, keep, decompositions or {})
    graph = tracer.graph
    names = [*argument_names(model, len(args)), *kwargs]
    for name, argument in zip(names, [*args, *kwargs.values()], strict=True):
        flat = pytree.tree_leaves(argument)
        for index, leaf in enumerate(flat):
            node = graph.placeholder(name if leaf is argument else f"{name}_{index}")
            node.target = node.name
            tracer.bind(node, leaf)
    state = local_state(model)
    followed = _modules_followed(model, tracer.module_stack)
    with followed, tracer.phases.following_optimizers(), tracer:
        result = model(*args, **kwargs)
    for path, tensor in local_state(model).items():
        old = state.get(path, tensor)
        if old is not tensor and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
            write = (tracer.node_of(old), tracer.node_of(tensor))  # `self.total = ...`
            graph.call_function(aten.copy_.default, write)
    if any(getattr(node.target, "namespace", "") == "c10d" for node in graph.nodes):
        raise deliberate(
            NotImplementedError(
                "it calls a process group directly, as DDP does, and a graph holds only functional "
                "collectives"
            )
        )
    outputs, out_spec = pytree.tree_flatten(result)
    graph.output(tuple(map_tensors(tracer.node_of, outputs)))
    _drop_nested_bookkeeping(graph)
    tracer.phases.label(graph)
    _torch.set_call_specs(graph, names, pytree.tree_structure((args, kwargs)), out_spec)
    return GraphModule(tracer.attributes, graph)
