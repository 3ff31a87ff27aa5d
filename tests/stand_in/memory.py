"""Device tensors whose storage points into host memory."""

import torch

from tests.stand_in.machine import MACHINE

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_storage_at = torch._C._construct_storage_from_data_pointer


class _Allocation:
    """Keeps the host's memory alive, and counted, for as long as the device's storage is."""

    size = 0

    def __init__(self, host, device):
        self.host, self.owner = host, MACHINE[device]
        MACHINE.allocate(device, host.nbytes())
        self.size = host.nbytes()

    def __del__(self):
        self.owner.live_bytes -= self.size


def device_storage(host, device):
    device = torch.device(MACHINE.type, MACHINE.index(device))
    storage = _storage_at(host.data_ptr(), device, host.nbytes())
    storage._allocation = _Allocation(host, device)
    return storage


def host_storage(storage):
    if hasattr(storage, "_allocation"):
        return storage._allocation.host
    return _storage_at(storage.data_ptr(), torch.device("cpu"), storage.nbytes())


def point_at(tensor, host):
    """Give a device tensor the memory and the form of a host tensor."""
    storage = tensor.untyped_storage()
    if not storage.nbytes() or storage.data_ptr() != host.untyped_storage().data_ptr():
        storage = device_storage(host.untyped_storage(), tensor.device)
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KEYS, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )


def to_device(host, device):
    """A device tensor on the host tensor's own memory."""
    if host.dtype == torch.float64 and not MACHINE.has_float64:
        raise TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support "
            "float64. Please use float32 instead."
        )
    if MACHINE.type != "cuda":
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
        point_at(tensor, host)
        return tensor
    form = {"size": host.shape, "stride": host.stride(), "storage_offset": host.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(
        {"dtype": host.dtype, **form}, device_storage(host.untyped_storage(), device)
    )


def to_host(tensor):
    """A host tensor on the device tensor's own memory."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        host_storage(tensor.untyped_storage()),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
    )
    host = host.conj() if tensor.is_conj() else host
    return torch._neg_view(host) if tensor.is_neg() else host


def install():
    """Copying and loading a storage ask the real allocator, past the dispatcher."""
    clone = torch.UntypedStorage.clone

    def clone_storage(storage):
        if storage.device.type != MACHINE.type:
            return clone(storage)
        return device_storage(clone(host_storage(storage)), storage.device)

    def restore(storage, location):
        return device_storage(storage, location) if location.startswith(MACHINE.type) else None

    torch.UntypedStorage.clone = clone_storage
    torch.serialization.register_package(1, lambda storage: None, restore)
