"""Operators, their schemas, and the dispatcher."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload

Schema = torch.FunctionSchema


def operator_of(target: object) -> OpOverload | None:
    """The dispatcher's operator behind a target, which a dialect or `custom_op` may wrap."""
    if isinstance(target, OpOverload):
        return target
    found = (getattr(target, "_op", None), getattr(target, "_opoverload", None))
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


def _file_of(function: Any) -> str | None:
    return getattr(getattr(function, "__code__", None), "co_filename", None)


def defining_file(name: str) -> str | None:
    """The Python file that defines an operator. None for C++, and where torch has not noted it."""
    if definition := torch._library.custom_ops.OPDEFS.get(name):
        return _file_of(definition._init_fn)
    place = re.search(r"debug: registered at (.*\.py):", torch._C._dispatch_dump(name))
    plumbing = torch.library.__file__, torch._library.custom_ops.__file__
    return place[1] if place and place[1] not in plumbing else None


def registering_files(name: str) -> set[str]:
    """The Python files that define an operator or its kernels."""
    places = re.findall(r"registered at (.*\.py):", torch._C._dispatch_dump(name))
    definition = torch._library.custom_ops.OPDEFS.get(name)
    return {*places, *filter(None, [_file_of(getattr(definition, "_init_fn", None))])}


def fake_kernel_file(name: str) -> str | None:
    """The file that has called `register_fake` for an operator."""
    fake = torch._library.simple_registry.singleton.find(name).fake_impl.kernel
    return fake.source.rpartition(":")[0] if fake else None


def operator_lookup() -> Any:
    """The function behind `torch.ops.namespace.name`."""
    return torch._ops._OpNamespace.__getattr__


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


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def default_of(argument: torch.Argument) -> Any:
    """A schema gives the default of a dtype or a memory format as the number of an enum."""
    value, kind = argument.default_value, str(argument.real_type)
    if isinstance(value, int) and "MemoryFormat" in kind:
        return torch.contiguous_format
    return torch.int64 if value == 4 and "ScalarType" in kind else value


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


def has_python_kernel(operator: OpOverload) -> bool:
    return is_dispatched(operator) and bool(registering_files(operator.name()))


def call_kernel(operator: OpOverload, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Call a device's kernel directly, so that a dispatch mode sees only the calls inside it."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def has_fake_kernel(operator: OpOverload) -> bool:
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name()):
        return definition._abstract_fn is not None
    return is_dispatched(operator) and operator.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.Meta
    )


def decomposition_of(operator: OpOverload) -> Any:
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


def is_composite(operator: OpOverload) -> bool:
    """Whether the dispatcher runs it as calls of other operators."""
    return operator._can_decompose()
