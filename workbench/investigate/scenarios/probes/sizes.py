"""Other sizes for the dims that were traced as dynamic."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench.graph.program import Program
from workbench.tensors.values import is_plain, leaves

# An upper edge is tried if it is this many times the example, or else if the inputs stay small.
_MOST_GROWTH, _FEW_ELEMENTS = 4, 2**16
_UNBOUNDED = 2**40

Sizes = Mapping[Any, int]  # By symbol.


class DynamicSizes:
    """The symbolic sizes of a graph's inputs, and their ranges."""

    def __init__(self, program: Program, values: Sequence[Any], dynamic_shapes: Any) -> None:
        self._values = values
        self._claims = [
            _claimed_sizes(program.nodes[n].meta.get("val")) for n in program.placeholders
        ]
        self._ranges = getattr(program.exported or program.module, "range_constraints", None) or {}
        self._declared = [dim for dim in leaves(dynamic_shapes) if hasattr(dim, "__name__")]
        self._example: dict[Any, int] = {}
        self._labels: dict[Any, str] = {}
        for name, claims, value in zip(program.placeholders, self._claims, values, strict=True):
            if isinstance(value, Tensor) and not is_plain(value):
                continue
            real = value.shape if isinstance(value, Tensor) else [value]
            for dim, (claim, size) in enumerate(zip(claims, real, strict=False)):
                if getattr(claim, "is_Symbol", False) and claim not in self._example:
                    self._example[claim] = size
                    self._labels[claim] = (
                        f"dim {dim} of `{name}`" if isinstance(value, Tensor) else f"`{name}`"
                    )

    def variants(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        edges = {symbol: self._edges(symbol) for symbol in self._example}
        choices = [
            {symbol: sizes[rank]}
            for rank in range(max(map(len, edges.values()), default=0))
            for symbol, sizes in edges.items()
            if rank < len(sizes)
        ]
        if len(edges) > 1:
            choices.append({symbol: min(sizes) for symbol, sizes in edges.items() if sizes})
        for choice in filter(None, choices):
            words = " and ".join(
                f"{self._labels[symbol]} is {size}, not {self._example[symbol]}"
                for symbol, size in choice.items()
            )
            yield words, self._resized(self._example | choice)

    def admit(self, values: Sequence[Any]) -> bool:
        """Whether the graph was traced for these sizes, types and constants."""
        sizes: dict[Any, int] = {}
        pairs: list[tuple[Any, int]] = []
        for claims, value, example in zip(self._claims, values, self._values, strict=True):
            if isinstance(example, Tensor) and isinstance(value, Tensor):
                if (value.dtype, value.dim()) != (example.dtype, example.dim()):
                    return False
                pairs += zip(claims, value.shape if claims else (), strict=False)
            elif claims and isinstance(value, int):
                pairs.append((claims[0], value))
            elif isinstance(example, Tensor) or isinstance(value, Tensor) or value != example:
                return False
        for claim, size in pairs:
            if getattr(claim, "is_Symbol", False):
                bounds = self._ranges.get(claim)
                lower, upper = map(_finite, (bounds.lower, bounds.upper)) if bounds else (2, size)
                if not (1 if lower == 2 else lower) <= sizes.setdefault(claim, size) <= upper:
                    return False
        return all(size == (c if isinstance(c, int) else c.xreplace(sizes)) for c, size in pairs)

    def _edges(self, symbol: Any) -> list[int]:
        size, bounds = self._example[symbol], self._ranges.get(symbol)
        lower, upper = (_finite(bounds.lower), _finite(bounds.upper)) if bounds else (2, _UNBOUNDED)
        # Export reports a lower edge of 2 where it assumed one, and still accepts 1.
        asked_for = any(d.min == 2 and _finite(d.max) == upper for d in self._declared)
        least = 1 if lower <= 2 and not asked_for else lower
        elements = max((v.numel() for v in self._values if isinstance(v, Tensor)), default=1)
        most = min(upper, max(size * _MOST_GROWTH, _FEW_ELEMENTS * size // max(elements, 1)))
        most = upper if most == upper else min(most, size * _MOST_GROWTH)
        sizes = [size + 1, least, most, max(lower, 2), size - 1]
        return [s for s in dict.fromkeys(sizes) if least <= s <= upper and s != size]

    def _resized(self, sizes: Sizes) -> tuple[Any, ...]:
        def evaluate(claim: Any, otherwise: int) -> int:
            size = claim if isinstance(claim, int) else claim.xreplace(sizes)
            return int(size) if isinstance(size, int) or size.is_number else otherwise

        resized = []
        for claims, value in zip(self._claims, self._values, strict=True):
            if isinstance(value, Tensor) and is_plain(value):
                for dim, claim in enumerate(claims):
                    value = _with_size(value, dim, evaluate(claim, value.shape[dim]))
            elif claims and isinstance(value, int):
                value = evaluate(claims[0], value)
            resized.append(value)
        return tuple(resized)


def _claimed_sizes(claimed: Any) -> list[Any]:
    """Integers and symbolic expressions: a tensor's shape, or a symbolic integer itself."""
    if isinstance(claimed, torch.SymInt):
        return [_torch.symbolic_expression(claimed)]
    sizes = claimed.shape if isinstance(claimed, Tensor) and not claimed.is_nested else ()
    return [size if isinstance(size, int) else _torch.symbolic_expression(size) for size in sizes]


def _finite(bound: Any) -> int:
    return int(bound) if bound is not None and abs(bound) < _UNBOUNDED else _UNBOUNDED


def _with_size(value: Tensor, dim: int, size: int) -> Tensor:
    """Further slices are copies of the example's own, which keeps indices and masks valid."""
    had = value.shape[dim]
    if size == had or not had:
        return value
    more = torch.randint(had, (max(size - had, 0),), generator=torch.Generator().manual_seed(0))
    chosen = torch.cat([torch.arange(min(size, had)), more]).to(value.device)
    order = sorted(range(value.dim()), key=value.stride().__getitem__, reverse=True)
    numbers = value.index_select(dim, chosen)
    laid_out = torch.empty_permuted(numbers.shape, order, dtype=value.dtype, device=value.device)
    return laid_out.copy_(numbers)
