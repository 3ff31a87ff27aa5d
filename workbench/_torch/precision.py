"""The flags that let kernels round coarsely."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_OPERATIONS = ("all", "matmul", "conv", "rnn")
_KEYS = [("generic", "all"), *((each, op) for each in ("cuda", "mkldnn") for op in _OPERATIONS)]
Precision = tuple[tuple[str, ...], tuple[Any, ...]]  # For each of `_KEYS`, and of `_FLAGS`.


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Torch has old and new flags for this, and raises on reading an old one if they disagree."""
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    saved = {}
    for key in _KEYS:  # A flag that is "none" reads as its parent, so each parent is cleared first.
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


def current_precision() -> Precision:
    """The flags as they are. It only reads."""
    flags = tuple(getattr(torch._C, f"_get_{name}")() for name in _FLAGS)
    return tuple(torch._C._get_fp32_precision_getter(*key) for key in _KEYS), flags


def known_precision(saved: Any) -> Precision | None:
    """Flags from a file, if they are those of this torch."""
    return saved if saved and list(map(len, saved)) == [len(_KEYS), len(_FLAGS)] else None


def has_coarse_products(flags: Precision, device: torch.device) -> bool:
    words = dict(zip(_KEYS, flags[0], strict=True))
    if device.type == "cuda":
        return "tf32" in (words["cuda", "matmul"], words["cuda", "conv"])
    return "bf16" in (words["mkldnn", "matmul"], words["mkldnn", "conv"])


@contextlib.contextmanager
def precision_set(flags: Precision | None) -> Iterator[None]:
    """Touches nothing if they are so already, as they are for most of a watch."""
    if flags is None or flags == current_precision():
        yield
        return
    words = dict(zip(_KEYS, flags[0], strict=True))
    with full_precision():
        coarse = "medium" if words["mkldnn", "matmul"] == "bf16" else "high"
        torch.set_float32_matmul_precision(
            coarse if words["cuda", "matmul"] == "tf32" else "highest"
        )
        torch._C._set_cudnn_allow_tf32(words["cuda", "conv"] == "tf32")
        for key, word in words.items():
            torch._C._set_fp32_precision_setter(*key, word)
        for name, value in zip(_FLAGS, flags[1], strict=True):
            getattr(torch._C, f"_set_{name}")(*(value if isinstance(value, tuple) else [value]))
        yield
