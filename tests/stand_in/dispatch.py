"""A device kernel for each operator: it checks a GPU's rules, and runs on the CPU."""

import contextlib
import functools
import warnings

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.stand_in.kernels import KERNELS
from tests.stand_in.machine import MACHINE
from tests.stand_in.memory import CPU_KEYS, host_storage, point_at, to_device, to_host

# These read no data, so the CPU's kernel works on a device tensor as it is.
_VIEWS = {
    "_nested_view_from_buffer",
    "_reshape_alias",
    "as_strided",
    "is_set_to",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
# These have one kernel for all devices, which would go on to call the real driver.
_DRIVER_CALLS = {"copy_", "convolution", "convolution_backward"}
_ALLOCATIONS = {"empty", "empty_strided"}
_READS = {"_local_scalar_dense", "equal", "masked_select", "nonzero"}  # The host waits for these.
_TAKE_HOST_TENSORS = {"_index_put_impl_", "copy_", "index", "index_put", "index_put_"}
# A GPU checks these operators' data inside the kernel, where it can only assert.
_ASSERTING = (
    "_assert_async",
    "_embedding_bag",
    "_index_put_impl_",
    "binary_cross_entropy",
    "gather",
    "index",
    "multinomial",
    "nll_loss",
    "put_",
    "scatter",
    "take",
)
_BAD_DATA = ("out of", "between 0 and 1", "probability", "valid range")
_LIBRARIES = []  # A library's kernels go when it does.


def _device_of(name, tensors, kwargs):
    asked = kwargs.get("device")
    if asked is not None and asked.type == MACHINE.type:
        return torch.device(asked.type, MACHINE.index(asked))
    device = next(tensor.device for tensor in tensors if MACHINE.holds(tensor))
    for tensor in tensors:
        is_host_scalar = tensor.dim() == 0 and tensor.is_cpu
        if tensor.device != device and not is_host_scalar and name not in _TAKE_HOST_TENSORS:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {tensor.device}!"
            )
    return device


@contextlib.contextmanager
def _drawing_from(generator):
    saved = torch.get_rng_state()
    torch.set_rng_state(generator.source.get_state())
    try:
        yield
    finally:
        generator.source.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)


def _call_on_host(op, name, args, kwargs):
    if name in KERNELS:
        return KERNELS[name](op, *args, **kwargs)
    # A wrapped scalar reaches Python as a number, which only another overload takes.
    has_number = any(
        isinstance(value, (int, float, complex)) and str(parameter.type) == "Tensor"
        for parameter, value in zip(op._schema.arguments, args, strict=False)
    )
    return (op.overloadpacket if has_number else op)(*args, **kwargs)


def _launch(op, name, args, kwargs):
    """A kernel that asserts has already returned to its caller. Only later calls raise."""
    try:
        return _call_on_host(op, name, args, kwargs)
    except (IndexError, RuntimeError) as error:
        is_about_data = name == "_assert_async" or any(words in str(error) for words in _BAD_DATA)
        if not (name.startswith(_ASSERTING) and is_about_data):
            raise
    MACHINE.lost = True
    if op._schema.is_mutable:
        return args[0]
    with contextlib.suppress(RuntimeError):
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        forms = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), forms)
    return MACHINE.check()


def _form(tensor):
    return tensor.shape, tensor.stride(), tensor.untyped_storage().data_ptr()


def _run(op, name, /, *args, **kwargs):
    if MACHINE.capture is None or name in _ALLOCATIONS:
        return _run_now(op, name, args, kwargs)
    if name in _READS or (name == "copy_" and args[0].is_cpu):
        MACHINE.check_host_read()
    return _captured(op, name, args, kwargs)


def _captured(op, name, args, kwargs):
    """The kernel runs at each replay. Until then it has written nothing."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if MACHINE.holds(leaf)]
    before = [(storage, storage.clone()) for storage in map(_host_storage_of, tensors)]
    result = _run_now(op, name, args, kwargs)
    results = [leaf for leaf in tree_leaves(result) if MACHINE.holds(leaf)]
    for tensor in results:
        _host_storage_of(tensor).fill_(255)
    for storage, saved in before:
        storage.copy_(saved)

    def replay():
        new = filter(MACHINE.holds, tree_leaves(_run_now(op, name, args, kwargs)))
        for tensor, value in zip(results, new, strict=True):
            to_host(tensor).copy_(to_host(value))

    MACHINE.capture.append(replay)
    return result


def _host_storage_of(tensor):
    return host_storage(tensor.untyped_storage())


def _run_now(op, name, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    device = _device_of(name, tensors, kwargs)
    if name not in _ALLOCATIONS:
        MACHINE.check()
        MACHINE[device].launches += 1
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found 'cpu'")
    given = {}  # By the id of what the host's kernel gets: that, and the caller's tensor.

    def down(value):
        if isinstance(value, torch.Tensor):
            host = to_host(value) if MACHINE.holds(value) else value
            given[id(host)] = host, value
            return host
        is_device = isinstance(value, torch.device) and value.type == device.type
        return torch.device("cpu") if is_device else value

    def up(host):
        return given[id(host)][1] if id(host) in given else to_device(host, device)

    draws = torch.Tag.nondeterministic_seeded in op.tags
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        _disable_current_modes(),
        _drawing_from(MACHINE[device].generator) if draws else contextlib.nullcontext(),
    ):
        result = _launch(op, name, *tree_map(down, (args, kwargs)))
        for host, tensor in given.values():
            if _form(host) != _form(tensor):  # It was resized, as an `out` argument is.
                point_at(tensor, host)
        return tree_map_only(torch.Tensor, up, result)


def install(key, namespace="aten"):
    """Give a dispatch key every operator of the namespace that CUDA has."""
    library = torch.library.Library(namespace, "IMPL")
    _LIBRARIES.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of overriding a kernel.
        for qualified in torch._C._dispatch_get_all_op_names():
            space, _, overload_name = qualified.partition("::")
            name, _, overload = overload_name.partition(".")
            on_cuda = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA")
            if space != namespace or not (on_cuda or name in _DRIVER_CALLS):
                continue
            op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            if name in _VIEWS:
                kernel = functools.partial(op.redispatch, CPU_KEYS)
            else:
                kernel = functools.partial(_run, op, name)
            library.impl(overload_name, kernel, key, allow_override=True)
