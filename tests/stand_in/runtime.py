"""`torch.accelerator` and `torch.cuda`. Their Python stays, and their bindings are replaced."""

import os
import time
from types import SimpleNamespace

import torch

from tests.stand_in.machine import CAPACITY, MACHINE

_set_guard_index = torch._C._accelerator_setDeviceIndex


class Stream:
    def __init__(self, device=None):
        self.device_index = MACHINE.index(device)
        self.device = torch.device(MACHINE.type, self.device_index)

    def synchronize(self):
        MACHINE.synchronize(self.device)


class Event:
    def __init__(self, device=None, *, enable_timing=False, blocking=False, interprocess=False):
        self._is_timed, self.device = enable_timing, None

    def record(self, stream=None):
        MACHINE.check()
        self.device, self._seconds = (stream or Stream()).device, time.perf_counter()

    def synchronize(self):
        if self.device is not None:
            MACHINE.synchronize(self.device)

    def query(self):
        MACHINE.check()
        return True

    def elapsed_time(self, end):
        MACHINE.check()
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return (end._seconds - self._seconds) * 1e3


def _exchange_device(index):
    if index < 0:
        return -1
    previous, MACHINE.current = MACHINE.current, MACHINE.index(index)
    if previous != index:
        _set_guard_index(index)  # `tensor.to("cuda")` reads the current device in C++.
    return previous


def _memory_stats(index):
    return {"allocated_bytes": {"all": {"current": MACHINE[index].live_bytes}}}


def _properties(index):
    # Too old for Triton, so that torch does not try to use it.
    return SimpleNamespace(
        name="stand-in", major=6, minor=0, total_memory=CAPACITY, multi_processor_count=1
    )


def install_accelerator():
    torch.Event = Event
    vars(torch._C).update(
        _accelerator_emptyCache=lambda: None,
        _accelerator_exchangeDevice=_exchange_device,
        _accelerator_getAccelerator=lambda: torch.device(MACHINE.type),
        _accelerator_getDefaultGenerator=lambda index: MACHINE[index].generator,
        _accelerator_getDeviceIndex=MACHINE.index,
        _accelerator_getDeviceStats=_memory_stats,
        _accelerator_getMemoryInfo=MACHINE.memory_info,
        # Compiled code calls this, and Dynamo must not trace what stands for C++.
        _accelerator_getStream=torch._disable_dynamo(lambda index: Stream(index)),
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_maybeExchangeDevice=_exchange_device,
        _accelerator_setDeviceIndex=_exchange_device,
        _accelerator_synchronizeDevice=MACHINE.synchronize,
    )


def install_cuda():
    def initialize():
        torch.cuda.default_generators = tuple(device.generator for device in MACHINE.devices)

    def after_fork():
        MACHINE.is_forked = torch.cuda._initialized

    os.register_at_fork(after_in_child=after_fork)
    torch._C._ensureCUDADeviceGuardSet()
    torch.cuda._queued_calls.clear()  # Torch's checks of the hardware.
    vars(torch._C).update(
        _cuda_emptyCache=lambda: None,
        _cuda_getDevice=MACHINE.index,
        _cuda_getDeviceCount=lambda: len(MACHINE.devices),
        _cuda_init=initialize,
        _cuda_memoryStats=_memory_stats,
        _cuda_setDevice=_exchange_device,
        _cuda_synchronize=MACHINE.synchronize,
    )
    vars(torch.cuda).update(
        Event=Event,
        _device_count_nvml=lambda: -1,
        _exchange_device=_exchange_device,
        _get_device_properties=_properties,
        # Dynamo needs two distinct functions.
        _maybe_exchange_device=lambda index: _exchange_device(index),
        current_stream=Stream,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: MACHINE.capture is not None,
        mem_get_info=MACHINE.memory_info,
    )
