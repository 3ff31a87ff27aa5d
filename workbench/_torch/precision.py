"""The flags that let kernels round coarsely."""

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


# By the name that follows `_get_` and `_set_`. Python's own setters refuse under torch's TestCase.
_FLAGS = {
    "cudnn_benchmark": False,
    "cudnn_deterministic": True,
    "cublas_allow_fp16_reduced_precision_reduction": False,
    "cublas_allow_bf16_reduced_precision_reduction": False,
    "cublas_allow_fp16_accumulation": False,
    "math_sdp_allow_fp16_bf16_reduction": False,
}


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Coarse sums and cuDNN's search for a kernel make equal calls differ by more than rounding."""
    with contextlib.ExitStack() as stack:
        for name, value in _FLAGS.items():
            saved, put = getattr(torch._C, f"_get_{name}")(), getattr(torch._C, f"_set_{name}")
            stack.callback(put, *(saved if isinstance(saved, tuple) else [saved]))
            put(value)
        stack.enter_context(without_tf32())
        yield
