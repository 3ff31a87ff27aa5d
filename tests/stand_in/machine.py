"""The state of the stand-in devices, which tests read and switch."""

import os
from dataclasses import dataclass, field

import torch

CAPACITY = 8 << 30
DEVICE_FILE = "STAND_IN_DEVICE_FILE"  # A variable that names another than the null device.
OUT_OF_MEMORY = {
    "allocator": (torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate {} bytes."),
    "cublas": (
        RuntimeError,
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ),
    "driver": (torch.AcceleratorError, "CUDA error: out of memory"),
}


def _open_device_file():
    """A driver does so each time that it maps more memory, on the thread that asked."""
    try:
        os.close(os.open(os.environ.get(DEVICE_FILE, os.devnull), os.O_RDWR))
    except OSError:
        raise torch.AcceleratorError("CUDA error: OS call failed") from None


class Generator:
    """A device's default generator. Like CUDA's, it fails after a device-side assert."""

    def __init__(self, device):
        self.device = device
        self.source = torch.Generator()
        self.manual_seed(0)

    def manual_seed(self, seed):
        MACHINE.check()
        self._seed = seed
        self.source.manual_seed((seed + 1) % 2**64)  # A GPU does not draw the CPU's numbers.
        return self

    def initial_seed(self):
        return self._seed

    def get_state(self):
        MACHINE.check()
        return self.source.get_state()

    def set_state(self, state):
        MACHINE.check()
        self.source.set_state(state)
        return self


@dataclass
class Device:
    generator: Generator
    capacity: int = CAPACITY
    live_bytes: int = 0
    reserved_bytes: int = 0
    launches: int = 0
    synchronizations: int = 0
    memory_queries: int = 0

    def limit(self, free_bytes):
        self.capacity = self.live_bytes + free_bytes


@dataclass
class Machine:
    type: str | None = None  # The device type, once a stand-in is installed.
    devices: list[Device] = field(default_factory=list)
    has_float64: bool = True
    current: int = 0
    lost: bool = False  # A device-side assert has fired.
    is_forked: bool = False  # This is a fork of a process that had started the device.
    capture: list | None = None  # The kernels so far, while a stream is capturing.
    out_of_memory: str = "allocator"  # The key of the error that a full device raises.

    def plug_in(self, device_type, count, has_float64=True):
        if self.type is not None:
            raise RuntimeError(f"this process already has a stand-in for {self.type}")
        self.type, self.has_float64 = device_type, has_float64
        self.devices = [Device(Generator(torch.device(device_type, i))) for i in range(count)]

    def reset(self):
        """Undo every switch and count. Live bytes follow their tensors."""
        self.lost, self.out_of_memory = False, "allocator"
        for device in self.devices:
            device.capacity = CAPACITY
            device.launches = device.synchronizations = device.memory_queries = 0

    def index(self, device=None):
        """The index that a device, its name or its number stands for."""
        if device is not None and not isinstance(device, int):
            device = torch.device(device).index
        if device is None or device < 0:
            return self.current
        if device >= len(self.devices):
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return device

    def __getitem__(self, device):
        return self.devices[self.index(device)]

    def holds(self, value):
        return isinstance(value, torch.Tensor) and value.device.type == self.type

    def check(self):
        if self.lost:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        if self.is_forked:
            raise torch.AcceleratorError("CUDA error: initialization error")

    def check_host_read(self):
        if self.capture is not None:
            raise torch.AcceleratorError(
                "CUDA error: operation not permitted when stream is capturing"
            )

    def synchronize(self, device=None):
        self[device].synchronizations += 1
        self.check_host_read()
        self.check()

    def memory_info(self, device=None):
        self.check()
        state = self[device]
        state.memory_queries += 1
        return state.capacity - state.live_bytes, state.capacity

    def allocate(self, device, size):
        state = self[device]
        if state.live_bytes + size > state.capacity:
            error, message = OUT_OF_MEMORY[self.out_of_memory]
            raise error(message.format(size))
        state.live_bytes += size
        if state.live_bytes > state.reserved_bytes:
            state.reserved_bytes = state.live_bytes
            _open_device_file()


MACHINE = Machine()
