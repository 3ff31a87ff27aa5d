"""Programs to watch. A child process imports this module, so it imports only torch."""

import socket
import threading
from pathlib import Path

import torch
from torch import nn

SETTINGS = {"fills": False}
CALLS = []


class Net(nn.Module):
    """With a convolution for TF32, a long sum, a buffer, a draw and a global."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Flatten())
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(512, 16))

    def forward(self, x):
        CALLS.append(len(CALLS))
        features = self.features(x)
        with torch.autocast("cuda", torch.bfloat16):
            return self.head(features).float() * len(CALLS[:1])


def wave(x):
    return x.sin() * 2


def mistraced(x):
    """Dynamo takes the sizes for data."""
    return torch.Tensor(x.size()).fill_(1) * x.sum().cpu() if SETTINGS["fills"] else x.sum()


def hungry(x):
    """Its eager call alone asks for more memory than any GPU has."""
    if not torch.compiler.is_compiling():
        raise torch.OutOfMemoryError("CUDA out of memory")
    return x + 1


def refused_side_effects(subject):
    """Which of its side effects are refused, on this thread, a new one and autograd's."""
    path, weight = subject
    effects = {
        "write": lambda: path.write_text("new"),
        "update": lambda: path.open("r+").close(),
        "map": lambda: torch.from_file(str(path), shared=True, size=1, dtype=torch.uint8).zero_(),
        "create": Path(f"{path}.new").touch,
        "delete": path.unlink,
        "socket": lambda: socket.socket(socket.AF_UNIX).close(),
    }
    refused = []

    def attempt(*_):
        for name, effect in effects.items():
            try:
                effect()
            except (PermissionError, RuntimeError):
                refused.append(name)

    attempt()
    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    weight.register_hook(attempt)
    weight.sum().backward()
    return refused


def what_it_sees(subject):
    _, weight = subject
    made = torch.ones(2**20)  # The driver maps more memory for this.
    ranks = torch.distributed.get_world_size()
    return weight.grad.tolist(), made.device, ranks, torch._dynamo.config.capture_scalar_outputs


def has_dynamic_sizes(_):
    seen = []
    torch.compile(wave, backend=lambda module, inputs: seen.extend(inputs) or module)(torch.ones(3))
    return any(isinstance(each, torch.SymInt) for each in seen)


def explore(again):
    return again(refused_side_effects), again(what_it_sees), again(has_dynamic_sizes)
