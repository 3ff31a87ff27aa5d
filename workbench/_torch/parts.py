"""Taking apart what is more than a shape over one storage, and putting it together again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._export.verifier import Verifier
from torch.export import ExportedProgram
from torch.fx import GraphModule

per_tensor_quantized = torch._make_per_tensor_quantized_tensor
per_channel_quantized = torch._make_per_channel_quantized_tensor


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def sparse_from(parts: Any, shape: Any, layout: Any, is_coalesced: bool) -> Tensor:
    given = [*parts, shape]
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*given, is_coalesced=is_coalesced, check_invariants=True)
    return torch.sparse_compressed_tensor(*given, layout=layout, check_invariants=True)


def child_specs(spec: Any) -> list[Any]:
    return spec.children() if hasattr(spec, "children") else spec.children_specs


def mode_switches() -> dict[str, Callable[..., Any]]:
    """The functions by which a graph from Dynamo enters and leaves a mode."""
    return {
        "torch._C._set_grad_enabled": torch._C._set_grad_enabled,
        "torch.amp._enter_autocast": torch.amp.autocast_mode._enter_autocast,
        "torch.amp._exit_autocast": torch.amp.autocast_mode._exit_autocast,
    }


def exported_from(module: GraphModule, dialect: str, **parts: Any) -> ExportedProgram:
    """A program of exactly these parts. The constructor would edit the graph, and verify it."""
    # Its metaclass would register a new verifier's dialect, and refuses a known one.
    members = {"dialect": dialect, "check": lambda self, program: None}
    verifier = type.__new__(type(Verifier), "SavedDialect", (Verifier,), members)
    program = ExportedProgram.__new__(ExportedProgram)
    parts |= {"graph_module": module, "verifiers": [verifier], "guards_code": []}
    vars(program).update({f"_{name}": part for name, part in parts.items()})
    return program


def own_tensors(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """Parameters, buffers, and the buffers that `state_dict` leaves out. Each may be None."""
    volatile, buffers = module._non_persistent_buffers_set, module._buffers.items()
    return {
        "parameters": dict(module._parameters.items()),
        "buffers": {name: item for name, item in buffers if name not in volatile},
        "volatile": {name: item for name, item in buffers if name in volatile},
    }


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with each name of a child that has several."""
    return dict(module._modules.items())


def attach(module: torch.nn.Module, sort: str, name: str, item: Any) -> None:
    """Give a module an attribute, without any hook or `__setattr__` of its class."""
    holders = {
        "fields": vars(module),
        "parameters": module._parameters,
        "children": module._modules,
    }
    holders.get(sort, module._buffers)[name] = item
    if sort == "volatile":
        module._non_persistent_buffers_set.add(name)


def forward_hooks(module: torch.nn.Module) -> list[tuple[str, Any, bool]]:
    """For each, the method that registers it, and whether it takes the call's keywords."""
    before = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    after = module._forward_hooks, module._forward_hooks_with_kwargs
    sorts = {"register_forward_pre_hook": before, "register_forward_hook": after}
    return [
        (method, hook, key in with_kwargs)
        for method, (hooks, with_kwargs) in sorts.items()
        for key, hook in hooks.items()
    ]


def custom_op_functions(operator: Any) -> tuple[Any, Any]:
    """The kernel and the fake kernel of a `custom_op`. Either may be None."""
    definition = torch._library.custom_ops.OPDEFS.get(operator.name())
    return (definition._init_fn, definition._abstract_fn) if definition else (None, None)
