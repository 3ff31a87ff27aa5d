"""The flags that let float32 kernels round coarsely."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Torch has old and new flags for this, and raises on reading an old one if they disagree."""
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    keys = [
        (backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")
    ]
    keys.insert(0, ("generic", "all"))
    saved = {}
    for key in keys:  # A flag that is "none" reads as its parent, so each parent is cleared first.
        saved[key] = get(*key)
        put(*key, "none")

    try:
        matmul = torch.get_float32_matmul_precision()
    except RuntimeError:  # It is not "highest", which is what the cleared flags say.
        matmul = "medium" if saved["mkldnn", "matmul"] == "bf16" else "high"
    try:
        convolution = torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        convolution = True
    try:
        torch.set_float32_matmul_precision("highest")
        torch._C._set_cudnn_allow_tf32(False)
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch._C._set_cudnn_allow_tf32(convolution)
        for key, precision in saved.items():
            put(*key, precision)
