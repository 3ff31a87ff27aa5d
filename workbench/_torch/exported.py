"""The insides of exported programs, and of export itself."""

import contextlib
import copy
import functools
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.fx._pytree as fx_pytree
import torch.fx.traceback
import torch.utils._pytree as pytree
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench._torch.operators import operator_of


def unlift(program: ExportedProgram, check_guards: bool = False) -> GraphModule:
    """`program.module()`, by default without a guards node. Calling it still checks the inputs."""
    module = program.module(check_guards=check_guards)
    specs = program.graph_signature.output_specs
    if any(spec.kind.name.startswith("GRADIENT") for spec in specs):
        # A joint program declares its loss alone, and returns the gradients too.
        codegen: Any = module.graph._codegen
        returned = pytree.tree_structure(tuple(pytree.tree_leaves(module.graph.output_node().args)))
        codegen.pytree_info = codegen.pytree_info._replace(out_spec=returned)
        module.recompile()
    _drop_mode_methods(module)
    return module


def _drop_mode_methods(module: GraphModule) -> None:
    """Export's `train` and `eval` both raise, and both are bound to this very instance."""
    for method in ("train", "eval"):
        vars(module).pop(method, None)


@contextlib.contextmanager
def provenance_shared() -> Iterator[None]:
    """Nothing edits an entry of `meta["from_node"]`, so a deep copy may keep it."""
    source: Any = torch.fx.traceback.NodeSource
    source.__deepcopy__ = lambda self, _: self
    try:
        yield
    finally:
        del source.__deepcopy__


def load_exported(path: Path) -> ExportedProgram:
    """`torch.export.load` only logs why a file does not load. The loader beneath it raises that."""
    from torch.export.pt2_archive._package import load_pt2

    try:
        return torch.export.load(path)
    except Exception:
        load_pt2(path)
        raise


def check_inputs(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise if the result of `unlift` would refuse these inputs."""
    from torch.export._unlift import _check_input_constraints_pre_hook

    _check_input_constraints_pre_hook(module, args, kwargs)


def accepts(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the result of `unlift`, with its guards, holds for these inputs."""
    unlifted: Any = module
    try:
        check_inputs(module, args, kwargs)
        if hasattr(module, "_guards_fn"):
            unlifted._guards_fn(*fx_pytree.tree_flatten_spec((args, kwargs), unlifted._in_spec))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def passes_input_checks(module: GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether export's checks are sure to let a call through, and no global hook would see it."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return False
    if module._forward_pre_hooks:
        return accepts(module, args, kwargs)
    return not hasattr(module, "_guards_fn")


def drop_input_checks(module: GraphModule) -> None:
    """Remove what `ExportedProgram.module()` adds to check inputs."""
    for node in module.graph.find_nodes(op="call_module", target="_guards_fn"):
        module.graph.erase_node(node)
        delattr(module, "_guards_fn")
    _drop_mode_methods(module)
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__module__", "").startswith("torch.export"):
                del hooks[key]


def copy_exported(
    program: ExportedProgram, module: GraphModule, copy_tensors: Callable[[Any], Any]
) -> ExportedProgram:
    result = copy.copy(program)
    result._graph_module = module
    result._graph_signature = _copy_signature(program.graph_signature)
    result._state_dict = copy_tensors(dict(program.state_dict))
    result._constants = copy_tensors(dict(program.constants))
    result._range_constraints = dict(program.range_constraints)
    result._module_call_graph = copy.deepcopy(program.module_call_graph)
    result._example_inputs = pytree.tree_map(copy_tensors, program.example_inputs)
    return result


def _copy_signature(signature: Any) -> Any:
    """As `deepcopy` would, which is slow on dataclasses."""

    def own(spec: Any) -> Any:
        twin = copy.copy(spec)
        twin.arg = copy.copy(spec.arg)
        return twin

    return type(signature)([*map(own, signature.input_specs)], [*map(own, signature.output_specs)])


def with_graph_module(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    program._graph_module = module
    return program


def lenient_verifier(module: GraphModule) -> type:
    """That of export's own dialect, which allows in-place operators, or one that allows all."""
    from torch._export.verifier import TrainingIRVerifier

    targets = (node.target for node in module.graph.nodes)
    is_aten = all(operator_of(target) in (None, target) for target in targets)
    return TrainingIRVerifier if is_aten else _verifier_of_any_dialect()


@functools.cache
def _verifier_of_any_dialect() -> type:
    from torch._export.verifier import Verifier

    members = {"dialect": "WORKBENCH", "allowed_op_types": lambda _: (Callable,)}
    return type(Verifier)("AnyDialectVerifier", (Verifier,), members)  # type: ignore[misc]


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


@contextlib.contextmanager
def operators_listed_once() -> Iterator[None]:
    """Decomposing lists every composite operator anew for each namespace, in half of its time."""
    from torch._export import utils

    utilities: Any = utils
    original = getattr(utilities, "_materialize_cpp_cia_ops", None)
    if original is None:
        yield
        return
    utilities._materialize_cpp_cia_ops = functools.cache(original)
    try:
        yield
    finally:
        utilities._materialize_cpp_cia_ops = original
