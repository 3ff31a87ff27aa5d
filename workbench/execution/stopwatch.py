"""Timing one node. A GPU call returns before its kernels have run, so there events are used."""

import time

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2) if self._stream]
        self._started = 0.0

    def start(self) -> None:
        if self._events:
            self._events[0].record(self._stream)
        self._started = time.perf_counter()

    def stop(self) -> float:
        if not self._events:
            return time.perf_counter() - self._started
        start, end = self._events
        end.record(self._stream)
        end.synchronize()
        return start.elapsed_time(end) / 1e3
