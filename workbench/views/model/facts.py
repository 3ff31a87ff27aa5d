"""A value's shape, dtype and strides as short text, and numbers that JSON can hold."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from workbench.tensors.values import dtype_name, facts_of, is_plain, show_value

_SHORTER = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_LARGEST = 1e308


def short_dtype(dtype: object) -> str:
    name = dtype_name(dtype)
    word = next((word for word in _SHORTER if name.startswith(word)), None)
    return name.replace(word, _SHORTER[word], 1) if word else name


def _sizes(sizes: Iterable[object]) -> str:
    parts = [str(size).replace(" ", "") for size in sizes]
    return f"({','.join(parts)}{',' * (len(parts) == 1)})"


def type_text(value: Any) -> str:
    if isinstance(value, Tensor):
        found = facts_of(value)
        return f"{found.kind} {short_dtype(value.dtype)} {_sizes(found.shape)}".lstrip()
    if isinstance(value, (tuple, list)):
        return "[" + ", ".join(map(type_text, value)) + "]"
    return "" if value is None else show_value(value)


def strides_text(value: Any) -> str:
    return _sizes(value.stride()) if isinstance(value, Tensor) and is_plain(value) else ""


def dim_order_text(value: Any) -> str:
    order = facts_of(value).dim_order if isinstance(value, Tensor) else None
    return _sizes(order) if order else ""


def offsets_text(value: Any) -> str:
    return repr(facts_of(value).offsets) if isinstance(value, Tensor) and value.is_nested else ""


def is_noncontiguous(value: Any) -> bool:
    return isinstance(value, Tensor) and is_plain(value) and not value.is_contiguous()


def facts(value: Any) -> dict[str, Any] | None:
    if value is None:
        return None
    if not (isinstance(value, Tensor) and is_plain(value)):
        return _facts(value)
    return _plain_facts(value.shape, value.stride(), value.dtype)


@lru_cache(4096)
def _plain_facts(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    return _facts(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))


def _facts(value: Any) -> dict[str, Any]:
    return {
        "type": type_text(value),
        "strides": strides_text(value),
        "dimOrder": dim_order_text(value),
        "offsets": offsets_text(value),
        "noncontiguous": is_noncontiguous(value),
    }


def number(value: float | None) -> float | None:
    """Six digits. JSON has no infinity, so the front end reads the largest float as one."""
    if value is None:
        return None
    return float(f"{value:.6g}") if math.isfinite(value) else _LARGEST


def clip(words: str, limit: int) -> str:
    return words if len(words) <= limit else words[: limit - 1] + "…"
