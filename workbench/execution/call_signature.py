"""What ranks must agree on before they enter a collective."""

from dataclasses import dataclass
from typing import Any

from workbench import _torch
from workbench.execution.peers import show_ranks
from workbench.tensors.values import dtype_name, tensors_in

_SPLITS = ("output_split_sizes", "input_split_sizes")


@dataclass(frozen=True)
class CollectiveCall:
    """One rank's call of a collective, without the data."""

    members: tuple[int, ...]
    text: str  # Equal on all members.
    receives: tuple[int, ...] = ()  # Of an all-to-all, the rows from each member.
    sends: tuple[int, ...] = ()

    @classmethod
    def of(cls, name: str, given: dict[str, Any]) -> "CollectiveCall":
        group = given["group_name"]
        members, is_uneven = _torch.group_ranks(group), _SPLITS[0] in given
        tensors = tensors_in([value for key, value in given.items() if key != "out"])
        first = 1 if is_uneven else 0  # With splits, each rank has its own number of rows.
        parts = [f"{dtype_name(t.dtype)} {tuple(t.shape[first:])}" for t in tensors]
        parts += [
            f"{key}={value}"
            for key, value in given.items()
            if isinstance(value, (int, str)) and key != "group_name"
        ]
        in_group = f" in group {group}" if isinstance(group, str) else ""
        text = f"{name.removesuffix('_out').rstrip('_')}({', '.join(parts)}){in_group}"
        return cls(members, text, *(tuple(map(int, given.get(key) or ())) for key in _SPLITS))

    def __str__(self) -> str:
        splits = f", sending {self.sends} rows for {self.receives}" if self.sends else ""
        return self.text + splits


def can_start(signature: CollectiveCall, posted: list[CollectiveCall | None]) -> bool:
    """`posted` has each rank's next collective, or None for a rank that has finished."""
    others = [posted[rank] for rank in signature.members]
    alike = [s for s in others if s and (s.members, s.text) == (signature.members, signature.text)]
    sent, received = [s.sends for s in alike], [s.receives for s in alike]
    fits = not all([*sent, *received]) or list(zip(*sent, strict=False)) == received
    return len(alike) == len(others) and fits


def describe_deadlock(posted: list[CollectiveCall | None]) -> str:
    groups: dict[str, list[int]] = {}
    for rank, signature in enumerate(posted):
        groups.setdefault(str(signature or "no more collectives"), []).append(rank)
    return "; ".join(f"{show_ranks(ranks)}: {text}" for text, ranks in groups.items())
